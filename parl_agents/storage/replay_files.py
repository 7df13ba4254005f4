"""A run's replay buffers on disk. Each checkpoint adds a file with the rows that changed since the last.

A file is an `.npz` with the buffer's cursor, the numbers of its `rows`, and where the file before it ended
(`start`). The rows' values are stored `piece` rows at a time, as `FIELD_NUMBER/FIRST_INDEX`.
"""

from __future__ import annotations

import contextlib
import logging
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parl_agents._files import open_atomic
from parl_agents.data.replay_buffer import Cursor, ReplayBuffer
from parl_agents.errors import InputError, TrainingError
from parl_agents.storage.checkpoints import Checkpoint
from parl_agents.storage.migrations import replay_from_format_1, replay_from_format_2

FORMAT_VERSION = 3
_CURSOR_KEYS = ("oldest", "end", "steps", "highest", "open", "notes")
"""The names under which a file has the fields of `Cursor`."""
_BYTES_IN_A_PIECE = 4_000_000
"""Rows are copied in pieces, so that writing or reading them takes little memory."""
_DAMAGE = (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
_log = logging.getLogger(__name__)


class ReplayFiles:
    """Saves and restores the buffers of all policies in the folder `run`, each by its own settings."""

    def __init__(self, run: Path, buffers: Sequence[ReplayBuffer]) -> None:
        self.buffers = buffers
        self._each = [_BufferFiles(run, number, buffer) for number, buffer in enumerate(buffers)]

    @contextlib.contextmanager
    def saving(self, steps: int, checkpoint: Checkpoint) -> Iterator[None]:
        """Save the buffers around a block that writes `checkpoint`.

        The priorities go into the checkpoint, as they change all over a buffer. New rows are written before
        the block and old ones are removed after it, so a kill at any moment leaves the buffer of the newest
        checkpoint. If the disk is too full for the rows, the block still runs.
        """
        saved, failure = [files for files in self._each if files.buffer.settings.save_buffer], None
        for files in saved:
            if (priorities := files.buffer.get_priorities()) is not None:
                checkpoint.arrays.setdefault("priorities", {})[str(files.number)] = priorities
            try:
                files.add(steps)
            except OSError as error:
                failure = f"Cannot write the replay buffer in {files.folder}: {error.strerror}."
        yield
        if failure:
            raise TrainingError(f"{failure} The checkpoint is intact, and the run can resume.")
        for files in saved:
            files.prune()

    def restore(self, steps: int, checkpoint: Checkpoint | None) -> None:
        """Restore the buffers of `checkpoint`, which was written at `steps`, and warn of what is lost."""
        for files in self._each:
            files.remove_after(steps)
            if checkpoint and steps:
                files.restore(steps, checkpoint.arrays.get("priorities", {}).get(str(files.number)))


class _BufferFiles:
    """One buffer's files, named by the run's steps. Rows go by their numbers, so any capacity takes them."""

    def __init__(self, run: Path, number: int, buffer: ReplayBuffer) -> None:
        self.folder, self.number, self.buffer = run / "replay" / str(number), number, buffer
        self._cursors: dict[Path, Cursor] = {}
        """The cursor that each file ends with, oldest file first."""
        self._format_1 = run / "replay.npz"
        self._obsolete = [self._format_1]
        """The files that the next `prune` removes: the damaged ones, and that of format 1."""

    def add(self, steps: int) -> None:
        """Write the rows that changed since the last file."""
        if (path := self.folder / f"{steps:012d}.npz") in self._cursors:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        with open_atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in self._arrays(next(reversed(self._cursors.values()), Cursor())):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
        self._cursors[path] = self.buffer.cursor

    def prune(self) -> None:
        """Remove the files that neither the newest checkpoint needs nor the one before, its fallback."""
        while self._obsolete:
            self._obsolete.pop().unlink(missing_ok=True)
        paths = list(self._cursors)
        oldest_needed = self._cursors[paths[-2:][0]].oldest
        for path in paths[:-2]:
            if self._cursors[path].end > oldest_needed:
                break
            path.unlink(missing_ok=True)
            del self._cursors[path]

    def remove_after(self, steps: int) -> None:
        """Remove what a killed run wrote, or began to write, after its last checkpoint."""
        later = [path for path in self._paths() if int(path.stem) > steps]
        for path in (*later, *self.folder.glob(".*.partial")):
            path.unlink()

    def restore(self, steps: int, priorities: np.ndarray | None) -> None:
        """Fill the buffer from its files. `priorities` are those of the checkpoint at `steps`."""
        buffer = self.buffer
        saved_steps, cursor, saved_priorities = self._read()
        if saved_steps is None:
            _log.warning(
                "The replay buffer was not saved, or is lost. It refills for "
                f"{buffer.settings.learning_starts:,} steps before learning continues."
            )
        elif saved_steps != steps:
            _log.warning(f"The replay buffer was saved at step {saved_steps:,}, not {steps:,}.")
        if saved_steps != steps:  # The actors go on from the checkpoint, so they continue no column.
            buffer.seek(buffer.cursor._replace(open=Cursor().open))
            priorities = None
        buffer.sampler.set_priorities(saved_priorities if priorities is None else priorities)
        held, saved_rows = buffer.storage.count - buffer.storage.oldest, cursor.end - cursor.oldest
        if held < saved_rows:
            cause = "buffer_size is smaller now" if held == buffer.storage.capacity else "files are lost"
            _log.warning(f"The replay buffer keeps the newest {held:,} of its {saved_rows:,} rows: {cause}.")
            buffer.steps = min(buffer.steps, held)  # With too few for `learning_starts`, it refills.

    def _paths(self) -> list[Path]:
        return sorted(self.folder.glob(f"{'[0-9]' * 12}.npz"))

    def _arrays(self, earlier: Cursor) -> Iterator[tuple[str, Any]]:
        """Yield the names and arrays of a new file, one piece at a time."""
        storage, rows = self.buffer.storage, self.buffer.changed_since(earlier)
        piece = max(1, _BYTES_IN_A_PIECE // storage.row_bytes)
        header = {"format_version": FORMAT_VERSION, "start": earlier.end, "rows": rows, "piece": piece}
        yield from header.items()
        yield from zip(_CURSOR_KEYS, self.buffer.cursor, strict=True)
        for at in range(0, len(rows), piece):
            for field, values in enumerate(storage.read(rows[at : at + piece])):
                yield f"{field}/{at}", values

    def _read(self) -> tuple[int | None, Cursor, np.ndarray | None]:
        """Apply the undamaged files, and return the last one's steps of the run, cursor and priorities."""
        steps, cursor = None, Cursor()
        for path in self._paths():
            if not _is_whole(path):
                self._obsolete.append(path)
                continue
            with np.load(path) as saved:
                steps, cursor = int(path.stem), self._apply(replay_from_format_2(saved), path)
            self._cursors[path] = cursor
        if steps is None and self._format_1.exists() and _is_whole(self._format_1):
            with np.load(self._format_1) as old:
                steps, saved = replay_from_format_1(old, self.number, len(self.buffer.storage.arrays))
                return steps, self._apply(saved, self._format_1), saved.get("priorities")
        return steps, cursor, None

    def _apply(self, saved: Mapping[str, Any], path: Path) -> Cursor:
        """Put a file's rows into the buffer, and return the file's cursor."""
        storage, rows, piece = self.buffer.storage, saved["rows"], int(saved["piece"])
        first_pieces = {f"{field}/0": name for field, name in enumerate(storage.arrays)}
        fits = (key in saved and storage.accepts(name, saved[key]) for key, name in first_pieces.items())
        if len(rows) and not all(fits):
            raise InputError(
                f"The replay buffer in {path} has other fields than these settings need, as after a change "
                "of hindsight. Restore the settings, or delete the run's replay files to continue with an "
                "empty buffer."
            )
        arrays, start = [np.asarray(saved[key]) for key in _CURSOR_KEYS], int(saved["start"])
        cursor = Cursor._make(array if array.ndim else array.item() for array in arrays)
        # If the file before this one is lost, no earlier row is of use.
        oldest = max(cursor.oldest, storage.oldest if start == storage.count else start)
        self.buffer.seek(cursor._replace(oldest=oldest))
        for at in range(0, len(rows), piece):
            if (kept := rows[at : at + piece] >= storage.oldest).any():
                fields = [saved[f"{field}/{at}"][kept] for field in range(len(storage.arrays))]
                storage.write(rows[at : at + piece][kept], fields)
        return cursor


def _is_whole(path: Path) -> bool:
    """Check a file before any of its rows overwrites an older one, and warn if it is damaged."""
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
        raise InputError(f"{path} is from a later release. Upgrade parl-agents.")
    return True
