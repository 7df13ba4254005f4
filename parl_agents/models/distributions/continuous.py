"""Distributions over vectors."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from parl_agents._nests import Nest
from parl_agents.backend import recording
from parl_agents.models.distributions import noise
from parl_agents.models.distributions.base import Distribution

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_EDGE = 1e-6
"""How far inside its bounds float32 still gives an action a finite density."""


class Gaussian(Distribution):
    """A diagonal Gaussian. `scale` has the shape of `loc`, or only its last axis."""

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        self.loc = loc
        self.scale = scale if scale.shape[-1:] == loc.shape[-1:] else scale.expand(loc.shape)

    @functools.cached_property
    def _log_normalizer(self) -> Tensor:
        return self.scale.log().sum(-1) + self.loc.shape[-1] * _HALF_LOG_TWO_PI

    def sample(self) -> Tensor:
        return (self.loc + self.scale * noise.normal(self.loc.shape)).detach()

    def mode(self) -> Tensor:
        return self.loc

    def log_prob(self, action: Tensor) -> Tensor:
        return -0.5 * ((action - self.loc) / self.scale).square().sum(-1) - self._log_normalizer

    def entropy(self) -> Tensor:
        return (self._log_normalizer + 0.5 * self.loc.shape[-1]).expand(self.loc.shape[:-1])

    def kl(self, other: Gaussian) -> Tensor:
        spread = 0.5 * (self.scale / other.scale).square().sum(-1)
        return spread - other.log_prob(self.loc) - self.entropy()

    def parameters(self) -> Nest:
        return {"loc": self.loc, "scale": self.scale.expand(self.loc.shape)}


class _Bounded(Distribution):
    """A distribution on the unit interval, stretched to [low, high]."""

    def __init__(self, low: Any, high: Any) -> None:
        low, high = (x if paddle.is_tensor(x) else paddle.to_tensor(x, "float32") for x in (low, high))
        self._low, self._width = low, high - low

    def _stretch(self, unit: Tensor) -> Tensor:
        return self._low + self._width * unit

    def _to_unit(self, action: Tensor) -> Tensor:
        return ((action - self._low) / self._width).clip(_EDGE, 1 - _EDGE)


class SquashedGaussian(_Bounded):
    """The tanh of a diagonal Gaussian, stretched to [low, high]. Its greedy action is that of `loc`."""

    _NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(32)

    def __init__(self, loc: Tensor, scale: Tensor, low: Any = -1.0, high: Any = 1.0) -> None:
        super().__init__(low, high)
        self._base = Gaussian(loc, scale)

    def _squash(self, x: Tensor) -> Tensor:
        return self._stretch(F.sigmoid(2 * x))  # (tanh(x) + 1) / 2

    def _log_slope(self, x: Tensor) -> Tensor:
        return ((2 * self._width).log() - F.softplus(2 * x) - F.softplus(-2 * x)).sum(-1)

    def sample(self) -> Tensor:
        return self._squash(self._base.sample())

    def mode(self) -> Tensor:
        return self._squash(self._base.loc)

    def log_prob(self, action: Tensor) -> Tensor:
        x = 0.5 * paddle.logit(self._to_unit(action))
        return self._base.log_prob(x) - self._log_slope(x)

    def entropy(self) -> Tensor:
        """There is no closed form: the mean log slope comes from Gauss-Hermite quadrature."""
        shape = [-1] + [1] * self._base.loc.ndim
        nodes = paddle.to_tensor(self._NODES.reshape(shape), "float32")
        weights = paddle.to_tensor((self._WEIGHTS / self._WEIGHTS.sum()).reshape(shape[:-1]), "float32")
        return self._base.entropy() + (
            weights * self._log_slope(self._base.loc + self._base.scale * nodes)
        ).sum(0)

    def kl(self, other: SquashedGaussian) -> Tensor:
        return self._base.kl(other._base)

    def parameters(self) -> Nest:
        return self._base.parameters()


def squashed_sample(loc: Tensor, log_scale: Tensor) -> tuple[Tensor, Tensor]:
    """A sample of a `SquashedGaussian` on [-1, 1] that carries a gradient, and its log density.

    With the noise at hand, that takes a third of the operations of `log_prob`.
    """
    epsilon = noise.normal(loc.shape, recording.randn)
    action = (loc + log_scale.exp() * epsilon).tanh()
    log_slope = (1 + _EDGE - action.square()).log()
    return action, (-0.5 * epsilon.square() - _HALF_LOG_TWO_PI - log_scale - log_slope).sum(-1)


class Beta(_Bounded):
    """Independent Betas, stretched to [low, high]."""

    def __init__(self, alpha: Tensor, beta: Tensor, low: Any = 0.0, high: Any = 1.0) -> None:
        super().__init__(low, high)
        self.alpha, self.beta = alpha, beta

    def _log_density(self, log_x: Tensor, log_rest: Tensor) -> Tensor:
        a, b = self.alpha, self.beta
        log_normalizer = a.lgamma() + b.lgamma() - (a + b).lgamma() + self._width.log()
        return ((a - 1) * log_x + (b - 1) * log_rest - log_normalizer).sum(-1)

    def _mean_logs(self) -> tuple[Tensor, Tensor]:
        """E[log x] and E[log(1 - x)], in which the log density is linear."""
        total = (self.alpha + self.beta).digamma()
        return self.alpha.digamma() - total, self.beta.digamma() - total

    def sample(self) -> Tensor:
        x, y = paddle.standard_gamma(self.alpha.detach()), paddle.standard_gamma(self.beta.detach())
        return self._stretch(x / (x + y))

    def mode(self) -> Tensor:
        """The peak; the middle if the density is flat or rises to both ends."""
        a, b = F.relu(self.alpha - 1) + 1e-12, F.relu(self.beta - 1) + 1e-12
        return self._stretch(a / (a + b))

    def log_prob(self, action: Tensor) -> Tensor:
        unit = self._to_unit(action)
        return self._log_density(unit.log(), (-unit).log1p())

    def entropy(self) -> Tensor:
        return -self._log_density(*self._mean_logs())

    def kl(self, other: Beta) -> Tensor:
        return -self.entropy() - other._log_density(*self._mean_logs())

    def parameters(self) -> Nest:
        return {"alpha": self.alpha, "beta": self.beta}


class Deterministic(Distribution):
    """Always `loc`, whose first `batch_axes` axes are the batch (by default, all but the last)."""

    def __init__(self, loc: Tensor, batch_axes: int | None = None) -> None:
        self.loc = loc
        self._batch = list(loc.shape)[: -1 if batch_axes is None else batch_axes]

    def sample(self) -> Tensor:
        return self.loc.detach()

    def mode(self) -> Tensor:
        return self.loc

    def log_prob(self, action: Tensor) -> Tensor:
        close = paddle.isclose(action.astype("float32"), self.sample().astype("float32"), atol=1e-5)
        return close.reshape([*self._batch, -1]).all(-1).astype("float32").log()

    def entropy(self) -> Tensor:
        return paddle.zeros(self._batch)

    def kl(self, other: Deterministic) -> Tensor:
        return -other.log_prob(self.loc)

    def parameters(self) -> Nest:
        return {"loc": self.loc}
