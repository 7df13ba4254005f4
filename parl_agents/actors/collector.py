"""The one loop in which an agent meets its environments."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.actors.late_rewards import LateRewards
from parl_agents.actors.runner import open_runner
from parl_agents.data.rollout import COST, ActionOutput, Episode, Experience, Rollout
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.envs.vector import SOLO, EnvStep, Observed
from parl_agents.preprocessors.rewards import RewardScaler

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent

_LEAST_STEPS, _LEAST_ROLLOUTS = 500, 4
"""Shorter episodes are not staggered, as each phase comes round again before it is forgotten."""


class Collector:
    """Steps its environments on from where the last rollout ended.

    With a `step_limit`, episodes are cut after that many steps.
    """

    holds_back_last_steps = True
    """Whether an agent's last step may wait for a later rollout: see `LateRewards`."""

    def __init__(self, agent: LearningAgent, spec: ActorSpec, step_limit: int | None = None) -> None:
        self.agent, self._spec, environment = agent, spec, spec.environment
        self._waits = np.zeros(len(spec.env_seeds), np.int64)
        value = agent.alg.records_values and not spec.overlaps
        self._runner = open_runner(
            agent, environment, spec.env_seeds, spec.threads, step_limit, value=value, collecting=True
        )
        self._origins = {
            name: np.array([[seed << 16 | k, 0] for seed in spec.env_seeds], np.int64)
            for k, name in enumerate(agent.policy_of)
            if name in self._runner.observed
        }
        can_leave = environment.agents and not environment.is_turn_based
        self._late_rewards = {
            name: LateRewards(self.holds_back_last_steps) for name in self._origins if can_leave
        }
        for scaler in self._scalers():
            scaler.returns = np.zeros(1)  # The agent may have served other environments before.

    def collect(self, version: int) -> Experience:
        """Collect one rollout. `version` is that of the weights that act."""
        runner, environment, earlier = self._runner, self._spec.environment, self._runner.steps
        self._records = {
            name: _Record(runner.observed[name], runner.first[name], runner.state[name])
            for name in self._origins
        }
        episodes, rollouts = self._play(), {}
        for name, record in self._records.items():
            origin = self._origins[name]
            task = None if runner.task is None else np.tile(runner.task, (len(record.over), 1))
            rollouts[name] = record.rollout(
                environment.settings.clip_rewards, version=version, origin=origin, task=task
            )
            if name in self._late_rewards:
                rollouts[name] = self._late_rewards[name].credit(rollouts[name], record.states, record.over)
            self._origins[name] = np.add(origin, [0, len(rollouts[name].reward)])
        self._records = {}
        experience = runner.policy_map.to_experience(rollouts, episodes, runner.steps - earlier)
        return dataclasses.replace(experience, warnings=list(environment.warn.messages))

    def extras(self, state: Nest, step: EnvStep) -> dict[str, Nest]:
        """Return what else to record of a `step`, given the recurrent `state` before it."""
        return {}

    def snapshot(self) -> dict[str, Any]:
        """Return all that the next rollout depends on, apart from the weights and the random streams."""
        returns = [scaler.returns for scaler in self._scalers()]
        held = {"returns": returns, "origins": dict(self._origins), "waits": self._waits}
        return {"match": self._runner.snapshot()} | held

    def restore(self, snapshot: dict[str, Any]) -> bool:
        """Go on from a snapshot, and return whether the open episodes do. If not, new ones begin."""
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
        """Close the environments."""
        self._runner.close()

    def _play(self) -> list[Episode]:
        """Take the steps of one rollout, and return the episodes that ended."""
        staggers, episodes = self._spec.environment.settings.stagger_episodes, list[Episode]()
        for _ in range(self._spec.rollout_steps):
            episodes += (ended := self._step(self._waits == 0 if staggers else None)).values()
            if staggers:
                self._waits = next_waits(self._waits, ended.values(), self._spec.rollout_steps)
        return episodes

    def _step(self, active: np.ndarray | None) -> dict[int, Episode]:
        """Take and record one step in the `active` environments, or in all."""
        moves, self._last_steps, ended = self._runner.step(active)
        for name, record in self._records.items():
            step = self._last_steps[name]
            record.add(
                moves[name], step, self._runner.first[name], active, self.extras(record.states[-1], step)
            )
        return ended

    def _scalers(self) -> list[RewardScaler]:
        policies = self.agent.policies.values()
        return [policy.preprocessing.rewards for policy in policies if policy.preprocessing.rewards]


class EpisodeCollector(Collector):
    """Plays one whole episode in each environment, of at most `rollout_steps`."""

    def __init__(self, agent: LearningAgent, spec: ActorSpec) -> None:
        super().__init__(agent, spec, spec.rollout_steps)

    def _play(self) -> list[Episode]:
        limit, environment = self._spec.rollout_steps, self._spec.environment
        active, episodes = np.ones(len(self._spec.env_seeds), bool), list[Episode]()
        for _ in range(limit):
            episodes += self._step(active).values()
            # A lone agent's episode can end for learning while its game goes on, as with a lost life.
            first, steps = self._runner.first, self._last_steps
            active = active & ~(first[SOLO] if SOLO in steps else next(iter(steps.values())).over)
            if not active.any():
                break
        if limit < (environment.time_limit or math.inf) and any(one.length == limit for one in episodes):
            environment.warn(f"Episodes end at rollout_steps={limit:,}. If the task goes on, raise that.")
        return episodes


@dataclass(frozen=True)
class ActorSpec:
    """What one actor is to do."""

    make_agent: Callable[[], LearningAgent]
    environment: Environment
    env_seeds: Sequence[int]
    rollout_steps: int
    threads: int
    collector: type[Collector] = Collector
    overlaps: bool = False
    """Whether it collects while the learner learns. Its values are then outdated when they arrive."""

    def renewed(self, *keys: int) -> ActorSpec:
        """Return a copy with other seeds, so that an actor that takes over plays no episode a second time."""
        seeds = [env_seeds([seed, *keys], Stream.RENEWAL, 1)[0] for seed in self.env_seeds]
        return dataclasses.replace(self, env_seeds=seeds)


class _Record:
    """One agent's steps, on their way to a rollout."""

    def __init__(self, observed: Observed, first: np.ndarray, state: Nest) -> None:
        self._seen = [(observed.obs, first, observed.action_mask)]
        self._taken: list[Any] = []
        self._finals: list[Any] = []
        self._present, self._everywhere = observed.present, np.ones(len(first), bool)
        self.states = [state]
        """The recurrent state before each step, and after the last."""
        self.over: list[np.ndarray] = []

    def add(
        self,
        move: ActionOutput,
        step: EnvStep,
        first: np.ndarray,
        active: np.ndarray | None,
        extras: dict[str, Nest],
    ) -> None:
        valid = self._everywhere if active is None else active
        if self._present is not None:
            valid = valid & self._present
        self._seen.append((step.observed.obs, first, step.observed.action_mask))
        extras = move.info | extras
        if step.cost is not None:
            extras[COST] = step.cost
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


def next_waits(waits: np.ndarray, ended: Collection[Episode], rollout_steps: int) -> np.ndarray:
    """Return how many more steps each environment pauses, after a step in which these episodes `ended`.

    This takes long episodes of a fixed length out of lockstep. In lockstep each rollout shows one phase of
    the episode, and an on-policy learner fits that phase and forgets the others. Once all episodes end
    together, the next ones begin at even intervals. So no step is lost, and no episode is cut.
    """
    if len(ended) == len(waits):
        length = min(episode.length for episode in ended)
        if length >= max(_LEAST_STEPS, _LEAST_ROLLOUTS * rollout_steps):
            return np.arange(len(waits)) * length // len(waits)
    return np.maximum(waits - 1, 0)
