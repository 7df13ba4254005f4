"""A run's replay buffers on disk. Each checkpoint adds a file with the rows that changed since the last."""

from __future__ import annotations

import contextlib
import logging
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parl_agents._files import open_atomic
from parl_agents.data.replay_buffer import Cursor, ReplayBuffer
from parl_agents.errors import InputError, TrainingError
from parl_agents.settings.off_policy import OffPolicySettings
from parl_agents.storage.checkpoints import Checkpoint

FORMAT_VERSION = 3
_BYTES_IN_A_PIECE = 4_000_000
"""Rows are copied in pieces, so that writing or reading them takes little memory."""
_DAMAGE = (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
_log = logging.getLogger(__name__)


class ReplayFiles:
    """Of all policies' buffers. Without `settings`, the run has none."""

    def __init__(
        self, run: Path, buffers: Sequence[ReplayBuffer], settings: OffPolicySettings | None
    ) -> None:
        self.buffers, self._settings, self._format_1 = buffers, settings, run / "replay.npz"
        self._each = [_Increments(run / "replay" / str(i), buffer) for i, buffer in enumerate(buffers)]

    @contextlib.contextmanager
    def saving(self, steps: int, checkpoint: Checkpoint) -> Iterator[None]:
        """Around the writing of `checkpoint`, which gets the priorities, as they change all over the buffer.

        The rows are written before it and old ones are removed after it, so a kill at any moment leaves
        the buffer of the newest checkpoint. A disk too full for the rows does not keep it from being tried.
        """
        if not (self._settings and self._settings.save_buffer):
            yield
            return
        failure = None
        for i, increments in enumerate(self._each):
            if (priorities := self.buffers[i].get_priorities()) is not None:
                checkpoint.arrays.setdefault("priorities", {})[str(i)] = priorities
            try:
                increments.add(steps)
            except OSError as error:
                failure = f"Cannot write the replay buffer in {increments.folder}: {error.strerror}."
        yield
        if failure:
            raise TrainingError(f"{failure} The checkpoint is whole, and the run can resume.")
        for increments in self._each:
            increments.prune()
        self._format_1.unlink(missing_ok=True)

    def restore(self, steps: int, checkpoint: Checkpoint | None) -> None:
        """Says so unless the buffers are again as they were at `steps`, which is that of `checkpoint`."""
        for increments in self._each:
            increments.remove_after(steps)
        if not (self._settings and checkpoint and steps):
            return
        for i, (buffer, increments) in enumerate(zip(self.buffers, self._each, strict=True)):
            found = increments.read() or _read_format_1(self._format_1, i, buffer)
            saved_steps, saved, priorities = found or (0, Cursor(), None)
            if saved_steps == steps:
                priorities = checkpoint.arrays.get("priorities", {}).get(str(i), priorities)
            else:  # No column goes on from another moment than the checkpoint's.
                buffer.seek(buffer.cursor._replace(open=Cursor().open))
            buffer.set_priorities(priorities)
            held, were = buffer.cursor.end - buffer.cursor.oldest, saved.end - saved.oldest
            if not found:
                _log.warning(
                    "The replay buffer was not saved, or is lost. "
                    f"It refills for {self._settings.learning_starts:,} steps before learning goes on."
                )
            elif saved_steps != steps:
                _log.warning(f"The replay buffer is that of step {saved_steps:,}, not {steps:,}.")
            if held < were:
                cause = "buffer_size is smaller now" if held == buffer.storage.capacity else "files are lost"
                _log.warning(f"The replay buffer keeps the newest {held:,} of its {were:,} rows: {cause}.")
                buffer.steps = min(buffer.steps, held)  # With too few for `learning_starts`, it refills.


_Found = tuple[int, Cursor, np.ndarray | None]
"""The run's steps and the cursor when a buffer was written, and its priorities if the file has them."""


class _Increments:
    """One buffer's files, named by the run's steps. Rows go by their numbers, so any capacity takes them."""

    def __init__(self, folder: Path, buffer: ReplayBuffer) -> None:
        self.folder, self._buffer = folder, buffer
        self._cursors: dict[Path, Cursor] = {}
        """As each file leaves the buffer, oldest first."""
        self._damaged: list[Path] = []

    def add(self, steps: int) -> None:
        if (path := self.folder / f"{steps:012d}.npz") in self._cursors:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        with open_atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in self._arrays(next(reversed(self._cursors.values()), Cursor())):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
        self._cursors[path] = self._buffer.cursor

    def prune(self) -> None:
        """Remove what neither the newest checkpoint needs nor the one before, which stands in for it."""
        while self._damaged:
            self._damaged.pop().unlink(missing_ok=True)
        paths = list(self._cursors)
        oldest = self._cursors[paths[-2:][0]].oldest
        for path in paths[:-2]:
            if self._cursors[path].end > oldest:
                break
            path.unlink(missing_ok=True)
            del self._cursors[path]

    def remove_after(self, steps: int) -> None:
        """What a killed run wrote, or began to write, after its last checkpoint."""
        later = [path for path in self._paths() if int(path.stem) > steps]
        for path in (*later, *self.folder.glob(".*.partial")):
            path.unlink()

    def read(self) -> _Found | None:
        found = None
        for path in self._paths():
            if not _is_whole(path):
                self._damaged.append(path)
                continue
            with np.load(path) as saved:
                _check_fields(self._buffer, saved, "{}/0", path)
                cursor = self._apply(saved)
                self._cursors[path], found = cursor, (int(path.stem), cursor, None)
        return found

    def _paths(self) -> list[Path]:
        return sorted(self.folder.glob(f"{'[0-9]' * 12}.npz"))

    def _arrays(self, earlier: Cursor) -> Iterator[tuple[str, Any]]:
        storage, cursor, rows = self._buffer.storage, self._buffer.cursor, self._buffer.changed_since(earlier)
        size = max(1, _BYTES_IN_A_PIECE // storage.row_bytes)
        yield from {
            "format_version": FORMAT_VERSION,
            "start": earlier.end,
            "rows": rows,
            "piece": size,
        }.items()
        yield from cursor._asdict().items()
        for at in range(0, len(rows), size):
            for field, values in enumerate(storage.read(rows[at : at + size])):
                yield f"{field}/{at}", values

    def _apply(self, saved: Any) -> Cursor:
        oldest, end, steps, highest = (saved[name].item() for name in ("oldest", "end", "steps", "highest"))
        cursor = Cursor(oldest, end, steps, highest, saved["open"], saved.get("notes", Cursor().notes))
        before, start = self._buffer.cursor, int(saved["start"])
        # If the file before this one is lost, no earlier row is of use.
        oldest = max(cursor.oldest, before.oldest if start == before.end else start)
        self._buffer.seek(cursor._replace(oldest=oldest))
        rows, size = saved["rows"], int(saved["piece"])
        for at in range(0, len(rows), size):
            _fill(self._buffer, rows[at : at + size], saved, f"{{}}/{at}")
        return cursor


def _read_format_1(path: Path, number: int, buffer: ReplayBuffer) -> _Found | None:
    """One file for all buffers. It has each ring by place, in pieces named after their first places."""
    if not (path.exists() and _is_whole(path)):
        return None
    with np.load(path) as saved:
        _check_fields(buffer, saved, f"{number}/{{}}/0", path)
        (end, steps), fields = saved[f"{number}/counts"].tolist(), len(buffer.storage.arrays)
        starts = sorted(int(name.rpartition("/")[2]) for name in saved if name.startswith(f"{number}/0/"))
        size = starts[-1] + len(saved[f"{number}/0/{starts[-1]}"]) if starts else 0
        cursor = Cursor(end - size, end, steps, float(saved[f"{number}/highest"]), saved[f"{number}/open"])
        buffer.seek(cursor)
        rows = np.roll(np.arange(cursor.oldest, end), cursor.oldest)
        for start, piece in zip(starts, np.split(rows, starts[1:]), strict=False):
            _fill(buffer, piece, saved, f"{number}/{{}}/{start}")
        priorities = None
        if f"{number}/{fields}/0" in saved:
            by_place = np.concatenate([saved[f"{number}/{fields}/{start}"] for start in starts])
            priorities = np.roll(by_place, -cursor.oldest)
        return int(saved["steps"]), cursor, priorities


def _check_fields(buffer: ReplayBuffer, saved: Any, name: str, path: Path) -> None:
    """Refuse a file whose rows have other fields than the buffer's. `name` is as in `_fill`."""
    fields = {name.format(i): field for i, field in enumerate(buffer.storage.arrays)}
    if name.format(0) in saved and not all(
        key in saved and buffer.storage.takes(field, saved[key]) for key, field in fields.items()
    ):
        raise InputError(
            f"The replay buffer in {path} has other fields, as under another setting of hindsight. "
            "Put the settings back, or delete the run's replay files to go on with an empty buffer."
        )


def _fill(buffer: ReplayBuffer, rows: np.ndarray, saved: Any, name: str) -> None:
    """Put in those of `rows` that the buffer spans. `name` has a gap for the field's number."""
    storage = buffer.storage
    if (kept := rows >= storage.oldest).any():
        storage.write(rows[kept], [saved[name.format(field)][kept] for field in range(len(storage.arrays))])


def _is_whole(path: Path) -> bool:
    """Checked before any row is taken, as rows overwrite older ones. Damage is named in a warning."""
    try:
        file = path.open("rb")
    except OSError as error:  # That is no damage, for which the file would be removed.
        raise InputError(f"Cannot read the replay buffer in {path}: {error.strerror}.") from error
    try:
        with file, np.load(file) as saved:
            version, damaged = saved["format_version"], saved.zip.testzip()
            if damaged:
                raise ValueError(f"the checksum of {damaged} is wrong")
    except _DAMAGE as error:
        _log.warning(f"The replay buffer in {path} is damaged ({error}).")
        return False
    if version > FORMAT_VERSION:
        raise InputError(f"{path} is of a later release. Upgrade parl-agents.")
    return True
