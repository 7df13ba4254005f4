"""What SAC and TD3 share: an actor that climbs critics of state and action."""

from __future__ import annotations

import functools
import operator
from typing import Any, TypeVar

import paddle
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.algorithms.off_policy import OffPolicy
from parl_agents.backend.gradients import Outcome
from parl_agents.backend.optimizer import Group, trainable
from parl_agents.backend.tensors import constant
from parl_agents.data.transitions import TransitionBatch
from parl_agents.models.heads import is_unit, middle_and_radius
from parl_agents.models.outputs import check_shape
from parl_agents.settings.off_policy import ControlSettings

_Settings = TypeVar("_Settings", bound=ControlSettings)


class ContinuousActorCritic(OffPolicy[_Settings]):
    """For the model, actions lie between -1 and 1, as in PARL. Here they meet the space's own bounds."""

    model_methods = ("policy(obs)", "value(obs, action)", "get_actor_params()", "get_critic_params()")

    def choose(self, obs: Nest, action_mask: Tensor | None, greedy: bool) -> Tensor:
        if greedy:
            action = self.predict(obs)
        elif self.steps < self.settings.learning_starts:
            action = paddle.uniform([len(nests.leaves(obs)[0]), self.action_size])
        else:
            action = self.explore(obs)
        if self._is_unit:
            return action
        return constant(self._middle) + constant(self._radius) * action

    def predict(self, obs: Nest) -> Tensor:
        """The greedy actions."""
        raise NotImplementedError

    def explore(self, obs: Nest) -> Tensor:
        raise NotImplementedError

    def next_values(self, next_obs: Nest) -> Tensor:
        """What the critics' targets bootstrap from."""
        raise NotImplementedError

    def critic_loss(self, sample: TransitionBatch) -> tuple[Tensor, Outcome]:
        """Half the squared errors of all critics, against the same targets."""
        action = sample.action
        if not self._is_unit:
            action = (action - constant(self._middle)) / constant(self._radius)
        with paddle.no_grad():
            targets = sample.targets(self.next_values(sample.next_obs))
        errors = [value - targets for value in self.values(self.model, sample.obs, action)]
        loss = 0.5 * sample.mean(functools.reduce(operator.add, [error.square() for error in errors]))
        return loss, Outcome(errors[0], {"vf_loss": loss, "mean_value": targets})

    @staticmethod
    def values(model: Any, obs: Nest, action: Tensor) -> list[Tensor]:
        """Each critic's, as [N]."""
        return [value.flatten() for value in nests.leaves(model.value(obs, action))]

    def least_value(self, model: Any, obs: Nest, action: Tensor) -> Tensor:
        """A single critic overrates what the actor has learned to please it with."""
        return functools.reduce(paddle.minimum, self.values(model, obs, action))

    def _learned(self) -> dict[str, Group]:
        s = self.settings
        critic = {id(p): p for p in trainable(self.model.get_critic_params())}
        # A layer that both use learns with the critics.
        actor = [p for p in trainable(self.model.get_actor_params()) if id(p) not in critic]
        factor = (s.critic_learning_rate or s.learning_rate) / s.learning_rate
        return {"actor": (actor, 1.0), "critic": (list(critic.values()), factor)}

    def _check_model(self, action_space: Any, obs: Nest, batch: int) -> None:
        self._middle, self._radius = middle_and_radius(action_space)
        self._is_unit = is_unit(action_space)
        self.action_size = len(self._middle)
        self._check_policy(self.model.policy(obs), [batch, self.action_size])
        for value in nests.leaves(self.model.value(obs, self.predict(obs))) or [None]:
            check_shape("values", value, [batch, 1], [batch])

    def _check_policy(self, output: Any, shape: list[int]) -> None:
        raise NotImplementedError
