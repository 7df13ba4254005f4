"""The family of the algorithms that learn from a replay buffer."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents._runtime import streams_preserved
from parl_agents.actors.base import Source
from parl_agents.actors.collector import Collector
from parl_agents.config import edits, presets
from parl_agents.config.config import Config
from parl_agents.config.recipes import Recipe
from parl_agents.data.dataset import Dataset
from parl_agents.data.hindsight import Goals, outcome
from parl_agents.data.replay_buffer import ReplayBuffer
from parl_agents.data.ring_storage import row_bytes
from parl_agents.envs.spec import EnvironmentSpec
from parl_agents.envs.vector import EnvStep
from parl_agents.errors import InputError
from parl_agents.families import cloned, datasets
from parl_agents.families.base import SourceSpec
from parl_agents.families.limits import ConstrainedFamily
from parl_agents.families.memory_check import Footprint, gigabytes
from parl_agents.settings.base import Count, Settings
from parl_agents.settings.off_policy import ControlSettings, OffPolicySettings
from parl_agents.storage.checkpoints import Checkpoint
from parl_agents.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent


class ReplayFamily(ConstrainedFamily):
    """DQN, SAC, TD3, DDPG, OAC and other subclasses of `OffPolicy`."""

    recipe = "_off_policy"
    agent_class = "parl_agents.agents:ReplayAgent"

    def defaults(
        self, recipe: Recipe, tuned: Mapping[str, Any], given: Mapping[str, Any], environment: EnvironmentSpec
    ) -> dict[str, Any]:
        """In a short run, cap the random start and the fall of ε. A small buffer caps the start too."""
        merged = {**tuned, **given}
        s = _Sizes.parse({key: merged[key] for key in _Sizes.model_fields if key in merged})
        is_published = presets.replaces_recipe(presets.names(given))
        caps = {
            "learning_starts": max(1000, min(s.steps // 5, s.buffer_size)),
            "exploration_steps": max(1000, s.steps // (2 if is_published else 4)),
        }
        capped = {key: min(tuned[key], cap) for key, cap in caps.items() if key in tuned}
        return super().defaults(recipe, tuned, given, environment) | capped

    def check(self, config: Config, environment: EnvironmentSpec) -> None:
        if config.environment.stagger_episodes:
            raise InputError("stagger_episodes is for on-policy algorithms. Leave it out.")
        if (
            not (config.run.dataset or config.run.init_from)
            and config.run.steps < config.learner.learning_starts
        ):
            warnings.warn(
                f"The run ends before learning_starts={config.learner.learning_starts:,}, so it only fills "
                "its replay buffer. Resume it with more steps to learn.",
                stacklevel=5,
            )

    def check_edits(self, edited: Collection[str], folder: RunFolder) -> None:
        if "entropy_coeff" in edited:
            raise InputError(
                "entropy_coeff was edited in config.yaml, but it is only the initial temperature, and the "
                "checkpoint has a later one. Put the old value back. A callback can set alg.entropy_coeff."
            )
        of_the_task = [key for key in edited if key in edits.OF_THE_TASK]
        if of_the_task and (files := sorted(folder.root.glob("replay*"))):
            raise InputError(
                f"{of_the_task[0]} has changed since the checkpoint, and the replay buffer is of the old "
                f"task. Put the old value back, or move {files[0]} away to go on with an empty buffer."
            )

    def memory_needs(self, footprint: Footprint) -> dict[str, int]:
        s = footprint.config.learner
        rows = s.minibatch_size
        if footprint.config.has_own_model or footprint.state():
            rows = math.ceil(rows / s.sequence_length) * (s.sequence_length + s.burn_in)
        buffer = self.row_bytes(footprint) * s.buffer_size
        return {
            footprint.named("a minibatch", "minibatch_size sequence_length burn_in quantiles"): (
                footprint.minibatch(s.minibatch_size, rows)
            ),
            f"the replay buffer (buffer_size={s.buffer_size:,}: {gigabytes(buffer)})": buffer,
        }

    def row_bytes(self, footprint: Footprint) -> int:
        """Return the bytes that one step takes in the buffers. Each policy has a buffer of its own."""
        stack, names = footprint.environment.settings.frame_stack or 1, footprint.leaders
        rows = sum(row_bytes(*footprint.spaces[name], stack) for name in names)
        return rows + footprint.masks_and_states(names)

    def open_dataset(
        self, source: Any, config: Config, environment: EnvironmentSpec, checkpoint: Checkpoint | None
    ) -> Dataset | None:
        if source is None:
            return None
        if config.learner.hindsight or getattr(config.network, "memory", "none") != "none":
            raise InputError(
                "A dataset cannot fill the buffer of a run with hindsight or a memory. Leave one of them out."
            )
        columns = datasets.read(source, needs_rewards=True)
        dataset = datasets.fitted(columns, config, environment, checkpoint, needs_next_masks=True)
        capacity = config.learner.buffer_size
        if not checkpoint and (rows := _buffer_rows(dataset, environment)) > capacity:
            raise columns.error(f"it needs a buffer_size of {rows:,} or more, not {capacity:,}")
        return dataset

    def take_dataset(self, agent: LearningAgent, dataset: Dataset) -> None:
        """Fill the buffer if it is empty, and fit the normalisers that the weights did not bring."""
        [policy] = agent.policies.values()
        unfitted = policy.preprocessing.unfitted()
        for rollout in () if policy.buffer.steps else dataset.rollouts():
            policy.buffer.add(rollout)
            policy.preprocessing.absorb(policy.preprocessing.measure(rollout), unfitted)

    def settings_from_offline(
        self, recipe: Recipe, source: Path, stored: Mapping[str, Any], weights: Mapping[str, Any]
    ) -> dict[str, Any]:
        return cloned.settings_for_replay(recipe, source, stored, weights)

    def weights_from_offline(self, config: Config, weights: dict[str, Any]) -> dict[str, Any]:
        is_control = isinstance(config.learner, ControlSettings)
        return cloned.for_control(weights, config) if is_control else weights

    def agent_keywords(self, config: Config) -> dict[str, Any]:
        return super().agent_keywords(config) | {"frame_stack": config.environment.frame_stack or 1}

    def make_source(self, agent: LearningAgent, run: SourceSpec) -> Source:
        if run.config.learner.hindsight:
            with streams_preserved():
                goals = Goals(run.environment)
            for policy in agent.policies.values():
                policy.goals = goals
        return super().make_source(agent, run)

    def collector(self, agent: LearningAgent) -> type[Collector]:
        return HindsightCollector if agent.alg.settings.hindsight else ReplayCollector


class ReplayCollector(Collector):
    """Also records the recurrent state before each step, from which a buffer replays sequences."""

    def extras(self, state: Nest, step: EnvStep) -> dict[str, Nest]:
        return {"state": state} if nests.leaves(state) else {}


class HindsightCollector(ReplayCollector):
    """Also records what each step led to, from which a buffer computes the rewards of other goals."""

    def extras(self, state: Nest, step: EnvStep) -> dict[str, Nest]:
        return super().extras(state, step) | outcome(step)


class _Sizes(Settings):
    steps: Count = 1_000_000
    buffer_size: Count = 1_000_000


def _buffer_rows(dataset: Dataset, environment: EnvironmentSpec) -> int:
    """Count the rows that a dataset takes in a buffer. Only stacks that follow one another share frames."""
    if (stack := environment.settings.frame_stack or 1) == 1:
        return dataset.steps + dataset.episodes
    small = OffPolicySettings.parse({"learning_starts": 0, "buffer_size": 100})
    buffer = ReplayBuffer(environment.observation_space, environment.action_space, small, stack)
    for rollout in dataset.rollouts():
        buffer.add(rollout)
    return buffer.storage.count
