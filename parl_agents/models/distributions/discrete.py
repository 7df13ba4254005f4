"""Distributions over choices and switches. Paddle's own Categorical takes logits for weights."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from parl_agents._nests import Nest
from parl_agents.models.distributions import noise
from parl_agents.models.distributions.base import Distribution, Nested

_MANY_OPTIONS = 32
"""The time of Paddle's `log_softmax` grows with the square of their number."""


class Categorical(Distribution):
    """One choice. Actions are int64 and have no axis of their own."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        self.options = logits.shape[-1]

    @functools.cached_property
    def _log_probs(self) -> Tensor:
        if self.options > _MANY_OPTIONS:
            return self.logits - self.logits.logsumexp(-1, keepdim=True)
        return F.log_softmax(self.logits)

    def probs(self) -> Tensor:
        return self._log_probs.exp()

    def sample(self) -> Tensor:
        # The Gumbel-max trick. The noise is kept finite, so that it never lifts a masked option.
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
    """Independent choices of `sizes` options each, whose logits stand side by side."""

    def __init__(self, logits: Tensor, sizes: Sequence[int]) -> None:
        self.logits, self._sizes = logits, [int(size) for size in sizes]
        self.options = logits.shape[-1]
        self._choices = Nested(tuple(map(Categorical, logits.split(self._sizes, -1))))

    def sample(self) -> Tensor:
        return paddle.stack(self._choices.sample(), -1)

    def mode(self) -> Tensor:
        return paddle.stack(self._choices.mode(), -1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self._choices.log_prob(action.unbind(-1))

    def entropy(self) -> Tensor:
        return self._choices.entropy()

    def kl(self, other: MultiCategorical) -> Tensor:
        return self._choices.kl(other._choices)

    def parameters(self) -> Nest:
        return {"logits": self.logits}

    def masked(self, mask: Tensor) -> MultiCategorical:
        return MultiCategorical(_mask_logits(self.logits, mask), self._sizes)


class Bernoulli(Distribution):
    """Independent switches. Actions are 0.0 or 1.0."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits

    def sample(self) -> Tensor:
        return (noise.uniform(self.logits.shape, 0.0, 1.0) < F.sigmoid(self.logits.detach())).astype(
            "float32"
        )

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
    # A finite floor: with -inf, entropy and its gradient would be 0 * inf.
    return paddle.where(mask, logits, paddle.full_like(logits, -1e9))
