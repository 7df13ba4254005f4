"""What the agents of all algorithms share: acting, and the preprocessing that goes with the weights."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from gymnasium.spaces import Dict

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.agents.base import LearningAgent
from parl_agents.agents.bonuses import IntrinsicReward
from parl_agents.agents.preprocessing import PREFIX, Preprocessing
from parl_agents.algorithms.learner import Learner
from parl_agents.algorithms.state import under
from parl_agents.backend.tensors import to_array, to_tensor
from parl_agents.core.bases import Hooks
from parl_agents.core.weights import Weights
from parl_agents.data.rollout import EXPLORED, ActionOutput, Episode, Experience, PolicyInput, Rollout, Step
from parl_agents.envs.vector import SOLO, Masks
from parl_agents.errors import InputError
from parl_agents.models import outputs
from parl_agents.models.built_in import entity_sets, pointed_set
from parl_agents.models.noise import CorrelatedNoise
from parl_agents.preprocessors import actions
from parl_agents.preprocessors import actions as action_forms
from parl_agents.preprocessors.frames import FramePreprocessor
from parl_agents.preprocessors.observations import checked
from parl_agents.preprocessors.sets import EntitySets
from parl_agents.settings.algorithms import uses_bonus
from parl_agents.settings.groups import AgentSettings
from parl_agents.settings.models import SETTINGS

NO_MASK = (
    "This agent was trained with action masks, and without one it would take forbidden actions. Pass the "
    "environment's mask as action_mask=, or a mask of ones if every action is allowed."
)
_JUMP = 5.0
"""If the unit of rewards grows by this factor at once, gradients of earlier updates are no guide any more."""
_INTRINSIC = "intrinsic_reward:"
_RECORDED = ("log_prob", "dist_params", "value", EXPLORED)


class ActingAgent(LearningAgent):
    """The agent of one policy, which converts between an environment's spaces and an algorithm.

    Its keywords are the preprocessing settings, such as `normalize_observations`.
    """

    alg: Any
    members = 1
    """How many agents of an environment follow this policy."""
    expects_mask = False
    """It was trained with action masks from `info`, so a call without one is refused."""

    def __init__(
        self, algorithm: Learner[Any], observation_space: Any, action_space: Any, **settings: Any
    ) -> None:
        super().__init__(algorithm)
        spaces.check_supported(observation_space, "observation")
        spaces.check_supported(action_space, "action")
        self.observation_space, self.action_space = observation_space, action_space
        self.hooks = Hooks(model := algorithm.model)
        self.sets = EntitySets(observation_space, action_space, entity_sets(model), pointed_set(model))
        self.preprocessing = Preprocessing(
            observation_space,
            AgentSettings.parse(settings),
            algorithm.settings.gamma,
            self.hooks.raw_inputs,
            self.sets.masks,
        )
        self.mask_in_obs = isinstance(observation_space, Dict) and spaces.MASK_KEY in observation_space.spaces
        self.resize: FramePreprocessor | None = None
        noise_size = self.hooks.noise_size
        self.filter_inputs = None if noise_size is None else FilterInputs(action_space, noise_size)
        self._noise = CorrelatedNoise(algorithm.settings.noise_steps, self._correlated_share)
        self.intrinsic_reward: IntrinsicReward | None = None
        if uses_bonus(algorithm.settings):
            self.intrinsic_reward = IntrinsicReward(algorithm.settings, observation_space, action_space)
        self._check_model()

    @property
    def policies(self) -> Mapping[str, ActingAgent]:
        return {SOLO: self}

    @property
    def policy_of(self) -> Mapping[str, str]:
        return {SOLO: SOLO}

    @property
    def buffers(self) -> list[Any]:
        return []

    @property
    def has_memory(self) -> bool:
        """Whether the model has a recurrent state."""
        return bool(nests.leaves(self.state_form))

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
        """Choose actions for a batch of raw observations.

        `state` is that of the last step, or None at the start; `first` marks the observations that
        open an episode. `action_mask` is for a mask from `info`: one in `obs` is found there.
        Parts of `obs` that only the critic sees may be left out, and then there is no `value`.
        """
        given = self.policy_input(obs, state, first, action_mask)
        if self.mask_in_obs or given.action_mask is not None:
            Masks(self.sets.spaces_for(given.obs)[1]).check(given.obs, given.action_mask)
        lacks_keys = isinstance(obs, Mapping) and not obs.keys() >= set(self.hooks.critic_only)
        return self.step_function(greedy, value and not (greedy or lacks_keys))(given).as_step(greedy)

    def update(self, experience: Experience) -> dict[str, float]:
        rewards = self.preprocessing.rewards
        unit = rewards.unit if rewards and rewards.moments.samples else math.inf
        with self.preprocessing.absorbing(experience.statistics):
            if rewards and rewards.unit > _JUMP * unit:  # A rare large reward has just proved to recur.
                self._forget_gradients()
            with self.alg.updating():
                if not (intrinsic := self.intrinsic_reward):
                    return self.learn_from(experience)
                rollouts = [intrinsic.added(one, self.alg.progress) for one in experience.rollouts]
                metrics = self.learn_from(dataclasses.replace(experience, rollouts=rollouts))
                return metrics | {"mean_bonus": intrinsic.mean}

    def get_weights(self) -> Weights:
        """Return the model's weights, and the normalisers' statistics."""
        return super().get_weights() | self.preprocessing.get_weights()

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        self.preprocessing.check(weights)
        super().set_weights(
            {name: array for name, array in weights.items() if not name.startswith((PREFIX, SETTINGS))}
        )
        self.preprocessing.set_weights(weights)

    def get_state(self) -> dict[str, np.ndarray]:
        own = self.intrinsic_reward.get_state() if self.intrinsic_reward else {}
        return self.alg.get_state() | {_INTRINSIC + name: array for name, array in own.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.alg.set_state({name: state[name] for name in state if not name.startswith(_INTRINSIC)})
        if self.intrinsic_reward:
            self.intrinsic_reward.set_state(under(state, _INTRINSIC))

    # The rest is for the package's actors and training loop.

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Undo an `update` that succeeded in this block if the block raises an error later."""
        statistics = self.preprocessing.get_weights()
        with self.alg.updating():
            self.alg.engine.snapshot()
            try:
                yield
            except BaseException:
                self.preprocessing.set_weights(statistics)
                raise

    def initial_state(self, batch: int) -> Nest:
        """Return the recurrent state of `batch` episodes that have not begun."""
        state = nests.map_leaves(lambda leaf: leaf.numpy(), self.alg.initial_state(batch))
        return self.filter_inputs.initial_state(state, batch) if self.filter_inputs else state

    def policy_input(
        self, obs: Nest, state: Nest = None, first: Any = None, action_mask: Any = None
    ) -> PolicyInput:
        """Check the arguments of `act`. A row's mask may allow nothing here, as an absent agent's does."""
        if self.resize is not None and np.shape(obs)[1:] != self.observation_space.shape and np.ndim(obs) > 2:
            obs = np.array([self.resize.reset(image) for image in obs])
        observed, acted = self.sets.spaces_for(obs)
        if isinstance(obs, Mapping) and (left_out := set(self.hooks.critic_only) - obs.keys()):
            seen = Dict([pair for pair in observed.items() if pair[0] not in left_out])
            obs = checked(seen, obs)
            obs = spaces.blank(observed, len(nests.leaves(obs)[0])) | obs
        obs = checked(observed, obs)
        batch = len(nests.leaves(obs)[0])
        first = np.full(batch, state is None) if first is None else np.array(first, bool)
        if first.shape != (batch,):
            raise InputError(f"first must have shape {(batch,)}, not {first.shape}.")
        if state is None:
            state = self.initial_state(batch)
        else:
            outputs.check_state(state, self.state_form, batch, "The state")
        if action_mask is None and self.expects_mask:
            raise InputError(NO_MASK)
        mask = None if action_mask is None else action_forms.flat_mask(acted, action_mask, (batch,))
        return PolicyInput(obs, first, state, mask)

    def step_function(
        self, greedy: bool, value: bool, collecting: bool = False
    ) -> Callable[[PolicyInput], ActionOutput]:
        """Return a function that acts on checked arrays.

        While `collecting`, batches keep their shapes, so it can be compiled.
        """

        def act(*inputs: Any) -> tuple[Nest, Nest, dict[str, Nest]]:
            action, state, info = self.alg.act(*inputs, greedy=greedy, value=value)
            return action, state, {key: info[key] for key in _RECORDED if key in info} if collecting else info

        name = f"{type(self.alg).__name__}.act(greedy={greedy}, value={value})"
        is_correlated = collecting and self.alg.settings.correlated_noise
        noise = self._noise.step if is_correlated else contextlib.nullcontext

        def compute(*inputs: Nest) -> Nest:
            engine = self.alg.engine
            with engine.running(training=collecting), noise():
                if collecting and self.alg.acts_compiled and (graph := engine.graph(act, name, *inputs)):
                    graph.run()
                    return graph.results()
                return nests.map_leaves(to_array, act(*nests.map_leaves(to_tensor, inputs)))

        def step(given: PolicyInput) -> ActionOutput:
            inputs = self._step_inputs(given, greedy)
            action, state, info = compute(*inputs)
            if self.filter_inputs and "noise" in inputs[0] and not greedy:
                info["noise"] = inputs[0]["noise"]
            action, info = nests.index((action, info), 0)
            state = self.filter_inputs.state(state, action) if self.filter_inputs else state
            return ActionOutput(action_forms.to_env(self.action_space, action), action, state, info)

        return step

    def _step_inputs(self, given: PolicyInput, greedy: bool) -> tuple[Nest, Any, Nest, Any]:
        """Return the observation, `first`, the state and the mask, as arrays of one time step."""
        obs, state = self.preprocessing.observations(given.obs), given.state
        if self.filter_inputs:
            obs, state = self.filter_inputs.for_step(obs, state, greedy)
        inputs = obs, given.first, self._mask(given.obs, given.action_mask, 1)
        obs, first, mask = nests.index(inputs, None)
        return obs, first, nests.map_leaves(np.array, state), mask

    def to_experience(self, rollout: Rollout, episodes: list[Episode]) -> Experience:
        """Return what an actor sends for a rollout."""
        self._noise.restart()
        statistics = [self.preprocessing.measure(rollout)]
        return Experience(int(rollout.valid.sum()), episodes, rollouts=[rollout], statistics=statistics)

    def learn_from(self, experience: Experience) -> dict[str, float]:
        """Hand the experience to the algorithm, within `update`. By default its `batches` go as they are."""
        if experience.rollouts:
            raise InputError(
                f"The actors produce rollouts, but {type(self).__name__} only passes batches to its "
                "algorithm. Subclass it, override learn_from(experience), and name that class as the "
                "family's agent_class."
            )
        if not experience.statistics and self.preprocessing.unfitted():
            raise InputError(
                "The normalisers would stay empty, as this source's experience has no statistics. Set "
                "normalize_observations=false and scale_rewards=false, or fit them in your own learn_from."
            )
        return self.alg.update(experience.batches) if experience.batches else {}

    def _check_no_bonus(self) -> None:
        """Refuse a flat batch if there is an exploration bonus, which is computed from whole rollouts."""
        if self.intrinsic_reward:
            raise InputError("intrinsic_reward needs rollouts, not a flat batch. Use update, with actors.")

    def _forget_gradients(self) -> None:
        """Restart the optimiser, whose old moments would keep its steps too small for a long time."""
        self.alg.engine.set_state({})
        self.alg.refresh()

    def _correlated_share(self) -> float:
        return self.alg.settings.correlated_noise * (1 - self.alg.progress)

    def _mask(self, obs: Nest, mask: np.ndarray | None, batch_axes: int) -> np.ndarray | None:
        if self.mask_in_obs:
            mask = action_forms.allowed(self.sets.spaces_for(obs, batch_axes)[1], obs, mask, batch_axes)
        return self.sets.among_present(obs, mask)

    def _check_model(self) -> None:
        """Try the model on one step, so that a wrong shape is reported before training."""
        batch = 3
        self.state_form = self.initial_state(batch)
        outputs.check_state(self.state_form, self.state_form, batch, "The model's initial state")
        given = PolicyInput(
            spaces.blank(self.observation_space, batch), np.ones(batch, bool), self.state_form, None
        )
        with self.alg.engine.running(training=False):
            inputs = self._step_inputs(given, greedy=True)[:3]
            self.alg.setup(self.action_space, *nests.map_leaves(to_tensor, inputs))
        self.alg.refresh()


class FilterInputs:
    """Gives a model with a `noise_size` the last action and some noise beside each observation.

    Both are recorded in the rollout, so the model stays a plain function, and learning finds the same belief
    as acting did. The agent's recurrent state holds the model's as `memory`, beside `last_action`.
    """

    def __init__(self, action_space: Any, noise_size: int) -> None:
        self._action_space, self._noise_size = action_space, noise_size

    def initial_state(self, memory: Nest, batch: int) -> Nest:
        """Return the agent's first recurrent state, given the model's."""
        return self.state(
            memory, actions.from_env(self._action_space, spaces.blank(self._action_space, batch))
        )

    @staticmethod
    def state(memory: Nest, last_action: Nest) -> Nest:
        """Return the agent's recurrent state."""
        return {"memory": memory, "last_action": last_action}

    def for_step(self, obs: Nest, state: Nest, greedy: bool) -> tuple[Nest, Nest]:
        """Return the model's observation and state. Greedy acting takes the mean belief."""
        shape = [len(nests.leaves(obs)[0]), self._noise_size]
        noise = np.zeros(shape, np.float32) if greedy or not self._noise_size else paddle.randn(shape).numpy()
        return self.joined(obs, nests.map_leaves(np.array, state["last_action"]), noise), state["memory"]

    def for_rollout(self, rollout: Rollout) -> Rollout:
        """Return the rollout with the model's inputs. Rows that only bootstrap have no noise."""
        steps, columns = rollout.first.shape
        noise = np.zeros((steps, columns, self._noise_size), np.float32)
        noise[:-1] = rollout.extras.get("noise", 0)
        last_action = nests.concatenate([nests.index(rollout.state["last_action"], None), rollout.action])
        changed = {"obs": self.joined(rollout.obs, last_action, noise)}
        if rollout.final_obs is not None:
            final = self.for_step(rollout.final_obs, rollout.final_state, greedy=True)
            changed |= dict(zip(("final_obs", "final_state"), final, strict=True))
        states = {name: getattr(rollout, name)["memory"] for name in ("state", "last_state")}
        return dataclasses.replace(rollout, **changed, **states)

    def joined(self, obs: Nest, last_action: Nest, noise: Any) -> Nest:
        """Return the model's observation."""
        return {"obs": obs, "last_action": last_action} | ({"noise": noise} if self._noise_size else {})
