"""Data-parallel learning: each member computes what one learner would on the steps of all."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from paddle import Tensor

from parl_agents.algorithms.metrics import LossOutput, means
from parl_agents.backend.gloo import Group
from parl_agents.backend.tensors import to_tensor


class Peers:
    """All members have to make the same calls, in the same order."""

    group: Group | None = None
    """None while this member is the only one."""

    def all_reduce(self, array: np.ndarray, operation: str = "SUM") -> np.ndarray:
        return self.group.all_reduce(array, operation) if self.group else array

    def average(self, output: LossOutput, gradient: Tensor, batch: Any) -> tuple[LossOutput, Tensor]:
        """g = Σ nᵢ gᵢ / Σ nᵢ, where member i has nᵢ valid steps.

        The metrics are averaged with it, so all members agree on when to stop early.
        """
        valid = [batch.valid.numpy()] if hasattr(batch, "valid") else []
        own, names = means([LossOutput(output.loss, output.metrics)], valid), sorted(output.metrics)
        parts = [gradient.numpy(), [own.get(name, 0.0) for name in names], [1.0]]
        total = np.concatenate(parts, dtype=np.float32)
        total *= int(valid[0].sum()) if valid else 1
        total = self.all_reduce(total)
        total /= max(total[-1], 1.0)
        size = len(parts[0])
        return output._replace(metrics=dict(zip(names, total[size:-1], strict=True))), to_tensor(total[:size])

    def standardize(self, x: Tensor, valid: Tensor, spread: float) -> Tensor:
        """As `losses.standardize`, by the mean and the standard deviation over all members' valid steps."""
        own = x.numpy()[valid.numpy()].astype(np.float64)
        count, total, squares = self.all_reduce(np.array([own.size, own.sum(), np.square(own).sum()]))
        mean = float(total / max(count, 1))
        found = math.sqrt(max(squares / max(count, 1) - mean**2, 0))
        return (x - mean) / (spread if spread > 0 else found if found > 1e-8 + 1e-5 * abs(mean) else 1.0)
