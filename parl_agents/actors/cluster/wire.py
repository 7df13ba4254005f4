"""Experience as bytes, in which a frame stands once, however many stacks hold it."""

from __future__ import annotations

import dataclasses
import itertools
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents.data.rollout import Experience


class Wire:
    """One end of one actor's connection. Both ends keep the last stacks, which open the next rollout."""

    def __init__(self, frame_stack: int) -> None:
        self._stack = frame_stack
        self._last: dict[int, np.ndarray] = {}

    def encode(self, answer: Any) -> bytes:
        return pickle.dumps(self._convert(answer, self._pack), protocol=5)

    def decode(self, data: bytes) -> Any:
        return self._convert(pickle.loads(data), self._unpack)

    def _convert(self, answer: Any, function: Callable[[int, Any], Any]) -> Any:
        if not isinstance(answer, Experience):
            return answer

        places = itertools.count()

        def convert(experience: Experience) -> Experience:
            rollouts = [
                dataclasses.replace(
                    one, obs=nests.map_leaves(lambda leaf: function(next(places), leaf), one.obs)
                )
                for one in experience.rollouts
            ]
            by_policy = {name: convert(part) for name, part in experience.by_policy.items()}
            return dataclasses.replace(experience, rollouts=rollouts, by_policy=by_policy)

        return convert(answer)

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
