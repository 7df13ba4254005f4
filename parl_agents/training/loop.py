"""The training loop, which is the same for every algorithm and every host of actors."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING, Any

from parl_agents.actors import Actors
from parl_agents.envs.environment import Stream
from parl_agents.errors import InputError, TrainingError
from parl_agents.training import evaluation
from parl_agents.training.buffer_file import BufferFile
from parl_agents.training.callbacks import Update
from parl_agents.training.interrupts import Interrupts
from parl_agents.training.logs import Logs
from parl_agents.training.progress import Display
from parl_agents.training.saver import Saver
from parl_agents.training.tally import Tally

if TYPE_CHECKING:
    from parl_agents.agents import AnyAgent
    from parl_agents.training.runs import Launch

_SECONDS_BETWEEN_METRICS = 3.0


class Loop:
    def __init__(
        self,
        launch: Launch,
        agent: AnyAgent,
        description: dict[str, Any],
        actors: Actors,
        tally: Tally,
        buffers: BufferFile,
    ) -> None:
        config, folder = launch.config, launch.folder
        self._settings, self._folder = config.run, folder
        self._agent, self._actors, self._tally = agent, actors, tally
        self._logs = Logs(folder, launch.environment.agents, tally.steps)
        self._saver = Saver(
            folder.checkpoints, config.run, agent, description, actors, tally, self._logs.sync
        )
        self._buffers = buffers
        self._display = Display(config, folder.path, tally, launch.quiet)
        self._environment, self._callback, self._is_stopped = launch.environment, launch.callback, False
        self._metrics: dict[str, float] = {}
        self._clock: float | None = None
        self._logged_seconds = -_SECONDS_BETWEEN_METRICS

    def run(self) -> dict[str, Any]:
        """Train until a limit is reached, and save however it ends. Returns the summary."""
        with Interrupts() as interrupts, contextlib.closing(self._logs):
            try:
                while not (status := self._limit_reached()):
                    self._iterate(interrupts)
            except KeyboardInterrupt:
                with interrupts.held():
                    self._finish("interrupted")
                raise
            except Exception:
                with contextlib.suppress(
                    InputError, TrainingError, OSError
                ):  # The first error is the one to tell.
                    self._finish("failed")
                raise
            with interrupts.held():
                return self._finish(status)

    def _iterate(self, interrupts: Interrupts) -> None:
        agent, tally, started = self._agent, self._tally, time.perf_counter()
        agent.alg.set_progress(tally.steps / self._settings.steps)
        self._actors.publish(agent.get_weights() if self._actors._takes_weights else {}, agent.alg.progress)
        experience = self._actors.next()
        with interrupts.held():
            collected = time.perf_counter()
            metrics = agent.update(experience)
            learned = time.perf_counter()
            tally.add(experience, learned - (self._clock or started))
            self._clock = learned
            self._metrics = metrics | {
                "policy_lag": experience.lag,
                **agent.alg.scheduled(),
                "learning_share": (learned - collected) / (learned - started),
            }
            self._logs.add_episodes(tally, experience.episodes)
            self._saver.mark_position()
        score = self._evaluate(experience.steps) if self._settings.eval_every else tally.full_mean_return
        if self._callback:
            self._metrics = tally.summary() | self._metrics
            self._is_stopped = bool(
                self._callback(Update(tally.steps, self._metrics, experience.episodes, agent))
            )
        with interrupts.held():
            if (
                "eval_return" in self._metrics
                or tally.seconds - self._logged_seconds >= _SECONDS_BETWEEN_METRICS
            ):
                self._log_metrics()
            self._saver.after_update(score)
            self._display.show(tally)

    def _evaluate(self, new_steps: int) -> float | None:
        """If it is due, or the run is at its end. Always on the same episodes."""
        s, steps = self._settings, self._tally.steps
        assert s.eval_every
        if steps % s.eval_every >= new_steps and steps < s.steps:
            return None
        self._agent.eval()
        try:
            result = evaluation.play(
                self._agent, self._environment, s.eval_episodes, s.seed, greedy=True, stream=Stream.VALIDATION
            )
        finally:
            self._agent.train()
        self._metrics["eval_return"] = result.mean_return
        return result.mean_return

    def _limit_reached(self) -> str | None:
        s, tally = self._settings, self._tally
        if self._is_stopped:
            return "stopped"
        if s.until_return is not None and tally.reaches(s.until_return):
            return "reached_return"
        if tally.steps >= s.steps:
            return "finished"
        return "out_of_time" if s.minutes is not None and tally.seconds >= 60 * s.minutes else None

    def _log_metrics(self) -> None:
        if self._metrics:
            self._logs.add_metrics(self._tally.summary() | self._metrics | self._actors.metrics())
        self._metrics, self._logged_seconds = {}, self._tally.seconds

    def _finish(self, status: str) -> dict[str, Any]:
        try:
            try:
                self._log_metrics()
            finally:
                if self._tally.updates or status != "failed":
                    self._saver.save()
                    self._buffers.save(self._tally.steps)
            self._folder.write_summary(summary := self._tally.summary() | {"status": status})
        finally:
            self._display.close(self._tally, status)
        return summary
