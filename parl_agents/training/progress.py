"""Shows how a run is going: a live bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import datetime
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from parl_agents._references import NOT_IMPORTABLE
from parl_agents.config.config import Config
from parl_agents.training.evaluation import format_return
from parl_agents.training.stats import RunStats

_SECONDS_BETWEEN_LINES = 10.0
_SHOWN = {
    "steps": "{:,} steps",
    "steps_per_second": "{:,.0f} steps/s",
    "mean_return": "return {}",
    "mean_length": "length {:,.0f}",
    "success_rate": "success {:.0%}",
    "win_rate": "wins {:.0%}",
    "rating": "rating {:,.0f}",
    "eval_return": "evaluated {}",
    "held_out_value": "estimated value {:.4g}",
    "held_out_loss": "held-out loss {:.3g}",
}


class Display:
    """Prints a run's progress, unless it is `quiet`."""

    def __init__(
        self, config: Config, folder: Path, stats: RunStats, quiet: bool, masks: bool = False
    ) -> None:
        self._settings, self._quiet, self._resume = config.run, quiet, _how_to_resume(config, folder)
        self._bar: Progress | None = None
        self._next_line = 0.0
        sticky = config.environment.sticky_actions
        remark = "" if sticky is None else f" (sticky actions {sticky:g})"
        remark += " (with action masks: pass action_mask to predict)" * masks
        start = f", from step {stats.steps:,}" if stats.steps else ""
        self.say(f"{config.algorithm} on {config.env}{remark}, into {folder}{start}")
        if not quiet and _is_terminal():
            self._bar = Progress(
                BarColumn(None),
                TaskProgressColumn(),
                TextColumn("{task.description}", markup=False),
                refresh_per_second=4,
                expand=True,
            )
            self._task = self._bar.add_task("", total=config.run.steps)
            self._bar.start()

    def show(self, stats: RunStats) -> None:
        """Update the bar, or print a line if one is due."""
        if self._bar:
            self._bar.update(
                self._task,
                completed=stats.steps,
                description=f"{_status(stats)}  {self._time_left(stats)} left",
            )
        elif stats.seconds >= self._next_line:
            self._next_line = stats.seconds + _SECONDS_BETWEEN_LINES
            self.say(f"{_status(stats)}  {self._time_left(stats)} left")

    def close(self, stats: RunStats, status: str) -> None:
        """Print how the run ended, and how to resume it if it has steps left."""
        if self._bar:
            with _muted_on_failure():
                self._bar.stop()
        self.say(f"{status.replace('_', ' ').capitalize()} after {_clock(stats.seconds)}: {_status(stats)}")
        if status in ("interrupted", "failed", "out_of_time", "stopped"):
            self.say(f"To continue{' once the error is fixed' * (status == 'failed')}: {self._resume}")

    def _time_left(self, stats: RunStats) -> str:
        seconds = (self._settings.steps - stats.steps) * stats.seconds / stats.steps
        if self._settings.minutes is not None:
            seconds = min(seconds, 60 * self._settings.minutes - stats.seconds)
        return _clock(seconds)

    def say(self, line: str) -> None:
        """Print a line, unless the run is quiet."""
        if not self._quiet:
            say(line)


def say(line: str) -> None:
    """Print, if standard output still takes it."""
    with _muted_on_failure():
        print(line, flush=True)


@contextlib.contextmanager
def _muted_on_failure() -> Iterator[None]:
    """Replace a closed pipe or terminal by the null device, so that no write fails and ends the run."""
    try:
        yield
    except ValueError:
        pass  # The program has closed `sys.stdout` itself.
    except OSError:
        with contextlib.suppress(OSError, AttributeError), open(os.devnull, "wb") as null:
            os.dup2(null.fileno(), sys.stdout.fileno())


def _is_terminal() -> bool:
    with _muted_on_failure():
        return sys.stdout is not None and sys.stdout.isatty()
    return False


def _how_to_resume(config: Config, folder: Path) -> str:
    stored = {name: [value] for name, value in config.flat().items()}
    stored["fixed_agents"] = [*config.team.fixed_agents.values()] if config.team else []
    if config.algorithm.startswith("__main__:") or "<" in config.algorithm:
        stored["algorithm"] = [NOT_IMPORTABLE]
    if again := [f"{name}=..." for name, values in stored.items() if NOT_IMPORTABLE in values]:
        return f"parl_agents.resume({str(folder)!r}, {', '.join(again)})"
    return resume_command(folder)


def resume_command(folder: Path) -> str:
    """Return the shell command that resumes the run in `folder`."""
    return f"parl-agents resume {shlex.quote(f'./{folder}' if str(folder).startswith('-') else str(folder))}"


def _status(stats: RunStats) -> str:
    known = {name: value for name, value in (stats.summary() | stats.held_out).items() if value is not None}
    known |= {name: format_return(known[name]) for name in ("mean_return", "eval_return") if name in known}
    costs = [
        f"{name.removeprefix('cost/')} {value:.3g}"
        for name, value in known.items()
        if name.startswith("cost/")
    ]
    return "  ".join([form.format(known[name]) for name, form in _SHOWN.items() if name in known] + costs)


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(min(max(0.0, seconds), 1e10))))
