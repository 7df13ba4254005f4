"""The metrics of a gradient."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents.algorithms import losses
from parl_agents.backend.tensors import number
from parl_agents.errors import TrainingError


@dataclass(frozen=True)
class Report:
    """A loss and what it came from. Metrics are computed only when asked for."""

    loss: losses.Loss
    values: Tensor
    targets: Tensor
    log_ratio: Tensor | None

    def checked(self) -> Report:
        """Itself, unless the loss is not finite."""
        if math.isfinite(number(self.loss.total_loss)):
            return self
        terms = [name for name, value in self._terms().items() if not math.isfinite(value)]
        raise TrainingError(f"The loss is not finite, in {', '.join(terms)}. It did not reach the weights.")

    @paddle.no_grad()
    def _terms(self) -> dict[str, float]:
        own = {name: getattr(self.loss, name) for name in ("total_loss", "pi_loss", "vf_loss", "entropy")}
        auxiliary = {f"{name}_loss": loss for name, loss in self.loss.auxiliary.items()}
        return {name: number(term) for name, term in (auxiliary | own).items()}

    @paddle.no_grad()
    def kl(self) -> float:
        """The estimated KL from the older policy of `log_ratio` to the present one."""
        assert self.log_ratio is not None
        return number((self.loss.weights * losses.sampled_kl(self.log_ratio)).sum())

    @paddle.no_grad()
    def metrics(self) -> dict[str, float]:
        metrics = self._terms()
        valid = np.asarray(self.loss.weights) > 0
        values, targets = self.values.numpy()[valid], self.targets.numpy()[valid]
        if targets.size and (variance := targets.var()) > 0:
            metrics["explained_variance"] = float(1 - (targets - values).var() / variance)
        if self.log_ratio is not None:
            metrics["kl"] = self.kl()
        parameters = nests.named_leaves(self.loss.policy.parameters(), "")
        if scales := [
            scale.numpy()[valid].mean() for name, scale in parameters.items() if name.endswith("/scale")
        ]:
            metrics["mean_scale"] = float(sum(scales) / len(scales))
        return metrics
