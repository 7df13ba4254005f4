"""PARL's algorithms on Paddle, and the utilities that its examples use, under PARL's names and calls.

It stands in for `parl` itself and for `parl.algorithms`, `parl.env`, `parl.utils` and their modules. Only
remote classes need PARL. Where it is installed, the other names of `parl.utils` are passed on.
"""

import contextlib
import importlib
import sys
from typing import Any

from parl_agents.backend import stock
from parl_agents.backend.tensors import gpu_count as get_gpu_count
from parl_agents.compat import algorithms, logger, remote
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
from parl_agents.compat.remote import connect, remote_class
from parl_agents.compat.utilities import (
    CSVLogger,
    ReplayMemory,
    TimeStat,
    WindowStat,
    calc_discount_sum_rewards,
    calc_gae,
    summary,
)
from parl_agents.compat.wrappers import (
    V_GYM_CHANGED,
    V_NPRANDOM_CHANGED,
    ActionMappingWrapper,
    CompatWrapper,
    MonitorEnv,
    VectorEnv,
    get_ob_rms,
    get_wrapper_by_cls,
    is_gym_version_ge,
    wrap_deepmind,
    wrap_rms,
)
from parl_agents.core.bases import Agent, Algorithm, Model
from parl_agents.schedules import LinearDecayScheduler, PiecewiseScheduler

stock.restore()
tensorboard = visualdl = summary
utils = env = machine_info = sys.modules[__name__]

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


def is_gpu_available() -> bool:
    """Tell whether Paddle can use a GPU."""
    return get_gpu_count() > 0


def __getattr__(name: str) -> Any:
    with contextlib.suppress(ImportError, AttributeError):
        if not name.startswith("__"):
            return getattr(importlib.import_module("parl.utils"), name)
    raise AttributeError(f"parl_agents.compat has no {name}, and no installed parl.utils has it either")
