"""`parl.utils.ReplayMemory`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from parl_agents.errors import InputError
from parl_agents.storage import dataset_files

_FIELDS = ("obs", "action", "reward", "next_obs", "terminal")
_IN_D4RL = ("observations", "actions", "rewards", "next_observations", "terminals")


class ReplayMemory:
    """A ring of transitions with flat observations. An `act_dim` of 0 means one discrete action."""

    def __init__(self, max_size: int, obs_dim: int, act_dim: int) -> None:
        self.max_size, self.obs_dim, self.act_dim = (size := int(max_size)), obs_dim, act_dim
        self.obs, self.next_obs = (np.zeros((size, obs_dim), np.float32) for _ in range(2))
        self.action = np.zeros((size, act_dim), np.float32) if act_dim else np.zeros(size, np.int32)
        self.reward, self.terminal = np.zeros(size, np.float32), np.zeros(size, bool)
        self._curr_size = self._curr_pos = 0

    def __len__(self) -> int:
        return self._curr_size

    def size(self) -> int:
        return self._curr_size

    def append(self, obs: Any, act: Any, reward: Any, next_obs: Any, terminal: Any) -> None:
        for name, value in zip(_FIELDS, (obs, act, reward, next_obs, terminal), strict=True):
            getattr(self, name)[self._curr_pos] = value
        self._curr_size = min(self._curr_size + 1, self.max_size)
        self._curr_pos = (self._curr_pos + 1) % self.max_size

    def make_index(self, batch_size: int) -> np.ndarray:
        return np.random.randint(self._curr_size, size=batch_size)

    def sample_batch_by_index(self, batch_idx: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(getattr(self, name)[batch_idx] for name in _FIELDS)

    def sample_batch(self, batch_size: int) -> tuple[np.ndarray, ...]:
        """Observations, actions, rewards, next observations and terminals, drawn uniformly."""
        return self.sample_batch_by_index(self.make_index(batch_size))

    def save(self, pathname: str) -> None:
        """In PARL's format."""
        arrays = {name: getattr(self, name) for name in _FIELDS}
        np.savez(pathname, other=np.array([self._curr_size, self._curr_pos], np.int32), **arrays)

    def load(self, pathname: str) -> None:
        """Of more transitions than fit, the newest."""
        with np.load(pathname) as stored:
            size, position = stored["other"]
            rows = np.roll(np.arange(size), -position)[-self.max_size :]
            self._fill([stored[name][rows] for name in _FIELDS])

    def load_from_d4rl(self, dataset: Mapping[str, np.ndarray]) -> None:
        columns = dataset_files.read(dataset)
        columns.check_form(_IN_D4RL)
        if (size := len(columns.arrays["terminals"])) > self.max_size:
            raise InputError(f"The dataset has {size:,} transitions, and max_size is {self.max_size:,}.")
        self._fill([columns.arrays[key] for key in _IN_D4RL])

    def _fill(self, columns: list[np.ndarray]) -> None:
        size = len(columns[-1])
        for name, column in zip(_FIELDS, columns, strict=True):
            own = getattr(self, name)
            own[:size] = np.reshape(column, (size, *own.shape[1:]))
        self._curr_size, self._curr_pos = size, size % self.max_size
