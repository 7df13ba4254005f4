"""When a run is saved, what goes into its checkpoints, and how it comes out again."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from parl_agents.actors import Actors
from parl_agents.config import config_file, edits
from parl_agents.config.config import Config
from parl_agents.storage import seals, trees
from parl_agents.storage.checkpoints import Checkpoint, Checkpoints
from parl_agents.storage.replay_files import ReplayFiles
from parl_agents.storage.run_folder import RunFolder
from parl_agents.training import random_state
from parl_agents.training.callbacks import EnvCalls
from parl_agents.training.stats import RunStats

if TYPE_CHECKING:
    from parl_agents.agents.interface import LearningAgent


@dataclasses.dataclass
class Saver:
    """The best weights wait in memory for the next checkpoint, so a rising return costs no writes."""

    checkpoints: Checkpoints
    config: Config
    agent: LearningAgent
    description: dict[str, Any]
    """What it takes to make the agent again."""
    actors: Actors
    stats: RunStats
    replay: ReplayFiles
    calls: EnvCalls
    sync_logs: Callable[[], None]

    def __post_init__(self) -> None:
        self._best: Checkpoint | None = None
        self._saved_steps, self._saved_seconds = self.stats.steps or None, self.stats.seconds
        self.mark_position()

    def keep_if_best(self, score: float | None) -> None:
        """`score` says how good the weights are now, if that is known."""
        stats = self.stats
        if score is not None and (stats.best_return is None or score > stats.best_return):
            stats.best_return = score
            self._best = self._snapshot()
            self._best.state.update(_criterion(self.config, stats))

    def save_if_due(self) -> None:
        if self.stats.seconds - self._saved_seconds >= self.config.run.checkpoint_seconds:
            self.save()

    def save(self) -> None:
        if self._saved_steps == self.stats.steps:
            return
        started, checkpoint = time.perf_counter(), self._snapshot()
        checkpoint.arrays["optimizer"] = self.agent.get_state()
        self.calls.store(checkpoint)
        checkpoint.state["position"] = trees.split(
            self._position, checkpoint.arrays.setdefault("position", {})
        )
        # The step's checkpoint comes last, as it vouches for the logs, the best return and the buffer.
        self.sync_logs()
        if self._best:
            self.checkpoints.write("best", self._best.state["tally"]["steps"], self._best, keep=1)
            self._best = None
        with self.replay.saving(self.stats.steps, checkpoint):
            self.checkpoints.write("step", self.stats.steps, checkpoint, self.config.run.keep_checkpoints)
            self._saved_steps, self._saved_seconds = self.stats.steps, self.stats.seconds
        self.stats.saving_seconds += time.perf_counter() - started

    def mark_position(self) -> None:
        """An interrupt comes in the middle of a rollout, which a resumed run has to begin again."""
        self._position = {"streams": random_state.snapshot(), "actors": self.actors.snapshot()}

    def _snapshot(self) -> Checkpoint:
        state = self.description | {"tally": dataclasses.asdict(self.stats)}
        return Checkpoint({"weights": self.agent.get_weights()}, state)


def return_to_beat(
    folder: RunFolder, config: Config, stats: RunStats, score: Callable[[Checkpoint], float]
) -> float | None:
    """The return of the best checkpoint, by the measure that the resumed run will use.

    If it was chosen by another metric, on other episodes or on another task, `score` plays it again, and
    a copy of it is kept for good.
    """
    if not (best := folder.checkpoints.best()):
        return None
    state: dict[str, Any] = {"eval_episodes": config.run.eval_episodes, "eval_on": ""} | best.state
    now = _criterion(config, stats)
    if "best_by" not in state:  # Up to format 2, only the logs tell.
        evaluated = folder.metrics.exists() and b'"eval_return"' in folder.metrics.read_bytes()
        state["best_by"] = "eval_return" if evaluated else "mean_return"
    if now.items() <= state.items() and not edits.of_the_task(config, state):
        return state["tally"]["best_return"]
    folder.checkpoints.copy_best()
    if now["best_by"] == "rating":  # A rating is against the pool of its time, so no game can give it again.
        return state["tally"].get("rating") or stats.rating
    return score(best)


def _criterion(config: Config, stats: RunStats) -> dict[str, Any]:
    """By what the best checkpoint is chosen."""
    if not config.run.eval_every:
        return {"best_by": "mean_return" if stats.rating is None else "rating"}
    flat = config.flat()
    held_out = {key: flat[key] for key in ("eval_env_kwargs", "eval_opponent") if flat.get(key)}
    return {
        "best_by": "eval_return",
        "eval_episodes": config.run.eval_episodes,
        "eval_on": seals.sign(config_file.dumps(held_out)) if held_out else "",
    }


def restore_position(actors: Actors, checkpoint: Checkpoint) -> bool:
    """Whether the episodes that were open go on."""
    if "position" not in checkpoint.state:  # Format 1.
        return False
    position = trees.join(checkpoint.state["position"], checkpoint.arrays["position"])
    goes_on = actors.restore(position["actors"])
    random_state.restore(position["streams"])
    return goes_on
