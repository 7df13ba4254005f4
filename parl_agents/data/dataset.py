"""Stored steps in checked form: transitions to draw, or rollouts for a replay buffer."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.data.columns import MASKS, Columns, chunks
from parl_agents.data.rollout import Experience, Rollout
from parl_agents.data.samplers import draw_until
from parl_agents.data.transitions import TransitionBatch
from parl_agents.preprocessors import actions as action_forms

_MOST_HELD_OUT = 1024
_COLUMN = -2
"""A name that no actor's column has."""
_GOLDEN_RATIO = 1.618033988749895


class Dataset:
    """The arrays are not copied, and are converted as they are drawn. A share of the episodes is `held_out`.

    Where it `needs_next` observations and has none stored, each is the next row's. A step that ends at a
    time limit then has none, and is left out. The same holds where it `needs_next_masks`.
    """

    def __init__(
        self,
        columns: Columns,
        observation_space: Any,
        action_space: Any,
        needs_next: bool,
        held_out: float = 0.0,
        clip_rewards: bool = False,
        time_limit: int | None = None,
        needs_next_masks: bool = False,
    ) -> None:
        self._action_space, has_next = action_space, "next_observations" in columns.arrays
        self._obs = columns.fitted("observations", observation_space)
        self._next = columns.fitted("next_observations", observation_space) if has_next else None
        self._action = columns.fitted("actions", action_space)
        self._mask, self._next_mask = (columns.masks(key, action_space) for key in MASKS)
        self._parts = spaces.as_nest(observation_space)
        stored = zip(*map(nests.leaves, [self._obs, self._next][: 1 + has_next]), strict=True)
        named = zip(nests.named_leaves(self._parts, "observations").items(), stored, strict=True)
        self._scales = nests.refill(
            self._parts, (columns.frame_scale(*part, arrays) for part, arrays in named)
        )
        self._terminal, timeout = columns.endings(time_limit)
        self._size, self._limit = len(timeout), np.float32(1.0 if clip_rewards else np.inf)
        self._reward = (
            columns.column("rewards") if "rewards" in columns.arrays else np.zeros(self._size, bool)
        )
        self._ends = self._episode_ends(timeout if columns.filler is not None else timeout | self._terminal)

        self._usable = np.ones(self._size, bool) if columns.filler is None else ~columns.filler
        lacks_next_masks = needs_next_masks and self._mask is not None and self._next_mask is None
        if lacks_next_masks and (self._ends & ~self._terminal & ~timeout)[:-1].any():
            raise columns.error("its rows do not follow one another, so it needs next_action_masks too")
        if lacks_next_masks or (needs_next and not has_next):
            self._usable &= self._terminal | ~self._ends
        self.episodes = int(self._ends.sum())
        self.held_out_rows = self._hold_out(held_out)
        """At most 1024 of them, which are never drawn."""
        self.steps = int(self._usable.sum())
        """Those that are learned from."""
        if not self.steps:
            raise columns.error(
                "no step is left to learn from. It needs longer episodes, or next_observations"
            )
        self.checksum = self._checksum()

    def draw(self, random: np.random.Generator, count: int) -> np.ndarray:
        """Return `count` of the rows that are learned from, drawn uniformly and with replacement."""

        def draw_usable() -> np.ndarray:
            rows = random.integers(self._size, size=min(2 * count * self._size // self.steps, 1_000_000))
            return rows[self._usable[rows]]

        return draw_until(count, draw_usable)

    def pieces(self) -> Iterator[np.ndarray]:
        """All rows that are learned from, in order."""
        found = (
            rows.start + np.flatnonzero(self._usable[rows]) for rows in chunks((self._obs, self._action))
        )
        return filter(len, found)

    def transitions(self, rows: np.ndarray, gamma: float) -> TransitionBatch:
        """With raw observations, and actions in a policy's form."""
        terminal = self._terminal[rows]
        following = rows + ~(terminal | self._ends[rows])

        def after(stored: Nest, own: Nest) -> Nest:
            return nests.index(own, following) if stored is None else nests.index(stored, rows)

        obs, next_obs = (
            nests.map_leaves(_in_units, self._parts, self._scales, seen)
            for seen in (nests.index(self._obs, rows), after(self._next, self._obs))
        )
        action = nests.map_leaves(
            _clipped, spaces.as_nest(self._action_space), nests.index(self._action, rows)
        )
        return TransitionBatch(
            obs,
            action_forms.from_env(self._action_space, action),
            self._reward[rows].astype(np.float32).clip(-self._limit, self._limit),
            np.float32(gamma) * ~terminal,
            next_obs,
            next_mask=after(self._next_mask, self._mask),
            mask=nests.index(self._mask, rows),
        )

    def rollouts(self) -> Iterator[Rollout]:
        """Of one column, each going on from the last. Where a step leads to no other, it is truncated."""
        done = 0
        for rows in self.pieces():
            batch, terminated = self.transitions(rows, 1.0), self._terminal[rows]
            truncated = ~terminated & (self._ends[rows] | ~self._usable[(rows + 1) % self._size])
            now, later = (batch.obs, batch.mask), (batch.next_obs, batch.next_mask)
            obs, mask = nests.concatenate([now, nests.index(later, slice(-1, None))])
            first, valid = np.append(not done, terminated | truncated), np.ones(len(rows), bool)
            steps = obs, first, batch.action, batch.reward, terminated, truncated, valid
            rest = {
                "final_obs": nests.index(batch.next_obs, truncated),
                "final_mask": nests.index(batch.next_mask, truncated),
                "action_mask": nests.index(mask, np.s_[:, None]),
                "origin": np.array([[_COLUMN, done]]),
            }
            yield Rollout(*nests.index(steps, np.s_[:, None]), **rest, extras={})  # type: ignore[misc]
            done += len(rows)

    def _episode_ends(self, flagged: np.ndarray) -> np.ndarray:
        """Also the last row, and each whose stored next observation is not the next row's."""
        ends = flagged.copy()
        ends[-1] = True
        for stored, obs in zip(nests.leaves(self._next), nests.leaves(self._obs), strict=False):
            for rows in chunks(stored[:-1]):
                differs = stored[rows] != obs[1:][rows]
                ends[rows] |= differs.reshape(len(differs), -1).any(1)
        return ends

    def _hold_out(self, share: float) -> np.ndarray:
        """Episodes from all over the dataset. If they are too few or too uneven for that, its last rows."""
        if not share:
            return np.zeros(0, np.int64)
        wanted = share * self._usable.sum()
        most = min(3 * wanted, (wanted + self._usable.sum()) / 2)
        by_episode = wanted / 3 <= sum(map(len, self._held(share, True))) <= most
        found, every = [], max(1, int(wanted) // _MOST_HELD_OUT)
        for held in self._held(share, by_episode):
            self._usable[held] = False
            found.append(held[::every].copy())
        rows = np.concatenate(found)
        return rows[np.random.default_rng(0).permutation(len(rows))[:_MOST_HELD_OUT]]

    def _held(self, share: float, by_episode: bool) -> Iterator[np.ndarray]:
        later = self.episodes - 1
        for rows in chunks((self._obs, self._action)):
            ends, numbers = self._ends[rows], np.arange(rows.start, rows.stop)
            before_the_last, later = later - (ends.cumsum() - ends), later - int(ends.sum())
            place = before_the_last * _GOLDEN_RATIO % 1 if by_episode else 1 - (numbers + 1) / self._size
            yield numbers[(place < share) & self._usable[rows]]

    def _checksum(self) -> int:
        """Of the values, whichever dtype and file they came in."""
        total = 0
        parts: Nest = self._obs, self._next, self._action, self._reward, self._terminal, self._ends
        for leaf in nests.leaves(parts):
            dtype = np.uint8 if leaf.dtype == np.uint8 and leaf.ndim > 2 else np.float32
            for rows in chunks(leaf):
                total = zlib.crc32(np.ascontiguousarray(leaf[rows], dtype).data, total)
        return total


def _in_units(space: Any, scale: float, x: np.ndarray) -> np.ndarray:
    """Stored observations as the environment would give them."""
    x = x if scale == 1 else x * np.float32(scale)
    return np.rint(x).astype(space.dtype) if x.dtype.kind == "f" != space.dtype.kind else x


def _clipped(space: Any, action: np.ndarray) -> np.ndarray:
    return action.clip(space.low, space.high) if isinstance(space, Box) else action


@dataclass(frozen=True, kw_only=True)
class Minibatches(Experience):
    """What a dataset gives in place of rollouts."""

    dataset: Dataset
    rows: np.ndarray
    """[updates, minibatch size]."""
