"""Distributions over actions. They are in the environment's units, and an action's own axis is the last."""

from __future__ import annotations

import abc
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.errors import InputError
from parl_agents.models import noise
from parl_agents.models.layers import merge_time, split_time

__all__ = [
    "Bernoulli",
    "Beta",
    "Categorical",
    "Deterministic",
    "Distribution",
    "Gaussian",
    "MultiCategorical",
    "Nested",
    "SquashedGaussian",
]

_MANY_LOGITS = 32
"""Above this many logits `logsumexp` is used, as Paddle's `log_softmax` takes quadratic time."""
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_EDGE = 1e-6
"""An action is kept this far inside its bounds, where float32 still gives it a finite density."""


class Distribution(abc.ABC):
    """A batch of distributions. `log_prob`, `entropy` and `kl` give one number for each."""

    options = 0
    """The width of an action mask: the number of values of all discrete actions together."""

    @abc.abstractmethod
    def sample(self) -> Nest:
        """Draw an action, which carries no gradient."""

    @abc.abstractmethod
    def log_prob(self, action: Nest) -> Tensor:
        """Return the log of the probability or density of `action`."""

    @abc.abstractmethod
    def entropy(self) -> Tensor:
        """Return the entropy, in nats."""

    @abc.abstractmethod
    def parameters(self) -> Nest:
        """Return the tensors that define the distribution, by name."""

    def mode(self) -> Nest:
        """Return the greedy action."""
        raise InputError(
            f"{type(self).__name__} has no mode, so it cannot act greedily. Define mode(), or sample."
        )

    def kl(self, other: Any) -> Tensor:
        """Return KL(self ‖ other), for another distribution of the same kind."""
        raise NotImplementedError

    def masked(self, mask: Tensor) -> Distribution:
        """Return this distribution without the actions for which `mask` [..., options] is false."""
        raise InputError(f"An action mask does not apply to a {type(self).__name__} distribution.")


class Nested(Distribution):
    """A dict or tuple of independent distributions, as one. Actions are nested like it."""

    def __init__(self, parts: Nest) -> None:
        self._parts = parts
        self.options = sum(part.options for part in nests.leaves(parts))

    def _each(self, method: str, *arguments: Nest) -> Nest:
        return nests.map_leaves(lambda part, *own: getattr(part, method)(*own), self._parts, *arguments)

    def _total(self, method: str, *arguments: Nest) -> Tensor:
        return functools.reduce(operator.add, nests.leaves(self._each(method, *arguments)))

    def sample(self) -> Nest:
        return self._each("sample")

    def mode(self) -> Nest:
        return self._each("mode")

    def log_prob(self, action: Nest) -> Tensor:
        return self._total("log_prob", action)

    def entropy(self) -> Tensor:
        return self._total("entropy")

    def kl(self, other: Nested) -> Tensor:
        return self._total("kl", other._parts)

    def parameters(self) -> Nest:
        return self._each("parameters")

    def masked(self, mask: Tensor) -> Nested:
        leaves = nests.leaves(self._parts)
        masks = iter(mask.split([leaf.options for leaf in leaves if leaf.options], -1))
        leaves = [leaf.masked(next(masks)) if leaf.options else leaf for leaf in leaves]
        return Nested(nests.refill(self._parts, leaves))


def masked(distribution: Distribution, mask: Tensor | None) -> Distribution:
    """Apply an action mask, if there is one."""
    return distribution if mask is None else distribution.masked(mask)


def combine(parts: Nest) -> Distribution:
    """Make one distribution of a nest of them. A single one is returned as it is."""
    return parts if isinstance(parts, Distribution) else Nested(parts)


class OverTime(Distribution):
    """Presents a distribution over a `flat` batch [T * B] as one over `batch`, which is [T, B]."""

    def __init__(self, flat: Distribution, batch: list[int]) -> None:
        self.flat, self._batch, self.options = flat, batch, flat.options

    def sample(self) -> Nest:
        return split_time(self.flat.sample(), self._batch)

    def mode(self) -> Nest:
        return split_time(self.flat.mode(), self._batch)

    def log_prob(self, action: Nest) -> Tensor:
        return split_time(self.flat.log_prob(merge_time(action)), self._batch)

    def entropy(self) -> Tensor:
        return split_time(self.flat.entropy(), self._batch)

    def kl(self, other: Distribution) -> Tensor:
        return split_time(self.flat.kl(other.flat if isinstance(other, OverTime) else other), self._batch)

    def parameters(self) -> Nest:
        return split_time(self.flat.parameters(), self._batch)

    def masked(self, mask: Tensor) -> Distribution:
        return OverTime(self.flat.masked(merge_time(mask)), self._batch)


class Categorical(Distribution):
    """A distribution over one discrete action, which is int64 and has no axis of its own.

    Paddle's own `Categorical` is not used, because it reads logits as weights.
    """

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        self.options = logits.shape[-1]

    @functools.cached_property
    def _log_probs(self) -> Tensor:
        if self.options > _MANY_LOGITS:
            return self.logits - self.logits.logsumexp(-1, keepdim=True)
        return F.log_softmax(self.logits)

    def probs(self) -> Tensor:
        """Return the probability of each action."""
        return self._log_probs.exp()

    def sample(self) -> Tensor:
        # The Gumbel-max trick. The noise is kept finite, so that it never lifts a masked action.
        uniform = noise.uniform(self.logits.shape, 1e-20, 1 - 2e-7)
        return (self.logits.detach() - (-uniform.log()).log()).argmax(-1)

    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return (self._log_probs * F.one_hot(action, self.options)).sum(-1)

    def entropy(self) -> Tensor:
        return -(self.probs() * self._log_probs).sum(-1)

    def kl(self, other: Categorical) -> Tensor:
        return (self.probs() * (self._log_probs - other._log_probs)).sum(-1)

    def parameters(self) -> Nest:
        return {"logits": self.logits}

    def masked(self, mask: Tensor) -> Categorical:
        return Categorical(_mask_logits(self.logits, mask))


class MultiCategorical(Distribution):
    """Independent discrete actions with `sizes` values each, whose logits stand side by side."""

    def __init__(self, logits: Tensor, sizes: Sequence[int]) -> None:
        self.logits, self._sizes = logits, [int(size) for size in sizes]
        self.options = logits.shape[-1]
        self._actions = Nested(tuple(map(Categorical, logits.split(self._sizes, -1))))

    def sample(self) -> Tensor:
        return paddle.stack(self._actions.sample(), -1)

    def mode(self) -> Tensor:
        return paddle.stack(self._actions.mode(), -1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self._actions.log_prob(action.unbind(-1))

    def entropy(self) -> Tensor:
        return self._actions.entropy()

    def kl(self, other: MultiCategorical) -> Tensor:
        return self._actions.kl(other._actions)

    def parameters(self) -> Nest:
        return {"logits": self.logits}

    def masked(self, mask: Tensor) -> MultiCategorical:
        return MultiCategorical(_mask_logits(self.logits, mask), self._sizes)


class Bernoulli(Distribution):
    """Independent binary actions, each 0.0 or 1.0."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits

    def sample(self) -> Tensor:
        uniform = noise.uniform(self.logits.shape, 0.0, 1.0)
        return (uniform < F.sigmoid(self.logits.detach())).astype("float32")

    def mode(self) -> Tensor:
        return (self.logits > 0).astype("float32")

    def log_prob(self, action: Tensor) -> Tensor:
        return (action * self.logits - F.softplus(self.logits)).sum(-1)

    def entropy(self) -> Tensor:
        return -self.log_prob(F.sigmoid(self.logits))  # log_prob is linear in the action.

    def kl(self, other: Bernoulli) -> Tensor:
        return -self.entropy() - other.log_prob(F.sigmoid(self.logits))

    def parameters(self) -> Nest:
        return {"logits": self.logits}


def _mask_logits(logits: Tensor, mask: Tensor) -> Tensor:
    # The floor is finite: with -inf, entropy and its gradient would be 0 * inf.
    return paddle.where(mask, logits, paddle.full_like(logits, -1e9))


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
        log_slopes = self._log_slope(self._base.loc + self._base.scale * nodes)
        return self._base.entropy() + (weights * log_slopes).sum(0)

    def kl(self, other: SquashedGaussian) -> Tensor:
        return self._base.kl(other._base)

    def parameters(self) -> Nest:
        return self._base.parameters()


def squash(x: Tensor, clips: bool = False) -> Tensor:
    """Bring `x` between -1 and 1, by tanh or by clipping."""
    return x.clip(-1.0, 1.0) if clips else x.tanh()


def squashed_sample(loc: Tensor, log_scale: Tensor, clips: bool = False) -> tuple[Tensor, Tensor]:
    """Draw from a `SquashedGaussian` on [-1, 1], with a gradient. Return the action and its log density.

    With the noise at hand, that takes a third of the operations of `log_prob`. If it `clips`, the action is
    the Gaussian's sample within the bounds. That has no density, so the one of its tanh stands in, whose
    entropy draws a mean back from beyond a bound.
    """
    epsilon = noise.normal(loc.shape)
    sample = loc + log_scale.exp() * epsilon
    action = sample.tanh()
    log_slope = (1 + _EDGE - action.square()).log()
    log_density = (-0.5 * epsilon.square() - _HALF_LOG_TWO_PI - log_scale - log_slope).sum(-1)
    return squash(sample, clips) if clips else action, log_density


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
        """Return E[log x] and E[log(1 - x)], in which the log density is linear."""
        total = (self.alpha + self.beta).digamma()
        return self.alpha.digamma() - total, self.beta.digamma() - total

    def sample(self) -> Tensor:
        x, y = paddle.standard_gamma(self.alpha.detach()), paddle.standard_gamma(self.beta.detach())
        return self._stretch(x / (x + y))

    def mode(self) -> Tensor:
        """Return the peak, or the middle if the density is flat or rises to both ends."""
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
    """A point mass at `loc`, whose first `batch_axes` axes are the batch (by default, all but the last)."""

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
