"""The agent of every on-policy algorithm."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle
from gymnasium.spaces import Dict

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.agents.filter_inputs import FilterInputs
from parl_agents.agents.lineup import Lineup
from parl_agents.agents.preprocessing import PREFIX, Preprocessing
from parl_agents.algorithms.minibatches import Batch
from parl_agents.algorithms.on_policy import OnPolicy
from parl_agents.core.agent import Agent
from parl_agents.core.model import Weights
from parl_agents.core.rollout import Episode, Experience, Rollout
from parl_agents.core.steps import Move, Step, Turn
from parl_agents.core.tensors import to_tensor
from parl_agents.core.tracing import Traced
from parl_agents.envs.vector import SOLO
from parl_agents.errors import InputError
from parl_agents.models import outputs
from parl_agents.preprocessors import actions as action_forms
from parl_agents.preprocessors.frames import FramePreprocessor
from parl_agents.preprocessors.observations import checked
from parl_agents.settings.groups import AgentSettings

_RECORDED = ("log_prob", "dist_params", "value")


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
            observation_space,
            AgentSettings.parse(settings),
            algorithm.settings.gamma,
            getattr(algorithm.model, "raw_inputs", ()),
        )
        self._mask_in_obs = (
            isinstance(observation_space, Dict) and spaces.MASK_KEY in observation_space.spaces
        )
        self._resize: FramePreprocessor | None = None
        noise_size = getattr(algorithm.model, "noise_size", None)
        self._filter = None if noise_size is None else FilterInputs(action_space, noise_size)
        algorithm.network.action_space = action_space
        self._check_model()

    def predict(self, obs: Nest, action_mask: Any = None) -> Nest:
        """Greedy actions for a batch of raw observations. A model with memory needs `act`."""
        return self.act(obs, greedy=True, action_mask=action_mask).action

    def act(
        self,
        obs: Nest,
        state: Nest = None,
        first: Any = None,
        greedy: bool = False,
        action_mask: Any = None,
        *,
        value: bool = True,
    ) -> Step:
        """Actions for a batch of raw observations.

        `state` is that of the last step, or None at the start; `first` marks the observations that
        open an episode. `action_mask` is for a mask from `info`: one in `obs` is found there.
        Parts of `obs` that only the critic sees may be left out, and then there is no `value`.
        """
        if (
            self._resize is not None
            and np.shape(obs)[1:] != self.observation_space.shape
            and np.ndim(obs) > 2
        ):
            obs = np.array([self._resize.reset(picture) for picture in obs])
        if isinstance(obs, Mapping) and (
            left_out := set(getattr(self.alg.model, "critic_only", ())) - obs.keys()
        ):
            seen = Dict([pair for pair in self.observation_space.items() if pair[0] not in left_out])
            obs, value = checked(seen, obs), False
            obs = spaces.blank(self.observation_space, len(nests.leaves(obs)[0])) | obs
        obs = checked(self.observation_space, obs)
        batch = len(nests.leaves(obs)[0])
        first = np.full(batch, state is None) if first is None else np.array(first, bool)
        if first.shape != (batch,):
            raise InputError(f"first must have shape {(batch,)}, not {first.shape}.")
        if state is None:
            state = self._initial_state(batch)
        else:
            outputs.check_state(state, self._state_form, batch, "The state")
        mask = (
            None if action_mask is None else action_forms.flat_mask(self.action_space, action_mask, (batch,))
        )
        return self._acting(greedy, value and not greedy)(Turn(obs, first, state, mask)).as_step(greedy)

    def learn(
        self, obs: Nest, actions: Nest, advantages: Any, target_values: Any, action_mask: Any = None
    ) -> dict[str, float]:
        """Learn from a flat batch that the caller collected. Returns the metrics."""
        if nests.leaves(self._initial_state(1)):
            raise InputError("A model with memory cannot learn from a flat batch. Use update, with actors.")
        obs = checked(self.observation_space, obs)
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

    @property
    def _lineup(self) -> Lineup:
        return Lineup({SOLO: self}, {SOLO: SOLO}, {})

    def _initial_state(self, batch: int) -> Nest:
        state = nests.map_leaves(lambda leaf: leaf.numpy(), self.alg.network.initial_state(batch))
        return self._filter.initial_state(state, batch) if self._filter else state

    def _acting(self, greedy: bool, value: bool, collecting: bool = False) -> Callable[[Turn], Move]:
        """One step on checked arrays. A collector's batches keep their shapes, so its step can be traced."""

        def act(*inputs: Any) -> tuple[Nest, Nest, dict[str, Nest]]:
            action, state, info = self.alg.act(*inputs, greedy=greedy, value=value)
            return action, state, {key: info[key] for key in _RECORDED if key in info} if collecting else info

        compute = Traced(act, self.alg.model) if collecting and self.alg._traceable else act

        def step(turn: Turn) -> Move:
            inputs = self._step_inputs(turn, greedy)
            action, state, info = compute(*inputs)
            if self._filter and "noise" in inputs[0] and not greedy:
                info["noise"] = inputs[0]["noise"]
            action, info = nests.map_leaves(lambda leaf: leaf.numpy()[0], (action, info))
            state = nests.map_leaves(lambda leaf: leaf.numpy(), state)
            state = self._filter.state(state, action) if self._filter else state
            return Move(action_forms.to_env(self.action_space, action), action, state, info)

        return step

    def _step_inputs(self, turn: Turn, greedy: bool) -> tuple[Nest, Any, Nest, Any]:
        """The observation, `first`, the state and the mask, as tensors of one time step."""
        obs, state = self._preprocessing.observations(turn.obs), turn.state
        if self._filter:
            obs, state = self._filter.for_step(obs, state, greedy)
        inputs = obs, turn.first, self._mask(turn.obs, turn.action_mask, 1)
        obs, first, mask = nests.map_leaves(lambda leaf: to_tensor(leaf[None]), inputs)
        return obs, first, nests.map_leaves(lambda leaf: to_tensor(np.array(leaf)), state), mask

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
        rollout = self._filter.for_rollout(rollout) if self._filter else rollout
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
        self._state_form = self._initial_state(batch)
        outputs.check_state(self._state_form, self._state_form, batch, "The model's initial state")
        turn = Turn(spaces.blank(self.observation_space, batch), np.ones(batch, bool), self._state_form, None)
        obs, first, state, _ = self._step_inputs(turn, greedy=True)
        with paddle.no_grad():
            policy, _, next_state, _ = self.alg.network.unroll(obs, first, state)
            outputs.check_fits(policy, self.action_space, [1, batch])
        outputs.check_state(next_state, state, batch, "The state that unroll gives")
