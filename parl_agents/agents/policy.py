"""The agent of every on-policy algorithm."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle
from gymnasium.spaces import Dict
from gymnasium.vector.utils import create_empty_array

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.agents.preprocessing import PREFIX, Preprocessing
from parl_agents.algorithms.minibatches import Batch
from parl_agents.algorithms.on_policy import OnPolicy
from parl_agents.core.agent import Agent
from parl_agents.core.model import Weights
from parl_agents.core.rollout import Episode, Experience, Rollout
from parl_agents.core.tensors import to_tensor
from parl_agents.core.tracing import Traced
from parl_agents.errors import InputError
from parl_agents.models import outputs
from parl_agents.preprocessors import actions as action_forms
from parl_agents.preprocessors.frames import FramePreprocessor
from parl_agents.settings.groups import AgentSettings


class Step(NamedTuple):
    """What `act` gives for a batch."""

    action: Nest
    """Ready for `env.step`."""
    state: Nest
    """The memory to pass to the next call."""
    info: dict[str, Nest]
    """Unless greedy: `value`, `dist_params`, and the unclipped `sampled_action` with its `log_prob`."""


class PolicyAgent(Agent):
    """Converts between an environment's spaces and an algorithm. Keywords are preprocessing settings."""

    alg: OnPolicy[Any]

    def __init__(
        self, algorithm: OnPolicy[Any], observation_space: Any, action_space: Any, **settings: Any
    ) -> None:
        super().__init__(algorithm)
        spaces.check_supported(observation_space, "observation")
        spaces.check_supported(action_space, "action")
        self.observation_space, self.action_space = observation_space, action_space
        self._preprocessing = Preprocessing(
            observation_space, AgentSettings.parse(settings), algorithm.settings.gamma
        )
        self._mask_in_obs = (
            isinstance(observation_space, Dict) and spaces.MASK_KEY in observation_space.spaces
        )
        self._resize: FramePreprocessor | None = None
        algorithm.network.action_space = action_space
        self._check_model()

    def predict(self, obs: Nest, action_mask: Any = None) -> Nest:
        """Greedy actions for a batch of raw observations. A model with memory needs `act`."""
        return self.act(obs, greedy=True, action_mask=action_mask).action

    def act(
        self, obs: Nest, state: Nest = None, first: Any = None, greedy: bool = False, action_mask: Any = None
    ) -> Step:
        """Actions for a batch of raw observations.

        `state` is that of the last step, or None at the start; `first` marks the observations that
        open an episode. `action_mask` is for a mask from `info`: one in `obs` is found there.
        """
        if (
            self._resize is not None
            and np.shape(obs)[1:] != self.observation_space.shape
            and np.ndim(obs) > 2
        ):
            obs = np.array([self._resize.reset(picture) for picture in obs])
        obs = self._preprocessing.observations.check(obs)
        batch = len(nests.leaves(obs)[0])
        first = np.full(batch, state is None) if first is None else np.array(first, bool)
        if first.shape != (batch,):
            raise InputError(f"first must have shape {(batch,)}, not {first.shape}.")
        state = self._initial_state(batch) if state is None else state
        mask = (
            None if action_mask is None else action_forms.flat_mask(self.action_space, action_mask, (batch,))
        )
        act = functools.partial(self.alg.act, greedy=greedy, value=not greedy)
        action, state, info = self._act(act, obs, first, state, mask)
        return Step(
            action_forms.to_env(self.action_space, action),
            state,
            info if greedy else info | {"sampled_action": action},
        )

    def learn(
        self, obs: Nest, actions: Nest, advantages: Any, target_values: Any, action_mask: Any = None
    ) -> dict[str, float]:
        """Learn from a flat batch that the caller collected. Returns the metrics."""
        if nests.leaves(self._initial_state(1)):
            raise InputError("A model with memory cannot learn from a flat batch. Use update, with actors.")
        obs = self._preprocessing.observations.check(obs)
        actions = action_forms.from_env(self.action_space, actions)
        advantages, targets = (np.array(column, np.float32).ravel() for column in (advantages, target_values))
        if len(sizes := {len(leaf) for leaf in nests.leaves((obs, actions, advantages, targets))}) > 1:
            raise InputError(
                f"Observations, actions, advantages and target values differ in number: {sorted(sizes)}."
            )
        everywhere = np.ones(len(targets), bool)
        mask = (
            None
            if action_mask is None
            else action_forms.flat_mask(self.action_space, action_mask, everywhere.shape)
        )
        steps = (
            self._preprocessing.observations(obs),
            everywhere,
            actions,
            everywhere,
            advantages,
            targets,
            self._mask(obs, mask, 1),
        )
        metrics = self.alg.update_on_batch(
            Batch(*nests.map_leaves(lambda leaf: to_tensor(leaf[None]), steps))
        )
        self._preprocessing.observations.absorb(
            self._preprocessing.observations.measure(nests.index(obs, None), everywhere[None])
        )
        return metrics

    def update(self, experience: Experience) -> dict[str, float]:
        """Learn from what actors collected. Returns the metrics."""
        metrics = {}
        if experience.rollouts:
            rollout = dataclasses.replace(Rollout.join(experience.rollouts), is_current=not experience.lag)
            metrics = self.alg.update(self._as_tensors(rollout))
        for gradient, metrics in experience.gradients:
            metrics["grad_norm"] = self.alg.apply(to_tensor(gradient))
        # Only now, so that learning saw the observations as acting did.
        for measured in experience.statistics:
            self._preprocessing.absorb(measured)
        return metrics

    def get_weights(self) -> Weights:
        """The model's weights, and the normalisers' statistics."""
        return super().get_weights() | self._preprocessing.get_weights()

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        self._preprocessing.check(weights)
        super().set_weights({name: array for name, array in weights.items() if not name.startswith(PREFIX)})
        self._preprocessing.set_weights(weights)

    # The rest is for the package's actors and training loop.

    def _initial_state(self, batch: int) -> Nest:
        return nests.map_leaves(lambda leaf: leaf.numpy(), self.alg.network.initial_state(batch))

    def _collecting(self, value: bool) -> Callable[..., Any]:
        """The algorithm's `act` for a collector, whose batches have the same shapes each time."""
        act = functools.partial(self.alg.act, value=value)
        return Traced(act, self.alg.model) if self.alg._traceable else act

    def _act(
        self, act: Callable[..., Any], obs: Nest, first: np.ndarray, state: Nest, mask: np.ndarray | None
    ) -> tuple[Nest, Nest, dict[str, Nest]]:
        """One step on checked arrays. The action is as sampled."""
        inputs = (self._preprocessing.observations(obs), first, self._mask(obs, mask, 1))
        obs, first, mask = nests.map_leaves(lambda leaf: to_tensor(leaf[None]), inputs)
        state = nests.map_leaves(lambda leaf: to_tensor(np.array(leaf)), state)
        action, state, info = act(obs, first, state, mask)
        action, info = nests.map_leaves(lambda leaf: leaf.numpy()[0], (action, info))
        return action, nests.map_leaves(lambda leaf: leaf.numpy(), state), info

    def _digest(self, rollout: Rollout, episodes: list[Episode]) -> Experience:
        """What an actor sends for a rollout."""
        experience = Experience(
            int(rollout.valid.sum()), episodes, statistics=[self._preprocessing.measure(rollout)]
        )
        if not self.alg.asynchronous:
            return dataclasses.replace(experience, rollouts=[rollout])
        gradient, report = self.alg.gradients(self._as_tensors(rollout))
        return dataclasses.replace(experience, gradients=[(gradient.numpy(), report.metrics())])

    def _as_tensors(self, rollout: Rollout) -> Rollout:
        observations, rewards = self._preprocessing.observations, self._preprocessing.rewards
        rollout = dataclasses.replace(
            rollout,
            obs=observations(rollout.obs),
            final_obs=None if rollout.final_obs is None else observations(rollout.final_obs),
            reward=rewards(rollout.reward) if rewards else rollout.reward,
            action_mask=self._mask(rollout.obs, rollout.action_mask, 2),
        )
        return rollout.select(to_tensor, to_tensor, to_tensor)

    def _mask(self, obs: Nest, mask: np.ndarray | None, batch_axes: int) -> np.ndarray | None:
        if not self._mask_in_obs:
            return mask
        own = action_forms.flat_mask(
            self.action_space, obs[spaces.MASK_KEY], nests.leaves(obs)[0].shape[:batch_axes]
        )
        return own if mask is None else own & mask

    def _check_model(self) -> None:
        """Unroll once, so that a wrong shape is named now, and so that a bare mean gets its scale."""
        batch = 3
        obs = create_empty_array(self.observation_space, batch)
        obs = nests.map_leaves(
            lambda space, part: part + getattr(space, "start", 0), spaces.as_nest(self.observation_space), obs
        )
        self._mask(obs, None, 1)
        inputs = nests.map_leaves(lambda leaf: to_tensor(leaf[None]), self._preprocessing.observations(obs))
        with paddle.no_grad():
            policy, _, _ = self.alg.network.unroll(
                inputs, paddle.ones([1, batch], "bool"), self.alg.network.initial_state(batch)
            )
            outputs.check_fits(policy, self.action_space, [1, batch])
