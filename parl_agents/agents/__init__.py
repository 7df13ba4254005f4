"""Agents: NumPy in, NumPy out."""

from parl_agents.agents.atari import AtariAgent
from parl_agents.agents.policy import PolicyAgent

__all__ = ["AtariAgent", "PolicyAgent"]
