"""A run's replay buffers on disk. They are too large for each checkpoint, so they are written at its end."""

from __future__ import annotations

import functools
import logging
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parl_agents.data.replay_buffer import ReplayBuffer
from parl_agents.errors import InputError, TrainingError
from parl_agents.settings.off_policy import OffPolicySettings
from parl_agents.storage.files import open_atomic

FORMAT_VERSION = 1
_DAMAGE = (OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile)
_log = logging.getLogger(__name__)


class ReplayFile:
    """`replay.npz` appears whole or not at all. Without `settings`, the run has no buffer."""

    def __init__(
        self, folder: Path, buffers: Sequence[ReplayBuffer], settings: OffPolicySettings | None
    ) -> None:
        self._path, self._settings = folder / "replay.npz", settings
        self._buffers = buffers
        self._saved_steps: int | None = None

    def save(self, steps: int) -> None:
        if not (self._settings and self._settings.save_buffer) or steps == self._saved_steps:
            return
        arrays: dict[str, Any] = {"format_version": FORMAT_VERSION, "steps": steps}
        for i, buffer in enumerate(self._buffers):
            arrays |= {f"{i}/{name}": array for name, array in buffer.get_state().items()}
        try:
            with open_atomic(self._path) as file:
                np.savez(file, **arrays)
        except OSError as error:
            raise TrainingError(
                f"Cannot write {self._path}: {error.strerror}. "
                "The checkpoint is whole, and the run can resume."
            ) from error

    def restore(self, steps: int) -> None:
        """Says so unless the buffers are again as they were at `steps`."""
        if not self._settings:
            return
        refills = f"It refills for {self._settings.learning_starts:,} steps before learning goes on."
        if not self._path.exists():
            _log.warning("The replay buffer was not saved, as after a kill. %s", refills)
            return
        try:
            self._saved_steps = self._read(steps)
        except InputError:
            raise
        except _DAMAGE as error:
            for buffer in self._buffers:
                buffer.clear()
            _log.warning("The replay buffer in %s is damaged (%s). %s", self._path, error, refills)
            return
        if self._saved_steps != steps:
            _log.warning(
                "The replay buffer is that of step %s, not %s, as after a kill. It refills from there.",
                f"{self._saved_steps:,}",
                f"{steps:,}",
            )
            self._saved_steps = None

    def _read(self, steps: int) -> int:
        with self._path.open("rb") as file, np.load(file) as saved:
            if saved["format_version"] > FORMAT_VERSION:
                raise InputError(f"{self._path} is of a later release. Upgrade parl-agents.")
            for i, buffer in enumerate(self._buffers):
                buffer.set_state(functools.partial(_array, saved, i), saved["steps"] == steps)
            return int(saved["steps"])


def _array(saved: Any, buffer: int, name: str) -> np.ndarray:
    return saved[f"{buffer}/{name}"]
