"""The functions and classes of `parl.utils` that training loops use."""

from __future__ import annotations

import collections
import csv
import itertools
import os
import threading
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from parl_agents.errors import InputError


def calc_discount_sum_rewards(rewards: Any, gamma: float) -> np.ndarray:
    """Each step's discounted return, for the rewards of one episode."""
    sums = itertools.accumulate(
        np.asarray(rewards, float)[::-1], lambda later, reward: reward + gamma * later
    )
    return np.array(list(sums))[::-1]


def calc_gae(rewards: Any, values: Any, next_value: Any, gamma: float, lam: float) -> np.ndarray:
    """The generalised advantages of one episode. `next_value` follows its last step, and is 0 at its end."""
    errors = np.ravel(rewards) + gamma * np.append(values[1:], next_value) - np.ravel(values)
    return calc_discount_sum_rewards(errors, gamma * lam)


class WindowStat:
    """The `mean`, `min` and `max` of the latest `window_size` values. Each is None before the first value."""

    def __init__(self, window_size: int) -> None:
        self.items: collections.deque[Any] = collections.deque(maxlen=window_size)
        self.count = 0

    def add(self, obj: Any) -> None:
        self.items.append(obj)
        self.count += 1

    @property
    def mean(self) -> Any:
        return np.mean(self.items.copy()) if self.items else None  # Another thread may add meanwhile.

    @property
    def min(self) -> Any:
        return np.min(self.items.copy()) if self.items else None

    @property
    def max(self) -> Any:
        return np.max(self.items.copy()) if self.items else None


class TimeStat(WindowStat):
    """Its values are the seconds that each `with` block on it has taken."""

    def __init__(self, window_size: int = 1) -> None:
        super().__init__(window_size)

    def __enter__(self) -> None:
        self._began = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        self.add(time.perf_counter() - self._began)


class CSVLogger:
    """Writes each dict as a row. The first one names the columns."""

    def __init__(self, output_file: str | os.PathLike[str]) -> None:
        self.output_file = open(output_file, "w", buffering=1, newline="")  # noqa: SIM115 (see close)
        self._writer: csv.DictWriter[str] | None = None
        self._lock = threading.Lock()

    def log_dict(self, result: Mapping[str, Any]) -> None:
        with self._lock:
            if self._writer is None:
                self._writer = csv.DictWriter(self.output_file, list(result))
                self._writer.writeheader()
            if result.keys() != set(self._writer.fieldnames):
                raise InputError(f"The log has the columns {self._writer.fieldnames}, not {list(result)}.")
            self._writer.writerow(result)

    def flush(self) -> None:
        self.output_file.flush()

    def close(self) -> None:
        self.output_file.close()
