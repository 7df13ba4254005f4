"""The training loop, which is the same for every algorithm and every host of actors."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from typing import Any

from parl_agents._signals import Interrupts, exit_as_error
from parl_agents.data.rollout import Experience
from parl_agents.envs.environment import Stream
from parl_agents.errors import InputError, TrainingError
from parl_agents.storage.logs import Logs
from parl_agents.training.best import Criterion
from parl_agents.training.callbacks import Callback, Update
from parl_agents.training.diagnosis import Diagnosis
from parl_agents.training.evaluation import Evaluation, Evaluator
from parl_agents.training.progress import Display
from parl_agents.training.saver import RunState, Saver
from parl_agents.training.spec import RunSpec
from parl_agents.training.stats import Result
from parl_agents.training.tracking import Tracker

_log = logging.getLogger(__name__)


class Trainer:
    """Runs the loop of one run: take experience, learn, evaluate, log and save."""

    def __init__(
        self, spec: RunSpec, state: RunState, validation: Evaluator, callback: Callback | None, quiet: bool
    ) -> None:
        config, environment, folder = spec.config, spec.environment, spec.folder
        self.agent, self._source, self._stats, self._calls = (
            state.agent,
            state.source,
            state.stats,
            state.calls,
        )
        self._config, self._settings, self._validation, self._folder = config, config.run, validation, folder
        self._logs = Logs(folder, environment.agents, environment.settings.log_info, state.stats.steps)
        self._saver = Saver(folder.checkpoints, config, state, self._logs.sync)
        self._display = Display(config, folder.path, state.stats, quiet, bool(environment.masked_agents))
        self._interrupts, self._callback, self._is_stopped = Interrupts(), callback, False
        self._diagnosis = Diagnosis(self.agent, config, folder, state.stats)
        self._tracker = Tracker(config.run.track, folder, state.stats.steps) if config.run.track else None
        self._criterion = Criterion(config, bool(callback))
        self._played: Evaluation | None = None
        """The evaluation of the present weights, if they have had one."""
        self._metrics: dict[str, float] = {}
        self._clock: float | None = None
        self._logged_seconds = -math.inf

    def run(self) -> dict[str, Any]:
        """Train until a limit is reached, save however it ends, and return the summary."""
        with self._interrupts as interrupts, contextlib.closing(self._logs):
            try:
                while not (status := self._limit_reached()):
                    self.step()
                if self._criterion.has_constraints and status != "stopped":
                    self._choose_final_weights()
                if status == "finished":
                    self._criterion.watch(self._stats, is_over=True)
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
        """Make one update, and do what follows each."""
        agent, stats, started = self.agent, self._stats, time.perf_counter()
        with exit_as_error():
            agent.alg.set_progress(stats.steps / self._settings.steps)
            self._source.sync(agent)
            experience = self._source.next()
            # The weights, the buffers and the counters move together, or not at all.
            with self._interrupts.held():
                collected = time.perf_counter()
                with contextlib.ExitStack() as transactions:
                    for buffer in agent.buffers:
                        transactions.enter_context(buffer.transaction())
                    metrics = agent.update(experience)
                self._count(experience, metrics, started, collected)
            self._played, every = None, self._settings.eval_every
            is_due = every and stats.steps % every < experience.steps
            if is_due or (every and stats.steps >= self._settings.steps):
                self._played = self._evaluate()
            if is_due:
                agent.family.evaluated(self._config, agent, self._criterion.costs(stats, self._played))
        result = self._judge()  # Before a callback can change the weights that were scored.
        has_added = self._callback is not None and self._call_back(self._callback, experience)
        if has_added and result is None:  # It may have added the metric of `best_by`.
            self._judge()
        with self._interrupts.held():
            is_due = stats.seconds - self._logged_seconds >= self._settings.log_seconds
            if is_due or has_added or self._played or self._criterion.is_held_out(self._metrics):
                self._log_metrics()
            self._saver.save_if_due()
            self._display.show(stats)
        self._criterion.watch(stats)

    def _count(
        self, experience: Experience, metrics: dict[str, float], started: float, collected: float
    ) -> None:
        """Record an update that `started` at this time, and had its experience at the time `collected`."""
        agent, stats, learned = self.agent, self._stats, time.perf_counter()
        stats.add(experience, learned - (self._clock or started))
        if agent.rating is not None:
            stats.rate(agent.rating, decides_best=not self._settings.eval_every)
        self._clock = learned
        self._metrics = metrics | {
            "policy_lag": experience.lag,
            **agent.alg.scheduled(),
            "learning_share": (learned - collected) / (learned - started),
        }
        self._logs.add_episodes(stats.steps, stats.seconds, experience.episodes)
        self._saver.mark_position()
        self._metrics |= self._diagnosis.observe(experience, self._metrics)

    def _call_back(self, callback: Callback, experience: Experience) -> bool:
        """Call the user's callback, and return whether it added to the metrics."""
        shown = self._stats.summary() | self._metrics
        self._metrics = dict(shown)
        update = Update(self._stats.steps, self._metrics, experience.episodes, self.agent, self._calls)
        answer = callback(update)
        self._is_stopped = answer is not self._calls.results and bool(answer)  # A lambda may hand those on.
        self._metrics["steps"] = self._stats.steps  # The logs are cut by it.
        self._saver.mark_position()  # It may have drawn random numbers.
        return any(name not in shown or value is not shown[name] for name, value in self._metrics.items())

    def _evaluate(self) -> Evaluation:
        """Evaluate, always on the same episodes."""
        s = self._settings
        played = self._validation.evaluate(s.eval_episodes, s.seed, True, Stream.VALIDATION)
        self._metrics |= {f"eval_{name}": value for name, value in played.metrics().items()}
        return played

    def _judge(self) -> Result | None:
        """Keep the present weights if they are the best, and return their result if that is known."""
        self._stats.held_out |= {
            name: value
            for name, value in self._metrics.items()
            if name.startswith(("eval_", "held_out_")) and value is not None and math.isfinite(value)
        }
        result = self._criterion.result(self._stats, self._metrics, self._played)
        with self._interrupts.held():
            self._saver.keep_if_best(result)
        return result

    def _choose_final_weights(self) -> None:
        """Judge the last weights, and let the criterion put the best ones in their place."""
        if self._settings.eval_every and not self._played:
            with exit_as_error():
                self._played = self._evaluate()
            self._judge()
        with self._interrupts.held():
            self._log_metrics()
            self._criterion.conclude(self._stats, self._played, self._saver.end_with_best, self._display.say)

    def _limit_reached(self) -> str | None:
        s, stats = self._settings, self._stats
        if self._is_stopped:
            return "stopped"
        has_return = s.until_return is not None and stats.reaches(s.until_return)
        if has_return and self._criterion.accepts(stats, self._played):
            return "reached_return"
        if stats.steps >= s.steps:
            return "finished"
        return "out_of_time" if s.minutes is not None and stats.seconds >= 60 * s.minutes else None

    def _log_metrics(self) -> None:
        if self._metrics:
            self._logs.add_metrics(self._stats.summary() | self._metrics | self._source.metrics())
        self._metrics, self._logged_seconds = {}, self._stats.seconds
        if self._tracker:
            self._tracker.check()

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
            if self._tracker:
                self._tracker.close(status)
        for finding in self._diagnosis.findings() if status in ("finished", "out_of_time") else ():
            _log.warning(finding)
        return summary
