"""A distribution over a flat batch, seen as time-major."""

from __future__ import annotations

from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.models.distributions.base import Distribution
from parl_agents.models.layers import merge_time


class OverTime(Distribution):
    def __init__(self, flat: Distribution, batch: list[int]) -> None:
        self._flat, self._batch, self.options = flat, batch, flat.options

    def _split(self, nest: Nest) -> Nest:
        return nests.map_leaves(lambda leaf: leaf.reshape([*self._batch, *leaf.shape[1:]]), nest)

    def sample(self) -> Nest:
        return self._split(self._flat.sample())

    def mode(self) -> Nest:
        return self._split(self._flat.mode())

    def log_prob(self, action: Nest) -> Tensor:
        return self._split(self._flat.log_prob(merge_time(action)))

    def entropy(self) -> Tensor:
        return self._split(self._flat.entropy())

    def kl(self, other: Distribution) -> Tensor:
        return self._split(self._flat.kl(other._flat if isinstance(other, OverTime) else other))

    def parameters(self) -> Nest:
        return self._split(self._flat.parameters())

    def masked(self, mask: Tensor) -> Distribution:
        return OverTime(self._flat.masked(merge_time(mask)), self._batch)
