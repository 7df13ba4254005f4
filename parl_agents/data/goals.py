"""An environment's `compute_reward` and `compute_terminated`, as functions of batches."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.data.recording import outcome
from parl_agents.envs import copies, native
from parl_agents.envs.environment import Environment
from parl_agents.envs.figures import SUCCESS
from parl_agents.envs.vector import SOLO
from parl_agents.errors import InputError
from parl_agents.preprocessors import actions

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_REWARD, _TERMINATED = "compute_reward", "compute_terminated"
_TRIAL_STEPS, _MOST_TRIALS = 7, 150
_CLOSEST_KEPT, _LEAST_CLOSE, _LEAST_FAR, _LEAST_GOALS = 200, 5, 20, 3
ROUNDING = 1e-4


class Goals:
    """Gymnasium's goal convention, from a copy that is tried for a few steps and then closed.

    Its functions take achieved goals, desired goals, and infos as `info.pack` gives them.
    """

    def __init__(self, environment: Environment) -> None:
        _check_space(environment)
        self.reward_limit = 1.0 if environment.settings.clip_rewards else np.inf
        self._extras = _ExtraRewards()
        env: Any = environment.make()
        with contextlib.closing(environment.vector_of(lambda: env, [0])) as envs:
            trials = _random_steps(envs, environment.action_space)
            steps = next(trials)
            inner, find = (env.vector, native.method) if environment.is_vector else (env, copies.attribute)
            self._try_methods({name: find(inner, name) for name in (_REWARD, _TERMINATED)}, steps)
            ends = self._two_rewards(itertools.chain([steps], trials), env.observation_space[DESIRED])
            self._scale = _scale_of_wrappers(inner, *ends)
        achieved = steps["reached"][ACHIEVED]
        self._reward(achieved, achieved, list(steps["info"]))  # It must still work with the copy closed.

    @property
    def knows_ends(self) -> bool:
        return self._terminated is not None and self._terminated.is_implemented

    def reward(self, achieved: Nest, goal: Nest, info: np.ndarray) -> np.ndarray:
        """`compute_reward`, in the units in which the environment's wrappers pay."""
        return self._scale * self._reward(achieved, goal, self.info.unpack(info))

    def terminated(self, achieved: Nest, goal: Nest, info: np.ndarray) -> np.ndarray:
        assert self._terminated
        return self._terminated(achieved, goal, self.info.unpack(info)) != 0

    def closeness(self, achieved: Nest, goal: Nest, info: np.ndarray) -> np.ndarray:
        """The reward, less that of being right at the goal."""
        return self.reward(achieved, goal, info) - self.reward(goal, goal, info)

    def extra(self, paid: np.ndarray, reached: Nest, goal: Nest, info: np.ndarray) -> np.ndarray:
        """What real steps paid beyond `reward`, such as a crash's penalty. It holds under every goal."""
        extra = paid - self.reward(reached[ACHIEVED], goal, info)
        if (moved := (_flat(goal) != _flat(reached[DESIRED])).any(1)).any():  # Either may have been paid for.
            other = paid[moved] - self.reward(
                *nests.index((reached[ACHIEVED], reached[DESIRED], info), moved)
            )
            extra[moved] = np.where(np.abs(other) < np.abs(extra[moved]), other, extra[moved])
        return np.where(np.abs(extra) > ROUNDING * np.abs(paid), extra, 0)

    def check(self, paid: np.ndarray, reached: Nest, goal: Nest, info: np.ndarray) -> None:
        """Stop once real steps show that their `extra` depends on the goal."""
        closeness = self.closeness(reached[ACHIEVED], goal, info)
        self._extras.add(closeness, self.extra(paid, reached, goal, info), _flat(goal))
        if self._extras.follow_the_goal():
            raise InputError(
                f"Steps near their goal pay more or less than others beyond what {_REWARD} gives, as with a "
                "bonus for success or with frame_skip, so hindsight cannot compute their rewards for another "
                f"goal. Let {_REWARD}(achieved_goal, desired_goal, info) give all that depends on the goal."
            )

    def _try_methods(self, methods: Mapping[str, Any], steps: Nest) -> None:
        if not methods[_REWARD]:
            raise InputError(
                f"hindsight needs the environment's {_REWARD}(achieved_goal, desired_goal, info)."
            )
        reached, infos = steps["reached"], list(steps["info"])
        # Each step with the goal that it had, with the one that it achieved, and with another step's.
        achieved = nests.concatenate([reached[ACHIEVED]] * 3)
        earlier = nests.index(reached[ACHIEVED], np.arange(_TRIAL_STEPS) - 1)
        goal = nests.concatenate([reached[DESIRED], reached[ACHIEVED], earlier])
        tried = {name: _Method(name, one, achieved, goal, infos * 3) for name, one in methods.items() if one}
        asked = [key for one in tried.values() for key in one.asked]
        if SUCCESS in asked:
            raise InputError(
                f"{_REWARD} or {_TERMINATED} reads {SUCCESS} in info, which holds for the true goal alone. "
                "For hindsight, compute it from achieved_goal and desired_goal."
            )
        # Other branches may read other keys, so all numbers are kept.
        numbers = {key: value for one in infos for key, value in one.items()} if asked else {}
        self.info = InfoFields(dict.fromkeys(asked, 0.0) | numbers)
        self._reward, self._terminated = tried[_REWARD], tried.get(_TERMINATED)

    def _two_rewards(self, trials: Iterator[Nest], space: Any) -> tuple[float, float]:
        """The rewards of one step for two goals, between which `compute_reward` makes a difference."""
        (space := copy.deepcopy(space)).seed(0)
        for steps in itertools.islice(trials, _MOST_TRIALS):
            achieved, infos = steps["reached"][ACHIEVED], list(steps["info"])
            there = self._reward(achieved, achieved, infos)
            for goal in (steps["reached"][DESIRED], nests.stack([space.sample() for _ in infos])):
                elsewhere = self._reward(achieved, goal, infos)
                for i in np.flatnonzero(there != elsewhere):
                    return there[i], elsewhere[i]
        raise InputError(
            f"{_REWARD} gives the same for any desired_goal, so hindsight has nothing to learn from. "
            "It must go by its arguments, not by the environment's own goal or by a flag in info."
        )


class _ExtraRewards:
    """The extra rewards of the steps that came closest to their goals, and the range of all others'."""

    def __init__(self) -> None:
        self._closest = np.zeros((0, 3))
        """Each step's closeness, its extra reward, and a hash of its goal. The closest comes first."""
        self._low, self._high = np.inf, -np.inf

    def add(self, closeness: np.ndarray, extra: np.ndarray, goals: np.ndarray) -> None:
        new = np.column_stack([closeness, extra, [hash(goal.tobytes()) for goal in goals]])
        steps = np.concatenate([self._closest, new])
        self._closest, rest = np.split(steps[np.argsort(-steps[:, 0], kind="stable")], [_CLOSEST_KEPT])
        self._low, self._high = rest[:, 1].min(initial=self._low), rest[:, 1].max(initial=self._high)

    def follow_the_goal(self) -> bool:
        """Whether all steps within some distance of their goals got more than all others, or all less."""
        closeness, extra, goals = self._closest.T
        for signed, rest in ((extra, self._high), (-extra, -self._low)):
            least_close = np.minimum.accumulate(signed)[:-1]
            most_far = np.maximum.accumulate(signed[::-1])[-2::-1].clip(min=rest)
            is_split = (least_close > most_far + ROUNDING) & (np.diff(closeness) < -ROUNDING)
            for count in np.flatnonzero(is_split) + 1:  # A few steps, or one goal's, may split by chance.
                if (
                    _LEAST_CLOSE <= count <= len(extra) - _LEAST_FAR
                    and len(set(goals[:count])) >= _LEAST_GOALS
                ):
                    return True
        return False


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


def _flat(goals: Nest) -> np.ndarray:
    """[N, numbers]"""
    return np.concatenate([leaf.reshape(len(leaf), -1) for leaf in nests.leaves(goals)], 1)


def _scale_of_wrappers(env: Any, one: float, other: float) -> float:
    """By how much the reward wrappers around `compute_reward` stretch the gap between two rewards."""
    ends = [one, other]
    around = itertools.takewhile(lambda wrapper: not hasattr(wrapper, _REWARD), copies.wrappers(env))
    for wrapper in reversed(list(around)):
        if isinstance(wrapper, gymnasium.RewardWrapper):
            ends = [float(wrapper.reward(reward)) for reward in ends]
    return (ends[0] - ends[1]) / (one - other)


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


def _random_steps(envs: Any, action_space: Any) -> Iterator[Nest]:
    """The outcomes of a few steps at a time."""
    space, random = copy.deepcopy(action_space), np.random.default_rng(0)
    space.seed(0)
    seen = envs.reset_all()[SOLO]
    while True:
        steps = []
        for _ in range(_TRIAL_STEPS):
            mask = actions.allowed(space, seen.obs, seen.action_mask)
            step = envs.step_all({SOLO: actions.at_random(space, mask, random)})[SOLO]
            steps.append(outcome(step))
            seen = step.observed
        yield nests.concatenate(steps)
