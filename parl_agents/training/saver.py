"""When a run is saved, what goes into its checkpoints, and how it comes out again."""

from __future__ import annotations

import dataclasses
import random
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from parl_agents.actors.base import Source
from parl_agents.config import edits
from parl_agents.config.config import Config
from parl_agents.envs.spec import NO_ENV
from parl_agents.storage.checkpoints import Checkpoint, Checkpoints, join_arrays, split_arrays
from parl_agents.storage.replay_files import ReplayFiles
from parl_agents.storage.stored_run import StoredRun
from parl_agents.training.best import Criterion
from parl_agents.training.callbacks import EnvCalls
from parl_agents.training.evaluation import Evaluation
from parl_agents.training.stats import Result, RunStats

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent


class RunState(NamedTuple):
    """The parts of a run under way whose state a checkpoint keeps."""

    agent: LearningAgent
    source: Source
    stats: RunStats
    buffers: ReplayFiles
    calls: EnvCalls
    description: dict[str, Any]
    """What it takes to make the agent again."""


class Saver:
    """Writes checkpoints. The best weights wait for the next one, so a rising return costs no writes."""

    def __init__(
        self, checkpoints: Checkpoints, config: Config, state: RunState, sync_logs: Callable[[], None]
    ) -> None:
        self.checkpoints, self.config, self.sync_logs = checkpoints, config, sync_logs
        self.agent, self.source, self.stats, self.replay, self.calls, self.description = state
        self.criterion = Criterion(config)
        self._best: Checkpoint | None = None
        self._saved_steps, self._saved_seconds = self.stats.steps or None, self.stats.seconds
        self.mark_position()
        split_arrays(self._position["actors"], {})  # What cannot be saved is refused before training.

    def keep_if_best(self, result: Result | None) -> None:
        """Keep the present weights if their `result` is known, and is the best so far.

        Of two results the one that is nearer to the limits wins, and if both keep them, the higher score.
        """
        if result is None:
            return
        stats, is_nearer = self.stats, self.stats.is_nearer(result.costs, self.criterion.limits)
        if stats.is_best(result.score) if is_nearer is None else is_nearer:
            stats.set_best(result.score)
            stats.best_costs = dict(result.costs)
            self._best = self._snapshot()
            self._best.state.update(self.criterion.describe(stats))

    def end_with_best(self) -> RunStats | None:
        """Save with the best weights as the run's policy, give them to the agent, and return their counters.

        The checkpoint keeps the present weights too, so a resumed run goes on as if it had never ended.
        """
        if not (best := self._best or self.checkpoints.best()):
            return None
        self._saved_steps = None
        self.save(best.arrays["weights"])
        self.agent.set_weights(best.arrays["weights"])
        return RunStats.of(best)

    def save_if_due(self) -> None:
        """Save if `checkpoint_seconds` have passed."""
        if self.stats.seconds - self._saved_seconds >= self.config.run.checkpoint_seconds:
            self.save()

    def save(self, policy: dict[str, np.ndarray] | None = None) -> None:
        """Write a checkpoint, unless this step has one already. It acts by the weights `policy`, if given."""
        if self._saved_steps == self.stats.steps:
            return
        started, checkpoint = time.perf_counter(), self._snapshot()
        if policy is not None:
            checkpoint.arrays.update(weights=policy, learner=checkpoint.arrays["weights"])
        checkpoint.arrays["optimizer"] = self.agent.get_state()
        self.calls.store(checkpoint)
        checkpoint.state["position"] = split_arrays(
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
        """Note where a resumed run would begin.

        An interrupt comes in the middle of a rollout, which then has to be collected again.
        """
        self._position = {"streams": _random_streams(), "actors": self.source.snapshot()}

    def _snapshot(self) -> Checkpoint:
        state = self.description | {"tally": dataclasses.asdict(self.stats)}
        return Checkpoint({"weights": self.agent.get_weights()}, state)


def result_to_beat(
    run: StoredRun, config: Config, stats: RunStats, play: Callable[[Checkpoint], Evaluation]
) -> Result | None:
    """Return the result of the best checkpoint, by the measure that the resumed run will use.

    If it was chosen by another metric, on other episodes or on another task, it is scored anew, with `play`
    where that can tell, and a copy of it is kept for good.
    """
    if not (best := run.best_checkpoint()):
        return None
    criterion, then = Criterion(config), RunStats.of(best)
    state, now = best.state, criterion.describe(stats)
    if now.items() <= state.items() and not edits.of_the_task(config, state):
        return None if then.best is None else Result(then.best, then.best_costs)
    run.folder.checkpoints.copy_best()
    if now["best_by"] == "rating":  # A rating is against the pool of its time, so no game can give it again.
        rating = then.rating or stats.rating
        return None if rating is None else Result(rating)
    if config.env == NO_ENV and not config.run.eval_every:
        return criterion.result(then, then.held_out, None)
    played = play(best)
    metrics = then.held_out | {f"eval_{name}": value for name, value in played.metrics().items()}
    return criterion.result(then, metrics, played)


def restore_position(source: Source, checkpoint: Checkpoint) -> bool:
    """Bring back the source and the random streams, and return whether the open episodes go on."""
    if "position" not in checkpoint.state:  # Format 1.
        return False
    position = join_arrays(checkpoint.state["position"], checkpoint.arrays["position"])
    goes_on = source.restore(position["actors"]) is not False
    _restore_random_streams(position["streams"])
    return goes_on


def _random_streams() -> dict[str, Any]:
    """Return the global random streams. This runs often, so functions put off the costly parts."""
    import paddle

    generators, python = paddle.get_rng_state(), random.getstate()

    def plain(generator: Any) -> list[Any]:
        *numbers, engine = generator.__getstate__()
        return [*numbers, np.array(engine, np.uint8)]

    return {
        "paddle": lambda: list(map(plain, generators)),
        "numpy": np.random.get_state(legacy=False),
        "python": lambda: [python[0], np.array(python[1]), python[2]],
    }


def _restore_random_streams(saved: dict[str, Any]) -> None:
    import paddle

    generators = []
    for present, (*numbers, engine) in zip(paddle.get_rng_state(), saved["paddle"], strict=False):
        kind: Any = type(present)
        generators.append(generator := kind.__new__(kind))
        generator.__setstate__((*numbers, engine.tolist()))
    if len(generators) == len(paddle.get_rng_state()):  # Not so after a move to another kind of device.
        paddle.set_rng_state(generators)
    np.random.set_state(saved["numpy"])
    version, state, gaussian = saved["python"]
    random.setstate((version, tuple(state.tolist()), gaussian))
