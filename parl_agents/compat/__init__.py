"""PARL's algorithms on Paddle, and the utilities that its examples use, under PARL's names and calls.

It stands in for `parl` itself and for `parl.algorithms`, `parl.env` and `parl.utils`. It does not need PARL.
"""

from parl_agents.compat import algorithms, logger, summary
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
from parl_agents.compat.remote import connect, remote_class
from parl_agents.compat.replay_memory import ReplayMemory
from parl_agents.compat.wrappers import (
    ActionMappingWrapper,
    CompatWrapper,
    VectorEnv,
    is_gym_version_ge,
    wrap_rms,
)
from parl_agents.core.agent import Agent
from parl_agents.core.algorithm import Algorithm
from parl_agents.core.model import Model
from parl_agents.schedules import LinearDecayScheduler, PiecewiseScheduler

__all__ = [
    "A2C", "CQL", "DDPG", "DDQN", "DQN", "IMPALA", "MADDPG", "OAC", "PPO", "QMIX", "SAC", "TD3",
    "ActionMappingWrapper", "Agent", "Algorithm", "CompatWrapper", "LinearDecayScheduler", "Model",
    "MonitorEnv", "PiecewiseScheduler", "PolicyGradient", "ReplayMemory", "VectorEnv",
    "algorithms", "connect", "get_wrapper_by_cls", "is_gym_version_ge", "logger", "remote_class", "summary",
    "wrap_deepmind", "wrap_rms",
]  # fmt: skip
