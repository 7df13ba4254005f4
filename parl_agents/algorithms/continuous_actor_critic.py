"""What SAC and TD3 share: an actor and Q-networks, on actions between -1 and 1."""

from __future__ import annotations

import functools
import operator
from typing import Any, TypeVar

import paddle
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.algorithms import losses
from parl_agents.algorithms.metrics import LossOutput
from parl_agents.algorithms.off_policy import OffPolicy
from parl_agents.backend.tensors import constant
from parl_agents.data.transitions import TransitionBatch
from parl_agents.errors import InputError
from parl_agents.models import noise
from parl_agents.models.heads import is_unit, middle_and_radius
from parl_agents.models.outputs import check_shape
from parl_agents.settings.off_policy import ControlSettings

_Settings = TypeVar("_Settings", bound=ControlSettings)


class ContinuousActorCritic(OffPolicy[_Settings]):
    """For the model, actions lie between -1 and 1, as in PARL. Here they meet the space's own bounds."""

    model_methods = ("policy(obs)", "value(obs, action)", "get_actor_params()", "get_critic_params()")

    def predict(self, obs: Nest) -> Tensor:
        """The greedy actions."""
        raise NotImplementedError

    def explore(self, obs: Nest) -> Tensor:
        raise NotImplementedError

    def select_action(self, obs: Nest, action_mask: Tensor | None, greedy: bool) -> Tensor:
        if greedy:
            action = self.predict(obs)
        elif self.steps < self.settings.learning_starts:
            action = noise.uniform([len(nests.leaves(obs)[0]), self.action_size], -1.0, 1.0)
        else:
            action = self.explore(obs)
        return (
            action if self._bounds is None else constant(self._bounds[0]) + constant(self._bounds[1]) * action
        )

    def unit_action(self, action: Tensor) -> Tensor:
        """From the space's bounds, which a batch has, to the model's -1 and 1."""
        return (
            action
            if self._bounds is None
            else (action - constant(self._bounds[0])) / constant(self._bounds[1])
        )

    def bellman_error(self, batch: TransitionBatch, y: Tensor) -> LossOutput:
        """The sum over the critics of half their mean squared errors against the targets `y`."""
        if list(y.shape) != list(batch.reward.shape):
            raise InputError(
                f"The targets y have shape {list(y.shape)}; expected {list(batch.reward.shape)}."
            )
        values = q_values(self.model, batch.obs, self.unit_action(batch.action))
        loss = batch.mean(functools.reduce(operator.add, [losses.value_error(q, y) for q in values]))
        return LossOutput(loss, {"vf_loss": loss, "mean_value": y}, values[0] - y)

    def parameter_groups(self) -> dict[str, list[Any]]:
        s, critic = self.settings, list(self.model.get_critic_params())
        shared = set(map(id, critic))  # A layer that both use learns with the critics.
        return {
            "actor": [one for one in self.model.get_actor_params() if id(one) not in shared],
            "critic": [
                {
                    "params": critic,
                    "learning_rate": (s.critic_learning_rate or s.learning_rate) / s.learning_rate,
                }
            ],
        }

    def check_model(self, obs: Nest, batch: int) -> None:
        self._bounds = None if is_unit(self.action_space) else middle_and_radius(self.action_space)
        self.action_size = spaces.size(self.action_space)
        self.check_policy(self.model.policy(obs), [batch, self.action_size])
        for value in nests.leaves(self.model.value(obs, self.predict(obs))) or [None]:
            check_shape("values", value, [batch, 1], [batch])

    def check_policy(self, output: Any, shape: list[int]) -> None:
        check_shape("actions", output, shape)


def q_values(model: Any, obs: Nest, action: Tensor) -> list[Tensor]:
    """Each critic's, as [N]."""
    return [value.flatten() for value in nests.leaves(model.value(obs, action))]


def min_q(model: Any, obs: Nest, action: Tensor) -> Tensor:
    """Clipped double Q-learning: the minimum counters overestimation."""
    return functools.reduce(paddle.minimum, q_values(model, obs, action))
