"""The path by which `parl_agents.Model` is loaded."""

from parl_agents.core.bases import Model

__all__ = ["Model"]
