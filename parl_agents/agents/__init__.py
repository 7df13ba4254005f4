"""Agents: NumPy in, NumPy out."""

from parl_agents.agents.atari import AtariAgent
from parl_agents.agents.policy import PolicyAgent
from parl_agents.agents.replay import ReplayAgent
from parl_agents.agents.team import TeamAgent
from parl_agents.data.goals import Goals

__all__ = ["AtariAgent", "Goals", "PolicyAgent", "ReplayAgent", "TeamAgent"]
