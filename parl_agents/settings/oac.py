"""The settings of optimistic actor-critic."""

from __future__ import annotations

from parl_agents.settings.base import NonNegative
from parl_agents.settings.continuous import SACSettings


class OACSettings(SACSettings):
    """OAC"""

    beta: NonNegative = 4.66
    """β_UB: the upper bound on Q is the critics' mean plus this many times half their difference."""
    delta: NonNegative = 23.53
    """δ: the KL divergence of the exploring policy from the learned one. 0 is SAC."""
