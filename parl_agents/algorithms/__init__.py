"""The algorithms, and the bases for your own. The keywords of their constructors are settings."""

from parl_agents.algorithms import losses, returns
from parl_agents.algorithms.a2c import A2C
from parl_agents.algorithms.a3c import A3C
from parl_agents.algorithms.bc import BC
from parl_agents.algorithms.cql import CQL
from parl_agents.algorithms.dqn import DQN
from parl_agents.algorithms.es import ES
from parl_agents.algorithms.impala import IMPALA
from parl_agents.algorithms.iql import IQL
from parl_agents.algorithms.learner import Learner, LossOutput
from parl_agents.algorithms.maddpg import MADDPG
from parl_agents.algorithms.oac import OAC
from parl_agents.algorithms.off_policy import Joint, OffPolicy
from parl_agents.algorithms.offline import Offline
from parl_agents.algorithms.on_policy import OnPolicy
from parl_agents.algorithms.ppo import PPO
from parl_agents.algorithms.qmix import QMIX
from parl_agents.algorithms.reinforce import REINFORCE
from parl_agents.algorithms.sac import SAC
from parl_agents.algorithms.td3 import TD3

__all__ = [
    "A2C",
    "A3C",
    "BC",
    "CQL",
    "DQN",
    "ES",
    "IMPALA",
    "IQL",
    "MADDPG",
    "OAC",
    "PPO",
    "QMIX",
    "REINFORCE",
    "SAC",
    "TD3",
    "Joint",
    "Learner",
    "LossOutput",
    "OffPolicy",
    "Offline",
    "OnPolicy",
    "losses",
    "returns",
]
