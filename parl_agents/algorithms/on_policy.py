"""The base of on-policy algorithms: acting, evaluating a rollout, and the loop over its minibatches."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import paddle
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents import schedules
from parl_agents._nests import Nest
from parl_agents.algorithms import losses
from parl_agents.algorithms.batches import Batch
from parl_agents.algorithms.learner import Learner, Loss, LossOutput, built_in, means, scheduled
from parl_agents.algorithms.popart import Statistics, TaskValues, tasks_of
from parl_agents.algorithms.returns import Estimate, Transitions, checked
from parl_agents.backend import modes
from parl_agents.backend.python_values import machinery
from parl_agents.backend.tensors import to_tensor
from parl_agents.data.rollout import BONUS, Rollout
from parl_agents.errors import InputError
from parl_agents.models import outputs
from parl_agents.models.distributions import Distribution, masked
from parl_agents.models.on_policy import DefaultModel
from parl_agents.models.outputs import Network
from parl_agents.settings.algorithms import AlgorithmSettings, OnPolicySettings

_Settings = TypeVar("_Settings", bound=OnPolicySettings)
_AnySettings = TypeVar("_AnySettings", bound=AlgorithmSettings)
_RECENCY = 4
"""In the running spread of advantages, the n-th update has the share 4 / (n + 3), so a weight of about n³."""
_MOST_GROWTH = 2.0
"""One update multiplies that spread by at most this, so that one bad reading cannot stall the policy."""
_LONGEST_IN_A_GRAPH = 256
"""Recording a memory over this many steps takes two minutes, and that grows with the square of the steps."""


machinery(Network)
machinery(Distribution)


class ActionEvaluation(NamedTuple):
    """Holds what the current weights say of steps [T, B] that were taken."""

    policy: Distribution
    """The distribution of actions at each step, after any action mask."""
    log_prob: Tensor
    """The log probability of each action that was taken."""
    values: Tensor
    """The critic's value of each observation that was acted on."""
    state: Nest
    """The recurrent state after the last step."""
    auxiliary: dict[str, Tensor] = {}  # noqa: RUF012 (never changed)
    """The model's own losses, for each step."""


class Steps(NamedTuple):
    """What a model's `auxiliary_losses` gets: steps [T, B, ...], and the recurrent state before them."""

    obs: Nest
    first: Tensor
    action: Nest
    reward: Tensor | None
    """This is None in a batch that the user collected."""
    state: Nest


@built_in
class PolicyLearner(Learner[_AnySettings]):
    """The base of the algorithms that act by a policy network, whose output is a distribution of actions."""

    model_class = DefaultModel
    reports_values: ClassVar[bool] = False
    """Whether `act` gives the critic's prediction when it is asked for it."""

    def __init__(self, model: paddle.nn.Layer, **settings: Any) -> None:
        super().__init__(model, **settings)
        self.network = Network.of(model)

    def initial_state(self, batch: int) -> Nest:
        return self.network.initial_state(batch)

    def setup(self, action_space: Any, obs: Nest, first: Tensor, state: Nest) -> None:
        self.action_space = self.network.action_space = action_space
        with self.inference():  # If the model gives a bare mean, this call creates its scale.
            policy, _, next_state, _ = self.network.unroll(obs, first, state)
        outputs.check_fits(policy, action_space, list(first.shape))
        outputs.check_state(next_state, state, first.shape[1], "The state that unroll gives")
        if idle := list(filter(self._has_no_effect, modes.in_train_mode(self.model))):
            warnings.warn(
                f"{type(self).__name__} learns in eval mode, in which it acts, so the model's "
                f"{type(idle[0]).__name__} has no effect. "
                "A2C, REINFORCE and the off-policy algorithms use it.",
                stacklevel=2,
            )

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
        greedy = greedy or not self.can_sample
        with self.inference():
            if value and self.reports_values and self.network.has_critic:
                policy, values, state, info = self.network.unroll(obs, first, state)
                info = info | {"value": values}
            else:
                policy, _, state, info = self.network.policy(obs, first, state, greedy=greedy)
            policy = masked(policy, action_mask)
            if greedy:
                return policy.mode(), state, info
            action = policy.sample()
            info = info | {"log_prob": policy.log_prob(action), "dist_params": policy.parameters()}
            return action, state, info

    def _has_no_effect(self, layer: paddle.nn.Layer) -> bool:
        """Return whether this layer, which is in train mode, would need a mode that it never runs in."""
        return False


@built_in
class OnPolicy(PolicyLearner[_Settings]):
    """The base of on-policy algorithms. A subclass defines `loss`, and may cut a rollout into `batches`."""

    settings_class: type[Any] = OnPolicySettings
    family = "parl_agents.families:OnPolicyFamily"
    optimizer_names = ("model",)
    acts_compiled = True
    reports_values = True
    asynchronous: ClassVar[bool] = False
    """Whether the actors compute the gradients, and the learner applies each as it comes."""
    learns_in_eval_mode: ClassVar[bool] = True
    """A loss that compares the policy with the one that acted needs both in the same mode."""
    tasks: tuple[str, ...] = ()
    """The names of the tasks, if there are several. The family sets them before `setup`."""
    task_values: TaskValues | None = None
    value_statistics: Statistics | None = None
    """PopArt's, if `popart` is set."""

    def __init__(self, model: paddle.nn.Layer, **settings: Any) -> None:
        super().__init__(model, **settings)
        self.advantage_spread, self.tracked_updates = -1.0, 0
        """The advantages' running standard deviation, or -1 until it is known, and the updates in it."""
        if self.needs_critic and not self.network.has_critic:
            raise InputError(
                f"{type(self).__name__} needs a model with value(obs), which {type(model).__name__} lacks."
            )

    def setup(self, action_space: Any, obs: Nest, first: Tensor, state: Nest) -> None:
        uses_popart, count = getattr(self.settings, "popart", False), len(self.tasks) or 1
        if self.task_values is None and (uses_popart or self.tasks):
            self.task_values = TaskValues(self.network, count)
            self.value_statistics = Statistics.initial(count) if uses_popart else None
        super().setup(action_space, obs, first, state)

    @property
    def needs_critic(self) -> bool:
        """Whether the loss trains a critic. If so, a model without `value` is refused."""
        return True

    @scheduled
    def entropy_coeff(self) -> float:
        """The weight of the entropy bonus now, after its schedule."""
        return self.settings.entropy_coeff * schedules.factor(self.settings.entropy_schedule, self.progress)

    @property
    def current_gamma(self) -> float:
        """The discount factor γ now."""
        return self.settings.gamma_at(self.progress)

    def scheduled(self) -> dict[str, float]:
        return super().scheduled() | {"entropy_coeff": self.entropy_coeff}

    # What a subclass defines.

    def loss(self, batch: Any) -> LossOutput:
        """Return the loss on one of the `batches`. `mean_loss` builds that from a loss for each step."""
        raise InputError(f"{type(self).__name__} needs a method loss(batch).")

    def batches(self, rollout: Any) -> Iterable[Any]:
        """Return the batches that `loss` is computed on, with one gradient step for each."""
        return [rollout]

    def stops_early(self, output: LossOutput, batch: Any) -> bool:
        """Return whether the update ends after the step on this batch."""
        return False

    # The parts of a loss.

    def evaluate_actions(self, steps: Rollout | Batch) -> ActionEvaluation:
        """Unroll the model over the steps that were taken."""
        obs, first, mask = _acted_on(steps)
        policy, values, state, info = self.network.unroll(obs, first, steps.state)
        auxiliary = {}
        if own_losses := self.network.hooks.auxiliary_losses:
            given = Steps(obs, first, steps.action, steps.reward, steps.state)
            auxiliary = outputs.read_losses(own_losses(given, info), list(first.shape))
        policy, values = masked(policy, mask), self._of_task(values, steps.task)
        return ActionEvaluation(policy, policy.log_prob(steps.action), values, state, auxiliary)

    def transitions(self, rollout: Rollout, values: Tensor, last_state: Nest) -> Transitions:
        """Pair each step's value with the one that it bootstraps from."""
        with self.inference():
            if self.engine.depends_on_mode and not self.learns_in_eval_mode:  # These are train mode's.
                _, values, last_state, _ = self.network.unroll(*_acted_on(rollout)[:2], rollout.state)
                values = self._of_task(values, rollout.task)
            v_tm1 = values.detach()
            last = self.network.values(
                nests.index(rollout.obs, slice(-1, None)), rollout.first[-1:], last_state
            )
            v_t = paddle.concat([v_tm1, self._of_task(last, nests.index(rollout.task, slice(-1, None)))])[1:]
            if (final := self._final_values(rollout)) is not None:
                v_t = paddle.where(rollout.truncated, final, v_t)
        return Transitions(v_tm1, v_t, rollout.reward, rollout.terminated, rollout.truncated)

    def normalized(self, advantages: Tensor, valid: Tensor) -> Tensor:
        """Standardise the advantages over the valid steps, if `normalize_advantages` is set.

        The divisor is their running spread. A batch's own spread would shrink just those batches that hold a
        rare large reward, and the policy would no longer go by expected return. It serves only until there is
        a running one.
        """
        if not self.settings.normalize_advantages:
            return advantages
        if self.peers:
            return self.peers.standardize(advantages, valid, self.advantage_spread)
        return losses.standardize(advantages, losses.mean_weights(valid), self.advantage_spread)

    def advantage_terms(self, advantages: Tensor) -> dict[str, Tensor]:
        """Return the metrics from which `normalized` learns the running spread."""
        if self.settings.normalize_advantages is not True:  # With "batch", there is no running spread.
            return {}
        return {"advantage": advantages, "squared_advantage": advantages.square()}

    def track_advantages(self, metrics: dict[str, float]) -> None:
        """Move the means of `advantage_terms` out of an update's metrics, into the running spread."""
        mean, square = metrics.pop("advantage", 0.0), metrics.pop("squared_advantage", 0.0)
        if (variance := square - mean**2) > 1e-5 * square:  # Less than that is rounding.
            self.tracked_updates += 1
            share, earlier = _RECENCY / (_RECENCY + self.tracked_updates - 1), self.advantage_spread
            spread = math.sqrt((1 - share) * earlier**2 + share * variance)
            self.advantage_spread = min(spread, _MOST_GROWTH * earlier) if earlier > 0 else spread

    def entropy_bonus(self, entropy: Tensor) -> Tensor | float:
        """Return the entropy times `entropy_coeff`."""
        coeff = self.entropy_coeff
        return 0.0 if isinstance(coeff, (int, float)) and not coeff else coeff * entropy

    def mean_loss(
        self,
        total: Tensor,
        new: ActionEvaluation,
        valid: Tensor,
        targets: Tensor | None = None,
        **terms: Tensor,
    ) -> LossOutput:
        """Average a loss for each step over the valid steps, together with the model's auxiliary losses.

        Args:
            total: The loss of each step, as [T, B].
            new: What `evaluate_actions` returned.
            valid: Marks the steps that count.
            targets: The value targets, from which the explained variance is reported.
            terms: Further metrics.
        """
        if list(total.shape) != list(valid.shape):
            raise InputError(
                f"mean_loss takes a loss for each step, {list(valid.shape)}, not {list(total.shape)}."
            )
        loss = (losses.mean_weights(valid) * sum(new.auxiliary.values(), total)).sum()
        terms = {f"{name}_loss": one for name, one in new.auxiliary.items()} | {"total_loss": loss} | terms
        return LossOutput(loss, terms, None if targets is None else new.values - targets, targets)

    def policy_gradient_loss(
        self, new: ActionEvaluation, estimate: Estimate, valid: Tensor, log_ratio: Tensor | None = None
    ) -> LossOutput:
        """Return the actor-critic loss (Mnih et al., 2016, section 4). A `log_ratio` adds the metric `kl`."""
        advantages, targets = checked(estimate, valid.shape)
        pi_loss = losses.policy_gradient(new.log_prob, self.normalized(advantages, valid))
        vf_loss = losses.value_error(new.values, targets)
        entropy = new.policy.entropy()
        total = pi_loss + self.settings.vf_loss_coeff * vf_loss - self.entropy_bonus(entropy)
        kl = {} if log_ratio is None else {"kl": losses.sampled_kl(log_ratio)}
        terms = {"pi_loss": pi_loss, "vf_loss": vf_loss, "entropy": entropy} | kl
        return self.mean_loss(total, new, valid, targets, **terms, **self.advantage_terms(advantages))

    # The update.

    def update(self, rollout: Any) -> dict[str, float]:
        """Learn from a rollout, and return the means of the metrics over its gradient steps."""
        with self._learning_from(rollout):
            return self._descend(self.loss, self.batches(_with_bonus(self._in_task_units(rollout))))

    def update_on_batch(self, batch: Batch) -> dict[str, float]:
        """Learn from steps whose advantages and targets came from elsewhere."""
        with self._learning_from(batch):
            return self._descend(self._loss_on_batch, [self._in_task_units(batch)])

    def rollout_gradient(self, rollout: Rollout) -> tuple[np.ndarray, dict[str, float]]:
        """Return the gradient of `loss` and its metrics, which an asynchronous actor sends."""
        with self.updating(), self._in_its_mode():
            [(output, gradient)] = self.gradients(self._of_fixed_form(rollout), model=self.loss)
        return gradient.numpy(), means([output], [rollout.valid.numpy()])

    def suits_a_graph(self, batch: Any) -> bool:
        if self.settings.whole_episodes:  # Their length varies.
            return False
        if self.peers and self.settings.normalize_advantages:
            return False  # The loss talks to the peers, and checking a new graph would run it once too often.
        if self.settings.compile is True or not nests.leaves(getattr(batch, "state", ())):
            return True
        # Recording a memory takes seconds, which one gradient step for each rollout does not repay.
        return isinstance(batch, Batch) and batch.first.shape[0] <= _LONGEST_IN_A_GRAPH

    def _descend(self, loss: Loss, batches: Iterable[Any]) -> dict[str, float]:
        if self.engine.keeps_statistics or not (isinstance(batches, list) and len(batches) == 1):
            self.engine.snapshot()
        seen, valid, tasks = [], [], []
        for batch in batches:
            [(output, gradient)] = self.gradients(self._of_fixed_form(batch), model=loss)
            output.metrics["grad_norm"] = self.apply(gradient)
            seen.append(output)
            valid += [batch.valid.numpy()] if isinstance(batch, (Rollout, Batch)) else []
            tasks += [tasks_of(batch)] if self.value_statistics else []
            if self.stops_early(output, batch):
                break
        metrics = means(seen, valid)
        self.track_advantages(metrics)
        return metrics | self._move_popart(seen, valid, tasks)

    def _of_task(self, values: Tensor, task: Tensor | None) -> Tensor:
        """Return the value [T, B] of each step's own task, from what the critic gives."""
        if self.tasks and task is None:
            raise InputError("With several tasks, a Batch needs the rollout's task. Pass it on as task=.")
        return values if self.task_values is None else self.task_values(values, task)

    def _in_task_units(self, rollout: Any) -> Any:
        """Return the rollout with each task's own recorded values, and with PopArt's rewards."""
        if self.task_values is None:
            return rollout
        if not isinstance(rollout, Rollout):
            raise InputError("popart and several tasks need rollouts, not a flat batch. Use update.")
        if "value" in rollout.extras:
            with paddle.no_grad():
                own = {"value": self._of_task(rollout.extras["value"], rollout.task)}
            rollout = dataclasses.replace(rollout, extras=rollout.extras | own)
        if self.value_statistics is None:
            return rollout
        reward, valid, task = rollout.reward.numpy(), rollout.valid.numpy(), tasks_of(rollout)
        self.value_statistics = self.value_statistics.with_units(reward[valid], task[valid], self._total)
        discount = self.current_gamma * ~rollout.terminated.numpy()
        normalized = self.value_statistics.normalized_rewards(reward, discount, task)
        return dataclasses.replace(rollout, reward=to_tensor(normalized))

    def _move_popart(
        self, seen: list[LossOutput], valid: list[np.ndarray], tasks: list[np.ndarray]
    ) -> dict[str, float]:
        """Move PopArt's statistics after an update's gradient steps, and return them as metrics."""
        if self.value_statistics is None or self.task_values is None or not seen:
            return {}
        if any(one.targets is None for one in seen):
            raise InputError("popart needs the value targets. Pass them to mean_loss, or set popart=false.")
        targets, mask, task = (
            np.concatenate(parts, axis=None) for parts in ([one.targets for one in seen], valid, tasks)
        )
        old = self.value_statistics
        self.value_statistics = old.moved(targets[mask], task[mask], self._total)
        self.task_values.preserve_outputs(self.model, old, self.value_statistics)
        return self.value_statistics.metrics(self.tasks)

    def _total(self, sums: np.ndarray) -> np.ndarray:
        return self.peers.mesh.all_gather(sums).sum(0) if self.peers else sums

    def _loss_on_batch(self, batch: Batch) -> LossOutput:
        return self.policy_gradient_loss(
            self.evaluate_actions(batch), Estimate(batch.advantages, batch.targets), batch.valid
        )

    @contextlib.contextmanager
    def _learning_from(self, steps: Rollout | Batch) -> Iterator[None]:
        with self.updating():
            with self._in_its_mode():
                yield
            if self.learns_in_eval_mode and self.engine.keeps_statistics:
                with paddle.no_grad():  # Running statistics move once, in train mode.
                    self.network.unroll(*_acted_on(steps)[:2], steps.state)

    def _in_its_mode(self) -> contextlib.AbstractContextManager[None]:
        return modes.evaluating(self.model) if self.learns_in_eval_mode else contextlib.nullcontext()

    def _actors_compute_losses(self) -> bool:
        return self.asynchronous

    def _has_no_effect(self, layer: paddle.nn.Layer) -> bool:
        is_idle = isinstance(layer, modes.DROPOUTS) or (self.asynchronous and modes.depends_on_mode(layer))
        return self.learns_in_eval_mode and is_idle

    def _final_values(self, rollout: Rollout) -> Tensor | None:
        """Return, as [T, B], the value of the episode's true last observation at each truncated step."""
        if rollout.final_obs is None:
            return rollout.extras.get("final_value")
        where = rollout.truncated.nonzero()
        obs = nests.map_leaves(lambda leaf: leaf.unsqueeze(0), rollout.final_obs)
        with self.inference():
            final = self.network.values(obs, paddle.zeros([1, len(where)], "bool"), rollout.final_state)
            values = paddle.scatter_nd(where, final[0], [*rollout.truncated.shape, *final.shape[2:]])
            return self._of_task(values, rollout.task)

    def _of_fixed_form(self, batch: Any) -> Any:
        """Replace a rollout's final observations, whose number varies, by their values, for a graph."""
        if not (self.engine.compiles and isinstance(batch, Rollout) and self.suits_a_graph(batch)):
            return batch
        final = self._final_values(batch) if self.network.has_critic else None
        extras = batch.extras | {"final_value": paddle.zeros_like(batch.reward) if final is None else final}
        finals = dict.fromkeys(("final_obs", "final_state", "final_mask"))
        return dataclasses.replace(batch, extras=extras, version=0, is_current=False, **finals)


def _with_bonus(rollout: Any) -> Any:
    """Add any exploration bonus to the rewards, which must already be in the units of learning."""
    bonus = rollout.extras.get(BONUS) if isinstance(rollout, Rollout) else None
    return rollout if bonus is None else dataclasses.replace(rollout, reward=rollout.reward + bonus)


def _acted_on(steps: Rollout | Batch) -> tuple[Nest, Tensor, Tensor | None]:
    """Return the observations, `first` and the masks, without a rollout's last row."""
    parts = steps.obs, steps.first, steps.action_mask
    return nests.index(parts, slice(-1)) if isinstance(steps, Rollout) else parts


def mean_scale(dist_params: Nest, valid: Any) -> dict[str, float]:
    """Return the mean standard deviation of a policy's Gaussians as a metric, if it has any."""
    parameters = nests.named_leaves(dist_params, "")
    scales = [
        np.asarray(one)[np.asarray(valid)] for name, one in parameters.items() if name.endswith("/scale")
    ]
    return {"mean_scale": float(np.mean([one.mean() for one in scales]))} if scales and scales[0].size else {}
