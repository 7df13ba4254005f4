"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018, "Algorithms and Applications")."""

from __future__ import annotations

import functools
import math
from typing import Any

import paddle
from paddle import Tensor

from parl_agents._nests import Nest
from parl_agents.algorithms import losses
from parl_agents.algorithms.learner import LossOutput, built_in, computed
from parl_agents.algorithms.off_policy import ContinuousActorCritic, min_q
from parl_agents.backend.optimizer import TargetNetwork
from parl_agents.data.transitions import TransitionBatch
from parl_agents.errors import InputError
from parl_agents.models.distributions import squash, squashed_sample
from parl_agents.models.off_policy import SACModel
from parl_agents.models.outputs import check_shape
from parl_agents.settings.off_policy import SACSettings

_ANCHOR_TAU = 1e-3
"""The anchor is the average of the actor over about the inverse of this many of its updates."""
_ANCHOR_UPDATES = 12_000
"""The anchor's weight falls to 0 over this many updates. A lasting one keeps the logs' habits."""


@built_in
class SAC(ContinuousActorCritic[SACSettings]):
    """SAC's `model.policy(obs)` gives the mean and the log scale of a Gaussian, whose tanh is the action."""

    settings_class = SACSettings
    model_class = SACModel
    compilable = True

    def __init__(self, model: paddle.nn.Layer, **settings: Any) -> None:
        super().__init__(model, **settings)
        start = paddle.nn.initializer.Constant(math.log(self.settings.entropy_coeff))
        self.log_temperature = paddle.create_parameter([1], "float32", default_initializer=start)
        self.log_temperature.stop_gradient = not self.settings.learn_temperature
        self.clips_actions = getattr(model, "clips_actions", False)

    @functools.cached_property
    def anchor(self) -> TargetNetwork:
        """A slow average of the model, near whose actions `anchor_coeff` keeps the actor."""
        return TargetNetwork(self.model)

    @computed
    def anchor_weight(self) -> float:
        """The weight of the anchor's penalty now."""
        return self.settings.anchor_coeff * max(0.0, 1 - self.updates / _ANCHOR_UPDATES)

    def target_networks(self) -> list[TargetNetwork]:
        return super().target_networks() + ([self.anchor] if self.settings.anchor_coeff else [])

    @property
    def alpha(self) -> Tensor:
        """The temperature α, without a gradient."""
        return self.log_temperature.detach().exp()

    @property
    def entropy_coeff(self) -> float:
        """The temperature α as a number, which a callback can read or set."""
        return self.alpha.item()

    @entropy_coeff.setter
    def entropy_coeff(self, alpha: float) -> None:
        self.log_temperature.set_value(paddle.full([1], math.log(alpha)))

    def sample_action(self, obs: Nest) -> tuple[Tensor, Tensor]:
        """Sample an action by the reparameterisation trick, and return it with its log density."""
        loc, log_scale = self.model.policy(obs)
        return squashed_sample(loc, log_scale, self.clips_actions)

    def critic_loss(self, batch: TransitionBatch) -> LossOutput:
        """Return J_Q, equation 5."""
        with self.inference():
            y = self.td_target(batch)
        return self.bellman_error(batch, y)

    def td_target(self, batch: TransitionBatch) -> Tensor:
        """Return the reward plus the discounted soft value of the next state, equation 3."""
        action, log_prob = self.sample_action(batch.next_obs)
        soft_value = losses.soft_value(min_q(self.target, batch.next_obs, action), log_prob, self.alpha)
        return batch.reward + batch.discount * soft_value

    def actor_loss(self, batch: TransitionBatch) -> LossOutput:
        """Return J_π, equation 9, plus J_α, with which it shares its sample and its optimiser."""
        return self.loss_of_sample(batch, *self.sample_action(batch.obs))

    def loss_of_sample(self, batch: TransitionBatch, action: Tensor, log_prob: Tensor) -> LossOutput:
        """Return `actor_loss`, given the actions that were sampled for the batch's observations."""
        alpha, entropy = self.alpha, -log_prob.mean()
        pi_loss = -losses.soft_value(min_q(self.model, batch.obs, action), log_prob, alpha).mean()
        loss = pi_loss + self.temperature_loss(entropy.detach())
        if self.settings.anchor_coeff:
            loss = loss + self.anchor_loss(batch.obs)
        return LossOutput(loss, {"pi_loss": pi_loss, "entropy": entropy, "temperature": alpha})

    def anchor_loss(self, obs: Nest) -> Tensor:
        """Return the penalty for leaving the anchor's actions. Its unit is Q's, so it fits any rewards."""
        with self.inference():
            anchored = squash(self.anchor.policy(obs)[0], self.clips_actions)
            size = min_q(self.target, obs, anchored).abs().mean()
        return self.anchor_weight * size * (self.predict(obs) - anchored).square().mean()

    def temperature_loss(self, entropy: Tensor) -> Tensor:
        """Return J_α, equation 18, in log α. The temperature rises while the entropy is below its target."""
        target = self.settings.target_entropy
        target = -self.action_size if target is None else target
        return losses.temperature_loss(self.log_temperature, entropy, target)

    def train_step(self, batch: TransitionBatch) -> None:
        """Follow algorithm 1, but take all gradients at the same weights, so that each can have a core."""
        if self.updates % self.settings.policy_delay == 0 and self.updates > self.settings.critic_warmup:
            self.minimize(batch, critic=self.critic_loss, actor=self.actor_loss)
            if self.settings.anchor_coeff:
                self.anchor.soft_update(_ANCHOR_TAU)
        else:
            self.minimize(batch, critic=self.critic_loss)
        self.target.soft_update(self.settings.tau)

    def apply(self, gradient: Tensor, optimizer: str = "model") -> float:
        """After `critic_warmup`, the actor's rate rises from 0, as Adam's first full steps would undo it."""
        warmup = self.settings.critic_warmup
        if optimizer != "actor" or not warmup < self.updates < 2 * warmup:
            return super().apply(gradient, optimizer)
        return self.engine.optimizers[optimizer].step(
            gradient, self.learning_rate * (self.updates / warmup - 1)
        )

    def predict(self, obs: Nest) -> Tensor:
        return squash(self.model.policy(obs)[0], self.clips_actions)

    def explore(self, obs: Nest) -> Tensor:
        return self.sample_action(obs)[0]

    def parameter_groups(self) -> dict[str, list[Any]]:
        groups = super().parameter_groups()
        return groups | {"actor": [*groups["actor"], {"params": [self.log_temperature], "weight_decay": 0.0}]}

    def check_policy(self, output: Any, shape: list[int]) -> None:
        if not isinstance(output, (tuple, list)) or len(output) != 2:
            raise InputError("For SAC, the model's policy must give a pair: the mean and the log scale.")
        check_shape("mean action", output[0], shape)
        check_shape("log scale", output[1], shape, shape[1:], [1, shape[1]])
