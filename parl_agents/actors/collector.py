"""The one loop in which an agent meets its environments."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents.core.rollout import Episode, Experience, Rollout
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.envs.vector import Scorekeeper
from parl_agents.preprocessors.actions import to_env

if TYPE_CHECKING:
    from parl_agents.agents.policy import PolicyAgent


@dataclass(frozen=True)
class Assignment:
    """What one actor is to do."""

    make_agent: Callable[[], PolicyAgent]
    environment: Environment
    env_seeds: Sequence[int]
    rollout_steps: int
    threads: int

    def renewed(self, *keys: int) -> Assignment:
        """With other seeds, so that an actor that takes over plays no episode a second time."""
        seeds = [env_seeds([seed, *keys], Stream.RENEWAL, 1)[0] for seed in self.env_seeds]
        return dataclasses.replace(self, env_seeds=seeds)


class Collector:
    """Steps its environments on from where the last rollout ended."""

    def __init__(self, agent: PolicyAgent, assignment: Assignment) -> None:
        self.agent, self._steps, self._count = agent, assignment.rollout_steps, len(assignment.env_seeds)
        self._whole_episodes = agent.alg.whole_episodes
        self._act = agent._collecting(value=agent.alg.records_values)
        self._clip_rewards = assignment.environment.settings.clip_rewards
        limit = assignment.rollout_steps if self._whole_episodes else None
        self._envs = assignment.environment.make_vector(assignment.env_seeds, assignment.threads, limit)
        self._scores = Scorekeeper(self._count)
        self._observed = self._envs.reset()
        self._first = np.ones(self._count, bool)
        self._state = agent._initial_state(self._count)

    def collect(self, version: int) -> Experience:
        """One rollout, acted by weights of the given version."""
        start_state, active = self._state, np.ones(self._count, bool)
        seen = [(self._observed.obs, self._first, self._observed.action_mask)]
        taken: list[Any] = []
        finals, episodes = [], []
        while len(taken) < self._steps and active.any():
            obs, first, mask = seen[-1]
            action, self._state, extras = self.agent._act(self._act, obs, first, self._state, mask)
            step = self._envs.step(
                to_env(self.agent.action_space, action), active if self._whole_episodes else None
            )
            self._observed, self._first = step.observed, step.terminated | step.truncated | ~active
            seen.append((step.observed.obs, self._first, step.observed.action_mask))
            taken.append((action, step.reward, step.terminated, step.truncated, active, extras))
            episodes += [Episode(score, length) for _, score, length in self._scores.add(step, active)]
            if step.final_obs is not None:
                finals.append((step.final_obs, nests.index(self._state, step.truncated)))
            if self._whole_episodes:
                active = ~self._first

        obs, first, mask = nests.stack(seen)
        action, reward, terminated, truncated, valid, extras = nests.stack(taken)
        reward = (reward.clip(-1, 1) if self._clip_rewards else reward).astype(np.float32)
        final_obs, final_state = nests.concatenate(finals) if finals else (None, None)
        rollout = Rollout(
            obs,
            first,
            action,
            reward,
            terminated,
            truncated,
            valid,
            extras,
            start_state,
            mask,
            final_obs,
            final_state,
            version,
        )
        return self.agent._digest(rollout, episodes)

    def close(self) -> None:
        self._envs.close()
