"""The path by which `parl_agents.Agent` is loaded."""

from parl_agents.core.bases import Agent

__all__ = ["Agent"]
