"""When a run is saved, what goes into its checkpoints, and how it comes out again."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from parl_agents.actors import Actors
from parl_agents.settings.groups import RunSettings
from parl_agents.training import streams, trees
from parl_agents.training.checkpoints import Checkpoint, Checkpoints
from parl_agents.training.tally import Tally

if TYPE_CHECKING:
    from parl_agents.agents import AnyAgent


@dataclasses.dataclass
class Saver:
    """The best weights wait in memory for the next checkpoint, so a rising return costs no writes."""

    checkpoints: Checkpoints
    settings: RunSettings
    agent: AnyAgent
    description: dict[str, Any]
    """What it takes to make the agent again."""
    actors: Actors
    tally: Tally
    sync_logs: Callable[[], None]

    def __post_init__(self) -> None:
        self._best: Checkpoint | None = None
        self._saved_steps, self._saved_seconds = self.tally.steps or None, self.tally.seconds
        self.mark_position()

    def after_update(self, score: float | None) -> None:
        """`score` says how good the weights are now, if that is known."""
        tally = self.tally
        if score is not None and (tally.best_return is None or score > tally.best_return):
            tally.best_return = score
            self._best = self._snapshot()
        if tally.seconds - self._saved_seconds >= self.settings.checkpoint_seconds:
            self.save()

    def save(self) -> None:
        if self._saved_steps == self.tally.steps:
            return
        started, checkpoint = time.perf_counter(), self._snapshot()
        checkpoint.arrays["optimizer"] = {
            prefix + key: array
            for prefix, one in _algorithms(self.agent)
            for key, array in one.get_state().items()
        }
        checkpoint.state["position"] = trees.split(
            self._position, checkpoint.arrays.setdefault("position", {})
        )
        # The step's checkpoint comes last, as it vouches for the logs and for the best return.
        self.sync_logs()
        if self._best:
            self.checkpoints.write("best", self._best.state["tally"]["steps"], self._best, keep=1)
            self._best = None
        self.checkpoints.write("step", self.tally.steps, checkpoint, self.settings.keep_checkpoints)
        self._saved_steps, self._saved_seconds = self.tally.steps, self.tally.seconds
        self.tally.saving_seconds += time.perf_counter() - started

    def mark_position(self) -> None:
        """An interrupt comes in the middle of a rollout, which a resumed run has to begin again."""
        self._position = {"streams": streams.snapshot(), "actors": self.actors.snapshot()}

    def _snapshot(self) -> Checkpoint:
        state = self.description | {"tally": dataclasses.asdict(self.tally)}
        return Checkpoint({"weights": self.agent.get_weights()}, state)


def restore_agent(agent: AnyAgent, checkpoint: Checkpoint) -> None:
    agent.set_weights(checkpoint.arrays["weights"])
    saved = checkpoint.arrays["optimizer"]
    for prefix, algorithm in _algorithms(agent):
        algorithm.set_state({key: saved[prefix + key] for key in algorithm.get_state()})


def restore_position(actors: Actors, checkpoint: Checkpoint) -> bool:
    """Whether the episodes that were open go on."""
    if "position" not in checkpoint.state:  # Format 1.
        return False
    position = trees.join(checkpoint.state["position"], checkpoint.arrays["position"])
    goes_on = actors.restore(position["actors"])
    streams.restore(position["streams"])
    return goes_on


def _algorithms(agent: AnyAgent) -> list[tuple[str, Any]]:
    return [(name and f"{name}/", policy.alg) for name, policy in agent._lineup.policies.items()]
