"""The path by which `parl_agents.Algorithm` is loaded."""

from parl_agents.core.bases import Algorithm

__all__ = ["Algorithm"]
