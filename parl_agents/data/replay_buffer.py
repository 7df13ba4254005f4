"""The replay buffer: rollouts go in, and transitions of `n_step` steps come out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from parl_agents import _nests as nests
from parl_agents.data import n_step, samplers
from parl_agents.data.ring_storage import NONE, Forms, RingStorage
from parl_agents.data.rollout import Rollout, final_rows
from parl_agents.data.sum_tree import SumTree
from parl_agents.data.transitions import TransitionBatch
from parl_agents.errors import TrainingError
from parl_agents.settings.off_policy import OffPolicySettings

_LEAST_ERROR = 1e-3
"""So that no step is never drawn again."""
_MOST_DRAWS = 1000
_BYTES_IN_A_DRAW = 500_000


class Cursor(NamedTuple):
    """All of a buffer's state but its rows and their priorities."""

    oldest: int = 0
    end: int = 0
    """It holds the rows from `oldest` up to this one."""
    steps: int = 0
    highest: float = 1.0
    open: np.ndarray = np.zeros((0, 3), np.int64)
    """[N, 3]: each open column's name, its steps so far, and the row that awaits its step."""
    notes: np.ndarray = np.zeros(0)
    """What a subclass has learned from all steps so far."""


class NewStep(NamedTuple):
    """One step of a rollout, and the rows of its two observations."""

    rollout: Rollout
    at: tuple[int, int]
    column: int
    row: int
    leads_to: int
    is_fresh: bool
    """No earlier step led to `row`."""


class ReplayBuffer:
    """Holds raw observations. A column goes on where an earlier rollout of the same `origin` ended.

    A subclass can `_put` some `more` fields into each row, and make its own `_transitions` of drawn rows.
    """

    steps: int
    """Of all that ever came."""
    _highest: float
    _open: dict[int, tuple[int, int]]
    """By a column's name: its steps so far, and the row of the observation that is yet to be acted on."""

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        settings: OffPolicySettings,
        frame_stack: int = 1,
        more: Forms | None = None,
    ) -> None:
        self._settings = settings
        self._rows = RingStorage(
            observation_space, action_space, settings.buffer_size, frame_stack, more or {}
        )
        self._undo: contextlib.ExitStack | None = None
        self.clear()

    def clear(self) -> None:
        self._tree = SumTree(self._settings.buffer_size) if self._settings.prioritized else None
        self.seek(Cursor())

    def add(self, rollout: Rollout) -> None:
        finals = final_rows(rollout.truncated)
        start = self._rows.count
        if self._undo:
            new = np.arange(start, start + self._rows.most_rows(int(rollout.valid.sum())))
            touched = np.concatenate([self.cursor.open[:, 2], new[new >= self._rows.capacity]])
            self._undo.callback(self._rows.write, touched, self._rows.read(touched))
        taken = [
            row for b in range(rollout.valid.shape[1]) for row in self._add_column(rollout, b, finals[:, b])
        ]
        self.steps += len(taken)
        self._open = {name: end for name, end in self._open.items() if end[1] >= self._rows.oldest}
        if self._tree:
            rows = np.array([row for row in taken if row >= self._rows.oldest], np.int64)
            self._prioritize(np.arange(start, self._rows.count), 0.0)
            self._prioritize(rows, self._highest)

    def sample(
        self, progress: float = 0.0, scaled: n_step.Scaler = None, count: int = 1
    ) -> tuple[np.ndarray, Any]:
        """`count` minibatches as one, and its rows for `set_errors`. Each reward goes through `scaled`."""
        rows = self._draw(count * self._settings.minibatch_size)
        return rows, self._transitions(rows, scaled)._replace(weight=self._weights(rows, progress))

    @property
    def storage(self) -> RingStorage:
        return self._rows

    @property
    def most_at_once(self) -> int:
        """Minibatches of small rows are drawn faster together, unless priorities move after each."""
        minibatch = self._rows.row_bytes * self._settings.minibatch_size
        return 1 if self._tree else max(1, _BYTES_IN_A_DRAW // minibatch)

    def set_errors(self, rows: np.ndarray, errors: np.ndarray) -> None:
        if self._tree:
            priorities = (np.abs(errors) + _LEAST_ERROR) ** self._settings.priority_exponent
            self._prioritize(rows, priorities)
            self._highest = max(self._highest, float(priorities.max()))

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """If the block raises, the buffer is again as it was before it."""
        with contextlib.ExitStack() as undo:
            undo.callback(self.seek, self.cursor)
            self._undo = undo
            try:
                yield
            finally:
                self._undo = None
            undo.pop_all()

    @property
    def cursor(self) -> Cursor:
        columns = np.array([(name, *end) for name, end in self._open.items()], np.int64).reshape(-1, 3)
        return Cursor(self._rows.oldest, self._rows.count, self.steps, self._highest, columns, self._notes)

    def seek(self, cursor: Cursor) -> None:
        """The rows stay as they are. If the cursor spans more than fit, the oldest are left out."""
        self._rows.floor, self._rows.count, self.steps, self._highest, columns, self._notes = cursor
        self._open = {name: (steps, row) for name, steps, row in columns.tolist() if row >= self._rows.oldest}

    def changed_since(self, earlier: Cursor) -> np.ndarray:
        """The rows that are new, and those that awaited their step."""
        oldest, awaited = self._rows.oldest, earlier.open[:, 2]
        new = np.arange(max(earlier.end, oldest), self._rows.count)
        return np.concatenate([awaited[awaited >= oldest], new])

    def get_priorities(self) -> np.ndarray | None:
        """Of the rows that are held, oldest first."""
        return self._tree.priorities[self._held() % self._rows.capacity] if self._tree else None

    def set_priorities(self, priorities: np.ndarray | None) -> None:
        """Take what `get_priorities` gave, of which the newest count. With None, all steps are as new."""
        rows = self._held()
        if priorities is None:
            priorities = self._highest * (self._rows.get("next", rows) != NONE)
        self._prioritize(rows, priorities[len(priorities) - len(rows) :])

    def _transitions(self, rows: np.ndarray, scaled: n_step.Scaler) -> TransitionBatch:
        paths = n_step.follow(self._rows, rows, self._settings.n_step)
        return n_step.transitions(self._rows, paths, self._settings.gamma, scaled)

    def _weights(self, rows: np.ndarray, progress: float) -> np.ndarray | None:
        if not self._tree:
            return None
        first = self._settings.importance_exponent
        beta = first + (1 - first) * min(1.0, progress)
        return samplers.importance_weights(self._tree.priorities[rows % self._rows.capacity], beta)

    def _held(self) -> np.ndarray:
        return np.arange(self._rows.oldest, self._rows.count)

    def _prioritize(self, rows: np.ndarray, priorities: np.ndarray | float) -> None:
        if self._tree:
            places = rows % self._rows.capacity
            if self._undo:
                self._undo.callback(self._tree.set, places, self._tree.priorities[places])
            self._tree.set(places, priorities)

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
            if is_fresh := row == NONE:
                row = store.append(obs, mask, before)
            before, after = (row, obs), NONE
            if rollout.terminated[t, b] and "reached" in rollout.extras:
                leads_to = store.append(*seen(rollout.extras["reached"], None, (t, b)), before)
            elif rollout.terminated[t, b]:
                leads_to = row  # Any will do, as its value counts for nothing.
            elif rollout.truncated[t, b]:
                leads_to = store.append(*seen(rollout.final_obs, rollout.final_mask, finals[t]), before)
            else:
                leads_to = after = store.append(*seen(rollout.obs, rollout.action_mask, (t + 1, b)), before)
            self._put(NewStep(rollout, (t, b), name, row, leads_to, is_fresh))
            taken.append(row)
            row = after
        if row != NONE and name != NONE:
            self._open[name] = steps + len(rollout.valid), row
        return taken

    def _put(self, step: NewStep) -> None:
        fields = {name: getattr(step.rollout, name)[step.at] for name in ("action", "reward", "terminated")}
        self._rows.put(step.row, next=step.leads_to, **fields)

    def _draw(self, size: int) -> np.ndarray:
        store, found = self._rows, np.zeros(0, np.int64)
        for _ in range(_MOST_DRAWS):
            rows = (
                samplers.by_priority(store, self._tree, size) if self._tree else samplers.uniform(store, size)
            )
            usable = store.hold_steps(rows)
            if self._tree and not usable.all():
                self._prioritize(rows[~usable], 0.0)
            if len(found := np.concatenate([found, rows[usable]])) >= size:
                return found[:size]
        raise TrainingError("The replay buffer holds no whole step. Raise buffer_size.")
