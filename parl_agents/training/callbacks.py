"""What a user's callback is told after each update."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from parl_agents.data.rollout import Episode

if TYPE_CHECKING:
    from parl_agents.agents.interface import LearningAgent


@dataclass(frozen=True)
class Update:
    steps: int
    metrics: dict[str, Any]
    """The counters and this update's metrics. Numbers that a callback adds are logged with them."""
    episodes: list[Episode]
    """Those that ended in this update's rollouts, each with `score` and `length`."""
    agent: LearningAgent


Callback = Callable[[Update], Any]
"""Returning True stops the run."""
