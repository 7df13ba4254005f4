"""A checked dataset, which gives transitions to offline algorithms, or rollouts to a replay buffer."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.data.columns import MASKS, Columns, chunks
from parl_agents.data.rollout import Rollout
from parl_agents.data.samplers import draw_until
from parl_agents.data.transitions import TransitionBatch
from parl_agents.preprocessors import actions as action_forms

_MOST_HELD_OUT, _JUDGED, _FEWEST_JUDGED = 1024, 8192, 4096
_COLUMN = -2
"""The name of the dataset's column in a replay buffer. No actor's column has it."""
_GOLDEN_RATIO = 1.618033988749895


class Dataset:
    """The steps of `columns`, fitted to two spaces. Arrays are not copied, but converted as they are drawn.

    If the learner `needs_next` observations and none are stored, each is the next row's. A step that ends
    at a time limit then has none, and is left out. The same holds for `needs_next_masks`. `held_out` is the
    share of episodes that are kept for validation. `time_limit` tells which `dones` are truncations.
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
        self.observation_space, self.action_space = observation_space, action_space
        has_next, self._has_filler = "next_observations" in columns.arrays, columns.filler is not None
        self._obs = columns.fitted("observations", observation_space)
        self._next = columns.fitted("next_observations", observation_space) if has_next else None
        self._action = columns.fitted("actions", action_space)
        self._mask, self._next_mask = (columns.masks(key, action_space) for key in MASKS)
        self._obs_spaces = spaces.as_nest(observation_space)
        paths = nests.refill(self._obs_spaces, nests.named_leaves(self._obs_spaces, "observations"))
        stored = (self._obs, self._next) if has_next else (self._obs,)
        self._scales = nests.map_leaves(columns.frame_scale, paths, self._obs_spaces, *stored)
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
        flagged = int((self._ends & (self._terminal | timeout)).sum())
        self.is_ordered = self.episodes - flagged <= max(1, self._size / 3)
        """Whether most rows lead to the next, as they need not if next observations are stored."""
        self.held_out_rows, self._judged = self._hold_out(held_out)
        """A sample of the held-out rows, none of which is ever drawn."""
        self.steps = int(self._usable.sum())
        """The number of steps that are learned from."""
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

    def sample(self, random: np.random.Generator, most: int) -> np.ndarray:
        """Return, in order, all rows that are learned from, or about `most` of them."""
        return np.concatenate([rows[random.random(len(rows)) * self.steps < most] for rows in self.pieces()])

    @functools.cached_property
    def judged_rows(self) -> np.ndarray:
        """The held-out rows on which a policy's value is fitted. Others are added if they are too few."""
        others = self.sample(np.random.default_rng(0), _FEWEST_JUDGED - len(self._judged))
        return np.append(self._judged, others)

    def episode_bounds(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each episode's first row and number of steps, and whether it terminated."""
        ends = np.flatnonzero(self._ends)
        firsts, lasts = np.append(0, ends[:-1] + 1), ends - self._has_filler
        return firsts, lasts + 1 - firsts, self._terminal[lasts]

    def logged_return(self, gamma: float, horizon: int) -> float:
        """Return the episodes' mean discounted return. One that was cut off goes on as the others did."""
        firsts, lengths, terminated = self.episode_bounds()
        sums = np.zeros(most := int(lengths.max()) + 1)
        for rows in chunks(self._reward):
            numbers = np.arange(rows.start, rows.stop)
            np.add.at(sums, numbers - firsts[firsts.searchsorted(numbers, "right") - 1], self._reward[rows])
        # This is Kaplan and Meier's estimate of the share of episodes that reach each step.
        running = np.bincount(lengths - 1, minlength=most)[::-1].cumsum()[::-1].clip(1)
        ending = np.bincount(lengths[terminated] - 1, minlength=most) / running
        reaching = np.cumprod(np.append(1, gamma * (1 - ending[:-1])))
        return float((reaching * sums / running)[:horizon].sum())

    def pieces(self) -> Iterator[np.ndarray]:
        """Yield all rows that are learned from, in order and a few at a time."""
        for rows in chunks((self._obs, self._action)):
            if self._usable[rows].any():
                yield rows.start + np.flatnonzero(self._usable[rows])

    def transitions(self, rows: np.ndarray, gamma: float) -> TransitionBatch:
        """Return the one-step transitions of these rows, with raw observations and a policy's actions."""
        terminal = self._terminal[rows]
        following = rows + ~(terminal | self._ends[rows])

        def after(stored: Nest, own: Nest) -> Nest:
            return nests.index(own, following) if stored is None else nests.index(stored, rows)

        obs, next_obs = (
            nests.map_leaves(_in_units, self._obs_spaces, self._scales, seen)
            for seen in (nests.index(self._obs, rows), after(self._next, self._obs))
        )
        action = nests.map_leaves(
            _clipped, spaces.as_nest(self.action_space), nests.index(self._action, rows)
        )
        return TransitionBatch(
            obs,
            action_forms.from_env(self.action_space, action),
            self._reward[rows].astype(np.float32).clip(-self._limit, self._limit),
            np.float32(gamma) * ~terminal,
            next_obs,
            next_mask=after(self._next_mask, self._mask),
            mask=nests.index(self._mask, rows),
        )

    def rollouts(self) -> Iterator[Rollout]:
        """Yield all steps as consecutive rollouts of one column. Where rows break off, it is truncated."""
        done = 0
        for rows in self.pieces():
            batch, terminated = self.transitions(rows, 1.0), self._terminal[rows]
            truncated = ~terminated & (self._ends[rows] | ~self._usable[(rows + 1) % self._size])
            last = nests.index((batch.next_obs, batch.next_mask), np.s_[-1:])
            obs, mask = nests.concatenate([(batch.obs, batch.mask), last])
            steps = {"obs": obs, "action_mask": mask, "action": batch.action, "reward": batch.reward}
            steps |= {"terminated": terminated, "truncated": truncated, "valid": np.ones(len(rows), bool)}
            yield Rollout(
                **nests.index(steps, np.s_[:, None]),
                first=np.append(not done, terminated | truncated)[:, None],
                extras={},
                final_obs=nests.index(batch.next_obs, truncated),
                final_mask=nests.index(batch.next_mask, truncated),
                origin=np.array([[_COLUMN, done]]),
            )
            done += len(rows)

    def _episode_ends(self, flagged: np.ndarray) -> np.ndarray:
        """Add the last row to `flagged`, and each whose stored next observation is not the next row's."""
        ends = flagged.copy()
        ends[-1] = True
        for stored, obs in zip(nests.leaves(self._next), nests.leaves(self._obs), strict=False):
            for rows in chunks(stored[:-1]):
                differs = stored[rows] != obs[1:][rows]
                ends[rows] |= differs.reshape(len(differs), -1).any(1)
        return ends

    def _hold_out(self, share: float) -> tuple[np.ndarray, np.ndarray]:
        """Hold out episodes from all over the dataset, or its last rows if they are too few or uneven.

        Return a small sample of those rows, and a larger one.
        """
        if not share:
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        wanted = share * self._usable.sum()
        most = min(3 * wanted, (wanted + self._usable.sum()) / 2)
        by_episode = wanted / 3 <= sum(map(len, self._held(share, True))) <= most
        found, every = [], max(1, int(wanted) // _MOST_HELD_OUT)
        judged, random = [], np.random.default_rng(0)
        for held in self._held(share, by_episode):
            judged.append(held[random.random(len(held)) * wanted < _JUDGED])
            self._usable[held] = False
            found.append(held[::every].copy())
        rows = np.concatenate(found)
        return rows[np.random.default_rng(0).permutation(len(rows))[:_MOST_HELD_OUT]], np.concatenate(judged)

    def _held(self, share: float, by_episode: bool) -> Iterator[np.ndarray]:
        """Yield the rows to hold out. Multiples of the golden ratio spread the episodes evenly."""
        later = self.episodes - 1
        for rows in chunks((self._obs, self._action)):
            ends, numbers = self._ends[rows], np.arange(rows.start, rows.stop)
            episodes_after = later - (ends.cumsum() - ends)
            later -= int(ends.sum())
            place = episodes_after * _GOLDEN_RATIO % 1 if by_episode else 1 - (numbers + 1) / self._size
            yield numbers[(place < share) & self._usable[rows]]

    def _checksum(self) -> int:
        """Return a checksum of the values, whichever dtype and file they came in."""
        total = 0
        parts: Nest = self._obs, self._next, self._action, self._reward, self._terminal, self._ends
        for leaf in nests.leaves(parts):
            dtype = np.uint8 if leaf.dtype == np.uint8 and leaf.ndim > 2 else np.float32
            for rows in chunks(leaf):
                total = zlib.crc32(np.ascontiguousarray(leaf[rows], dtype).data, total)
        return total


def _in_units(space: Any, scale: float, x: np.ndarray) -> np.ndarray:
    """Return stored observations as the environment would give them."""
    x = x if scale == 1 else x * np.float32(scale)
    needs_rounding = x.dtype.kind == "f" and space.dtype.kind != "f"
    return np.rint(x).astype(space.dtype) if needs_rounding else x


def _clipped(space: Any, action: np.ndarray) -> np.ndarray:
    return action.clip(space.low, space.high) if isinstance(space, Box) else action
