"""The replay buffer: rollouts go in, and minibatches of transitions or of sequences come out."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.data.ring_storage import NO_ROW, TRAJECTORY_FIELDS, Fields, RingStorage
from parl_agents.data.rollout import BONUS, COST, EXPLORED, Rollout, final_rows
from parl_agents.data.samplers import PrioritizedSampler, UniformSampler
from parl_agents.data.transitions import NSteps, Scaler, SequenceBatch, TransitionBatch
from parl_agents.errors import InputError
from parl_agents.settings.off_policy import OffPolicySettings

_BYTES_IN_A_DRAW = 500_000
_UNNAMED = -1
"""The name of a column whose rollout has no `origin`. No later rollout continues it."""


class Cursor(NamedTuple):
    """All of a buffer's state but its rows and their priorities."""

    oldest: int = 0
    end: int = 0
    """The buffer holds the rows from `oldest` up to, but without, this one."""
    steps: int = 0
    max_priority: float = 1.0
    open: np.ndarray = np.zeros((0, 3), np.int64)
    """For each column that a later rollout may continue: its name, its steps so far, and its last row."""
    statistics: np.ndarray = np.zeros(0)
    """What a subclass has measured over all steps so far."""


class NewSteps(NamedTuple):
    """The valid steps of a rollout whose observations have just been given rows, as arrays of shape [N]."""

    at: tuple[np.ndarray, np.ndarray]
    """The index of each step in the rollout's [T, B] arrays."""
    column: np.ndarray
    row: np.ndarray
    next_row: np.ndarray
    is_start: np.ndarray
    """True where no earlier step led to `row`."""


class ReplayBuffer:
    """Stores steps with raw observations in a ring, and samples transitions of `n_step` steps from it.

    Each column of a rollout continues the column of an earlier rollout with the same `origin`. Of a
    `frame_stack`, each frame is stored once. `more` adds fields to the rows, or replaces them.
    """

    steps: int
    """The total number of steps added."""
    _open: dict[int, tuple[int, int]]
    """By a column's name: its steps so far, and the row of the observation that is yet to be acted on."""

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        settings: OffPolicySettings,
        frame_stack: int = 1,
        more: Fields | None = None,
    ) -> None:
        self.settings = settings
        self.storage = RingStorage(
            observation_space, action_space, settings.buffer_size, frame_stack, more or {}
        )
        sampler_class = PrioritizedSampler if settings.prioritized else UniformSampler
        self.sampler = sampler_class(self.storage, settings)
        self.seek(Cursor())

    def add(self, rollout: Rollout) -> None:
        """Store the valid steps of a rollout."""
        start, added = self.storage.count, list[tuple[int, ...]]()
        if self.storage.undo:
            self.storage.back_up([row for _, row in self._open.values()], rollout.valid.size)
        finals = None if rollout.final_obs is None else final_rows(rollout.truncated)
        for b in range(rollout.valid.shape[1]):
            added += self._append_column(rollout, b, finals)
        if added:
            t, b, columns, rows, next_rows, is_start = np.array(added).T
            self._store(rollout, NewSteps((t, b), columns, rows, next_rows, is_start == 1))
            self.sampler.add(start, rows)
            self.steps += len(added)
        oldest = self.storage.oldest
        self._open = {name: (steps, row) for name, (steps, row) in self._open.items() if row >= oldest}

    def sample(self, progress: float = 0.0, scaled: Scaler = None, count: int = 1) -> tuple[np.ndarray, Any]:
        """Draw `count` minibatches as one batch, and return its rows, for `set_errors`, and the batch.

        `progress` goes from 0 to 1 over the run. It moves γ, and anneals the importance-sampling weights.
        """
        rows = self.sampler.draw(count * self.settings.minibatch_size)
        steps = NSteps(self.storage, rows, self.settings.n_step)
        batch = self._transitions(steps, self.settings.gamma_at(progress), scaled)
        return rows, batch._replace(weight=self.sampler.weights(rows, progress))

    @property
    def most_at_once(self) -> int:
        """The best `count` for `sample`. Small rows are drawn faster together, unless priorities move."""
        minibatch_bytes = self.storage.row_bytes * self.settings.minibatch_size
        return 1 if self.settings.prioritized else max(1, _BYTES_IN_A_DRAW // minibatch_bytes)

    def set_errors(self, rows: np.ndarray, errors: np.ndarray) -> None:
        """Set the priorities of sampled rows from their TD errors."""
        self.sampler.set_errors(rows, errors)

    def get_priorities(self) -> np.ndarray | None:
        """Return the priorities of the rows that are held, oldest first, or None under uniform replay."""
        return self.sampler.get_priorities()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Roll back all that the block did to the buffer if it raises."""
        with contextlib.ExitStack() as undo:
            undo.callback(self.seek, self.cursor)
            self.storage.undo = undo
            try:
                yield
            finally:
                self.storage.undo = None
            undo.pop_all()

    @property
    def cursor(self) -> Cursor:
        """The state that `seek` restores."""
        columns = np.array([(name, *end) for name, end in self._open.items()], np.int64).reshape(-1, 3)
        oldest, end = self.storage.oldest, self.storage.count
        return Cursor(oldest, end, self.steps, self.sampler.max_priority, columns, self._statistics)

    def seek(self, cursor: Cursor) -> None:
        """Restore a cursor without changing any row. If it spans more rows than fit, the oldest are lost."""
        self.storage.seek(cursor.oldest, cursor.end)
        self.steps, self._statistics = cursor.steps, cursor.statistics
        self.sampler.max_priority = cursor.max_priority
        oldest = self.storage.oldest
        self._open = {name: (steps, row) for name, steps, row in cursor.open.tolist() if row >= oldest}

    def changed_since(self, earlier: Cursor) -> np.ndarray:
        """Return the rows that are new since an earlier cursor, and those that then awaited their step."""
        oldest, awaited = self.storage.oldest, earlier.open[:, 2]
        new = np.arange(max(earlier.end, oldest), self.storage.count)
        return np.concatenate([awaited[awaited >= oldest], new])

    def _append_column(self, rollout: Rollout, b: int, finals: Any) -> Iterator[tuple[int, ...]]:
        """Give each observation of one column a row, and yield each valid step's entries of `NewSteps`."""

        def observed(obs: Nest, mask: np.ndarray | None, where: Any) -> tuple[list[np.ndarray], Any]:
            return [leaf[where] for leaf in nests.leaves(obs)], True if mask is None else mask[where]

        append, before = self.storage.append, None
        name, steps = (_UNNAMED, 0) if rollout.origin is None else rollout.origin[b].tolist()
        steps_held, row = self._open.pop(name, (0, NO_ROW))
        if steps_held != steps:  # A rollout in between was lost.
            row = NO_ROW
        for t in rollout.valid[:, b].nonzero()[0].tolist():
            obs, mask = observed(rollout.obs, rollout.action_mask, (t, b))
            if is_start := row == NO_ROW:
                row = append(obs, mask, before)
            before, goes_on = (row, obs), False
            if rollout.terminated[t, b] and "reached" in rollout.extras:
                next_row = append(*observed(rollout.extras["reached"], None, (t, b)), before)
            elif rollout.terminated[t, b]:
                next_row = row  # Any row will do, as its value counts for nothing.
            elif rollout.truncated[t, b]:
                next_row = append(*observed(rollout.final_obs, rollout.final_mask, finals[t, b]), before)
            else:
                next_row = append(*observed(rollout.obs, rollout.action_mask, (t + 1, b)), before)
                goes_on = True
            yield t, b, name, row, next_row, is_start
            row = next_row if goes_on else NO_ROW
        if row != NO_ROW and name != _UNNAMED:
            self._open[name] = steps + len(rollout.valid), row

    def _store(self, rollout: Rollout, steps: NewSteps) -> None:
        """Write all fields of the new steps but their observations. A subclass adds its own."""
        fields = {name: getattr(rollout, name)[steps.at] for name in ("action", "reward", "terminated")}
        stored = {BONUS, EXPLORED} & rollout.extras.keys() & self.storage.arrays.keys()
        fields |= {name: rollout.extras[name][steps.at] for name in stored}
        if COST in self.storage.arrays:  # A dataset's steps are not free: their costs are unknown.
            unknown = np.full((len(steps.row), 1), np.nan)
            fields[COST] = rollout.extras[COST][steps.at] if COST in rollout.extras else unknown
        self.storage.put(steps.row, next=steps.next_row, **fields)

    def _store_trajectories(self, steps: NewSteps, opens: np.ndarray) -> None:
        """Write the `TRAJECTORY_FIELDS`, for a subclass that has them."""
        column = steps.column + 2  # This leaves 0 for the rows that hold only an older frame of a stack.
        self.storage.put(steps.row, column=column, opens=opens)
        self.storage.put(steps.next_row, column=column)

    def _transitions(self, steps: NSteps, gamma: float, scaled: Scaler) -> TransitionBatch:
        """Turn sampled steps into a batch. A subclass may relabel them."""
        return steps.transitions(gamma, scaled)


class SequenceBuffer(ReplayBuffer):
    """Samples sequences with a stored recurrent state and a burn-in (Kapturowski et al., 2019).

    A sequence runs on from one episode into the next, so every step is equally likely to be in one.
    `state` is any batch of the model's recurrent state, from which the fields get their shapes.
    """

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        settings: OffPolicySettings,
        state: Nest,
        frame_stack: int = 1,
        more: Fields | None = None,
    ) -> None:
        leaves = nests.named_leaves(state, "state")
        self._state_fields = nests.refill(state, leaves.keys())
        fields = TRAJECTORY_FIELDS | {name: (leaf.shape[1:], leaf.dtype) for name, leaf in leaves.items()}
        fields |= {"first": ((), bool)} | (more or {})
        super().__init__(observation_space, action_space, settings, frame_stack, fields)

    def add(self, rollout: Rollout) -> None:
        if "state" not in rollout.extras:
            raise InputError("A memory needs the steps of this run's own actors, so it takes no dataset.")
        super().add(rollout)

    def sample(
        self, progress: float = 0.0, scaled: Scaler = None, count: int = 1
    ) -> tuple[np.ndarray, SequenceBatch]:
        """Draw one minibatch. After its burn-in, a sequence starts at a drawn step, whose weight it has."""
        settings, storage = self.settings, self.storage
        drawn = self.sampler.draw(math.ceil(settings.minibatch_size / settings.sequence_length))
        rows, is_trained = self._windows(drawn)
        flat = rows.ravel()
        # Rows without a step leave room in the minibatch, so some transitions stand in it twice.
        at = np.flatnonzero(is_trained.ravel() & storage.has_step(flat))
        at = np.resize(np.random.permutation(at), settings.minibatch_size)
        steps, weight = NSteps(storage, flat[at], settings.n_step), self.sampler.weights(drawn, progress)
        transitions = steps.sum_up(settings.gamma_at(progress), scaled)._replace(
            obs=at,
            next_obs=at + steps.taken.sum(0) * len(drawn),
            weight=None if weight is None else weight[at % len(drawn)],
        )
        obs = nests.map_leaves(lambda x: x.reshape(rows.shape + x.shape[1:]), storage.observations(flat))
        state = nests.map_leaves(lambda name: storage.get(name, rows[0]), self._state_fields)
        return flat[at], SequenceBatch(obs, storage.get("first", rows), state, transitions, rows[0] != drawn)

    @property
    def most_at_once(self) -> int:
        return 1

    def _store(self, rollout: Rollout, steps: NewSteps) -> None:
        super()._store(rollout, steps)
        first, state = nests.index((rollout.first, rollout.extras["state"]), steps.at)
        state_fields = dict(zip(nests.leaves(self._state_fields), nests.leaves(state), strict=True))
        self.storage.put(steps.row, first=first, **state_fields)
        # A trajectory breaks only where steps of an episode were lost, as no recurrent state spans that.
        self._store_trajectories(steps, opens=steps.is_start & ~first)

    def _windows(self, drawn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows [T, B] of a burn-in, the trained steps and `n_step` more; and which are trained."""
        burn_in, length = self.settings.burn_in, self.settings.sequence_length
        rows = np.empty((burn_in + length + self.settings.n_step, len(drawn)), np.int64)
        is_trained = np.zeros(rows.shape, bool)
        for b, (trajectory, t) in enumerate(self.storage.trajectories(drawn)):
            start = t - burn_in
            ahead = trajectory[t : start + len(rows)]
            has_burn_in = start >= 0 and trajectory[start] >= self.storage.oldest
            rows[:burn_in, b] = trajectory[start:t] if has_burn_in else ahead[0]
            rows[burn_in : burn_in + len(ahead), b] = ahead
            rows[burn_in + len(ahead) :, b] = ahead[-1]
            is_trained[burn_in : burn_in + min(length, len(ahead)), b] = True
        return rows, is_trained
