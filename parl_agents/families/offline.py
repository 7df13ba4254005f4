"""The family of the algorithms that learn from a dataset."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from parl_agents import _spaces as spaces
from parl_agents.actors.base import Source
from parl_agents.config.config import Config
from parl_agents.config.recipes import Recipe
from parl_agents.data.columns import Columns
from parl_agents.data.dataset import Dataset
from parl_agents.data.rollout import Experience
from parl_agents.envs.environment import Environment
from parl_agents.envs.spec import NO_ENV, EnvironmentSpec
from parl_agents.envs.vector import SOLO
from parl_agents.errors import InputError
from parl_agents.families import datasets
from parl_agents.families.base import Family, SourceSpec
from parl_agents.families.memory_check import Footprint
from parl_agents.settings.groups import ActorSettings, RunSettings
from parl_agents.storage.checkpoints import Checkpoint

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent

_HELD_OUT_WITHOUT_ENV = 0.1
_UPDATES_IN_A_ROUND, _FEWEST_UPDATES_FOR_AN_ESTIMATE = 50, 1000


class OfflineFamily(Family):
    """BC, IQL, CQL and other subclasses of `Offline`. An environment serves only to evaluate them."""

    recipe = "_offline"
    agent_class = "parl_agents.agents:OfflineAgent"
    needs_environment = False

    def defaults(
        self, recipe: Recipe, tuned: Mapping[str, Any], given: Mapping[str, Any], environment: EnvironmentSpec
    ) -> dict[str, Any]:
        """Without an environment, held-out episodes take the place of evaluations."""
        adapted = super().defaults(recipe, tuned, given, environment)
        if isinstance(environment, Environment):
            return adapted
        adapted |= {"eval_every": None, "held_out": _HELD_OUT_WITHOUT_ENV}
        steps = RunSettings.parse({"steps": given.get("steps", adapted["steps"])}).steps
        if recipe.settings_class.needs_rewards:
            adapted["estimate_every"] = max(_FEWEST_UPDATES_FOR_AN_ESTIMATE, steps // 10)
        return adapted

    def best_by(self, config: Config) -> str | None:
        """Without evaluations the held-out episodes decide: by the policy's value, or else by BC's loss."""
        s = config.learner
        if config.run.eval_every or not s.held_out:
            return None
        return ("held_out_value" if s.estimate_every else None) if s.needs_rewards else "-held_out_loss"

    def check(self, config: Config, environment: EnvironmentSpec) -> None:
        name, usual = config.algorithm, ActorSettings(num_envs=config.actors.num_envs)
        if odd := [key for key, value in config.actors if value != getattr(usual, key)]:
            raise InputError(f"{odd[0]} is for actors, and {name} has a dataset in their place.")
        if config.run.until_return is not None:
            raise InputError(f"{name} plays no training episodes for until_return. Stop it in a callback.")
        if config.env == NO_ENV and config.run.eval_every:
            raise InputError("eval_every needs an environment, and this run has none.")

    def memory_needs(self, footprint: Footprint) -> dict[str, int]:
        size, (_, acted) = footprint.config.learner.minibatch_size, footprint.spaces[SOLO]
        samples = 0 if spaces.options(acted) else footprint.settings.get("action_samples", 0)
        name = footprint.named("a minibatch", "minibatch_size action_samples quantiles")
        return {name: footprint.minibatch(size, size * (1 + 2 * samples))}

    def read_spaces(self, recipe: Recipe, dataset: Any) -> tuple[Any, tuple[Any, Any]]:
        columns = _read(dataset, recipe)
        return columns, columns.own_spaces()

    def open_dataset(
        self, source: Any, config: Config, environment: EnvironmentSpec, checkpoint: Checkpoint | None
    ) -> Dataset:
        s, columns = config.learner, _read(source, config.recipe)
        return datasets.fitted(
            columns, config, environment, checkpoint, s.needs_next_masks, s.needs_rewards, s.held_out
        )

    def take_dataset(self, agent: LearningAgent, dataset: Dataset) -> None:
        """Fit the normalisers that the weights did not bring."""
        [policy] = agent.policies.values()
        preprocessing = policy.preprocessing
        unfitted, needs_frames = preprocessing.unfitted(), preprocessing.observations.needs_frames
        for rows in dataset.pieces() if unfitted else ():
            batch = dataset.transitions(rows, policy.alg.settings.gamma)
            preprocessing.absorb(preprocessing.measure_transitions(batch.obs, batch.reward), unfitted)
            if needs_frames:
                preprocessing.observations.fit_frames(batch.obs)

    def checkpoint_state(self, config: Config) -> dict[str, Any]:
        """The mark tells `init_from` that the policy's spaces may have come from data."""
        return {"offline": True}

    def make_source(self, agent: LearningAgent, run: SourceSpec) -> Source:
        assert run.dataset
        return DatasetSource(run.dataset, run.config, run.steps)

    def check_actors(self, agent: LearningAgent, settings: ActorSettings) -> None:
        raise InputError(f"{type(agent.alg).__name__} learns from a dataset, not from actors.")


class DatasetSource(Source):
    """Each step is one minibatch. Its rows depend on the seed and the step alone, so a resume is exact."""

    def __init__(self, dataset: Dataset, config: Config, steps: int) -> None:
        self._dataset, self._run, self._steps, s = dataset, config.run, steps, config.learner
        self._size, self._estimate_every = (
            s.minibatch_size,
            s.held_out and s.needs_rewards and s.estimate_every,
        )

    def next(self) -> Experience:
        """Draw the minibatches up to the end of a round, to the next evaluation, or to the end of the run."""
        run, (number, done) = self._run, divmod(self._steps, _UPDATES_IN_A_ROUND)
        every = run.eval_every or run.steps
        count = min(_UPDATES_IN_A_ROUND - done, every - self._steps % every, run.steps - self._steps)
        rows = self._dataset.draw(np.random.default_rng([run.seed, number]), _UPDATES_IN_A_ROUND * self._size)
        self._steps += count
        every = self._estimate_every
        is_judged = bool(every) and (self._steps % every < count or self._steps == run.steps)
        minibatches = rows.reshape(-1, self._size)[done:][:count]
        return Experience(count, [], batches=[(self._dataset, minibatches, is_judged)])


def _read(source: Any, recipe: Recipe) -> Columns:
    if source is None:
        raise InputError(f"{recipe.name} learns from stored steps. Give it dataset=PATH.")
    return datasets.read(source, recipe.settings_class.needs_rewards)
