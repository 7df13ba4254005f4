"""A user's `gymnasium.vector.VectorEnv`, in any of its autoreset modes."""

from __future__ import annotations

import contextlib
import functools
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorRewardWrapper

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.envs import calls, costs, lookup, vector
from parl_agents.envs.adapters.single import GymnasiumAdapter
from parl_agents.envs.spec import EnvironmentSpec
from parl_agents.envs.vector import MASK_METHOD, EnvStep, Masks, Observed, StepBuilder, VectorEnv
from parl_agents.errors import InputError
from parl_agents.preprocessors.actions import allowed, with_choices
from parl_agents.settings.groups import autoreset_name

_MODES = {autoreset_name(mode): mode for mode in AutoresetMode}


class NativeAdapter(GymnasiumAdapter):
    """The adapter for a vector environment. Its single form is the first of its parallel environments."""

    def make_bare(self, count: int, /, **kwargs: Any) -> Any:
        if self.spec.most_copies:
            return super().make_bare(count, **kwargs)
        env = super().make_bare(count, **kwargs | {"num_envs": count})
        if env.num_envs != count:
            env.close()
            raise InputError(
                f"Given num_envs={count}, the vector environment has {env.num_envs} parallel environments. "
                "Let it obey that argument, or remove the parameter."
            )
        return env

    def make_vector(self, seeds: Sequence[int], threads: int, step_limit: int | None) -> VectorEnv:
        env = self.make_bare(len(seeds))
        # The parallel environments may differ on purpose, so an evaluation must not always take the first.
        rows = np.sort(np.random.default_rng(seeds).permutation(env.num_envs)[: len(seeds)])
        return NativeVector(self.spec, env, self._space_of(env), rows, int(seeds[0]), step_limit)

    def _count_envs(self, made: Any) -> None:
        for name in ("num_envs", "single_observation_space", "single_action_space"):
            if getattr(made, name, None) is None:
                raise InputError(f"A vector environment must set {name}, but this one does not.")
        spec, maker, count = self.spec, self.maker, int(made.num_envs)
        spec.is_vector = True
        if not (
            lookup.size_parameter(maker) or lookup.has_vector(maker) or "num_envs" in spec.settings.env_kwargs
        ):
            spec.most_copies = spec.own_copies = count
        elif count > 1 and not lookup.needs_size(maker, spec.settings):
            spec.own_copies = count

    def _adapt(self, env: Any) -> Any:
        space = self._space_of(env)
        return _FirstEnv(NativeVector(self.spec, env, space, np.zeros(1, int)), space)

    def _space_of(self, env: Any) -> Any:
        [space] = self._select([env.single_observation_space])
        spaces.check_supported(space, "observation")
        return space

    def _check_first_observation(self, made: Any, probe: Any, obs: Nest) -> None:
        self._select.check_declared(made.single_observation_space, probe.native.opening, "obs")

    def _describe_frames(self, probe: Any) -> None:
        self.spec.refuse_atari_settings()
        if self._changes_frames:
            raise InputError(
                "The frame settings are for single environments. Use the wrappers of "
                "gymnasium.wrappers.vector on a vector environment."
            )


class NativeVector(VectorEnv):
    """Steps a vector environment as one batch, and reports some or all of its parallel environments.

    In the step that a next-step reset spends, the agent is not `present`. Environments cannot pause: those
    that are not `active` go on, and nothing of them is reported.

    Args:
        space: The observation space, with the keys that the agent gets.
        rows: The sorted indices of the environments to report. The others take their first allowed action.
        seed: The one seed for the whole batch.
        step_limit: If given, episodes are truncated there, and all begin anew once the active ones end.
    """

    opening: Any
    """The observations of the last `reset`, as they came."""
    info: Mapping[str, Any]
    """The batch's newest info."""
    last: dict[int, tuple[Nest, dict[str, Any]]]
    """Maps each environment whose episode has just ended to its last observation and info."""
    _obs: Nest
    _resetting: np.ndarray
    _steps: int

    def __init__(
        self,
        spec: EnvironmentSpec,
        env: Any,
        space: Any,
        rows: np.ndarray,
        seed: int | None = None,
        step_limit: int | None = None,
    ) -> None:
        self.env, self.seed, self._rows, self._limit = env, seed, rows, step_limit
        self.options: dict[str, Any] | None = None
        self._mode = _autoreset_mode(env, spec.settings.autoreset_mode, spec.trained)
        self._count, self._has_goals = env.num_envs, spaces.has_goals(space)
        # A reward in the step of a next-step reset shows no fault if it can come from a wrapper.
        self._pays_for_resets = any(isinstance(one, VectorRewardWrapper) for one in calls.wrappers(env))
        self._reader = vector.AgentReader(space, env.single_action_space)
        self._observations = self._reader.observations
        self._final_masks = Masks(env.single_action_space)
        self._ask = _mask_method(env) if spaces.options(env.single_action_space) else None
        self._metrics = vector.Metrics(spec.settings.log_info, spec.warn)
        self.cost_keys = list(spec.settings.cost_limits)

    def reset(self) -> Observed:
        self._restart(self.seed)
        return self._observed()

    def step(self, actions: Nest, active: np.ndarray | None = None) -> EnvStep:
        if len(self._rows) < self._count:
            actions, active = self._pad(actions, active)
        spent, before = self._resetting, self._obs
        obs, reward, terminated, truncated, self.info = _step(self.env, actions)
        ended = terminated | truncated
        self._check_reset_step(reward[spent], ended[spent])
        self._obs = self._observations.copy(obs, self._count)
        self._steps += 1
        counted = ~spent if active is None else active & ~spent
        over = counted & (ended | (self._steps == self._limit))

        step, metrics = StepBuilder(self._reader, len(self._rows), self._has_goals), {}
        step.reward, step.terminated = np.where(counted, reward, 0.0)[self._rows], spent[self._rows]
        self.last = {}
        reported = np.flatnonzero((over | spent if self._has_goals else over)[self._rows])
        for k, i in zip(reported.tolist(), self._rows[reported].tolist(), strict=True):
            if spent[i]:
                step.terminate(k, nests.index(self._obs, i))
                continue
            obs, info = self.last[i] = self._last(i, ended[i], not terminated[i])
            metrics[k] = self._metrics(info)
            if terminated[i]:
                step.terminate(k, obs)
            else:
                mask = self._final_masks.copy(vector.mask_in(info), is_final=True)
                step.truncate(k, (self._observations.copy(obs), mask))
        if self.cost_keys:
            step.cost = self._costs(counted)[self._rows]
        if self._has_goals:
            step.infos = [self.last[i][1] if over[i] else self.info_of(i) for i in self._rows.tolist()]

        self._mask = self._read_masks(~ended if self._mode != AutoresetMode.SAME_STEP else None)
        if self._limit and not (counted & ~over).any():
            self._restart(None)
        else:
            self._reset_ended(ended, actions, before)
        return step.build(self._observed(), metrics)

    def info_of(self, i: int) -> dict[Any, Any]:
        """Return one environment's share of the newest info."""
        return _entry(self.info, i, self._count)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        if _envs_have(self.env, name):
            return list(self.env.unwrapped.call(name, *args, **kwargs))
        return calls.call([self.env], name, args, kwargs)

    def close(self) -> None:
        self.env.close()

    def _costs(self, counted: np.ndarray) -> np.ndarray:
        """Return the step's costs [B, keys]. After a reset in the same step, they are in the final info."""
        found = costs.of_batch(self.info, self.cost_keys, counted)
        for i, (_, info) in self.last.items():
            for key, cost in costs.reported(info, self.cost_keys).items():
                found[i, self.cost_keys.index(key)] = cost
        return found

    def _pad(self, actions: Nest, active: np.ndarray | None) -> tuple[Nest, np.ndarray]:
        """Extend the actions and `active` of the reported environments to the whole batch."""
        space = self.env.single_action_space
        padded = with_choices(space, spaces.blank(space, self._count), allowed(space, self._obs, self._mask))
        nests.map_leaves(lambda whole, own: whole.__setitem__(self._rows, own), padded, actions)
        counted = np.zeros(self._count, bool)
        counted[self._rows] = True if active is None else active
        return padded, counted

    def _restart(self, seed: int | None) -> None:
        reset = functools.partial(self.env.reset, options=self.options) if self.options else self.env.reset
        self.opening, self.info = calls.reset(reset, seed)
        if self._ask:
            vector.check_mask_method(functools.partial(self._asked_masks, np.ones(self._count, bool)))
        self._obs, self._mask = self._observations.copy(self.opening, self._count), self._read_masks()
        self._reader.has_masks = self._mask is not None
        self._resetting, self._steps = np.zeros(self._count, bool), 0

    def _check_reset_step(self, reward: np.ndarray, ended: np.ndarray) -> None:
        if ended.any() or (reward.any() and not self._pays_for_resets):
            raise InputError(
                "The vector environment gives a reward for the step after an episode's end, or ends an "
                "episode in it, although in the autoreset mode NEXT_STEP that step only resets. If it has "
                "reset a step earlier, its mode is SAME_STEP. Otherwise let that step return a reward of 0, "
                "and neither terminated nor truncated."
            )

    def _reset_ended(self, ended: np.ndarray, actions: Nest, before: Nest) -> None:
        """Reset the environments that have `ended`, or note that the next step does so."""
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
                    "of other environments too. In the autoreset mode DISABLED, it must reset no others."
                )
            self._obs, self._mask = _where(ended, (opened, self._read_masks(ended)), (self._obs, self._mask))
        elif ended.all():  # No environment would gain by the step, so the agent need not see it.
            obs, reward, terminated, truncated, self.info = _step(self.env, actions)
            self._check_reset_step(reward, terminated | truncated)
            self._obs, self._mask = self._observations.copy(obs, self._count), self._read_masks()
        else:  # A terminal observation may hold anything, and the agent acts on it in vain.
            self._obs, self._resetting = _where(ended, before, self._obs), ended

    def _last(self, i: int, has_ended: bool, is_truncated: bool) -> tuple[Nest, dict[str, Any]]:
        """Return the last observation and info of the episode that is over in environment `i`."""
        obs, info = nests.index(self._obs, i), self.info_of(i)
        final = info.pop("final_obs", info.pop("final_observation", None))
        if not (has_ended and self._mode == AutoresetMode.SAME_STEP):
            if final is not None and self._mode == AutoresetMode.NEXT_STEP:
                raise InputError(
                    "The vector environment gives final_obs, so it resets in the step that ends an episode. "
                    "Its autoreset_mode, in its metadata or as a setting, must be SAME_STEP."
                )
            if self._ask and is_truncated:
                own = self._reader.info_masks.copy(vector.mask_in(info), is_final=True)
                asked = self._final_masks.copy(_entry(self._ask(), i, self._count), is_final=True)
                info[spaces.MASK_KEY] = vector.both_masks(own, asked)
            return obs, info
        if final is None and (is_truncated or self._has_goals):
            raise InputError(
                'With the autoreset mode SAME_STEP, the vector environment must give info["final_obs"]: '
                "the last observation of each episode that ends. Learning bootstraps from it."
            )
        # A mask in this info is the next episode's.
        info = {key: info[key] for key in info if key not in vector.MASK_KEYS}
        return obs if final is None else self._observations.copy(final), info.get("final_info", info)

    def _read_masks(self, needed: np.ndarray | None = None) -> np.ndarray | None:
        """Return the masks, or None if there never was one. Rows that are not `needed` allow everything."""
        needed = np.ones(self._count, bool) if needed is None else needed
        mask = None
        if self._reader.info_masks.given or vector.mask_in(self.info) is not None:
            key = spaces.MASK_KEY if spaces.MASK_KEY in self.info else MASK_METHOD
            is_given = self.info.get(f"_{key}", needed)
            mask = self._mask_rows(self._reader.info_masks, self.info.get(key), is_given, needed)
        return vector.both_masks(mask, self._asked_masks(needed))

    def _asked_masks(self, needed: np.ndarray) -> np.ndarray | None:
        return self._mask_rows(self._reader.method_masks, self._ask(), needed, needed) if self._ask else None

    def _mask_rows(
        self, reader: Masks, whole: Any, is_given: np.ndarray, needed: np.ndarray
    ) -> np.ndarray | None:
        if getattr(whole, "ndim", 0) == 2 and len(whole) == self._count and is_given[needed].all():
            return reader.copy_batch(np.asarray(whole)) | ~needed[:, None]
        rows = [
            reader.copy(_entry(whole, i, self._count) if is_given[i] else None) if is_needed else None
            for i, is_needed in enumerate(needed)
        ]
        return reader.batch(rows, reader.given)

    def _observed(self) -> Observed:
        if self._mask is not None and not self._reader.has_masks:
            raise InputError(vector.MASK_MISSING)
        self._observations.check(self._obs)
        present = ~self._resetting if self._mode == AutoresetMode.NEXT_STEP else None
        self._reader.info_masks.check(self._obs, self._mask, present)
        whole = Observed(self._obs, self._mask, present)
        return whole if len(self._rows) == self._count else Observed(*nests.index(whole, self._rows))


class _FirstEnv(gymnasium.Env[Any, Any]):
    """The first of a vector's parallel environments as an ordinary one. Its `reset` resets them all."""

    def __init__(self, native: NativeVector, space: Any) -> None:
        self.native, self.vector = native, native.env
        self.observation_space, self.action_space = space, self.vector.single_action_space
        self.metadata, self.render_mode = dict(self.vector.metadata), self.vector.render_mode
        specs = self.vector.spec, calls.innermost(self.vector).spec
        self.spec = next((spec for spec in specs if isinstance(spec, EnvSpec)), None)  # EnvPool's is not.

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.native.seed, self.native.options = seed, options
        return self._current(self.native.reset())

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        form = spaces.as_nest(self.action_space)
        step = self.native.step(nests.map_leaves(lambda _, x: np.asarray(x)[None], form, action))
        obs, info = self.native.last[0] if step.over[0] else self._current(step.observed)
        return obs, float(step.reward[0]), bool(step.terminated[0]), bool(step.truncated[0]), info

    def render(self) -> Any:
        frames = self.vector.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self.native.close()

    def _current(self, observed: Observed) -> tuple[Any, dict[str, Any]]:
        info = self.native.info_of(0)
        if observed.action_mask is not None:
            info[spaces.MASK_KEY] = observed.action_mask[0]
        return nests.index(observed.obs, 0), info


def _autoreset_mode(env: Any, setting: str | None, trained: str | None) -> AutoresetMode:
    """Return the mode that the environment declares, or else the setting's.

    Earlier releases trained in NEXT_STEP where there was neither, so that holds for a run `trained` here.
    For a run that was trained elsewhere, what this environment declares overrides the setting.
    """
    declared, own = env.metadata.get("autoreset_mode"), vars(env.unwrapped).get("autoreset_mode")
    if isinstance(own, AutoresetMode) and env.metadata is env.unwrapped.metadata:
        declared = own
    elif (
        setting and env.metadata is gymnasium.vector.VectorEnv.metadata
    ):  # Any other environment may have written that.
        declared = None
    if declared is None:
        if not (setting or trained == "here"):
            raise InputError(
                'The vector environment has no metadata["autoreset_mode"], so it is not known where its '
                "episodes begin. Set autoreset_mode=next_step if the step after an episode's end only "
                "resets, same_step if the step that ends one resets as well, or disabled if neither does."
            )
        return _MODES[setting or "next_step"]
    if (name := autoreset_name(declared)) not in _MODES:
        raise InputError(
            f"The autoreset_mode {declared!r} is unknown. Expected NEXT_STEP, SAME_STEP or DISABLED."
        )
    if setting not in (None, name) and not trained:
        raise InputError(
            f"The setting is autoreset_mode={setting}, but the vector environment declares {name}. "
            "Leave the setting out, or correct the environment's metadata."
        )
    return _MODES[name]


def _step(env: Any, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]:
    """Call `step`, and return the rewards and flags as new arrays [B]."""
    obs, reward, terminated, truncated, info = calls.step_result(env.step, actions)

    def column(value: Any, name: str, dtype: type) -> np.ndarray:
        try:
            return np.array(np.asarray(value), dtype).reshape(env.num_envs)
        except (TypeError, ValueError):
            raise InputError(
                f"The vector environment's {name} must have one entry for each of its {env.num_envs} "
                f"parallel environments, but it is {reprlib.repr(value)}."
            ) from None

    flags = column(terminated, "terminated", bool), column(truncated, "truncated", bool)
    return obs, column(reward, "reward", float), *flags, calls.as_mapping(info)


def _entry(value: Any, i: int, count: int) -> Any:
    """Return one environment's share of a batch's info, or of a value in it.

    In a dict, `_key` says which environments have `key`.
    """
    if isinstance(value, (dict, Mapping)):  # dict first: checking an abstract class is slow.
        return {
            key: _entry(inner, i, count)
            for key, inner in value.items()
            if not (str(key).startswith("_") and key[1:] in value)
            and (f"_{key}" not in value or value[f"_{key}"][i])
        }
    if isinstance(value, tuple) and all(np.shape(part)[:1] == (count,) for part in value):
        return tuple(_entry(part, i, count) for part in value)
    shape = (len(value),) if isinstance(value, (list, tuple)) else getattr(value, "shape", ())
    if tuple(shape[:1]) != (count,):
        return value  # It is the same for all.
    return value[i].copy() if isinstance(value[i], np.ndarray) else value[i]


def _envs_have(env: Any, name: str) -> bool:
    """Tell whether each parallel environment has `name`. A missing one would end asynchronous workers."""
    holds_envs = isinstance(env.unwrapped, (SyncVectorEnv, AsyncVectorEnv))
    return holds_envs and all(env.unwrapped.call("has_wrapper_attr", name))


def _mask_method(env: Any) -> Callable[[], Any] | None:
    """Return a function that gives all masks, if the batch or its environments have `action_masks()`."""
    if _envs_have(env, MASK_METHOD):
        return lambda: list(env.unwrapped.call(MASK_METHOD))
    if calls.attribute(env, MASK_METHOD) is None:
        return None
    return lambda: calls.call([env], MASK_METHOD, (), {})[0]


def method(env: Any, name: str) -> Any:
    """Return a method of a vector's first environment, or else its own. It still works after `close`."""
    if not _envs_have(env, name):
        return calls.attribute(env, name)
    if isinstance(env.unwrapped, SyncVectorEnv):
        return calls.attribute(env.unwrapped.envs[0], name)
    with contextlib.closing(env.unwrapped.env_fns[0]()) as one:
        one.reset(seed=0)
        return calls.attribute(one, name)


def _where(rows: np.ndarray, chosen: Nest, others: Nest) -> Nest:
    return nests.map_leaves(
        lambda x, y: np.where(rows.reshape(-1, *[1] * (x.ndim - 1)), x, y), chosen, others
    )
