"""TEMP: `draw_attention` is in `plot`."""

from parl_agents.tools.plot import draw_attention

__all__ = ["draw_attention"]
