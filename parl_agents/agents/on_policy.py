"""The agent of every on-policy algorithm."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.agents.acting import ActingAgent
from parl_agents.algorithms.on_policy import Batch, OnPolicy, mean_scale
from parl_agents.backend.tensors import to_tensor
from parl_agents.data.rollout import Episode, Experience, Rollout
from parl_agents.errors import InputError
from parl_agents.preprocessors import actions as action_forms
from parl_agents.preprocessors.observations import checked


class Gradient(NamedTuple):
    """What an actor of an asynchronous algorithm sends in place of its rollout."""

    flat: np.ndarray
    metrics: dict[str, float]

    def apply(self, algorithm: OnPolicy[Any]) -> dict[str, float]:
        """Take a step along the gradient, and return the metrics."""
        metrics = self.metrics | {"grad_norm": algorithm.apply(to_tensor(self.flat))}
        algorithm.track_advantages(metrics)
        return metrics


class PolicyAgent(ActingAgent):
    """The agent of an on-policy algorithm. Its keywords are the preprocessing settings."""

    alg: OnPolicy[Any]

    def __init__(
        self, algorithm: OnPolicy[Any], observation_space: Any, action_space: Any, **settings: Any
    ) -> None:
        if not isinstance(algorithm, OnPolicy):
            raise InputError(
                f"{type(algorithm).__name__} is not on-policy. "
                "If it learns from a buffer, its agent is ReplayAgent."
            )
        super().__init__(algorithm, observation_space, action_space, **settings)

    def learn(
        self, obs: Nest, actions: Nest, advantages: Any, target_values: Any, action_mask: Any = None
    ) -> dict[str, float]:
        """Learn from a flat batch that the caller collected, and return the metrics."""
        self._check_no_bonus()
        if self.has_memory:
            raise InputError(
                "A recurrent model cannot learn from a flat batch. Collect rollouts with actors, and call "
                "update."
            )
        obs = checked(self.observation_space, obs)
        actions = action_forms.from_env(self.action_space, actions)
        advantages, targets = (np.array(column, np.float32).ravel() for column in (advantages, target_values))
        if len(sizes := {len(leaf) for leaf in nests.leaves((obs, actions, advantages, targets))}) > 1:
            raise InputError(
                "Observations, actions, advantages and target values must have the same length, but have "
                f"the lengths: {sorted(sizes)}."
            )
        everywhere = np.ones(len(targets), bool)
        mask = (
            None
            if action_mask is None
            else action_forms.flat_mask(self.action_space, action_mask, everywhere.shape)
        )
        steps = (
            self.preprocessing.observations(obs),
            everywhere,
            actions,
            everywhere,
            advantages,
            targets,
            self._mask(obs, mask, 1),
        )
        with self.alg.updating():
            batch = Batch(*nests.map_leaves(lambda leaf: to_tensor(leaf[None]), steps))
            metrics = self.alg.update_on_batch(batch)
            with self.alg.inference():
                metrics |= mean_scale(self.alg.evaluate_actions(batch).policy.parameters(), batch.valid)
        self.preprocessing.absorb(self.preprocessing.measure_transitions(obs))
        return metrics

    def learn_from(self, experience: Experience) -> dict[str, float]:
        metrics = {}
        if experience.rollouts:
            rollout = dataclasses.replace(Rollout.join(experience.rollouts), is_current=not experience.lag)
            metrics = self.alg.update(self.as_tensors(rollout)) | _mean_scale(rollout)
        for result in experience.batches:  # The actors have done the learning, or a part of it.
            metrics = result.apply(self.alg)
        return metrics

    def _forget_gradients(self) -> None:
        super()._forget_gradients()
        self.alg.advantage_spread, self.alg.tracked_updates = -1.0, 0

    def to_experience(self, rollout: Rollout, episodes: list[Episode]) -> Experience:
        experience = super().to_experience(rollout, episodes)
        if not self.alg.asynchronous:
            return experience
        gradient, metrics = self.alg.rollout_gradient(self.as_tensors(rollout))
        return dataclasses.replace(
            experience, rollouts=[], batches=[Gradient(gradient, metrics | _mean_scale(rollout))]
        )

    def as_tensors(self, rollout: Rollout) -> Rollout:
        """Return a rollout as the algorithm takes it: preprocessed, and as tensors."""
        observations, rewards = self.preprocessing.observations, self.preprocessing.rewards
        rollout = dataclasses.replace(
            rollout,
            obs=observations(rollout.obs),
            final_obs=None if rollout.final_obs is None else observations(rollout.final_obs),
            reward=rewards(rollout.reward) if rewards else rollout.reward,
            action_mask=self._mask(rollout.obs, rollout.action_mask, 2),
        )
        rollout = self.filter_inputs.for_rollout(rollout) if self.filter_inputs else rollout
        return rollout.select(to_tensor, to_tensor, to_tensor)


def _mean_scale(rollout: Rollout) -> dict[str, float]:
    return mean_scale(rollout.extras.get("dist_params"), rollout.valid)
