"""A user's `gymnasium.vector.VectorEnv`, in any of its autoreset modes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.envs import batching, copies, masks, native, results
from parl_agents.envs.figures import Figures
from parl_agents.envs.vector import EnvStep, Observed, VectorEnv
from parl_agents.envs.warn_once import WarnOnce
from parl_agents.errors import InputError


class NativeVector(VectorEnv):
    """Reads the parts of the observations that `space` has. One seed serves the whole batch.

    The step that a next-step reset spends is that of an agent who is not `present`. Copies cannot stand
    still: those that are not `active` go on, and nothing of them is reported. With a `step_limit`, all
    begin anew once the active ones have ended.
    """

    _obs: Nest
    opening: Any
    """The observations of the last `reset`, as they came."""
    _resetting: np.ndarray
    _steps: int

    def __init__(
        self,
        env: Any,
        space: Any,
        mode: AutoresetMode,
        seed: int | None,
        warn: WarnOnce,
        log_info: Sequence[str] = (),
        step_limit: int | None = None,
    ) -> None:
        self.env, self.seed, self._mode, self._limit = env, seed, mode, step_limit
        self.options: dict[str, Any] | None = None
        self._count, self._pays_for_resets = env.num_envs, native.may_pay_for_resets(env)
        self._observations, self._has_goals = batching.Observations(space, "obs"), spaces.has_goals(space)
        self._info_masks = masks.Masks(env.single_action_space)
        self._method_masks = masks.Masks(env.single_action_space)
        self._ask = native.mask_method(env) if spaces.options(env.single_action_space) else None
        self._figures = Figures(log_info, warn)
        self.info: Mapping[str, Any] = {}
        """The batch's newest."""
        self.last: dict[int, tuple[Nest, dict[str, Any]]] = {}
        """By copy whose episode has just ended: its last observation and info."""

    def reset(self) -> Observed:
        self._restart(self.seed)
        return self._observed()

    def step(self, actions: Nest, active: np.ndarray | None = None) -> EnvStep:
        spent, before = self._resetting, self._obs
        obs, reward, terminated, truncated, info = native.step(self.env, actions)
        self._check_reset_step(reward[spent], terminated[spent] | truncated[spent])
        self._obs, self.info = self._observations.copy(obs, self._count), info
        self._steps += 1
        ended, counted = terminated | truncated, ~spent if active is None else active & ~spent
        over = counted & (ended | (self._steps == self._limit))
        terminated = counted & terminated
        truncated = over & ~terminated
        reward = np.where(counted, reward, 0.0)
        batching.check_rewards(reward)
        self.last = {i: self._last(i, ended[i], truncated[i]) for i in np.flatnonzero(over).tolist()}
        step = EnvStep(
            Observed(None),
            reward,
            terminated | spent,
            truncated,
            over,
            *self._finals(truncated),
            info={i: self._figures(last_info) for i, (_, last_info) in self.last.items()},
        )
        if self._has_goals:
            infos = [
                self.last[i][1] if over[i] else native.row(info, i, self._count) for i in range(self._count)
            ]
            step = step._replace(terminal_obs=self._last_observations(step.terminated), infos=infos)

        self._mask = self._read_masks(~ended if self._mode != AutoresetMode.SAME_STEP else None)
        if self._limit and not (counted & ~over).any():
            self._restart(None)
        else:
            self._reset_ended(ended, actions, before)
        return step._replace(observed=self._observed())

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        if native.copies_have(self.env, name):
            return list(self.env.unwrapped.call(name, *args, **kwargs))
        return copies.call([self.env], name, args, kwargs)

    def close(self) -> None:
        self.env.close()

    def _restart(self, seed: int | None) -> None:
        reset = functools.partial(self.env.reset, options=self.options) if self.options else self.env.reset
        self.opening, self.info = results.reset(reset, seed)
        if self._ask:
            masks.check_method(functools.partial(self._asked_masks, np.ones(self._count, bool)))
        self._obs, self._mask = self._observations.copy(self.opening, self._count), self._read_masks()
        self._has_masks = self._mask is not None
        self._resetting, self._steps = np.zeros(self._count, bool), 0

    def _check_reset_step(self, reward: np.ndarray, ended: np.ndarray) -> None:
        if ended.any() or (reward.any() and not self._pays_for_resets):
            raise InputError(
                "The vector environment pays for the step after an episode's end, or ends an episode in it, "
                "although in the autoreset mode NEXT_STEP that step only resets. If it has reset a step "
                "earlier, its mode is SAME_STEP. Otherwise let that step give 0 and no flag."
            )

    def _reset_ended(self, ended: np.ndarray, actions: Nest, before: Nest) -> None:
        self._resetting = np.zeros(self._count, bool)
        if self._mode == AutoresetMode.SAME_STEP or not ended.any():
            return
        if self._mode == AutoresetMode.DISABLED:
            obs, self.info = self.env.reset(options={"reset_mask": ended.copy()})
            opened = self._observations.copy(obs, self._count)
            others = (nests.leaves(nests.index(one, ~ended)) for one in (opened, self._obs))
            if not all(map(np.array_equal, *others)):
                raise InputError(
                    'The vector environment\'s reset(options={"reset_mask": ...}) changes the observations '
                    "of other copies too. In the autoreset mode DISABLED, it must reset the mask's alone."
                )
            self._obs, self._mask = _where(ended, (opened, self._read_masks(ended)), (self._obs, self._mask))
        elif ended.all():  # No copy would gain by the step, so the agent need not see it.
            obs, reward, terminated, truncated, self.info = native.step(self.env, actions)
            self._check_reset_step(reward, terminated | truncated)
            self._obs, self._mask = self._observations.copy(obs, self._count), self._read_masks()
        else:  # A terminal observation may hold anything, and the agent acts on it in vain.
            self._obs, self._resetting = _where(ended, before, self._obs), ended

    def _last(self, i: int, has_ended: bool, is_truncated: bool) -> tuple[Nest, dict[str, Any]]:
        obs, info = nests.index(self._obs, i), native.row(self.info, i, self._count)
        final = info.pop("final_obs", info.pop("final_observation", None))
        if not (has_ended and self._mode == AutoresetMode.SAME_STEP):
            if final is not None and self._mode == AutoresetMode.NEXT_STEP:
                raise InputError(
                    "The vector environment gives final_obs, so it resets in the step that ends an episode. "
                    "Its autoreset_mode, in its metadata or as a setting, must be SAME_STEP."
                )
            if self._ask and is_truncated:
                own = self._info_masks.copy(masks.in_info(info), is_final=True)
                asked = native.entry(self._ask(), i, self._count)
                info[spaces.MASK_KEY] = masks.both(own, self._method_masks.copy(asked, is_final=True))
            return obs, info
        if final is None and (is_truncated or self._has_goals):
            raise InputError(
                'With the autoreset mode SAME_STEP, the vector environment must give info["final_obs"]: '
                "the last observation of each episode that ends. Learning bootstraps from it."
            )
        info = {key: info[key] for key in info if key not in masks.KEYS}  # A mask is the next episode's.
        return obs if final is None else self._observations.copy(final), info.get("final_info", info)

    def _last_observations(self, rows: np.ndarray) -> Nest:
        if not (indices := np.flatnonzero(rows).tolist()):
            return None
        found = [self.last[i][0] if i in self.last else nests.index(self._obs, i) for i in indices]
        return self._observations.batch(list(map(self._observations.copy, found)))

    def _finals(self, truncated: np.ndarray) -> tuple[Nest, np.ndarray | None]:
        if not truncated.any():
            return None, None
        given = [masks.in_info(self.last[i][1]) for i in np.flatnonzero(truncated).tolist()]
        copied = [self._method_masks.copy(mask, is_final=True) for mask in given]
        return self._last_observations(truncated), self._info_masks.batch(copied, self._has_masks)

    def _read_masks(self, needed: np.ndarray | None = None) -> np.ndarray | None:
        """[B, options], or None if there never was a mask. Rows that are not `needed` allow everything."""
        needed = np.ones(self._count, bool) if needed is None else needed
        mask = None
        if self._info_masks.given or masks.in_info(self.info) is not None:
            key = spaces.MASK_KEY if spaces.MASK_KEY in self.info else masks.METHOD
            mask = self._rows(self._info_masks, self.info.get(key), self.info.get(f"_{key}", needed), needed)
        return masks.both(mask, self._asked_masks(needed))

    def _asked_masks(self, needed: np.ndarray) -> np.ndarray | None:
        return self._rows(self._method_masks, self._ask(), needed, needed) if self._ask else None

    def _rows(
        self, reader: masks.Masks, whole: Any, is_given: np.ndarray, needed: np.ndarray
    ) -> np.ndarray | None:
        if getattr(whole, "ndim", 0) == 2 and len(whole) == self._count and is_given[needed].all():
            return reader.copy_batch(np.asarray(whole)) | ~needed[:, None]
        rows = [
            reader.copy(native.entry(whole, i, self._count) if is_given[i] else None) if is_needed else None
            for i, is_needed in enumerate(needed)
        ]
        return reader.batch(rows, reader.given)

    def _observed(self) -> Observed:
        if self._mask is not None and not self._has_masks:
            raise InputError(masks.MISSING)
        self._observations.check(self._obs)
        present = ~self._resetting if self._mode == AutoresetMode.NEXT_STEP else None
        self._info_masks.check(self._obs, self._mask, present)
        return Observed(self._obs, self._mask, present)


def _where(rows: np.ndarray, chosen: Nest, others: Nest) -> Nest:
    return nests.map_leaves(
        lambda x, y: np.where(rows.reshape(-1, *[1] * (x.ndim - 1)), x, y), chosen, others
    )
