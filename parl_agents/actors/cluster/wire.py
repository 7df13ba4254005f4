"""Experience as bytes, in which a frame stands once, however many stacks hold it."""

from __future__ import annotations

import dataclasses
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents.data.rollout import Experience, Rollout


class Wire:
    """One end of one job's connection. It pickles answers, and sends each frame of a rollout only once.

    Both ends keep the last stacks of frames, which open the next rollout.
    """

    def __init__(self, frame_stack: int) -> None:
        self._stack = frame_stack
        self._last: dict[int, np.ndarray] = {}
        """By the place of an array of observations in an answer, its last row."""

    def encode(self, answer: Any) -> bytes:
        """Pickle `answer`, with the observations of each `Rollout` in it packed."""
        return pickle.dumps(_map_observations(answer, self._pack, itertools.count()), protocol=5)

    def decode(self, data: bytes) -> Any:
        """Return the answer that the other end has encoded."""
        return _map_observations(pickle.loads(data), self._unpack, itertools.count())

    def _pack(self, key: int, obs: np.ndarray) -> Any:
        if obs.dtype != np.uint8 or obs.ndim < 5 or obs.shape[2] < 2:
            return obs
        # A stack from a user's own wrapper moves on by one along its first axis.
        planes = obs.shape[2] // self._stack if self._stack > 1 else 1
        opening = None if np.array_equal(obs[0], self._last.get(key, ())) else obs[0]
        self._last[key] = obs[-1].copy()
        older, within = obs[1:, :, :-planes], tuple(range(2, obs.ndim))
        broken = (older != obs[:-1, :, planes:]).any(within)
        sent = broken.copy()
        sent[broken] = older[broken].any(tuple(range(1, obs.ndim - 1)))
        return _Stacks(opening, np.ascontiguousarray(obs[1:, :, -planes:]), broken, sent, older[sent])

    def _unpack(self, key: int, stacks: Any) -> np.ndarray:
        if not isinstance(stacks, _Stacks):
            return stacks
        opening = self._last[key] if stacks.opening is None else stacks.opening
        steps, _, planes = stacks.newest.shape[:3]
        obs = np.zeros((steps + 1, *opening.shape), np.uint8)
        obs[0], obs[1:, :, -planes:] = opening, stacks.newest
        obs[1:, :, :-planes][stacks.sent] = stacks.older
        for t in range(steps):
            moved = ~stacks.broken[t] if stacks.broken[t].any() else slice(None)
            obs[t + 1, moved, :-planes] = obs[t, moved, planes:]
        self._last[key] = obs[-1].copy()
        return obs


def _map_observations(value: Any, function: Callable[[int, Any], Any], places: Iterator[int]) -> Any:
    """Apply `function(place, array)` to the observations of the rollouts in `value`, wherever they stand."""
    if isinstance(value, Rollout):
        obs = nests.map_leaves(lambda leaf: function(next(places), leaf), value.obs)
        return dataclasses.replace(value, obs=obs)
    if isinstance(value, Experience):
        return dataclasses.replace(value, **_map_observations(vars(value), function, places))
    if type(value) is dict:
        return {key: _map_observations(one, function, places) for key, one in value.items()}
    if type(value) is list:
        return [_map_observations(one, function, places) for one in value]
    return value


@dataclasses.dataclass(frozen=True)
class _Stacks:
    opening: np.ndarray | None
    """The first row, unless it is the last one of the rollout before."""
    newest: np.ndarray
    """[T, B, planes, ...]: the frame that each step added."""
    broken: np.ndarray
    """[T, B]: the older frames are not those of the step before, as after a reset."""
    sent: np.ndarray
    """[T, B]: nor are they blank, so they stand in `older`."""
    older: np.ndarray
