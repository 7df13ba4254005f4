"""The metrics of a gradient."""

from __future__ import annotations

from dataclasses import dataclass

import paddle
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents.algorithms import losses
from parl_agents.core.tensors import number
from parl_agents.models.distributions import Distribution


@dataclass(frozen=True)
class Report:
    """A loss and what it came from. Metrics are computed only when asked for."""

    loss: losses.Loss
    policy: Distribution
    values: Tensor
    targets: Tensor
    weights: Tensor
    log_ratio: Tensor | None

    @paddle.no_grad()
    def kl(self) -> float:
        """The estimated KL from the older policy of `log_ratio` to the present one."""
        assert self.log_ratio is not None
        return number((self.weights * losses.sampled_kl(self.log_ratio)).sum())

    @paddle.no_grad()
    def metrics(self) -> dict[str, float]:
        metrics = {name: number(value) for name, value in vars(self.loss).items()}
        valid = self.weights.numpy() > 0
        values, targets = self.values.numpy()[valid], self.targets.numpy()[valid]
        if targets.size and (variance := targets.var()) > 0:
            metrics["explained_variance"] = float(1 - (targets - values).var() / variance)
        if self.log_ratio is not None:
            metrics["kl"] = self.kl()
        parameters = nests.named_leaves(self.policy.parameters(), "")
        if scales := [
            scale.numpy()[valid].mean() for name, scale in parameters.items() if name.endswith("/scale")
        ]:
            metrics["mean_scale"] = float(sum(scales) / len(scales))
        return metrics
