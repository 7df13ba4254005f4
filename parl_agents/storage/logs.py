"""What a run writes as it goes: `episodes.csv`, `metrics.jsonl` and TensorBoard events."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import json
import math
import numbers
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from parl_agents._files import write_atomic
from parl_agents.data.rollout import Episode
from parl_agents.errors import InputError, TrainingError
from parl_agents.storage.run_folder import RunFolder

_COLUMNS = ("steps", "seconds", "return", "length")


class Logs:
    """The open logs of a run, which go on from `steps`.

    What a killed run wrote after its last checkpoint is cut off.
    """

    def __init__(self, folder: RunFolder, agents: Sequence[str], info: Sequence[str], steps: int) -> None:
        """`agents` and the keys of `info` get columns in `episodes.csv`."""
        self._folder = folder
        with self._writing():
            _cut(folder.metrics, lambda line: json.loads(line)["steps"], steps)
            _cut(folder.episodes, lambda line: int(line[: line.index(b",")]), steps if steps else -1)
            self._open_episodes([*_COLUMNS, *_named(dict.fromkeys(agents), dict.fromkeys(info))])
            self._metrics = folder.metrics.open("a", encoding="utf-8")
            # Not the usual writer: its thread dies of a full disk, and the next call then waits for ever.
            earlier = len(list(folder.root.glob("events.out.tfevents.*")))
            self._events = EventsWriter(str(folder.root / "events"), f".{earlier}")
            # A START has TensorBoard forget the later steps, but it passes over the first that it meets.
            for _ in range(2 if earlier else 0):
                self._add_event(steps + 1, session_log=SessionLog(status=SessionLog.START))

    def add_episodes(self, steps: int, seconds: float, episodes: Sequence[Episode]) -> None:
        """Add a row to `episodes.csv` for each episode."""
        with self._writing():
            for episode in episodes:
                further = ({"task": episode.task} if episode.task else {}) | _named(
                    episode.scores, episode.info
                )
                further |= {f"cost/{key}": total for key, total in episode.costs.items()}
                if further.keys() - self._further:
                    self._episodes.close()
                    self._open_episodes([*_COLUMNS, *further])
                self._rows.writerow(
                    [steps, f"{seconds:.3f}", episode.score, episode.length, *map(further.get, self._further)]
                )

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Add a line to `metrics.jsonl`, and the same numbers to TensorBoard's events."""
        line = {name: _plain(name, value) for name, value in metrics.items()}
        with self._writing():
            self._metrics.write(json.dumps(line) + "\n")
            for name, value in line.items():
                if value is not None and name != "steps":
                    tag = re.sub(r"[^-/\w.]", "_", name)  # Or tensorboardX does, with a message each time.
                    self._add_event(metrics["steps"], summary=scalar(tag, value))
            for file in (self._episodes, self._metrics, self._events):
                file.flush()

    def sync(self) -> None:
        """Wait until the logs are on the disk."""
        with self._writing():
            for file in (self._episodes, self._metrics):
                file.flush()
                os.fsync(file.fileno())

    def close(self) -> None:
        """Close the files."""
        for file in (self._episodes, self._metrics, self._events):
            with contextlib.suppress(OSError):  # `sync` has reported it.
                file.close()

    def _open_episodes(self, columns: Sequence[str]) -> None:
        """Open `episodes.csv` for appending.

        Columns that it lacks are added, and are empty in its earlier rows.
        """
        path = self._folder.episodes
        path.touch()
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as old:
            header = next(rows := csv.reader(old), None) or []
            new = [name for name in columns[min(len(header), len(_COLUMNS)) :] if name not in header]
            if new:
                csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
                    itertools.chain([header + new], (row + [""] * len(new) for row in rows))
                )
        if new:
            write_atomic(path, text.getvalue())
        self._further = (header + new)[len(_COLUMNS) :]
        self._episodes = path.open("a", encoding="utf-8", newline="")
        self._rows = csv.writer(self._episodes, lineterminator="\n")

    def _add_event(self, step: int, **content: Any) -> None:
        self._events.write_event(Event(wall_time=time.time(), step=step, **content))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"Cannot write the logs in {self._folder.root}: {error.strerror}. Earlier checkpoints are "
                "intact."
            ) from error


def _named(scores: Mapping[str, Any], info: Mapping[str, Any]) -> dict[str, Any]:
    """Return an episode's further values by the names of their columns."""
    return {f"return/{name}": scores[name] for name in scores} | {f"info/{key}": info[key] for key in info}


def _plain(name: str, value: Any) -> float | None:
    if value is not None and not isinstance(value, numbers.Real):
        raise InputError(f"The metric {name} is a {type(value).__name__}. A callback may add only numbers.")
    if value is None or not math.isfinite(value):
        return None
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _cut(path: Path, steps_of: Callable[[bytes], int], steps: int) -> None:
    """End the file after its last line of at most `steps`. With -1, a header goes too.

    Those lines were synced before the checkpoint, so they are whole, even if an editor took the last newline.
    """
    if not path.exists():
        return
    end, position, last = 0, 0, b"\n"
    with path.open("rb+") as file:
        for line in file:
            try:
                is_earlier = steps_of(line) <= steps
            except (ValueError, KeyError, TypeError):
                is_header = path.suffix == ".csv" and b"\0" not in line
                is_earlier = steps >= 0 and is_header and (not position or line.endswith(b"\n"))
            position += len(line)
            if is_earlier:
                end, last = position, line
        file.truncate(file.seek(end))
        if not last.endswith(b"\n"):
            file.write(b"\n")
