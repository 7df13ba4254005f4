"""Numbers as they are printed."""

from __future__ import annotations


def score(value: float) -> str:
    """Two decimals, or two significant digits if those would be lost."""
    return f"{value:.2g}" if 0 < abs(value) < 0.1 else f"{value:.2f}"
