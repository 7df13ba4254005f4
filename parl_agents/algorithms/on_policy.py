"""What all on-policy algorithms share: acting, reading a rollout, and following a gradient."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import paddle
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents import schedules
from parl_agents._nests import Nest
from parl_agents.algorithms import losses
from parl_agents.algorithms.diagnostics import Report
from parl_agents.algorithms.learner import Learner
from parl_agents.algorithms.minibatches import Batch
from parl_agents.algorithms.returns import Estimate, Transitions
from parl_agents.backend.optimizer import FlatOptimizer, Group, trainable
from parl_agents.data.rollout import Rollout
from parl_agents.errors import InputError
from parl_agents.models import outputs
from parl_agents.models.default import DefaultModel
from parl_agents.models.distributions import Distribution
from parl_agents.models.distributions.base import masked
from parl_agents.models.network import Network
from parl_agents.settings.algorithms import OnPolicySettings

_Settings = TypeVar("_Settings", bound=OnPolicySettings)


class Replay(NamedTuple):
    """What the current weights say of steps that were taken."""

    policy: Distribution
    log_prob: Tensor
    values: Tensor
    state: Nest
    auxiliary: dict[str, Tensor] | None = None
    """The model's own losses, for each step."""


class Steps(NamedTuple):
    """What a model's `auxiliary_losses` is given: [T, B, ...], and the state before them."""

    obs: Nest
    first: Tensor
    action: Nest
    reward: Tensor | None
    """None in a batch that the user collected."""
    state: Nest


class OnPolicy(Learner[_Settings]):
    """A subclass names its `settings_class` and defines `loss`; it may also cut up `batches`."""

    model_class = DefaultModel

    def __init__(self, model: paddle.nn.Layer, **settings: Any) -> None:
        super().__init__(model, **settings)
        self.network = Network.of(model)
        if self.needs_critic and not self.network.has_critic:
            raise InputError(
                f"{type(self).__name__} needs a model with value(obs), which {type(model).__name__} lacks."
            )

    @property
    def needs_critic(self) -> bool:
        return True

    def set_progress(self, progress: float) -> None:
        super().set_progress(progress)
        s = self.settings
        self.entropy_coeff = s.entropy_coeff * schedules.factor(s.entropy_schedule, progress)

    def scheduled(self) -> dict[str, float]:
        return super().scheduled() | {"entropy_coeff": self.entropy_coeff}

    def initial_state(self, batch: int) -> Nest:
        return self.network.initial_state(batch)

    @paddle.no_grad()
    def meet(self, action_space: Any, obs: Nest, first: Tensor, state: Nest) -> None:
        self.network.action_space = action_space
        policy, _, next_state, _ = self.network.unroll(obs, first, state)  # A bare mean gets its scale here.
        outputs.check_fits(policy, action_space, list(first.shape))
        outputs.check_state(next_state, state, first.shape[1], "The state that unroll gives")

    def get_state(self) -> dict[str, np.ndarray]:
        return self.optimizer.get_state()

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.optimizer.set_state(state)

    @paddle.no_grad()
    def act(
        self,
        obs: Nest,
        first: Tensor,
        state: Nest,
        action_mask: Tensor | None = None,
        *,
        greedy: bool = False,
        value: bool = False,
    ) -> tuple[Nest, Nest, dict[str, Nest]]:
        if value and self.network.has_critic:
            policy, values, state, info = self.network.unroll(obs, first, state)
            info = info | {"value": values}
        else:
            policy, _, state, info = self.network.policy(obs, first, state, greedy=greedy)
        policy = masked(policy, action_mask)
        if greedy:
            return policy.mode(), state, info
        action = policy.sample()
        return action, state, info | {"log_prob": policy.log_prob(action), "dist_params": policy.parameters()}

    def update(self, rollout: Any) -> dict[str, float]:
        """Learn from a rollout. Returns the metrics of the last gradient."""
        for batch in self.batches(rollout):
            gradient, report = self.gradients(batch)
            norm = self.apply(gradient)
        return report.metrics() | {"grad_norm": norm}

    def batches(self, rollout: Any) -> Iterator[Any]:
        """What `loss` is computed on, one gradient each."""
        yield rollout

    def loss(self, batch: Any) -> Report:
        raise NotImplementedError

    def gradients(self, batch: Any) -> tuple[Tensor, Report]:
        """The flat gradient of the loss. The weights do not change."""
        report = self.loss(batch).checked()
        return self.optimizer.gradient(report.loss.total_loss), report

    def apply(self, gradient: Tensor) -> float:
        """Take one optimiser step. Returns the gradient's norm."""
        return self.optimizer.step(gradient, self.learning_rate)

    @functools.cached_property
    def optimizer(self) -> FlatOptimizer:
        s = self.settings
        return FlatOptimizer(self._parameter_groups(), s.optimizer, s.optimizer_epsilon, s.max_grad_norm)

    def _parameter_groups(self) -> list[Group]:
        return [(trainable(self.model.parameters()), 1.0)]

    def replay(self, steps: Rollout | Batch) -> Replay:
        """Unroll the model over the steps that were taken."""
        obs, first, mask = steps.obs, steps.first, steps.action_mask
        if isinstance(steps, Rollout):
            obs, first, mask = nests.index((obs, first, mask), slice(-1))
        policy, values, state, info = self.network.unroll(obs, first, steps.state)
        auxiliary = None
        if hasattr(self.model, "auxiliary_losses"):
            given = Steps(obs, first, steps.action, steps.reward, steps.state)
            auxiliary = outputs.read_losses(self.model.auxiliary_losses(given, info), list(first.shape))
        policy = masked(policy, mask)
        return Replay(policy, policy.log_prob(steps.action), values, state, auxiliary)

    @paddle.no_grad()
    def transitions(self, rollout: Rollout, values: Tensor, last_state: Nest) -> Transitions:
        """Pair each step's value with the one that it bootstraps from."""
        v_tm1 = values.detach()
        last = self.network.values(nests.index(rollout.obs, slice(-1, None)), rollout.first[-1:], last_state)
        v_t = paddle.concat([v_tm1, last])[1:]
        if rollout.final_obs is not None:
            where = rollout.truncated.nonzero()
            obs = nests.map_leaves(lambda leaf: leaf.unsqueeze(0), rollout.final_obs)
            final = self.network.values(obs, paddle.zeros([1, len(where)], "bool"), rollout.final_state)
            v_t = paddle.where(rollout.truncated, paddle.scatter_nd(where, final[0], v_t.shape), v_t)
        return Transitions(v_tm1, v_t, rollout.reward, rollout.terminated, rollout.truncated)

    def scaled(self, advantages: Tensor, weights: Tensor) -> Tensor:
        """The advantages as the policy's loss takes them."""
        return losses.standardize(advantages, weights) if self.settings.normalize_advantages else advantages

    def report(
        self,
        pi: Tensor,
        vf: Tensor,
        replay: Replay,
        targets: Tensor,
        weights: Tensor,
        log_ratio: Tensor | None = None,
    ) -> Report:
        """The total loss from the policy's and the critic's terms, with what diagnostics need."""
        s = self.settings
        bonus = self.entropy_coeff if s.entropy_coeff or self.entropy_coeff else None
        loss = losses.Loss(pi, vf, replay.policy, weights, s.vf_loss_coeff, bonus, replay.auxiliary)
        return Report(loss, replay.values, targets, log_ratio)

    def policy_gradient_loss(
        self, replay: Replay, estimate: Estimate, valid: Tensor, log_ratio: Tensor | None = None
    ) -> Report:
        """The plain actor-critic loss, averaged over the valid steps."""
        weights = losses.mean_weights(valid)
        pi = losses.policy_gradient(replay.log_prob, self.scaled(estimate.advantages, weights))
        vf = losses.value_error(replay.values, estimate.targets)
        return self.report(pi, vf, replay, estimate.targets, weights, log_ratio)

    def update_on_batch(self, batch: Batch) -> dict[str, float]:
        """Learn from steps whose advantages and targets came from elsewhere."""
        report = self.policy_gradient_loss(
            self.replay(batch), Estimate(batch.advantages, batch.targets), batch.valid
        ).checked()
        return report.metrics() | {"grad_norm": self.apply(self.optimizer.gradient(report.loss.total_loss))}
