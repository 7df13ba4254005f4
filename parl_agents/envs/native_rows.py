"""Fewer copies than a user's vector environment has: a few to evaluate on, or one as an `Env`."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.envs import copies, native
from parl_agents.envs.native_vector import NativeVector
from parl_agents.envs.vector import EnvStep, Observed, VectorEnv
from parl_agents.preprocessors.actions import allowed, with_choices


class SomeRows(VectorEnv):
    """The copies at `rows`, which are sorted. The others take the first action that they are allowed."""

    def __init__(self, whole: NativeVector, rows: np.ndarray) -> None:
        self._whole, self._rows = whole, rows

    def reset(self) -> Observed:
        return self._of_rows(self._whole.reset())

    def step(self, actions: Nest, active: np.ndarray | None = None) -> EnvStep:
        space, count = self._whole.env.single_action_space, self._whole.env.num_envs
        padded = with_choices(space, spaces.blank(space, count), allowed(space, *self._seen[:2]))
        nests.map_leaves(lambda whole, own: whole.__setitem__(self._rows, own), padded, actions)
        counted = np.zeros(count, bool)
        counted[self._rows] = True if active is None else active
        step = self._whole.step(padded, counted)
        info = {k: step.info[i] for k, i in enumerate(self._rows.tolist()) if step.info and i in step.info}
        is_ours = np.isin(np.flatnonzero(step.terminated), self._rows)
        return step._replace(
            observed=self._of_rows(step.observed),
            **{
                name: getattr(step, name)[self._rows]
                for name in ("reward", "terminated", "truncated", "over")
            },
            info=info,
            terminal_obs=nests.index(step.terminal_obs, is_ours) if is_ours.any() else None,
            infos=[step.infos[i] for i in self._rows] if step.infos else (),
        )

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._whole.call(name, *args, **kwargs)

    def close(self) -> None:
        self._whole.close()

    def _of_rows(self, observed: Observed) -> Observed:
        self._seen = observed
        return Observed(*nests.index(observed, self._rows))


class FirstCopy(gymnasium.Env[Any, Any]):
    """The first copy as an ordinary environment. Its `reset` resets them all."""

    def __init__(self, whole: NativeVector, space: Any) -> None:
        self.vector, self._whole, self._first = whole.env, whole, SomeRows(whole, np.zeros(1, int))
        self.observation_space, self.action_space = space, whole.env.single_action_space
        self.metadata, self.render_mode = dict(whole.env.metadata), whole.env.render_mode
        self.simulator = copies.innermost(whole.env)
        specs = whole.env.spec, self.simulator.spec
        self.spec = next((spec for spec in specs if isinstance(spec, EnvSpec)), None)  # EnvPool's is not.

    @property
    def opening(self) -> Any:
        """The observations of all copies after the last `reset`, as they came."""
        return self._whole.opening

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._whole.seed, self._whole.options = seed, options
        return self._current(self._first.reset())

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        form = spaces.as_nest(self.action_space)
        step = self._first.step(nests.map_leaves(lambda _, x: np.asarray(x)[None], form, action))
        obs, info = self._whole.last[0] if step.over[0] else self._current(step.observed)
        return obs, float(step.reward[0]), bool(step.terminated[0]), bool(step.truncated[0]), info

    def render(self) -> Any:
        frames = self.vector.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self._whole.close()

    def _current(self, observed: Observed) -> tuple[Any, dict[str, Any]]:
        info = native.row(self._whole.info, 0, self.vector.num_envs)
        if observed.action_mask is not None:
            info[spaces.MASK_KEY] = observed.action_mask[0]
        return nests.index(observed.obs, 0), info
