"""What goes into one step of acting, and what comes out."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from parl_agents._nests import Nest


class Step(NamedTuple):
    """What `act` gives for a batch. With several agents, each field is a dict by agent."""

    action: Nest
    """Ready for `env.step`."""
    state: Nest
    """The memory to pass to the next call."""
    info: dict[str, Nest]
    """What the model shows. Unless greedy, also `value`, `dist_params`, `sampled_action`, `log_prob`."""


class PolicyInput(NamedTuple):
    """One agent's checked inputs, for a batch."""

    obs: Nest
    first: np.ndarray
    state: Nest
    action_mask: np.ndarray | None
    present: np.ndarray | None = None
    """None if it is in every row."""


class ActionOutput(NamedTuple):
    action: Nest
    """Ready for `env.step`."""
    sampled: Nest
    """Flat, counted from zero, and not clipped."""
    state: Nest
    info: dict[str, Nest]

    def as_step(self, greedy: bool) -> Step:
        return Step(
            self.action, self.state, self.info if greedy else self.info | {"sampled_action": self.sampled}
        )
