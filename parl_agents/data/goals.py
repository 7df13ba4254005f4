"""An environment's `compute_reward` and `compute_terminated`, as functions of batches."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.data.recording import outcome
from parl_agents.envs.environment import Environment
from parl_agents.envs.vector import SOLO
from parl_agents.errors import InputError
from parl_agents.preprocessors import actions

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_REWARD, _TERMINATED = "compute_reward", "compute_terminated"
_TRIAL_STEPS, _STEPS_TO_DOUBT = 7, 100


class Goals:
    """Gymnasium's goal convention, from a copy that is tried for a few steps and then closed.

    Its functions take achieved goals, desired goals, and infos as `info.pack` gives them.
    """

    def __init__(self, environment: Environment) -> None:
        _check_space(environment)
        self._warn, self._follows_goal, self._steps_checked = environment.warn, False, 0
        methods = {name: one for name in (_REWARD, _TERMINATED) if (one := environment.method(name))}
        if _REWARD not in methods:
            raise InputError(
                f"hindsight needs the environment's {_REWARD}(achieved_goal, desired_goal, info)."
            )
        reached, infos = _try_out(environment)
        # Each step with the goal that it had, with the one that it achieved, and with another step's.
        achieved = nests.concatenate([reached[ACHIEVED]] * 3)
        earlier = nests.index(reached[ACHIEVED], np.arange(_TRIAL_STEPS) - 1)
        goal = nests.concatenate([reached[DESIRED], reached[ACHIEVED], earlier])
        self.info = InfoFields({})
        trials = {name: _Method(name, method, achieved, goal, infos * 3) for name, method in methods.items()}
        if asked := [key for trial in trials.values() for key in trial.asked]:
            # Other branches may read other keys, so all numbers are kept.
            self.info = InfoFields(
                dict.fromkeys(asked, 0.0) | {k: v for one in infos for k, v in one.items()}
            )
        self._reward, self._terminated = trials[_REWARD], trials.get(_TERMINATED)

    @property
    def knows_ends(self) -> bool:
        return self._terminated is not None and self._terminated.is_implemented

    def reward(self, achieved: Nest, goal: Nest, info: np.ndarray) -> np.ndarray:
        return self._reward(achieved, goal, self.info.unpack(info))

    def terminated(self, achieved: Nest, goal: Nest, info: np.ndarray) -> np.ndarray:
        assert self._terminated
        return self._terminated(achieved, goal, self.info.unpack(info)) != 0

    def closeness(self, achieved: Nest, goal: Nest, info: np.ndarray) -> np.ndarray:
        """The reward, less that of being right at the goal."""
        return self.reward(achieved, goal, info) - self.reward(goal, goal, info)

    def check(self, paid: np.ndarray, reached: Nest, goal: Nest, info: np.ndarray) -> None:
        """Of real steps. Where the goal moved, either may have been paid for."""
        computed = self.reward(reached[ACHIEVED], goal, info)
        if not self._follows_goal:
            self._follows_goal = (computed != self.reward(reached[ACHIEVED], reached[ACHIEVED], info)).any()
            self._steps_checked += len(paid)
            if not self._follows_goal and self._steps_checked >= _STEPS_TO_DOUBT:
                self._warn(
                    "So far compute_reward gives the same for any desired_goal, so hindsight is useless. "
                    "It must go by its arguments, not by the environment's own goal or by is_success in info."
                )
        agree = np.isclose(paid, computed, 1e-3, 1e-4)
        if not agree.all():
            agree |= np.isclose(paid, self.reward(reached[ACHIEVED], reached[DESIRED], info), 1e-3, 1e-4)
        if not agree.all():
            self._warn(
                "Some rewards differ from compute_reward(achieved_goal, desired_goal, info), which hindsight "
                "uses for other goals. A wrapper, clip_rewards or frame_skip may change them, step may add "
                "to them, or compute_reward may read the environment's state."
            )


class InfoFields:
    """The entries of `info` that are kept, as one vector. NaN stands for one that a step lacks."""

    def __init__(self, example: Mapping[Any, Any]) -> None:
        self._example = {key: np.asarray(value) for key, value in example.items()}
        ends = np.cumsum([0] + [value.size for value in self._example.values()]).tolist()
        self._columns, self.width = dict(zip(example, map(slice, ends, ends[1:]), strict=True)), ends[-1]

    def pack(self, infos: Sequence[Mapping[Any, Any]]) -> np.ndarray:
        packed = np.full((len(infos), self.width), np.nan, np.float32)
        for key, columns in self._columns.items():
            for row, info in zip(packed, infos, strict=True):
                if key in info and np.size(info[key]) == self._example[key].size:
                    row[columns] = np.ravel(info[key])
        return packed

    def unpack(self, packed: np.ndarray) -> list[dict[Any, Any]]:
        infos: list[dict[Any, Any]] = [{} for _ in range(len(packed))]
        for key, like in self._example.items():
            values = packed[:, self._columns[key]]
            present = np.flatnonzero(~np.isnan(values).any(1))
            # A number that was whole at first need not stay so.
            dtype = like.dtype if like.dtype == bool or (values[present] % 1 == 0).all() else np.float32
            for i, value in zip(
                present, values[present].astype(dtype).reshape(len(present), *like.shape), strict=True
            ):
                infos[i][key] = value
        return infos


class _Method:
    """Called on whole batches, as by Stable-Baselines3, if a trial shows that it gives the same that way."""

    def __init__(self, name: str, method: Callable[..., Any], achieved: Nest, goal: Nest, infos: list[Any]):
        self._name, self._method, self.asked = name, method, list[Any]()
        watched = [_Watched(info, self.asked) for info in infos]
        results: list[Any] = []
        for call in (self._one_by_one, self._at_once):
            try:
                results.append(call(achieved, goal, watched))
            except Exception as error:
                results.append(error)
        single, whole = results
        self._is_vectorized = isinstance(whole, np.ndarray) and (
            isinstance(single, Exception) or np.allclose(single, whole, 1e-4, 1e-6)
        )
        self.is_implemented = not isinstance(single, NotImplementedError)
        is_needed = self.is_implemented or name == _REWARD
        if is_needed and isinstance(single, Exception) and not self._is_vectorized:
            raise self._failure(single) from single

    def __call__(self, achieved: Nest, goal: Nest, infos: list[Any]) -> np.ndarray:
        try:
            result = (self._at_once if self._is_vectorized else self._one_by_one)(achieved, goal, infos)
        except Exception as error:
            raise self._failure(error) from error
        if not math.isfinite(result.sum()):
            raise InputError(f"{self._name} gave a value that is not finite.")
        return result

    def _one_by_one(self, achieved: Nest, goal: Nest, infos: list[Any]) -> np.ndarray:
        rows = zip(_rows(achieved, len(infos)), _rows(goal, len(infos)), infos, strict=True)
        return np.array([self._method(*row) for row in rows], float).reshape(len(infos))

    def _at_once(self, achieved: Nest, goal: Nest, infos: list[Any]) -> np.ndarray:
        result = self._method(*nests.map_leaves(np.array, (achieved, goal)), np.array(infos, object))
        return np.array(result, float).reshape(len(infos))

    def _failure(self, error: Exception) -> InputError:
        return InputError(
            f"hindsight cannot call {self._name}(achieved_goal, desired_goal, info): {error!r}. It must give "
            "one number, from the two goals and from numbers that are in each step's info."
        )


class _Watched(dict[Any, Any]):
    """Notes the keys that are looked up."""

    def __init__(self, info: Mapping[Any, Any], asked: list[Any]) -> None:
        super().__init__(info)
        self._asked = asked

    def __contains__(self, key: Any) -> bool:
        self._asked.append(key)
        return super().__contains__(key)

    def __getitem__(self, key: Any) -> Any:
        self._asked.append(key)
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _rows(batch: Nest, size: int) -> Any:
    batch = nests.map_leaves(np.array, batch)  # The method may write into its arguments.
    return batch if isinstance(batch, np.ndarray) else [nests.index(batch, i) for i in range(size)]


def _check_space(environment: Environment) -> None:
    if not spaces.has_goals(space := environment.observation_space):
        raise InputError(
            f"hindsight needs one agent that observes a Dict with {ACHIEVED} and {DESIRED}, not {space}."
        )
    if spaces.layout(space[ACHIEVED]) != spaces.layout(space[DESIRED]):
        raise InputError(
            f"hindsight puts {ACHIEVED} in the place of {DESIRED}, but their spaces differ: "
            f"{space[ACHIEVED]} and {space[DESIRED]}."
        )


def _try_out(environment: Environment) -> tuple[Nest, list[Any]]:
    """The observations and the infos of some random steps."""
    space, random, steps = copy.deepcopy(environment.action_space), np.random.default_rng(0), []
    space.seed(0)
    with contextlib.closing(environment.make_vector([0])) as envs:
        seen = envs.reset_all()[SOLO]
        for _ in range(_TRIAL_STEPS):
            mask = actions.allowed(space, seen.obs, seen.action_mask)
            step = envs.step_all({SOLO: actions.at_random(space, mask, random)})[SOLO]
            steps.append(outcome(step))
            seen = step.observed
    joined = nests.concatenate(steps)
    return joined["reached"], list(joined["info"])
