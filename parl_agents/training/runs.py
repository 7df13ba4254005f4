"""Puts a run together, new or from its checkpoint, and hands it to the loop."""

from __future__ import annotations

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from parl_agents import _spaces as spaces
from parl_agents._runtime import seed_everything
from parl_agents.actors import start_actors
from parl_agents.actors.cluster import xparl
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.errors import InputError
from parl_agents.training import footprint, frozen, roles, saver
from parl_agents.training.buffer_file import BufferFile
from parl_agents.training.build import AgentFactory, choose_device
from parl_agents.training.callbacks import Callback
from parl_agents.training.checkpoints import Checkpoint
from parl_agents.training.config import Config
from parl_agents.training.run_folder import RunFolder
from parl_agents.training.tally import Tally

if TYPE_CHECKING:
    from parl_agents.agents import AnyAgent

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A run that has ended."""

    dir: Path
    agent: AnyAgent
    summary: dict[str, Any]
    """As in `summary.json`."""


@dataclass(frozen=True)
class Launch:
    """All that a run begins with. `model` and `scripts` are as the user gave them."""

    config: Config
    environment: Environment
    folder: RunFolder
    model: Any
    scripts: roles.Scripts
    quiet: bool
    callback: Callback | None
    checkpoint: Checkpoint | None = None

    def run(self) -> Run:
        config, checkpoint = self.config, self.checkpoint
        factory, weights = self._checked_factory()

        from parl_agents.training.loop import Loop  # Only now that the input is good: it loads slowly.

        choose_device(config.run.device)
        seed_everything(config.run.seed)
        agent, tally = self._agent(factory, weights), Tally(**checkpoint.state["tally"] if checkpoint else {})
        # Episodes that have to begin anew must not be those that the run began with.
        seed = (
            env_seeds([config.run.seed, tally.steps], Stream.RENEWAL, 1)[0]
            if tally.steps
            else config.run.seed
        )
        with (
            start_actors(agent, factory, self.environment, seed=seed, **config.actors.model_dump()) as actors,
            self.folder.claimed(),
        ):
            self.folder.begin(config, tally.steps)
            buffers = BufferFile(self.folder.path, agent, config.replay)
            if checkpoint:
                buffers.restore(tally.steps)
                tally.best_return = self.folder.checkpoints.best_return()
                if not saver.restore_position(actors, checkpoint) and tally.steps < config.run.steps:
                    _log.warning("The episodes that were open cannot be brought back, so new ones begin.")
            description = factory.describe() | {"masked_agents": self.environment.masked_agents}
            summary = Loop(self, agent, description, actors, tally, buffers).run()
        agent.eval()
        return Run(self.folder.path, agent, summary)

    def _checked_factory(self) -> tuple[AgentFactory, dict[str, np.ndarray]]:
        """And the weights that come from other runs. Nothing here needs Paddle, so errors come at once."""
        config, environment = self.config, self.environment
        if self.callback is not None and not callable(self.callback):
            raise InputError("callback must be a function of one argument.")
        footprint.check(config, environment)
        both = environment.observation_space, environment.action_space
        factory = AgentFactory(config, config.find_model(self.model), *both, scripts=self.scripts)
        weights: dict[str, np.ndarray] = {}
        fixed = config.team.fixed_agents if config.team else {}
        if config.team:
            roles.assign(config.team, *both)
        for name, role in fixed.items():
            if isinstance(role, str) and role != roles.INACTIVE:
                roles.find_script(name, role, self.scripts)
        if self.checkpoint:
            factory = AgentFactory.from_description(self.checkpoint.state, config, self.model, self.scripts)
            check_spaces(factory, environment)
        else:
            if config.run.init_from:
                weights = RunFolder(config.run.init_from).checkpoints.read().arrays["weights"]
                weights = {key: array for key, array in weights.items() if not key.startswith("fixed/")}
            taken = {
                name: frozen.read(name, role, environment)
                for name, role in fixed.items()
                if isinstance(role, dict)
            }
            factory = dataclasses.replace(factory, frozen={name: pair[0] for name, pair in taken.items()})
            weights |= {key: array for pair in taken.values() for key, array in pair[1].items()}
        if config.actors.cluster:
            xparl.check_master(config.actors.cluster)
        return factory, weights

    def _agent(self, factory: AgentFactory, weights: dict[str, np.ndarray]) -> AnyAgent:
        agent = factory()
        if self.checkpoint:
            saver.restore_agent(agent, self.checkpoint)
        elif source := self.config.run.init_from:
            try:
                agent.set_weights(weights)
            except InputError as error:
                raise InputError(f"Cannot start from {source} (init_from). {error}") from None
        elif weights:
            agent.set_weights(agent.get_weights() | weights)
        for policy in agent._lineup.policies.values():
            policy.alg.get_state()  # A model that cannot be optimised is refused before there is a folder.
        return agent


def check_spaces(trained: Any, environment: Environment) -> None:
    """Refuse an environment whose spaces are not those that a run was trained on."""
    for name in ("observation_space", "action_space"):
        ours, found = getattr(trained, name), getattr(environment, name)
        if spaces.layout(ours) != spaces.layout(found):
            raise InputError(f"The run's {name} is {ours}, but this environment's is {found}.")
