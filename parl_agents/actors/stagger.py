"""Takes environments with long episodes of a fixed length out of lockstep.

In lockstep each rollout shows one phase of the episode. An on-policy learner then fits that phase and
forgets the others: its training return is that of a series of policies, none of which plays a whole
episode well.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from parl_agents.data.rollout import Episode

_LEAST_STEPS, _LEAST_ROLLOUTS = 500, 4
"""A shorter episode comes round again before it is forgotten."""


def next_waits(waits: np.ndarray, ended: Collection[Episode], rollout_steps: int) -> np.ndarray:
    """How many more steps each environment pauses, after a step in which these episodes ended.

    Once all end together, they begin their next episodes at even intervals. So no step is lost, and no
    episode is cut.
    """
    if len(ended) == len(waits):
        length = min(episode.length for episode in ended)
        if length >= max(_LEAST_STEPS, _LEAST_ROLLOUTS * rollout_steps):
            return np.arange(len(waits)) * length // len(waits)
    return np.maximum(waits - 1, 0)
