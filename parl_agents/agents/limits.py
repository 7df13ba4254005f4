"""The agents that train under `cost_limits`. They scale the costs, and steer the algorithm's multipliers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from parl_agents.agents.acting import ActingAgent
from parl_agents.agents.on_policy import PolicyAgent
from parl_agents.agents.replay import ReplayAgent
from parl_agents.algorithms.lagrangian import COST_ADVANTAGE
from parl_agents.algorithms.multipliers import Controller, Sizes
from parl_agents.algorithms.state import under
from parl_agents.core.weights import Weights, get_weights, set_weights
from parl_agents.data.ring_storage import Fields
from parl_agents.data.rollout import COST, Experience, Rollout
from parl_agents.errors import InputError
from parl_agents.settings.models import NetworkSettings

PREFIX = "limits/"
_DAMPING = 5.0
"""In SAC, a sudden rise of a cost by 1% of its limit raises the multiplier by this many percent."""


class _Limit(NamedTuple):
    bound: float
    sizes: Sizes = Sizes()
    controller: Controller = Controller()


class LimitedAgent(ActingAgent):
    """The agent of a `Lagrangian` algorithm.

    The cost critics and the controllers are among its weights, under the costs' keys, so that a run which
    starts from these goes on keeping the limits.

    Args:
        cost_limits: The setting of that name.
        network: The settings of the built-in model, which the cost critics share, or None for a user's.
        num_envs: The number of parallel environments, which sets how long a cost takes to be measured.
    """

    least_round: ClassVar[int] = 1000
    """A round of the controller has this many steps, or an episode of each environment if that is more."""

    def __init__(
        self,
        algorithm: Any,
        observation_space: Any,
        action_space: Any,
        *,
        cost_limits: Mapping[str, float] | None = None,
        network: NetworkSettings | None = None,
        num_envs: int = 1,
        **settings: Any,
    ) -> None:
        if not cost_limits:
            raise InputError(f"{type(algorithm).__name__} needs cost_limits, such as {{fuel: 25}}.")
        algorithm.add_costs(len(cost_limits), observation_space, action_space, network)
        super().__init__(algorithm, observation_space, action_space, **settings)
        if self.has_memory:
            raise InputError(
                "cost_limits cannot go with a memory, as the cost critics have none. Leave the memory out, "
                "and put what the costs depend on into the observation."
            )
        self._limits, self._num_envs = {key: _Limit(bound) for key, bound in cost_limits.items()}, num_envs

    def learn(self, *batch: Any, **more: Any) -> dict[str, float]:
        raise InputError(
            "learn takes no costs, and cost_limits needs them. Call update with what actors collected."
        )

    def update(self, experience: Experience) -> dict[str, float]:
        earlier = self._limits
        self._limits = {key: self._observed(k, key, experience) for k, key in enumerate(earlier)}
        try:
            return super().update(experience)
        except BaseException:
            self._limits = earlier
            raise

    def learn_from(self, experience: Experience) -> dict[str, float]:
        prices = {key: one.controller.multiplier(one.sizes) for key, one in self._limits.items()}
        reward_unit = self.preprocessing.rewards.unit if self.preprocessing.rewards else 1.0
        self.alg.multipliers.set_value(
            (self._units() * list(prices.values()) / reward_unit).astype(np.float32)
        )
        return super().learn_from(experience) | {f"multiplier/{key}": one for key, one in prices.items()}

    def correct_multipliers(self, costs: Mapping[str, float]) -> None:
        """Correct each controller by the greedy policy's cost, since that policy has to keep the limits."""
        if self.alg.actor_learns:
            self._limits = {
                key: one._replace(controller=one.controller.corrected(costs[key], one.bound, one.sizes))
                for key, one in self._limits.items()
            }

    def actor_weights(self) -> Weights:
        return super().get_weights()

    def get_weights(self) -> Weights:
        weights = super().get_weights()
        for (key, limit), critic in zip(self._limits.items(), self.alg.cost_critics.each, strict=True):
            own = {f"critic/{name}": array for name, array in get_weights(critic).items()}
            own |= {"sizes": np.array(limit.sizes), "controller": np.array(limit.controller)}
            weights |= {f"{PREFIX}{key}:{name}": array for name, array in own.items()}
        return weights

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        super().set_weights({name: weights[name] for name in weights if not name.startswith(PREFIX)})
        for (key, limit), critic in zip(list(self._limits.items()), self.alg.cost_critics.each, strict=True):
            if own := under(weights, f"{PREFIX}{key}:"):
                set_weights(critic, under(own, "critic/"))
                sizes, controller = Sizes(*own["sizes"].tolist()), Controller(*own["controller"].tolist())
                self._limits[key] = _Limit(limit.bound, sizes, controller)

    def _observed(self, k: int, key: str, experience: Experience) -> _Limit:
        """Return the state of the `k`-th limit after this experience."""
        bound, sizes, controller = self._limits[key]
        for one in experience.rollouts:
            ends = (one.terminated | one.truncated)[one.valid].sum()
            sizes = sizes.added(one.extras[COST][one.valid, k], one.reward[one.valid], ends)
        rounds = self._rounds(experience, sizes)
        controller = controller.measured([episode.costs[key] for episode in experience.episodes], rounds)
        if self.alg.actor_learns:
            controller = controller.stepped(bound, sizes, rounds)
        return _Limit(bound, sizes, controller)

    def _rounds(self, experience: Experience, sizes: Sizes) -> float:
        return experience.steps / max(self.least_round, self._num_envs * sizes.length)

    def _units(self) -> np.ndarray:
        return np.array([one.sizes.unit(self.alg.settings.gamma) for one in self._limits.values()])

    def _scaled(self, cost: np.ndarray) -> np.ndarray:
        return (cost / self._units()).astype(np.float32)


class LimitedPolicyAgent(LimitedAgent, PolicyAgent):
    """The agent of `LagrangianPPO`."""

    def as_tensors(self, rollout: Rollout) -> Rollout:
        extras = rollout.extras | {COST: self._scaled(rollout.extras[COST])}
        return super().as_tensors(dataclasses.replace(rollout, extras=extras))


class LimitedReplayAgent(LimitedAgent, ReplayAgent):
    """The agent of `LagrangianSAC`."""

    least_round = 400

    def learn_from(self, experience: Experience) -> dict[str, float]:
        limits, usual = list(self._limits.values()), self.alg.usual_advantages.numpy()
        allowed = np.array([one.sizes.for_each_step(one.bound) for one in limits])
        self.alg.damping.set_value(_DAMPING / self._scaled(allowed))
        metrics = super().learn_from(experience)
        now = np.array([metrics.pop(f"{COST_ADVANTAGE}{k}", one) for k, one in enumerate(usual)], np.float32)
        share = min(1.0, self._rounds(experience, limits[0].sizes))
        self.alg.usual_advantages.set_value(usual + np.float32(share) * (now - usual))
        return metrics

    def buffer_fields(self) -> Fields:
        return super().buffer_fields() | {COST: ((len(self._limits),), np.float64)}

    def _preprocessed(self, batch: Any) -> Any:
        has_cost = np.isfinite(batch.cost).all(1).astype(np.float32)
        cost = self._scaled(np.nan_to_num(batch.cost))
        return super()._preprocessed(batch)._replace(cost=cost, has_cost=has_cost)
