"""The training loop, which is the same for every algorithm and every host of actors."""

from __future__ import annotations

import contextlib
import math
import time
from typing import TYPE_CHECKING, Any

from parl_agents.actors import Actors
from parl_agents.config.config import Config
from parl_agents.data.rollout import Experience
from parl_agents.envs.environment import Environment, Stream
from parl_agents.errors import InputError, TrainingError
from parl_agents.storage.logs import Logs
from parl_agents.storage.replay_files import ReplayFiles
from parl_agents.storage.run_folder import RunFolder
from parl_agents.training.callbacks import Callback, EnvCalls, Update
from parl_agents.training.evaluation import Match
from parl_agents.training.progress import Display
from parl_agents.training.saver import Saver
from parl_agents.training.signals import Interrupts, exit_as_error
from parl_agents.training.stats import RunStats, scored_for_learners

if TYPE_CHECKING:
    from parl_agents.agents.interface import LearningAgent


class Trainer:
    def __init__(
        self,
        config: Config,
        environment: Environment,
        folder: RunFolder,
        agent: LearningAgent,
        description: dict[str, Any],
        actors: Actors,
        stats: RunStats,
        replay: ReplayFiles,
        validation: Match,
        calls: EnvCalls,
        quiet: bool,
        callback: Callback | None,
    ) -> None:
        self._settings, self._validation, self._folder = config.run, validation, folder
        self._agent, self._actors, self._stats, self._buffers = agent, actors, stats, replay.buffers
        self._logs = Logs(folder, environment.agents, environment.settings.log_info, stats.steps)
        self._saver = Saver(
            folder.checkpoints, config, agent, description, actors, stats, replay, calls, self._logs.sync
        )
        self._display = Display(config, folder.path, stats, quiet, bool(environment.masked_agents))
        self._interrupts, self._callback, self._is_stopped = Interrupts(), callback, False
        self._calls = calls
        self._metrics: dict[str, float] = {}
        self._clock: float | None = None
        self._logged_seconds = -math.inf

    def run(self) -> dict[str, Any]:
        """Train until a limit is reached, and save however it ends. Returns the summary."""
        with self._interrupts as interrupts, contextlib.closing(self._logs):
            try:
                while not (status := self._limit_reached()):
                    self.step()
            except KeyboardInterrupt:
                with interrupts.held():
                    self._finish("interrupted")
                raise
            except BaseException as error:
                # The first error is the one to tell. Only a callback's `sys.exit` arrives here as such.
                with interrupts.held(), contextlib.suppress(InputError, TrainingError, OSError):
                    self._finish("stopped" if isinstance(error, SystemExit) else "failed")
                raise
            with interrupts.held():
                return self._finish(status)

    def step(self) -> None:
        """Collect, learn, and log: one update."""
        stats = self._stats
        with exit_as_error():
            experience = self._collect_and_learn()
            score = self._evaluate(experience.steps) if self._settings.eval_every else stats.score
        stats.held_out |= {
            name: value
            for name, value in self._metrics.items()
            if name.startswith(("eval_", "held_out_")) and math.isfinite(value)
        }
        with self._interrupts.held():
            self._saver.keep_if_best(score)  # Before a callback can change the weights that were scored.
        has_added = self._callback is not None and self._call_back(self._callback, experience)
        with self._interrupts.held():
            is_due = stats.seconds - self._logged_seconds >= self._settings.log_seconds
            if is_due or has_added or "eval_return" in self._metrics:
                self._log_metrics()
            self._saver.save_if_due()
            self._display.show(stats)

    def _collect_and_learn(self) -> Experience:
        """The weights, the replay buffers and the counters move together, or not at all."""
        agent, stats, started = self._agent, self._stats, time.perf_counter()
        agent.alg.set_progress(stats.steps / self._settings.steps)
        self._actors.publish(agent.actor_weights() if self._actors.takes_weights else {}, agent.alg.progress)
        experience = scored_for_learners(self._actors.next(), agent.fixed)
        with self._interrupts.held():
            collected = time.perf_counter()
            with contextlib.ExitStack() as transactions:
                for buffer in self._buffers:
                    transactions.enter_context(buffer.transaction())
                metrics = agent.update(experience)
            learned = time.perf_counter()
            stats.add(experience, learned - (self._clock or started))
            if agent.pool:
                stats.rate(agent.pool.rating, decides_best=not self._settings.eval_every)
            self._clock = learned
            self._metrics = metrics | {
                "policy_lag": experience.lag,
                **agent.alg.scheduled(),
                "learning_share": (learned - collected) / (learned - started),
            }
            self._logs.add_episodes(stats.steps, stats.seconds, experience.episodes)
            self._saver.mark_position()
        return experience

    def _call_back(self, callback: Callback, experience: Experience) -> bool:
        """Returns whether it added to the metrics."""
        shown = self._stats.summary() | self._metrics
        self._metrics = dict(shown)
        update = Update(self._stats.steps, self._metrics, experience.episodes, self._agent, self._calls)
        answer = callback(update)
        self._is_stopped = answer is not self._calls.results and bool(answer)  # A lambda may hand those on.
        self._metrics["steps"] = self._stats.steps  # The logs are cut by it.
        self._saver.mark_position()  # It may have drawn random numbers.
        return any(name not in shown or value is not shown[name] for name, value in self._metrics.items())

    def _evaluate(self, new_steps: int) -> float | None:
        """If it is due, or the run is at its end. Always on the same episodes."""
        s, steps = self._settings, self._stats.steps
        assert s.eval_every
        if steps % s.eval_every >= new_steps and steps < s.steps:
            return None
        result = self._validation.play(s.eval_episodes, s.seed, True, Stream.VALIDATION)
        figures = {
            "return": result.mean_learner_return,
            "success_rate": result.success_rate,
            "win_rate": result.win_rate,
            **{f"info/{key}": mean for key, mean in result.mean_info.items()},
        }
        self._metrics |= {f"eval_{name}": value for name, value in figures.items() if value is not None}
        return result.mean_learner_return

    def _limit_reached(self) -> str | None:
        s, stats = self._settings, self._stats
        if self._is_stopped:
            return "stopped"
        if s.until_return is not None and stats.reaches(s.until_return):
            return "reached_return"
        if stats.steps >= s.steps:
            return "finished"
        return "out_of_time" if s.minutes is not None and stats.seconds >= 60 * s.minutes else None

    def _log_metrics(self) -> None:
        if self._metrics:
            self._logs.add_metrics(self._stats.summary() | self._metrics | self._actors.metrics())
        self._metrics, self._logged_seconds = {}, self._stats.seconds

    def _finish(self, status: str) -> dict[str, Any]:
        try:
            try:
                self._log_metrics()
            finally:
                if self._stats.updates or status != "failed":
                    self._saver.save()
            self._folder.write_summary(
                summary := self._stats.summary() | self._stats.held_out | {"status": status}
            )
        finally:
            self._display.close(self._stats, status)
        return summary
