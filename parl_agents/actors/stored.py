"""A dataset in the place of actors."""

from __future__ import annotations

from typing import Any

import numpy as np

from parl_agents.actors.base import Actors
from parl_agents.data.dataset import Dataset, Minibatches
from parl_agents.errors import InputError
from parl_agents.settings.groups import RunSettings

_UPDATES_IN_A_ROUND = 50


class StoredActors(Actors):
    """Each step is one minibatch. Its rows depend on the seed and the step alone, so a resume is exact."""

    takes_weights = False

    def __init__(self, dataset: Dataset, run: RunSettings, minibatch_size: int, steps: int) -> None:
        super().__init__()
        self._dataset, self._run, self._size, self._steps = dataset, run, minibatch_size, steps

    def next(self) -> Minibatches:
        """Up to the end of a round, to the next evaluation, or to the end of the run."""
        run, (number, done) = self._run, divmod(self._steps, _UPDATES_IN_A_ROUND)
        every = run.eval_every or run.steps
        count = min(_UPDATES_IN_A_ROUND - done, every - self._steps % every, run.steps - self._steps)
        rows = self._dataset.draw(np.random.default_rng([run.seed, number]), _UPDATES_IN_A_ROUND * self._size)
        self._steps += count
        return Minibatches(count, [], dataset=self._dataset, rows=rows.reshape(-1, self._size)[done:][:count])

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        raise InputError(f"A run on a dataset has no training environments on which to call {name}.")

    def restore(self, snapshot: Any) -> bool:
        return True

    def close(self) -> None:
        """It holds no process and no file."""
