"""Data-parallel learning: each worker computes what one learner would on the steps of all."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from paddle import Tensor

from parl_agents.algorithms.metrics import LossOutput, means
from parl_agents.backend.mesh import Mesh
from parl_agents.backend.tensors import writable


class Peers:
    """All workers have to make the same calls, in the same order."""

    mesh: Mesh
    """The connections of the group that this worker is in now."""

    def average(self, output: LossOutput, gradient: Tensor, batch: Any) -> tuple[LossOutput, Tensor]:
        """g = Σ nᵢ gᵢ / Σ nᵢ, where worker i has nᵢ valid steps.

        The metrics are averaged with it, so all workers agree on when to stop early.
        """
        valid = [batch.valid.numpy()] if hasattr(batch, "valid") else []
        own, names = means([LossOutput(output.loss, output.metrics)], valid), sorted(output.metrics)
        count = int(valid[0].sum()) if valid else 1
        rows = self.mesh.all_gather(np.array([count, *(own.get(name, 0.0) for name in names)], np.float64))
        shares = rows[:, 0] / max(rows[:, 0].sum(), 1)
        self.mesh.all_reduce(writable(gradient.detach().scale_(float(shares[self.mesh.rank]))))
        metrics = (shares[:, None] * rows[:, 1:]).sum(0)
        return output._replace(metrics=dict(zip(names, metrics, strict=True))), gradient

    def standardize(self, x: Tensor, valid: Tensor, spread: float) -> Tensor:
        """As `losses.standardize`, by the mean and the standard deviation over all workers' valid steps."""
        own = x.numpy()[valid.numpy()].astype(np.float64)
        sums = np.array([own.size, own.sum(), np.square(own).sum()])
        count, total, squares = self.mesh.all_gather(sums).sum(0)
        mean = float(total / max(count, 1))
        found = math.sqrt(max(squares / max(count, 1) - mean**2, 0))
        return (x - mean) / (spread if spread > 0 else found if found > 1e-8 + 1e-5 * abs(mean) else 1.0)
