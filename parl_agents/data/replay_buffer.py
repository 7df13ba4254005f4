"""The replay buffer: rollouts go in, and transitions of `n_step` steps come out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents.data.ring_storage import NONE, RingStorage
from parl_agents.data.rollout import Rollout, final_rows
from parl_agents.data.sum_tree import SumTree
from parl_agents.data.transitions import TransitionBatch
from parl_agents.errors import TrainingError
from parl_agents.settings.off_policy import OffPolicySettings

_LEAST_ERROR = 1e-3
"""So that no step is never drawn again."""
_MOST_DRAWS = 1000
_ROWS_IN_A_PIECE = 10_000
_BYTES_IN_A_DRAW = 500_000


class ReplayBuffer:
    """Holds raw observations. A column goes on where an earlier rollout of the same `origin` ended."""

    def __init__(
        self, observation_space: Any, action_space: Any, settings: OffPolicySettings, frame_stack: int = 1
    ) -> None:
        self._settings = settings
        self._rows = RingStorage(observation_space, action_space, settings.buffer_size, frame_stack)
        self.clear()

    def clear(self) -> None:
        self._rows.count = 0
        self._tree = SumTree(self._settings.buffer_size) if self._settings.prioritized else None
        self._highest = 1.0
        self._open: dict[int, tuple[int, int]] = {}
        """By a column's name: its steps so far, and the row of the observation that is yet to be acted on."""
        self.steps = 0
        """Of all that ever came."""

    def add(self, rollout: Rollout) -> None:
        finals = final_rows(rollout.truncated)
        start = self._rows.count
        taken = [
            row for b in range(rollout.valid.shape[1]) for row in self._add_column(rollout, b, finals[:, b])
        ]
        self.steps += len(taken)
        self._open = {name: end for name, end in self._open.items() if end[1] >= self._rows.oldest}
        if self._tree:
            rows = np.array([row for row in taken if row >= self._rows.oldest], np.int64)
            self._tree.set(np.arange(start, self._rows.count) % self._rows.capacity, 0.0)
            self._tree.set(rows % self._rows.capacity, self._highest)

    def sample(
        self, progress: float = 0.0, scaled: Callable[[np.ndarray], np.ndarray] | None = None, count: int = 1
    ) -> tuple[np.ndarray, TransitionBatch]:
        """`count` minibatches as one, and its rows for `set_errors`. Each reward goes through `scaled`."""
        s, store, rows = self._settings, self._rows, self._draw(count * self._settings.minibatch_size)
        reward, discount = np.zeros(len(rows), np.float32), np.ones(len(rows), np.float32)
        reached, goes_on = rows, np.ones(len(rows), bool)
        for _ in range(s.n_step):
            paid = store.get("reward", reached)
            reward += goes_on * discount * (scaled(paid) if scaled else paid)
            discount[goes_on] *= s.gamma * ~store.get("terminated", reached[goes_on])
            reached = np.where(goes_on, store.get("next", reached), reached)
            # A time limit, or the newest step, leads to a row that has no step of its own.
            goes_on &= (discount > 0) & (store.get("next", reached) != NONE)
        weight = None
        if self._tree:
            priorities = self._tree.priorities[rows % store.capacity]
            exponent = s.importance_exponent + (1 - s.importance_exponent) * min(1.0, progress)
            weight = ((priorities.min() / priorities) ** exponent).astype(np.float32)
        mask = store.get("mask", reached)
        obs, next_obs = store.observations(rows), store.observations(reached)
        return rows, TransitionBatch(
            obs, store.get("action", rows), reward, discount, next_obs, None if mask.all() else mask, weight
        )

    @property
    def most_at_once(self) -> int:
        """Minibatches of small rows are drawn faster together, unless priorities move after each."""
        row = sum(array[0].nbytes for array in self._rows.arrays.values())
        return 1 if self._tree else max(1, _BYTES_IN_A_DRAW // (row * self._settings.minibatch_size))

    def set_errors(self, rows: np.ndarray, errors: np.ndarray) -> None:
        if self._tree:
            priorities = (np.abs(errors) + _LEAST_ERROR) ** self._settings.priority_exponent
            self._tree.set(rows % self._rows.capacity, priorities)
            self._highest = max(self._highest, float(priorities.max()))

    def get_state(self) -> dict[str, np.ndarray]:
        """Views, in pieces small enough that writing or reading one at a time takes little memory."""
        columns = np.array([(name, *end) for name, end in self._open.items()], np.int64).reshape(-1, 3)
        counts = np.array([self._rows.count, self.steps])
        return self._pieces() | {"counts": counts, "open": columns, "highest": np.array(self._highest)}

    def set_state(self, read: Callable[[str], np.ndarray], goes_on: bool) -> None:
        """Unless the run `goes_on` from that very moment, no column is continued."""
        self._rows.count, self.steps = read("counts").tolist()
        self._highest = float(read("highest"))
        self._open = {name: (steps, row) for name, steps, row in read("open").tolist()} if goes_on else {}
        for name, piece in self._pieces().items():
            piece[...] = read(name)
        if self._tree:
            self._tree.set(np.arange(len(self._tree.priorities)), self._tree.priorities.copy())

    def _pieces(self) -> dict[str, np.ndarray]:
        used = min(self._rows.count, self._rows.capacity)
        arrays = self._rows.arrays | ({"priority": self._tree.priorities} if self._tree else {})
        return {
            f"{i}/{start}": array[:used][start : start + _ROWS_IN_A_PIECE]
            for i, array in enumerate(arrays.values())
            for start in range(0, used, _ROWS_IN_A_PIECE)
        }

    def _add_column(self, rollout: Rollout, b: int, finals: np.ndarray) -> list[int]:
        """Returns the rows that got a step."""
        store, taken = self._rows, []

        def seen(obs: nests.Nest, mask: np.ndarray | None, where: Any) -> tuple[list[np.ndarray], Any]:
            return [leaf[where] for leaf in nests.leaves(obs)], True if mask is None else mask[where]

        name, steps = (NONE, 0) if rollout.origin is None else rollout.origin[b].tolist()
        reached, row = self._open.pop(name, (0, NONE))
        row, before = row if reached == steps else NONE, None
        for t in np.flatnonzero(rollout.valid[:, b]).tolist():
            obs, mask = seen(rollout.obs, rollout.action_mask, (t, b))
            if row == NONE:
                row = store.append(obs, mask, before)
            before, after = (row, obs), NONE
            if rollout.terminated[t, b]:
                leads_to = row  # Any will do, as its value counts for nothing.
            elif rollout.truncated[t, b]:
                leads_to = store.append(*seen(rollout.final_obs, rollout.final_mask, finals[t]), before)
            else:
                leads_to = after = store.append(*seen(rollout.obs, rollout.action_mask, (t + 1, b)), before)
            step = {field: getattr(rollout, field)[t, b] for field in ("action", "reward", "terminated")}
            store.put(row, next=leads_to, **step)
            taken.append(row)
            row = after
        if row != NONE and name != NONE:
            self._open[name] = steps + len(rollout.valid), row
        return taken

    def _draw(self, size: int) -> np.ndarray:
        store, found = self._rows, np.zeros(0, np.int64)
        for _ in range(_MOST_DRAWS):
            if self._tree:
                places = self._tree.find(np.random.random(size))
                places = places[self._tree.priorities[places] > 0]
                rows = store.oldest + (places - store.oldest) % store.capacity
            else:
                rows = np.random.randint(store.oldest, store.count, size + size // 4)
            usable = store.hold_steps(rows)
            if self._tree and not usable.all():
                self._tree.set(places[~usable], 0.0)
            if len(found := np.concatenate([found, rows[usable]])) >= size:
                return found[:size]
        raise TrainingError("The replay buffer holds no whole step. Raise buffer_size.")
