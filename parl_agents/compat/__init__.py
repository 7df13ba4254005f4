"""PARL's algorithms on Paddle, and the utilities that its examples use, under PARL's names and calls.

It stands in for `parl` itself and for `parl.algorithms`, `parl.env` and `parl.utils`. Only remote classes
need PARL. Where it is installed, the other names of `parl.utils` are passed on.
"""

import sys

from parl_agents.backend import generator_loader
from parl_agents.compat import algorithms, logger, machine_info, remote, summary
from parl_agents.compat.algorithms import (
    A2C,
    CQL,
    DDPG,
    DDQN,
    DQN,
    IMPALA,
    MADDPG,
    OAC,
    PPO,
    QMIX,
    SAC,
    TD3,
    PolicyGradient,
)
from parl_agents.compat.atari import MonitorEnv, get_wrapper_by_cls, wrap_deepmind
from parl_agents.compat.machine_info import get_gpu_count, is_gpu_available
from parl_agents.compat.remote import connect, remote_class
from parl_agents.compat.replay_memory import ReplayMemory
from parl_agents.compat.utilities import CSVLogger, TimeStat, WindowStat, calc_discount_sum_rewards, calc_gae
from parl_agents.compat.wrappers import (
    V_GYM_CHANGED,
    V_NPRANDOM_CHANGED,
    ActionMappingWrapper,
    CompatWrapper,
    VectorEnv,
    get_ob_rms,
    is_gym_version_ge,
    wrap_rms,
)
from parl_agents.core.agent import Agent
from parl_agents.core.algorithm import Algorithm
from parl_agents.core.model import Model
from parl_agents.schedules import LinearDecayScheduler, PiecewiseScheduler

generator_loader.restore()
tensorboard = visualdl = summary
utils = env = sys.modules[__name__]
__getattr__ = machine_info.from_parl

__all__ = [
    "A2C", "CQL", "DDPG", "DDQN", "DQN", "IMPALA", "MADDPG", "OAC", "PPO", "QMIX", "SAC", "TD3",
    "V_GYM_CHANGED", "V_NPRANDOM_CHANGED",
    "ActionMappingWrapper", "Agent", "Algorithm", "CSVLogger", "CompatWrapper", "LinearDecayScheduler",
    "Model", "MonitorEnv", "PiecewiseScheduler", "PolicyGradient", "ReplayMemory", "TimeStat",
    "VectorEnv", "WindowStat",
    "algorithms", "calc_discount_sum_rewards", "calc_gae", "connect", "get_gpu_count", "get_ob_rms",
    "get_wrapper_by_cls", "is_gpu_available", "is_gym_version_ge", "logger", "machine_info", "remote",
    "remote_class", "summary", "tensorboard", "visualdl", "wrap_deepmind", "wrap_rms",
]  # fmt: skip
