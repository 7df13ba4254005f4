"""How an environment came to where it is, so that another copy can be led there."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.envs import results

_MOST_STEPS = 20_000
"""A longer episode is not written down: it may never end."""


class ActionLog:
    """The random state at the start of the open episode, and the actions since."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self._env = env

    def reset(self, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        generator = getattr(self._env.unwrapped.np_random, "bit_generator", None)
        self._opening = {"seed": seed, "random": generator and generator.state}
        self._actions: list[nests.Nest] = []
        obs, info = results.reset(self._env.reset, seed)
        self._opening["checksum"] = zlib.crc32(b"".join(np.asarray(x).tobytes() for x in nests.leaves(obs)))
        return obs, info

    def step(self, action: nests.Nest) -> Any:
        if len(self._actions) <= _MOST_STEPS:
            self._actions.append(action)
        return results.step(self._env.step, action)

    def snapshot(self) -> Callable[[], Any]:
        """Costs nothing until it is called."""
        opening, actions, count = self._opening, self._actions, len(self._actions)
        if count > _MOST_STEPS or opening["random"] is None:
            return lambda: None
        return lambda: opening | {"actions": nests.leaves(nests.stack(actions[:count])) if count else []}

    def replay(self, snapshot: Any) -> tuple[Any, dict[str, Any]] | None:
        """The observation and info at its end; None if the episode opened otherwise, or ended sooner."""
        if snapshot is None:
            return None
        if snapshot["seed"] is None:
            self._env.unwrapped.np_random.bit_generator.state = snapshot["random"]
        obs, info = self.reset(snapshot["seed"])
        if snapshot.get("checksum") not in (None, self._opening["checksum"]):
            return None
        for parts in zip(*snapshot["actions"], strict=True):
            obs, _, terminated, truncated, info = self.step(
                nests.refill(spaces.as_nest(self._env.action_space), parts)
            )
            if terminated or truncated:
                return None
        return obs, info
