"""The classes of `parl.algorithms`. Their formulas are those of `parl_agents.algorithms`."""

from parl_agents.algorithms import A2C, IMPALA
from parl_agents.compat.algorithms.multi_agent import MADDPG, QMIX
from parl_agents.compat.algorithms.single_agent import (
    CQL,
    DDPG,
    DDQN,
    DQN,
    OAC,
    PPO,
    SAC,
    TD3,
    PolicyGradient,
)

__all__ = [
    "A2C", "CQL", "DDPG", "DDQN", "DQN", "IMPALA", "MADDPG", "OAC", "PPO", "QMIX", "SAC", "TD3",
    "PolicyGradient",
]  # fmt: skip
