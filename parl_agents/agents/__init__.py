"""Agents: NumPy in, NumPy out."""

from parl_agents.agents.atari import AtariAgent
from parl_agents.agents.policy import PolicyAgent
from parl_agents.agents.team import TeamAgent

AnyAgent = PolicyAgent | TeamAgent

__all__ = ["AtariAgent", "PolicyAgent", "TeamAgent"]
