"""The functions and classes of `parl.utils` that training loops use."""

from __future__ import annotations

import collections
import csv
import functools
import itertools
import os
import threading
import time
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from parl_agents.compat import logger
from parl_agents.errors import InputError
from parl_agents.storage import dataset_files

_FIELDS = ("obs", "action", "reward", "next_obs", "terminal")
_D4RL_FIELDS = ("observations", "actions", "rewards", "next_observations", "terminals")


def calc_discount_sum_rewards(rewards: Any, gamma: float) -> np.ndarray:
    """Return each step's discounted return, for the rewards of one episode."""
    backwards = np.asarray(rewards, float)[::-1]
    returns = itertools.accumulate(backwards, lambda later, reward: reward + gamma * later)
    return np.array(list(returns))[::-1]


def calc_gae(rewards: Any, values: Any, next_value: Any, gamma: float, lam: float) -> np.ndarray:
    """Return the generalised advantage estimates (GAE) of one episode, or of a part of one.

    Args:
        rewards: The reward of each step.
        values: The value of each step's observation.
        next_value: The value of the observation after the last step, or 0 if the episode terminated.
        gamma: The discount factor γ.
        lam: The λ of GAE.
    """
    errors = np.ravel(rewards) + gamma * np.append(values[1:], next_value) - np.ravel(values)
    return calc_discount_sum_rewards(errors, gamma * lam)


class WindowStat:
    """Statistics of the latest `window_size` values. Each is None until a value has been added."""

    def __init__(self, window_size: int) -> None:
        self.items: collections.deque[Any] = collections.deque(maxlen=window_size)
        self.count = 0

    def add(self, obj: Any) -> None:
        """Add a value, which replaces the oldest once the window is full."""
        self.items.append(obj)
        self.count += 1

    @property
    def mean(self) -> Any:
        """The mean of the values in the window."""
        return np.mean(self.items.copy()) if self.items else None  # Another thread may add meanwhile.

    @property
    def min(self) -> Any:
        """The smallest value in the window."""
        return np.min(self.items.copy()) if self.items else None

    @property
    def max(self) -> Any:
        """The largest value in the window."""
        return np.max(self.items.copy()) if self.items else None


class TimeStat(WindowStat):
    """A context manager that times its `with` blocks, and keeps statistics of their seconds."""

    def __init__(self, window_size: int = 1) -> None:
        super().__init__(window_size)

    def __enter__(self) -> None:
        self._began = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        self.add(time.perf_counter() - self._began)


class CSVLogger:
    """A logger that writes each dict as a row of a CSV file. The first dict's keys name the columns."""

    def __init__(self, output_file: str | os.PathLike[str]) -> None:
        self.output_file = open(output_file, "w", buffering=1, newline="")  # noqa: SIM115 (see close)
        self._writer: csv.DictWriter[str] | None = None
        self._lock = threading.Lock()

    def log_dict(self, result: Mapping[str, Any]) -> None:
        """Write a row. It must have the keys of the first one."""
        with self._lock:
            if self._writer is None:
                self._writer = csv.DictWriter(self.output_file, list(result))
                self._writer.writeheader()
            if result.keys() != set(self._writer.fieldnames):
                raise InputError(
                    f"The log has the columns {self._writer.fieldnames}, not {list(result)}. Log the same "
                    "keys each time."
                )
            self._writer.writerow(result)

    def flush(self) -> None:
        """Write any buffered rows to the file."""
        self.output_file.flush()

    def close(self) -> None:
        """Close the file."""
        self.output_file.close()


class ReplayMemory:
    """A replay buffer of transitions with flat observations. An `act_dim` of 0 means one discrete action."""

    def __init__(self, max_size: int, obs_dim: int, act_dim: int) -> None:
        size = int(max_size)
        self.max_size, self.obs_dim, self.act_dim = size, obs_dim, act_dim
        self.obs, self.next_obs = (np.zeros((size, obs_dim), np.float32) for _ in range(2))
        self.action = np.zeros((size, act_dim), np.float32) if act_dim else np.zeros(size, np.int32)
        self.reward, self.terminal = np.zeros(size, np.float32), np.zeros(size, bool)
        self._curr_size = self._curr_pos = 0

    def __len__(self) -> int:
        return self._curr_size

    def size(self) -> int:
        """Return the number of stored transitions."""
        return self._curr_size

    def append(self, obs: Any, act: Any, reward: Any, next_obs: Any, terminal: Any) -> None:
        """Add a transition, which replaces the oldest once the buffer is full."""
        for name, value in zip(_FIELDS, (obs, act, reward, next_obs, terminal), strict=True):
            getattr(self, name)[self._curr_pos] = value
        self._curr_size = min(self._curr_size + 1, self.max_size)
        self._curr_pos = (self._curr_pos + 1) % self.max_size

    def make_index(self, batch_size: int) -> np.ndarray:
        """Draw indices of stored transitions uniformly."""
        return np.random.randint(self._curr_size, size=batch_size)

    def sample_batch_by_index(self, batch_idx: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the observations, actions, rewards, next observations and terminals at these indices."""
        return tuple(getattr(self, name)[batch_idx] for name in _FIELDS)

    def sample_batch(self, batch_size: int) -> tuple[np.ndarray, ...]:
        """Draw transitions uniformly, and return them as `sample_batch_by_index` does."""
        return self.sample_batch_by_index(self.make_index(batch_size))

    def save(self, pathname: str) -> None:
        """Write the buffer in PARL's format."""
        arrays = {name: getattr(self, name) for name in _FIELDS}
        np.savez(pathname, other=np.array([self._curr_size, self._curr_pos], np.int32), **arrays)

    def load(self, pathname: str) -> None:
        """Load a file that `save` wrote. If it has more transitions than fit, the newest are kept."""
        with np.load(pathname) as stored:
            size, position = stored["other"]
            rows = np.roll(np.arange(size), -position)[-self.max_size :]
            self._fill([stored[name][rows] for name in _FIELDS])

    def load_from_d4rl(self, dataset: Mapping[str, np.ndarray]) -> None:
        """Replace the contents by a dataset with D4RL's keys."""
        columns = dataset_files.read(dataset)
        columns.check_form(_D4RL_FIELDS)
        if (size := len(columns.arrays["terminals"])) > self.max_size:
            raise InputError(
                f"The dataset has {size:,} transitions, but max_size is {self.max_size:,}. Raise max_size."
            )
        self._fill([columns.arrays[key] for key in _D4RL_FIELDS])

    def _fill(self, columns: list[np.ndarray]) -> None:
        size = len(columns[-1])
        for name, column in zip(_FIELDS, columns, strict=True):
            own = getattr(self, name)
            own[:size] = np.reshape(column, (size, *own.shape[1:]))
        self._curr_size, self._curr_pos = size, size % self.max_size


@functools.cache
def _summary_writer(folder: str) -> Any:
    from tensorboardX import SummaryWriter

    return SummaryWriter(folder, flush_secs=5)


def _call_summary_writer(method: str, /, *arguments: Any, **keywords: Any) -> None:
    getattr(_summary_writer(logger.get_dir() or logger.auto_set_dir()), method)(*arguments, **keywords)


summary = types.SimpleNamespace(
    **{
        method: functools.partial(_call_summary_writer, method)
        for method in ("add_scalar", "add_histogram", "flush", "close")
    }
)
"""The counterpart of `parl.utils.summary`, which writes TensorBoard events into the logger's folder. It has
`add_scalar`, `add_histogram`, `flush` and `close`."""
