"""Agents: NumPy in, NumPy out."""

from parl_agents.agents.acting import ActingAgent
from parl_agents.agents.atari import AtariAgent
from parl_agents.agents.bonuses import Bonus
from parl_agents.agents.offline import OfflineAgent
from parl_agents.agents.on_policy import PolicyAgent
from parl_agents.agents.replay import ReplayAgent
from parl_agents.agents.team import TeamAgent
from parl_agents.data.hindsight import Goals

__all__ = [
    "ActingAgent",
    "AtariAgent",
    "Bonus",
    "Goals",
    "OfflineAgent",
    "PolicyAgent",
    "ReplayAgent",
    "TeamAgent",
]
