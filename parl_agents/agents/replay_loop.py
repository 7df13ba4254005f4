"""Rollouts go into a buffer, and an algorithm takes the gradient steps that are then due."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from parl_agents.algorithms.metrics import LossOutput, means
from parl_agents.algorithms.off_policy import OffPolicy
from parl_agents.backend.tensors import to_tensor
from parl_agents.data.n_step import Scaler
from parl_agents.data.replay_buffer import ReplayBuffer
from parl_agents.data.rollout import Rollout
from parl_agents.errors import InputError


class ReplayLoop(NamedTuple):
    alg: OffPolicy[Any]
    buffer: ReplayBuffer
    preprocessed: Callable[[Any], Any]
    """From a batch as the buffer has it to one for the model."""
    scaled: Scaler
    members: int = 1
    """So many of the buffer's steps are one of the environment."""

    def learn_from(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        buffer, before = self.buffer, self.buffer.steps // self.members
        for rollout in rollouts:
            buffer.add(rollout)
        self.alg.steps += (now := buffer.steps // self.members) - before
        outputs: list[LossOutput] = []
        for rows, batch in self._minibatches(self._updates_due(now) - self._updates_due(before)):
            outputs += (new := train_on(self.alg, batch))
            if self.alg.settings.prioritized:
                buffer.set_errors(rows, self._td_error(new))
        return means(outputs) | {"gradient_updates": self.alg.updates}

    def _updates_due(self, steps: int) -> int:
        """It goes by steps alone, so the actors' speed cannot move it."""
        s = self.alg.settings
        return math.floor(s.updates_per_step * max(0, steps - s.learning_starts) + 1e-6)

    def _td_error(self, outputs: Sequence[LossOutput]) -> np.ndarray:
        errors = next((one.td_error for one in outputs if one.td_error is not None), None)
        if errors is None or errors.size != self.alg.settings.minibatch_size:
            raise InputError(
                "prioritized=true needs a loss whose LossOutput has a td_error for each transition."
            )
        return errors.ravel()

    def _minibatches(self, count: int) -> Iterator[tuple[np.ndarray, Any]]:
        size, most = self.alg.settings.minibatch_size, self.buffer.most_at_once
        for done in range(0, count, most):
            rows, drawn = self.buffer.sample(self.alg.progress, self.scaled, min(most, count - done))
            drawn = self.preprocessed(drawn)
            if len(rows) == size:
                yield rows, drawn
                continue
            for part in (slice(start, start + size) for start in range(0, len(rows), size)):
                yield rows[part], drawn.map(operator.itemgetter(part))


def train_on(alg: OffPolicy[Any], batch: Any) -> Sequence[LossOutput]:
    """One `train_step` on a batch of arrays, within `alg.updating()`."""
    alg.engine.snapshot()
    return alg.update(batch.map(to_tensor))
