"""The agent of every off-policy algorithm."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.agents.acting import ActingAgent
from parl_agents.algorithms.learner import LossOutput, means
from parl_agents.algorithms.off_policy import OffPolicy
from parl_agents.backend.graphs import builder
from parl_agents.backend.tensors import split, to_tensor
from parl_agents.data.hindsight import ACHIEVED, DESIRED, Goals, HindsightBuffer
from parl_agents.data.replay_buffer import ReplayBuffer, SequenceBuffer
from parl_agents.data.ring_storage import Fields
from parl_agents.data.rollout import BONUS, Episode, Experience, Rollout
from parl_agents.data.transitions import Scaler, SequenceBatch, TransitionBatch
from parl_agents.errors import InputError
from parl_agents.preprocessors import actions as action_forms
from parl_agents.preprocessors.observations import checked


class ReplayAgent(ActingAgent):
    """The agent of an off-policy algorithm, which keeps what actors collected and learns from it.

    Its keywords are the preprocessing settings. If observations are stacks of `frame_stack` frames along
    their first axis, each frame is kept once.
    """

    alg: OffPolicy[Any]
    goals: Goals | None = None
    """What `hindsight` relabels by. Only the learner needs it."""

    def __init__(
        self,
        algorithm: OffPolicy[Any],
        observation_space: Any,
        action_space: Any,
        *,
        frame_stack: int = 1,
        **settings: Any,
    ) -> None:
        if not isinstance(algorithm, OffPolicy):
            raise InputError(f"{type(algorithm).__name__} has no replay buffer, so its agent is PolicyAgent.")
        shape = getattr(observation_space, "shape", None)
        if frame_stack != 1 and not (frame_stack > 1 and shape and shape[0] % frame_stack == 0):
            raise InputError(
                f"{observation_space} is not a stack of {frame_stack} frames along its first axis."
            )
        super().__init__(algorithm, observation_space, action_space, **settings)
        self._frame_stack = frame_stack

    def learn(
        self, obs: Nest, action: Any, reward: Any, next_obs: Nest, terminal: Any, next_action_mask: Any = None
    ) -> dict[str, float]:
        """Make one update on a batch from the caller's own buffer. `terminal` is false at a time limit."""
        self._check_no_bonus()
        if next_action_mask is None and self.expects_mask:
            raise InputError("This agent was trained with action masks. Pass next_action_mask= to learn.")
        if self.alg.settings.hindsight or self.has_memory:
            raise InputError(
                "Hindsight and recurrent models cannot learn from a flat batch. Collect rollouts with "
                "actors, and call update."
            )
        obs, next_obs = (checked(self.observation_space, one) for one in (obs, next_obs))
        reward, terminal = (np.array(column, np.float32).ravel() for column in (reward, terminal))
        action, discount = action_forms.from_env(self.action_space, action), 1 - terminal
        if len(sizes := {len(leaf) for leaf in nests.leaves((obs, action, reward, next_obs, terminal))}) > 1:
            raise InputError(
                f"The arrays of the batch must have the same length, but have the lengths: {sorted(sizes)}."
            )
        if (mask := next_action_mask) is not None:
            mask = action_forms.flat_mask(self.action_space, mask, (len(reward),))
        discount *= self.alg.settings.gamma_at(self.alg.progress)
        self.preprocessing.absorb(self.preprocessing.measure_transitions(obs, reward))
        reward = self.preprocessing.rewards(reward) if self.preprocessing.rewards else reward
        with self.alg.updating():
            self.alg.steps += 1
            batch = self._preprocessed(TransitionBatch(obs, action, reward, discount, next_obs, mask))
            self.alg.engine.snapshot()
            return means(self.alg.update(batch.map(to_tensor)))

    @functools.cached_property
    def buffer(self) -> ReplayBuffer:
        """The replay buffer, which is made on first use."""
        both, settings = (self.observation_space, self.action_space), self.alg.settings
        if self.has_memory:
            return SequenceBuffer(*both, settings, self.state_form, self._frame_stack, self.buffer_fields())
        if not settings.hindsight:
            return ReplayBuffer(*both, settings, self._frame_stack, self.buffer_fields())
        if self.goals is None:
            raise InputError("hindsight needs the environment's goals: set agent.goals = Goals(environment).")
        return HindsightBuffer(*both, settings, self.goals, self.buffer_fields())

    @property
    def buffers(self) -> list[Any]:
        return [self.buffer]

    def to_experience(self, rollout: Rollout, episodes: list[Episode]) -> Experience:
        experience = super().to_experience(rollout, episodes)
        # Achieved goals are replayed as desired ones, which by themselves may not vary at all.
        for moments in experience.statistics if self.alg.settings.hindsight else ():
            for path in [path for path in moments if path.startswith(f"obs/{DESIRED}")]:
                if achieved := moments.get(path.replace(DESIRED, ACHIEVED, 1)):
                    moments[path] = moments[path].merge(achieved)
        return experience

    def learn_from(self, experience: Experience) -> dict[str, float]:
        loop = ReplayLoop(self.alg, self.buffer, self._preprocessed, self.preprocessing.rewards, self.members)
        outputs: list[LossOutput] = []
        for batch in loop.batches(experience.rollouts, outputs):
            outputs += self.alg.update(batch)
        return means(outputs) | {"gradient_updates": self.alg.updates}

    def buffer_fields(self) -> Fields:
        """Return the extras of a rollout that the buffer stores with each step. A subclass adds its own."""
        return {BONUS: ((), np.float32)} if self.intrinsic_reward else {}

    def _preprocessed(self, batch: Any) -> Any:
        observations = self.preprocessing.observations
        if isinstance(batch, SequenceBatch):
            steps = batch.transitions
            next_obs = nests.index(batch.obs, np.unravel_index(steps.next_obs, batch.first.shape))
            steps = steps._replace(next_mask=self._mask(next_obs, steps.next_mask, 1))
            return batch._replace(obs=observations(batch.obs), transitions=steps)
        return batch._replace(
            obs=observations(batch.obs),
            next_obs=observations(batch.next_obs),
            next_mask=self._mask(batch.next_obs, batch.next_mask, 1),
        )


class ReplayLoop(NamedTuple):
    """Adds rollouts to a buffer, and draws the minibatches for the gradient steps that are then due."""

    alg: OffPolicy[Any]
    buffer: ReplayBuffer
    preprocessed: Callable[[Any], Any]
    """Converts a batch as the buffer has it to one for the model."""
    scaled: Scaler
    members: int = 1
    """This many of the buffer's steps make one step of the environment."""

    def batches(self, rollouts: Sequence[Rollout], outputs: list[LossOutput]) -> Iterator[Any]:
        """Yield each minibatch as tensors. The caller adds what its losses gave to `outputs`."""
        buffer, before = self.buffer, self.buffer.steps // self.members
        for rollout in rollouts:
            buffer.add(rollout)
        self.alg.steps += (now := buffer.steps // self.members) - before
        for rows, batch in self._minibatches(self._updates_due(now) - self._updates_due(before)):
            self.alg.engine.snapshot()
            known = len(outputs)
            yield batch
            if self.alg.settings.prioritized:
                buffer.set_errors(rows, self._td_error(outputs[known:]))

    def _updates_due(self, steps: int) -> int:
        """Count the updates by `steps` alone, so that the actors' speed cannot change their number."""
        s = self.alg.settings
        return math.floor(s.updates_per_step * max(0, steps - s.learning_starts) + 1e-6)

    def _td_error(self, outputs: Sequence[LossOutput]) -> np.ndarray:
        errors = next((one.td_error for one in outputs if one.td_error is not None), None)
        if errors is None or errors.size != self.alg.settings.minibatch_size:
            raise InputError(
                "prioritized=true needs a loss whose LossOutput has a td_error for each transition."
            )
        return errors.ravel()

    def _minibatches(self, count: int) -> Iterator[tuple[np.ndarray, Any]]:
        size, most = self.alg.settings.minibatch_size, self.buffer.most_at_once
        for done in range(0, count, most):
            rows, drawn = self.buffer.sample(self.alg.progress, self.scaled, min(most, count - done))
            drawn = self.preprocessed(drawn).map(to_tensor)
            if len(rows) == size:
                yield rows, drawn
                continue
            count_drawn, leaves = len(rows) // size, list[Any]()
            build = builder(drawn, Tensor, leaves)
            parts = zip(*(split(leaf, [size] * count_drawn, 0) for leaf in leaves), strict=True)
            yield from zip(np.split(rows, count_drawn), map(build, parts), strict=True)
