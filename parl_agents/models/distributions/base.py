"""What every distribution can do, and a nest of them as one."""

from __future__ import annotations

import abc
import functools
import operator
from typing import Any

from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.errors import InputError
from parl_agents.models.layers import merge_time


class Distribution(abc.ABC):
    """A batch of distributions. `log_prob`, `entropy` and `kl` give one number for each."""

    options = 0
    """The width of an action mask: all options of all categorical choices."""

    @abc.abstractmethod
    def sample(self) -> Nest:
        """A random action, which carries no gradient."""

    @abc.abstractmethod
    def log_prob(self, action: Nest) -> Tensor:
        """The log of the probability or density of `action`."""

    @abc.abstractmethod
    def entropy(self) -> Tensor:
        """In nats."""

    @abc.abstractmethod
    def parameters(self) -> Nest:
        """The tensors that define the distribution, by name."""

    def mode(self) -> Nest:
        """The greedy action."""
        raise InputError(
            f"{type(self).__name__} has no mode, so it cannot act greedily. Define mode(), or sample."
        )

    def kl(self, other: Any) -> Tensor:
        """KL(self ‖ other), for another distribution of the same kind."""
        raise NotImplementedError

    def masked(self, mask: Tensor) -> Distribution:
        """This distribution without the options where `mask` [..., options] is false."""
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
        masks = iter(mask.split([part.options for part in nests.leaves(self._parts) if part.options], -1))
        return Nested(
            nests.map_leaves(lambda part: part.masked(next(masks)) if part.options else part, self._parts)
        )


def masked(distribution: Distribution, mask: Tensor | None) -> Distribution:
    """Under an action mask, if there is one."""
    return distribution if mask is None else distribution.masked(mask)


def combine(parts: Nest) -> Distribution:
    """A distribution, or a nest of them, as one distribution."""
    return parts if isinstance(parts, Distribution) else Nested(parts)


class OverTime(Distribution):
    def __init__(self, flat: Distribution, batch: list[int]) -> None:
        self.flat, self._batch, self.options = flat, batch, flat.options

    def _split(self, nest: Nest) -> Nest:
        return nests.map_leaves(lambda leaf: leaf.reshape([*self._batch, *leaf.shape[1:]]), nest)

    def sample(self) -> Nest:
        return self._split(self.flat.sample())

    def mode(self) -> Nest:
        return self._split(self.flat.mode())

    def log_prob(self, action: Nest) -> Tensor:
        return self._split(self.flat.log_prob(merge_time(action)))

    def entropy(self) -> Tensor:
        return self._split(self.flat.entropy())

    def kl(self, other: Distribution) -> Tensor:
        return self._split(self.flat.kl(other.flat if isinstance(other, OverTime) else other))

    def parameters(self) -> Nest:
        return self._split(self.flat.parameters())

    def masked(self, mask: Tensor) -> Distribution:
        return OverTime(self.flat.masked(merge_time(mask)), self._batch)
