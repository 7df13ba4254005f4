"""When a run is saved, and what goes into its checkpoints."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

from parl_agents import _spaces as spaces
from parl_agents.settings.groups import RunSettings
from parl_agents.training.checkpoints import Checkpoint, Checkpoints
from parl_agents.training.tally import Tally

if TYPE_CHECKING:
    from parl_agents.agents.policy import PolicyAgent


class Saver:
    """The best weights wait in memory for the next checkpoint, so a rising return costs no writes."""

    def __init__(
        self, checkpoints: Checkpoints, agent: PolicyAgent, tally: Tally, settings: RunSettings
    ) -> None:
        self._checkpoints, self._agent, self._tally, self._settings = checkpoints, agent, tally, settings
        self._spaces = {
            name: spaces.to_json(getattr(agent, name)) for name in ("observation_space", "action_space")
        }
        self._best: Checkpoint | None = None
        self._saved_steps: int | None = None
        self._saved_seconds = tally.seconds

    def after_update(self) -> None:
        tally = self._tally
        if tally.reaches(
            -math.inf if tally.best_return is None else math.nextafter(tally.best_return, math.inf)
        ):
            tally.best_return = tally.mean_return
            self._best = self._snapshot()
        if tally.seconds - self._saved_seconds >= self._settings.checkpoint_seconds:
            self.save()

    def save(self) -> None:
        if self._saved_steps == self._tally.steps:
            return
        checkpoint = self._snapshot()
        checkpoint.arrays["optimizer"] = self._agent.alg.optimizer.get_state()
        self._checkpoints.write("step", self._tally.steps, checkpoint, self._settings.keep_checkpoints)
        self._saved_steps, self._saved_seconds = self._tally.steps, self._tally.seconds
        if self._best:
            self._checkpoints.write("best", self._best.state["tally"]["steps"], self._best, keep=1)
            self._best = None

    def _snapshot(self) -> Checkpoint:
        return Checkpoint(
            {"weights": self._agent.get_weights()}, self._spaces | {"tally": dataclasses.asdict(self._tally)}
        )
