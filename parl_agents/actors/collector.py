"""The one loop in which an agent meets its environments."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.actors import stagger
from parl_agents.actors.late_rewards import LateRewards
from parl_agents.actors.self_play import open_runner
from parl_agents.data.recording import for_replay
from parl_agents.data.rollout import Episode, Experience, Rollout
from parl_agents.data.steps import ActionOutput
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.envs.vector import SOLO, EnvStep, Observed
from parl_agents.preprocessors.rewards import RewardScaler
from parl_agents.settings.joint import JointSettings

if TYPE_CHECKING:
    from parl_agents.agents.interface import LearningAgent


@dataclass(frozen=True)
class ActorSpec:
    """What one actor is to do."""

    make_agent: Callable[[], LearningAgent]
    environment: Environment
    env_seeds: Sequence[int]
    rollout_steps: int
    threads: int

    def renewed(self, *keys: int) -> ActorSpec:
        """With other seeds, so that an actor that takes over plays no episode a second time."""
        seeds = [env_seeds([seed, *keys], Stream.RENEWAL, 1)[0] for seed in self.env_seeds]
        return dataclasses.replace(self, env_seeds=seeds)


class Collector:
    """Steps its environments on from where the last rollout ended."""

    def __init__(self, agent: LearningAgent, spec: ActorSpec) -> None:
        self.agent, self._steps, self._count = agent, spec.rollout_steps, len(spec.env_seeds)
        self._whole_episodes = agent.alg.whole_episodes
        self._clip_rewards = spec.environment.settings.clip_rewards
        self._staggers = spec.environment.settings.stagger_episodes and not self._whole_episodes
        self._waits = np.zeros(self._count, np.int64)
        self._warn = spec.environment.warn
        limit = spec.rollout_steps if self._whole_episodes else None
        self._cuts = limit is not None and limit < (spec.environment.time_limit or math.inf)
        self._runner = open_runner(
            agent,
            spec.environment,
            spec.env_seeds,
            spec.threads,
            limit,
            value=agent.alg.records_values,
            collecting=True,
        )
        self._origins = {
            name: np.array([[seed << 16 | k, 0] for seed in spec.env_seeds], np.int64)
            for k, name in enumerate(agent.policy_of)
            if name in self._runner.observed
        }
        can_leave = spec.environment.agents and not spec.environment.is_turn_based
        is_joint = isinstance(agent.alg.settings, JointSettings)
        self._late_rewards = {name: LateRewards(is_joint) for name in self._origins if can_leave}
        for scaler in self._scalers():
            scaler.returns = np.zeros(1)  # The agent may have served other environments before.

    def collect(self, version: int) -> Experience:
        """One rollout, acted by weights of the given version."""
        runner, policy_map = self._runner, self._runner.policy_map
        records = {
            name: _Record(
                runner.observed[name], runner.first[name], runner.state[name], self.agent.alg.settings
            )
            for name in self._origins
        }
        active, earlier = np.ones(self._count, bool), runner.steps
        episodes: list[Episode] = []
        for _ in range(self._steps):
            if self._staggers:
                active = self._waits == 0
            moves, steps, ended = runner.step(active if self._whole_episodes or self._staggers else None)
            for name, record in records.items():
                record.add(moves[name], steps[name], runner.first[name], active)
            episodes += ended.values()
            if self._staggers:
                self._waits = stagger.next_waits(self._waits, ended.values(), self._steps)
            if self._whole_episodes:
                active = active & ~(runner.first[SOLO] if SOLO in steps else steps[name].over)
                if not active.any():
                    break
        if self._cuts and any(one.length == self._steps for one in episodes):
            self._warn(f"Episodes end at rollout_steps={self._steps:,}. If the task goes on, raise that.")
        rollouts = {}
        for name, origin in self._origins.items():
            record = records[name]
            rollouts[name] = record.rollout(self._clip_rewards, version=version, origin=origin)
            if name in self._late_rewards:
                rollouts[name] = self._late_rewards[name].credit(rollouts[name], record.states, record.over)
            self._origins[name] = np.add(origin, [0, len(rollouts[name].reward)])
        experience = policy_map.to_experience(rollouts, episodes, runner.steps - earlier)
        return dataclasses.replace(experience, warnings=list(self._warn.messages))

    def snapshot(self) -> dict[str, Any]:
        """Between rollouts: all that the next one depends on, but for the weights and the random streams."""
        returns = [scaler.returns for scaler in self._scalers()]
        held = {"returns": returns, "origins": dict(self._origins), "waits": self._waits}
        return {"match": self._runner.snapshot()} | held

    def restore(self, snapshot: dict[str, Any]) -> bool:
        """Whether the open episodes go on. If not, new ones begin."""
        if is_exact := self._runner.restore(snapshot["match"]):
            for scaler, returns in zip(self._scalers(), snapshot["returns"], strict=True):
                scaler.returns = returns
            self._origins |= snapshot.get("origins", {})
            self._waits = snapshot.get("waits", self._waits)
        return is_exact

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each environment."""
        return self._runner.call(name, *args, **kwargs)

    def close(self) -> None:
        self._runner.close()

    def _scalers(self) -> list[RewardScaler]:
        policies = self.agent.policies.values()
        return [policy.preprocessing.rewards for policy in policies if policy.preprocessing.rewards]


class _Record:
    """One agent's steps, on their way to a rollout."""

    def __init__(self, observed: Observed, first: np.ndarray, state: Nest, settings: Any) -> None:
        self._settings = settings
        self._seen = [(observed.obs, first, observed.action_mask)]
        self._taken: list[Any] = []
        self._finals: list[Any] = []
        self._present = observed.present
        self.states = [state]
        """The recurrent state before each step, and after the last."""
        self.over: list[np.ndarray] = []

    def add(self, move: ActionOutput, step: EnvStep, first: np.ndarray, active: np.ndarray) -> None:
        valid = active if self._present is None else active & self._present
        self._seen.append((step.observed.obs, first, step.observed.action_mask))
        extras = move.info | for_replay(self._settings, self.states[-1], step)
        self._taken.append((move.sampled, step.reward, step.terminated, step.truncated, valid, extras))
        if step.final_obs is not None:
            self._finals.append((step.final_obs, nests.index(move.state, step.truncated), step.final_mask))
        self._present = step.observed.present
        self.states.append(move.state)
        self.over.append(step.over)

    def rollout(self, clip_rewards: bool, **fields: Any) -> Rollout:
        obs, first, mask = nests.stack(self._seen)
        action, reward, *rest = nests.stack(self._taken)
        reward = (reward.clip(-1, 1) if clip_rewards else reward).astype(np.float32)
        finals = nests.concatenate(self._finals) if self._finals else (None, None, None)
        steps = (obs, first, action, reward, *rest, self.states[0], mask, *finals[:2])
        return dataclasses.replace(
            Rollout(*steps), last_state=self.states[-1], final_mask=finals[2], **fields
        )
