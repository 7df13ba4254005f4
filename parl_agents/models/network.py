"""One way to call every kind of model: on time-major batches, for distributions and values."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.core.model import Model
from parl_agents.errors import InputError
from parl_agents.models import outputs
from parl_agents.models.distributions import Distribution


class Network:
    """Calls a model that has `unroll`. Observations are [T, B, ...], and `first` is [T, B]."""

    has_critic = True

    def __init__(self, model: nn.Layer) -> None:
        self.model = model
        self.action_space: Any = None

    @staticmethod
    def of(model: nn.Layer) -> Network:
        """The way to call `model`."""
        if getattr(type(model), "unroll", Model.unroll) is not Model.unroll:
            return Network(model)
        if not callable(getattr(model, "policy", None)):
            raise InputError(
                f"{type(model).__name__} needs policy(obs) and value(obs), or unroll(obs, first, state)."
            )
        return PlainNetwork(model)

    def initial_state(self, batch: int) -> Nest:
        return self.model.initial_state(batch) if hasattr(self.model, "initial_state") else ()

    def unroll(self, obs: Nest, first: Tensor, state: Nest) -> tuple[Distribution, Tensor, Nest]:
        output, values, state = self.model.unroll(obs, first, state)
        shape = list(first.shape)
        return outputs.read_unrolled(output), outputs.read_values(values, shape, shape), state

    def policy(self, obs: Nest, first: Tensor, state: Nest) -> tuple[Distribution, Nest]:
        """`unroll` without the values, which saves the critic's work where the model allows."""
        distribution, _, state = self.unroll(obs, first, state)
        return distribution, state

    def values(self, obs: Nest, first: Tensor, state: Nest) -> Tensor:
        """The values alone."""
        return self.unroll(obs, first, state)[1]


class PlainNetwork(Network):
    """Calls a PARL-style model, with `policy(obs)` and `value(obs)` on a flat batch and no memory."""

    def __init__(self, model: nn.Layer) -> None:
        super().__init__(model)
        self.has_critic = callable(getattr(model, "value", None))
        self._both = getattr(model, "policy_and_value", None)

    def initial_state(self, batch: int) -> Nest:
        return ()

    def unroll(self, obs: Nest, first: Tensor, state: Nest) -> tuple[Distribution, Tensor, Nest]:
        if not self.has_critic:
            return self.policy(obs, first, state)[0], paddle.zeros(first.shape), state
        flat = _merge_time(obs)
        output, values = self._both(flat) if self._both else (self.model.policy(flat), self.model.value(flat))
        return self._distribution(output, first), self._values(values, first), state

    def policy(self, obs: Nest, first: Tensor, state: Nest) -> tuple[Distribution, Nest]:
        return self._distribution(self.model.policy(_merge_time(obs)), first), state

    def values(self, obs: Nest, first: Tensor, state: Nest) -> Tensor:
        return self._values(self.model.value(_merge_time(obs)), first)

    def _distribution(self, output: Any, first: Tensor) -> Distribution:
        steps, columns = first.shape
        return _OverTime(
            outputs.read_policy(self.model, output, self.action_space, steps * columns), [steps, columns]
        )

    @staticmethod
    def _values(values: Tensor, first: Tensor) -> Tensor:
        steps, columns = first.shape
        return outputs.read_values(values, [steps * columns], [steps, columns])


class _OverTime(Distribution):
    """A distribution over a flat batch, seen as [T, B]."""

    def __init__(self, flat: Distribution, batch: list[int]) -> None:
        self._flat, self._batch, self.options = flat, batch, flat.options

    def _split(self, nest: Nest) -> Nest:
        return nests.map_leaves(lambda leaf: leaf.reshape([*self._batch, *leaf.shape[1:]]), nest)

    def sample(self) -> Nest:
        return self._split(self._flat.sample())

    def mode(self) -> Nest:
        return self._split(self._flat.mode())

    def log_prob(self, action: Nest) -> Tensor:
        return self._split(self._flat.log_prob(_merge_time(action)))

    def entropy(self) -> Tensor:
        return self._split(self._flat.entropy())

    def kl(self, other: Distribution) -> Tensor:
        return self._split(self._flat.kl(other._flat if isinstance(other, _OverTime) else other))

    def parameters(self) -> Nest:
        return self._split(self._flat.parameters())

    def masked(self, mask: Tensor) -> Distribution:
        return _OverTime(self._flat.masked(_merge_time(mask)), self._batch)


def _merge_time(nest: Nest) -> Nest:
    return nests.map_leaves(lambda leaf: leaf.flatten(0, 1), nest)
