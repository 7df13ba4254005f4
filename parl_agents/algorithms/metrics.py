"""What a loss gives, and the metrics of an update."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.errors import InputError, TrainingError

_COUNTERS = ("steps", "seconds", "episodes", "updates", "mean_return")


class LossOutput(NamedTuple):
    """Tensors as a loss gives them, and arrays once its gradient has been taken."""

    loss: Any
    """The scalar to minimise."""
    metrics: dict[str, Any] = {}  # noqa: RUF012 (never changed)
    """Each a scalar, or one number for each step. An update reports their means."""
    td_error: Any = None
    """For each step, its value less its target. Prioritised replay goes by it."""
    targets: Any = None
    """The value targets. With `td_error`, they give the explained variance."""

    @staticmethod
    def of(given: Any) -> LossOutput:
        """A loss may also give its scalar alone, or with its metrics."""
        output = LossOutput(*given) if isinstance(given, tuple) else LossOutput(given)
        if not paddle.is_tensor(output.loss) or math.prod(output.loss.shape) != 1:
            found = list(output.loss.shape) if paddle.is_tensor(output.loss) else repr(output.loss)
            raise InputError(
                f"A loss must be a scalar tensor, or a LossOutput that begins with one, not {found}."
            )
        if taken := output.metrics.keys() & _COUNTERS:
            raise InputError(f"A loss has a metric {taken.pop()}, which is one of the run's own. Rename it.")
        if output.loss.stop_gradient:
            raise InputError("The loss depends on none of the parameters that its optimiser moves.")
        return output

    def checked(self) -> LossOutput:
        if math.isfinite(self.loss.item()):
            return self
        terms = [name for name, value in self.metrics.items() if not np.isfinite(value).all()]
        raise TrainingError(
            f"The loss is not finite, in {', '.join(terms) or 'its total'}. It did not reach the weights."
        )


def means(outputs: Sequence[LossOutput], valid: Sequence[np.ndarray] = ()) -> dict[str, float]:
    """Over all gradients of an update. `valid` has, for each, the steps that count."""
    mask = np.concatenate(valid, axis=None) if valid else None

    def joined(parts: list[Any]) -> np.ndarray:
        numbers = np.concatenate(parts, axis=None)
        return (
            numbers[mask]
            if mask is not None and np.shape(parts[0]) == valid[0].shape and len(numbers) == len(mask)
            else numbers
        )

    by_name: dict[str, list[Any]] = {}
    for output in outputs:
        for name, value in output.metrics.items():
            by_name.setdefault(name, []).append(value)
    metrics = {name: float(one.mean()) for name, parts in by_name.items() if (one := joined(parts)).size}
    if critics := [one for one in outputs if one.targets is not None and one.td_error is not None]:
        errors, targets = joined([one.td_error for one in critics]), joined([one.targets for one in critics])
        if targets.size and (variance := targets.var(dtype=float)) > 0:
            metrics["explained_variance"] = float(1 - errors.var(dtype=float) / variance)
    return metrics


def mean_scale(dist_params: Nest, valid: Any) -> dict[str, float]:
    """The mean standard deviation of a policy's Gaussians, if it has any."""
    parameters = nests.named_leaves(dist_params, "")
    scales = [
        np.asarray(one)[np.asarray(valid)] for name, one in parameters.items() if name.endswith("/scale")
    ]
    return {"mean_scale": float(np.mean([one.mean() for one in scales]))} if scales and scales[0].size else {}
