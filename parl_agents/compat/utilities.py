"""The functions and classes of `parl.utils` that training loops use."""

from __future__ import annotations

import csv
import itertools
import os
import threading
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
