"""One way to call every kind of model: on time-major batches, for distributions and values."""

from __future__ import annotations

from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from parl_agents._nests import Nest
from parl_agents.core.model import Hooks
from parl_agents.errors import InputError
from parl_agents.models import outputs
from parl_agents.models.distributions import Distribution
from parl_agents.models.distributions.base import OverTime
from parl_agents.models.layers import merge_time


class Unrolled(NamedTuple):
    policy: Distribution
    values: Tensor
    """None where they were not asked for, and could be skipped."""
    state: Nest
    info: dict[str, Nest]
    """[T, B, ...]: what else the model shows, to `step.info` and to its auxiliary losses."""


class Network:
    """Calls a model that has `unroll`. Observations are [T, B, ...], and `first` is [T, B]."""

    has_critic = True

    def __init__(self, model: nn.Layer) -> None:
        self.model, self.hooks = model, Hooks(model)
        self.action_space: Any = None

    @staticmethod
    def of(model: nn.Layer) -> Network:
        """The way to call `model`."""
        hooks = Hooks(model)
        if hooks.unroll and not hooks.skip_unroll:
            return Network(model)
        if not callable(hooks.policy):
            raise InputError(
                f"{type(model).__name__} needs policy(obs) and value(obs), or unroll(obs, first, state)."
            )
        return PlainNetwork(model)

    def initial_state(self, batch: int) -> Nest:
        return self.hooks.initial_state(batch) if self.hooks.initial_state else ()

    def unroll(self, obs: Nest, first: Tensor, state: Nest) -> Unrolled:
        output, values, state, *info = self.model.unroll(obs, first, state)
        shape = list(first.shape)
        return Unrolled(
            outputs.read_unrolled(output), outputs.read_values(values, shape, shape), state, dict(*info)
        )

    def policy(self, obs: Nest, first: Tensor, state: Nest, *, greedy: bool = False) -> Unrolled:
        """`unroll` for those who need no values. Only a `greedy` caller lets the critic's memory lapse."""
        if not (greedy and self._can_skip_critic):
            return self.unroll(obs, first, state)
        output, state, *info = self.model.unroll_policy(obs, first, state)
        return Unrolled(outputs.read_unrolled(output), None, state, dict(*info))

    def values(self, obs: Nest, first: Tensor, state: Nest) -> Tensor:
        """The values alone."""
        return self.unroll(obs, first, state).values

    @property
    def _can_skip_critic(self) -> bool:
        """Not by an `unroll_policy` that a subclass has outdated with its own `unroll`."""
        nearest = next(
            vars(cls) for cls in type(self.model).__mro__ if vars(cls).keys() & {"unroll", "unroll_policy"}
        )
        return "unroll_policy" in nearest


class PlainNetwork(Network):
    """Calls a PARL-style model, with `policy(obs)` and `value(obs)` on a flat batch and no memory."""

    def __init__(self, model: nn.Layer) -> None:
        super().__init__(model)
        self.has_critic = callable(self.hooks.value)

    def initial_state(self, batch: int) -> Nest:
        return ()

    def unroll(self, obs: Nest, first: Tensor, state: Nest) -> Unrolled:
        if not self.has_critic:
            return self.policy(obs, first, state)._replace(values=paddle.zeros(first.shape))
        flat, both = merge_time(obs), self.hooks.policy_and_value
        output, values = both(flat) if both else (self.model.policy(flat), self.model.value(flat))
        return Unrolled(self._distribution(output, first), self._values(values, first), state, {})

    def policy(self, obs: Nest, first: Tensor, state: Nest, *, greedy: bool = False) -> Unrolled:
        return Unrolled(self._distribution(self.model.policy(merge_time(obs)), first), None, state, {})

    def values(self, obs: Nest, first: Tensor, state: Nest) -> Tensor:
        return self._values(self.model.value(merge_time(obs)), first)

    def _distribution(self, output: Any, first: Tensor) -> Distribution:
        steps, columns = first.shape
        return OverTime(
            outputs.read_policy(
                self.model, self.hooks.policy_output, output, self.action_space, steps * columns
            ),
            [steps, columns],
        )

    @staticmethod
    def _values(values: Tensor, first: Tensor) -> Tensor:
        steps, columns = first.shape
        return outputs.read_values(values, [steps * columns], [steps, columns])
