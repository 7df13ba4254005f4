"""What the adapters share: PARL's checks, Paddle's own optimisers, and target models."""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import paddle
from paddle import Tensor, nn

from parl_agents.backend.stock import StockSteps
from parl_agents.core.bases import Algorithm
from parl_agents.errors import InputError


class Adapter(Algorithm):
    """The base of PARL's algorithms. The model must have `methods`, and each keyword is a number to keep."""

    compilable = True
    """Its losses run as graphs, where the model allows. Set it to False for stock eager Paddle."""

    def __init__(self, model: nn.Layer, methods: Iterable[str], **given: Any) -> None:
        super().__init__(model)
        self._require(model, methods)
        self._set_numbers(**given)
        self._steps = StockSteps(self)

    def _set_numbers(self, **given: Any) -> None:
        for name, value in given.items():
            if not isinstance(value, numbers.Real) or not math.isfinite(value):
                raise InputError(f"{type(self).__name__} needs a number as {name}, not {value!r}.")
            setattr(self, name, float(value))

    def _require(self, model: nn.Layer, methods: Iterable[str]) -> None:
        for name in methods:
            found = getattr(model, name, None)
            if not callable(found) or getattr(found, "__func__", None) is nn.Layer.forward:
                raise InputError(
                    f"{type(self).__name__} needs a model with {name}, which {type(model).__name__} lacks."
                )

    def _minimize(self, optimizer: Any, loss: Callable[..., Any], *batch: Any) -> Any:
        """Take a gradient step. Return what `loss` returned: the loss, or a tuple that begins with it."""
        return self._steps.take(optimizer, loss, batch)


class ActorCriticAdapter(Adapter):
    """An adapter with one optimiser each for the actor and the critic, and a Polyak-averaged target model.

    A subclass defines `_actor_loss` and `_critic_loss`. `clip` clips the gradients of both.
    """

    gamma: float
    tau: float
    actor_lr: float
    critic_lr: float

    def __init__(self, model: nn.Layer, clip: Any = None, **given: Any) -> None:
        super().__init__(model, ("policy", "value", "get_actor_params", "get_critic_params"), **given)
        self.target_model = copy.deepcopy(model)
        self.actor_optimizer = adam(self.actor_lr, model.get_actor_params(), grad_clip=clip)
        self.critic_optimizer = adam(self.critic_lr, model.get_critic_params(), grad_clip=clip)

    def sync_target(self, decay: float | None = None) -> None:
        """Set the target to `decay` × target + (1 − `decay`) × model. By default, `decay` is 1 − τ."""
        given = self.tau if decay is None else decay
        if not 0 <= given <= 1:
            raise InputError(f"tau and decay must be between 0 and 1, not {given}.")
        self._steps.follow(self.target_model, self.model, self.tau if decay is None else 1 - decay)

    def _actor_learn(self, *batch: Any) -> Any:
        return self._minimize(self.actor_optimizer, self._actor_loss, *batch)

    def _critic_learn(self, *batch: Any) -> Any:
        return self._minimize(self.critic_optimizer, self._critic_loss, *batch)


def adam(rate: float, parameters: Iterable[Tensor], **options: Any) -> paddle.optimizer.Adam:
    """Make Paddle's own Adam."""
    return paddle.optimizer.Adam(rate, parameters=list(parameters), **options)


def one_step_target(reward: Tensor, terminal: Tensor, gamma: float, next_value: Tensor) -> Tensor:
    """Return the TD target as [N]. Each argument may be [N] or [N, 1]."""
    return reward.flatten() + gamma * (1 - terminal.astype("float32").flatten()) * next_value.flatten()
