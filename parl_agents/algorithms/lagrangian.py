"""PPO and SAC on the Lagrangian J - Σ λ J_C, with a critic for each cost (Stooke et al., 2020)."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import paddle
from gymnasium.spaces import Box
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.algorithms import losses, returns
from parl_agents.algorithms.learner import Learner, LossOutput, built_in
from parl_agents.algorithms.on_policy import Batch
from parl_agents.algorithms.ppo import PPO
from parl_agents.algorithms.sac import SAC
from parl_agents.backend.layers import allow_bfloat16
from parl_agents.backend.optimizer import TargetNetwork
from parl_agents.data.rollout import COST, Rollout
from parl_agents.data.transitions import TransitionBatch
from parl_agents.models.layers import merge_time, side_by_side
from parl_agents.models.off_policy import EncodedMLP
from parl_agents.settings.models import NetworkSettings

COST_ADVANTAGE = "cost_advantage/"
"""With the number of a cost, the metric by which SAC tells its agent that advantage."""


class CostCritics(nn.Layer):
    """A network for each of `count` costs. They take observations, and vectors of `extra` numbers.

    Without `settings` they go with a user's model, which may scale its inputs itself. They then take the
    signed logarithm of each number, so that any range will do.
    """

    def __init__(self, count: int, space: Any, extra: int, settings: NetworkSettings | None) -> None:
        super().__init__()
        self._is_raw = [not settings and isinstance(one, Box) for one in nests.leaves(spaces.as_nest(space))]
        settings = settings or NetworkSettings(hidden_sizes=[128, 128], activation="relu")
        self.each = nn.LayerList([EncodedMLP(space, extra, 1, 0.1, settings) for _ in range(count)])
        if settings.precision == "mixed":
            allow_bfloat16(self)

    def forward(self, obs: Nest, *extra: Tensor) -> Tensor:
        """Return the expected discounted costs of a flat batch, as [N, count]."""
        fields = zip(nests.leaves(obs), self._is_raw, strict=True)
        obs = nests.refill(obs, [_signed_log(x.astype("float32")) if is_raw else x for x, is_raw in fields])
        return side_by_side([critic(obs, *extra) for critic in self.each])


@built_in
class Lagrangian(Learner[Any]):
    """What an algorithm with limits has beside its model. Its agent sets the multipliers."""

    cost_critics: CostCritics
    multipliers: Tensor
    """λ for each cost, in the units in which the algorithm gets rewards and costs."""

    def add_costs(self, count: int, observation_space: Any, action_space: Any, network: Any) -> None:
        """Make the critics and the multipliers of `count` costs. `network` has the critics' settings."""
        self.cost_critics = CostCritics(count, observation_space, self._action_inputs(action_space), network)
        self.multipliers = _constants(count)

    @property
    def actor_learns(self) -> bool:
        """Whether the policy can answer a change of the multipliers yet."""
        return True

    def _action_inputs(self, action_space: Any) -> int:
        return 0


@built_in
class LagrangianPPO(Lagrangian, PPO):
    """PPO whose advantages are (A - Σ λ A_C) / (1 + Σ λ). The divisor keeps their size as λ grows."""

    agent_class = "parl_agents.agents.limits:LimitedPolicyAgent"
    compilable = True

    def estimate(self, rollout: Rollout, is_current: bool) -> Batch:
        batch = super().estimate(rollout, is_current)
        with self.inference():
            v_tm1, v_t = self._cost_values(rollout)
        costs = zip(*(one.unbind(-1) for one in (v_tm1, v_t, rollout.extras[COST])), strict=True)
        ends = rollout.terminated, rollout.truncated
        each = [self.gae(returns.Transitions._make((*one, *ends))) for one in costs]
        of_costs, targets = (paddle.stack(parts, -1) for parts in zip(*each, strict=True))
        advantages = (batch.advantages - (self.multipliers * of_costs).sum(-1)) / (1 + self.multipliers.sum())
        return dataclasses.replace(batch, advantages=advantages, old=batch.old | {"cost_targets": targets})

    def loss(self, batch: Batch) -> LossOutput:
        """Return PPO's loss plus the squared errors of the cost critics."""
        output, targets = super().loss(batch), batch.old["cost_targets"]
        errors = losses.value_error(self.cost_critics(merge_time(batch.obs)).reshape(targets.shape), targets)
        cost_loss = (losses.mean_weights(batch.valid) * errors.sum(-1)).sum()
        return _with_cost_loss(output, cost_loss, self.settings.vf_loss_coeff)

    def _cost_values(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """Return the cost values [T, B, costs] of each step's state, and of the one that it leads to."""
        values = self.cost_critics(merge_time(rollout.obs)).reshape([*rollout.first.shape, -1])
        v_tm1, v_t = values[:-1], values[1:]
        if rollout.final_obs is None:
            return v_tm1, v_t
        final = paddle.scatter_nd(
            rollout.truncated.nonzero(), self.cost_critics(rollout.final_obs), v_t.shape
        )
        return v_tm1, paddle.where(rollout.truncated.unsqueeze(-1).expand(v_t.shape), final, v_t)


@built_in
class LagrangianSAC(Lagrangian, SAC):
    """SAC whose actor maximises Q - Σ λ Q_C. The critics are apart, so none goes stale when λ moves.

    Where rewards and costs are nearly proportional, the actor would jump between extremes as λ passes their
    ratio, long before an episode tells of it. The cost critics know at once: the mean advantage of the
    actor's actions over the stored ones is the change in cost for each step (Kakade and Langford, 2002). So λ
    follows that too, as in an augmented Lagrangian.
    """

    agent_class = "parl_agents.agents.limits:LimitedReplayAgent"
    compilable = True

    @functools.cached_property
    def cost_target(self) -> TargetNetwork:
        """The target network of the cost critics."""
        return TargetNetwork(self.cost_critics)

    @property
    def actor_learns(self) -> bool:
        return self.updates > self.settings.critic_warmup

    def add_costs(self, count: int, observation_space: Any, action_space: Any, network: Any) -> None:
        super().add_costs(count, observation_space, action_space, network)
        self.usual_advantages, self.damping = _constants(count), _constants(count)

    def target_networks(self) -> list[TargetNetwork]:
        return [*super().target_networks(), self.cost_target]

    def loss_of_sample(self, batch: TransitionBatch, action: Tensor, log_prob: Tensor) -> LossOutput:
        """Add Σ λ Q_C, with each λ raised while the actor's costs are above their usual level."""
        output, costs = (
            super().loss_of_sample(batch, action, log_prob),
            self.cost_critics(batch.obs, action).mean(0),
        )
        with self.inference():
            advantages = costs.detach() - self.cost_critics(batch.obs, self.unit_action(batch.action)).mean(0)
            factors = (self.damping * (advantages - self.usual_advantages)).clip(-1.0, 1.0).exp()
        each = {f"{COST_ADVANTAGE}{k}": advantages[k] for k in range(advantages.shape[0])}
        return LossOutput(output.loss + (factors * self.multipliers * costs).sum(), output.metrics | each)

    def critic_loss(self, batch: TransitionBatch) -> LossOutput:
        """Return J_Q plus the cost critics' Bellman errors, on the transitions whose costs are known."""
        with self.inference():
            ahead = self.cost_target(batch.next_obs, self.sample_action(batch.next_obs)[0])
            y = batch.cost + batch.discount.unsqueeze(-1) * ahead
        errors = losses.value_error(self.cost_critics(batch.obs, self.unit_action(batch.action)), y)
        return _with_cost_loss(super().critic_loss(batch), batch.mean(batch.has_cost * errors.sum(-1)), 1.0)

    def train_step(self, batch: TransitionBatch) -> None:
        super().train_step(batch)
        self.cost_target.soft_update(self.settings.tau)

    def parameter_groups(self) -> dict[str, list[Any]]:
        groups = super().parameter_groups()
        [critic] = groups["critic"]
        return groups | {"critic": [critic | {"params": critic["params"] + self.cost_critics.parameters()}]}

    def _action_inputs(self, action_space: Any) -> int:
        return spaces.size(action_space)


def _signed_log(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def _constants(count: int) -> Tensor:
    """Make zeros that no optimiser moves, and whose later values a graph and a checkpoint follow."""
    zeros = paddle.create_parameter([count], "float32", default_initializer=nn.initializer.Constant(0.0))
    zeros.stop_gradient = True
    return zeros


def _with_cost_loss(output: LossOutput, cost_loss: Tensor, coeff: float) -> LossOutput:
    metrics = output.metrics | {"cost_loss": cost_loss}
    return output._replace(loss=output.loss + coeff * cost_loss, metrics=metrics)
