"""Hindsight experience replay (Andrychowicz et al., 2017), on Gymnasium's convention for goals."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.data.replay_buffer import NewSteps, ReplayBuffer
from parl_agents.data.ring_storage import TRAJECTORY_FIELDS, Fields
from parl_agents.data.rollout import Rollout
from parl_agents.data.transitions import NSteps, Scaler, TransitionBatch
from parl_agents.envs import calls
from parl_agents.envs.adapters import native
from parl_agents.envs.environment import Environment
from parl_agents.envs.vector import SOLO, SUCCESS
from parl_agents.errors import InputError
from parl_agents.preprocessors import actions
from parl_agents.settings.off_policy import OffPolicySettings

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_REWARD, _TERMINATED = "compute_reward", "compute_terminated"
_STEPS_IN_A_TRIAL, _MAX_TRIALS = 7, 150
_CLOSEST_KEPT, _MIN_CLOSE_STEPS, _MIN_FAR_STEPS, _MIN_GOALS = 200, 5, 20, 3
_TOLERANCE = 1e-4


class HindsightBuffer(ReplayBuffer):
    """Replays some transitions as if their goal had been one that their episode achieved later.

    Rows hold raw rewards, so that under a new goal a step keeps whatever it paid beyond `compute_reward`.
    Without `compute_terminated`, the steps so far tell whether reaching a goal ends an episode: it does
    if some episode terminated closer to its goal than any step that went on.
    """

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        settings: OffPolicySettings,
        goals: Goals,
        more: Fields | None = None,
    ) -> None:
        self._goals = goals
        fields = TRAJECTORY_FIELDS | {"info": ((goals.info.width,), np.float32)} | (more or {})
        super().__init__(observation_space, action_space, settings, more=fields)

    def add(self, rollout: Rollout) -> None:
        if "reached" not in rollout.extras:
            raise InputError(
                "hindsight relabels the episodes of this run's own actors, so it takes no dataset. Leave "
                "out one of them."
            )
        super().add(rollout)

    def _store(self, rollout: Rollout, steps: NewSteps) -> None:
        super()._store(rollout, steps)
        self._store_trajectories(steps, opens=steps.is_start)
        paid, reached, infos = nests.index(
            [rollout.extras[key] for key in ("paid", "reached", "info")], steps.at
        )
        goal, info = nests.index(rollout.obs[DESIRED], steps.at), self._goals.info.pack(infos)
        self.storage.put(steps.row, reward=paid, info=info)

        closeness = self._goals.closeness(reached[ACHIEVED], goal, info)
        self._goals.extra_reward_check.add(closeness, self._goals.extra(paid, reached, goal, info), goal)
        if not self._goals.has_terminated:
            ended = rollout.terminated[steps.at]
            closest = [closeness[kind].max(initial=-np.inf) for kind in (~ended, ended)]
            self._statistics = np.maximum(closest, self._statistics if len(self._statistics) else -np.inf)

    def _transitions(self, steps: NSteps, gamma: float, scaled: Scaler) -> TransitionBatch:
        rows = steps.rows[0]
        chosen = np.random.random(len(rows)) < self.settings.hindsight_fraction
        goals = self.storage.observations(self._future(rows[chosen]), ACHIEVED)
        if (changed := steps.taken & chosen).any():
            goal_numbers = np.broadcast_to(chosen.cumsum() - 1, changed.shape)[changed]
            relabelled = self._relabel(steps.rows[changed], nests.index(goals, goal_numbers))
            steps.reward[changed], steps.terminated[changed] = relabelled
        steps.reward = steps.reward.clip(-self._goals.reward_limit, self._goals.reward_limit)
        batch = super()._transitions(steps, gamma, scaled)
        for obs in (batch.obs, batch.next_obs):
            for leaf, goal in zip(nests.leaves(obs[DESIRED]), nests.leaves(goals), strict=True):
                leaf[chosen] = goal
        return batch

    def _future(self, rows: np.ndarray) -> np.ndarray:
        """Draw a later row of the same episode for each row, which is the paper's "future" strategy."""
        draws = zip(self.storage.trajectories(rows), np.random.random(len(rows)).tolist(), strict=True)
        return np.array([episode[t + 1 + int(u * (len(episode) - t - 1))] for (episode, t), u in draws], int)

    def _relabel(self, rows: np.ndarray, goal: Nest) -> tuple[np.ndarray, np.ndarray]:
        """Return the rewards and terminations of these steps under other goals."""
        storage, next_rows = self.storage, self.storage.get("next", rows)
        reached = {key: storage.observations(next_rows, key) for key in (ACHIEVED, DESIRED)}
        true_goal, info = storage.observations(rows, DESIRED), storage.get("info", rows)
        terminated = self._terminates(reached[ACHIEVED], goal, info)
        if (ended := storage.get("terminated", rows)).any():
            # An end that the true goal does not explain, such as a crash, holds under every goal.
            terminated[ended] |= ~self._terminates(*nests.index((reached[ACHIEVED], true_goal, info), ended))
        extra = self._goals.extra(storage.get("reward", rows), reached, true_goal, info)
        return self._goals.reward(reached[ACHIEVED], goal, info) + extra, terminated

    def _terminates(self, achieved: Nest, goal: Nest, info: np.ndarray) -> np.ndarray:
        if self._goals.has_terminated:
            return self._goals.terminated(achieved, goal, info)
        closest_going_on, closest_ending = self._statistics
        threshold = closest_going_on + _TOLERANCE
        if not -np.inf < threshold < closest_ending:
            return np.zeros(len(info), bool)
        return self._goals.closeness(achieved, goal, info) > threshold


class Goals:
    """An environment's `compute_reward` and `compute_terminated`, as functions of batches.

    They are the methods of one instance, which is checked over a few random steps and then closed. The
    functions here take achieved goals, desired goals, and infos as `self.info.pack` returns them.
    """

    def __init__(self, environment: Environment) -> None:
        _check_space(environment.observation_space)
        self.reward_limit = 1.0 if environment.settings.clip_rewards else np.inf
        self.extra_reward_check = _ExtraRewardCheck()
        env: Any = environment.make()
        with contextlib.closing(environment.vector_of(lambda: env, [0])) as envs:
            steps = _random_steps(envs, copy.deepcopy(environment.action_space))
            trials = (
                nests.concatenate(list(itertools.islice(steps, _STEPS_IN_A_TRIAL)))
                for _ in range(_MAX_TRIALS)
            )
            trial = next(trials)
            inner, find = (env.vector, native.method) if environment.is_vector else (env, calls.attribute)
            self._try_methods({name: find(inner, name) for name in (_REWARD, _TERMINATED)}, trial)
            rewards = self._two_rewards(itertools.chain([trial], trials), env.observation_space[DESIRED])
            self._scale = _scale_of_wrappers(inner, *rewards)
        achieved = trial["reached"][ACHIEVED]
        self._reward(achieved, achieved, list(trial["info"]))  # It must still work after `close`.
        self.has_terminated = self._terminated is not None and self._terminated.is_implemented

    def reward(self, achieved: Nest, goal: Nest, info: np.ndarray) -> np.ndarray:
        """Return the environment's `compute_reward` for a batch, scaled as its reward wrappers scale it."""
        return self._scale * self._reward(achieved, goal, self.info.unpack(info))

    def terminated(self, achieved: Nest, goal: Nest, info: np.ndarray) -> np.ndarray:
        """Return the environment's `compute_terminated` for a batch. Call it only if `has_terminated`."""
        assert self._terminated
        return self._terminated(achieved, goal, self.info.unpack(info)) != 0

    def closeness(self, achieved: Nest, goal: Nest, info: np.ndarray) -> np.ndarray:
        """Return the reward, less the reward for being right at the goal."""
        return self.reward(achieved, goal, info) - self.reward(goal, goal, info)

    def extra(self, paid: np.ndarray, reached: Nest, goal: Nest, info: np.ndarray) -> np.ndarray:
        """Return what real steps `paid` beyond `reward`, such as a crash's penalty.

        `goal` is the desired goal before each step, and `reached` is the observation after it.
        """
        extra = paid - self.reward(reached[ACHIEVED], goal, info)
        if (moved := (_flat(goal) != _flat(reached[DESIRED])).any(1)).any():
            # Where the goal moved during the step, the environment may have paid for the new one.
            with_new_goal = nests.index((reached[ACHIEVED], reached[DESIRED], info), moved)
            other = paid[moved] - self.reward(*with_new_goal)
            extra[moved] = np.where(np.abs(other) < np.abs(extra[moved]), other, extra[moved])
        return np.where(np.abs(extra) > _TOLERANCE * np.abs(paid), extra, 0)

    def _try_methods(self, methods: Mapping[str, Any], trial: Nest) -> None:
        """Find out how each method can be called, and which keys of `info` must be stored for it."""
        if not methods[_REWARD]:
            raise InputError(
                f"hindsight needs the environment's {_REWARD}(achieved_goal, desired_goal, info)."
            )
        reached, infos = trial["reached"], list(trial["info"])
        # Each step is tried with the goal that it had, with the one that it achieved, and with another's.
        achieved = nests.concatenate([reached[ACHIEVED]] * 3)
        earlier = nests.index(reached[ACHIEVED], np.arange(len(infos)) - 1)
        goal = nests.concatenate([reached[DESIRED], reached[ACHIEVED], earlier])
        tried = {name: _Method(name, one, achieved, goal, infos * 3) for name, one in methods.items() if one}
        keys_read = [key for method in tried.values() for key in method.keys_read]
        if SUCCESS in keys_read:
            raise InputError(
                f"{_REWARD} or {_TERMINATED} reads {SUCCESS} in info, which holds for the true goal alone. "
                "For hindsight, compute it from achieved_goal and desired_goal."
            )
        # A method that reads some keys may read others in another branch, so all numbers are then kept.
        numbers = {key: value for info in infos for key, value in info.items()} if keys_read else {}
        self.info = _InfoPacker(dict.fromkeys(keys_read, 0.0) | numbers)
        self._reward, self._terminated = tried[_REWARD], tried.get(_TERMINATED)

    def _two_rewards(self, trials: Iterator[Nest], goal_space: Any) -> tuple[float, float]:
        """Return two different rewards that `compute_reward` gives one step under two goals."""
        goal_space = copy.deepcopy(goal_space)
        goal_space.seed(0)
        for trial in trials:
            achieved, infos = trial["reached"][ACHIEVED], list(trial["info"])
            at_goal = self._reward(achieved, achieved, infos)
            for goal in (trial["reached"][DESIRED], nests.stack([goal_space.sample() for _ in infos])):
                elsewhere = self._reward(achieved, goal, infos)
                if (differs := at_goal != elsewhere).any():
                    return at_goal[differs][0], elsewhere[differs][0]
        raise InputError(
            f"{_REWARD} returns the same value for any desired_goal, so hindsight has nothing to learn "
            "from. It must depend on its arguments, not on the environment's own goal or on a flag in info."
        )


class _ExtraRewardCheck:
    """Raises once real steps show that what they pay beyond `compute_reward` depends on the goal."""

    def __init__(self) -> None:
        self._closest = np.zeros((0, 3))
        """For the steps closest to their goals, closest first: closeness, extra reward, hash of the goal."""
        self._low, self._high = np.inf, -np.inf
        """The range of the extra rewards of all other steps."""

    def add(self, closeness: np.ndarray, extra: np.ndarray, goals: Nest) -> None:
        """Check a batch of steps together with all earlier ones."""
        new = np.column_stack([closeness, extra, [hash(goal.tobytes()) for goal in _flat(goals)]])
        steps = np.concatenate([self._closest, new])
        self._closest, rest = np.split(steps[np.argsort(-steps[:, 0], kind="stable")], [_CLOSEST_KEPT])
        self._low, self._high = rest[:, 1].min(initial=self._low), rest[:, 1].max(initial=self._high)
        if self._close_steps_differ():
            raise InputError(
                f"Steps near their goal get a reward that {_REWARD} does not account for, as with a bonus "
                "for success or with frame_skip, so hindsight cannot compute their rewards for another "
                f"goal. Let {_REWARD}(achieved_goal, desired_goal, info) return every reward that depends "
                "on the goal."
            )

    def _close_steps_differ(self) -> bool:
        """Return whether all steps within some distance of their goals got more than all others, or less."""
        closeness, extra, goals = self._closest.T
        for signed, rest in ((extra, self._high), (-extra, -self._low)):
            least_of_close = np.minimum.accumulate(signed)[:-1]
            most_of_far = np.maximum.accumulate(signed[::-1])[-2::-1].clip(min=rest)
            is_split = (least_of_close > most_of_far + _TOLERANCE) & (np.diff(closeness) < -_TOLERANCE)
            for count in np.flatnonzero(is_split) + 1:  # A few steps, or one goal's, may split by chance.
                has_enough_steps = _MIN_CLOSE_STEPS <= count <= len(extra) - _MIN_FAR_STEPS
                if has_enough_steps and len(set(goals[:count])) >= _MIN_GOALS:
                    return True
        return False


class _InfoPacker:
    """Stores the keys of `example` from each `info` as one vector. NaN stands for a key that one lacks."""

    def __init__(self, example: Mapping[Any, Any]) -> None:
        self._fields, self.width = {}, 0
        for key, value in example.items():
            self._fields[key] = np.asarray(value), slice(self.width, self.width + np.size(value))
            self.width += np.size(value)

    def pack(self, infos: Sequence[Mapping[Any, Any]]) -> np.ndarray:
        """Return the infos as an array [N, width]."""
        packed = np.full((len(infos), self.width), np.nan, np.float32)
        for key, (example, columns) in self._fields.items():
            for row, info in zip(packed, infos, strict=True):
                if key in info and np.size(info[key]) == example.size:
                    row[columns] = np.ravel(info[key])
        return packed

    def unpack(self, packed: np.ndarray) -> list[dict[Any, Any]]:
        """Return the infos that `pack` was given, with the stored keys alone."""
        infos: list[dict[Any, Any]] = [{} for _ in range(len(packed))]
        for key, (example, columns) in self._fields.items():
            present = np.flatnonzero(~np.isnan(packed[:, columns]).any(1))
            values = packed[present, columns].reshape(len(present), *example.shape)
            if example.dtype == bool or (values % 1 == 0).all():  # An integer at first need not stay one.
                values = values.astype(example.dtype)
            for i, value in zip(present, values, strict=True):
                infos[i][key] = value
        return infos


class _Method:
    """Calls a goal method on whole batches, as Stable-Baselines3 does, or else one step at a time.

    The batch that it is made with decides: whole batches are passed if that gives the same results.
    """

    def __init__(self, name: str, method: Callable[..., Any], achieved: Nest, goal: Nest, infos: list[Any]):
        self._name, self._method, self.keys_read = name, method, list[Any]()
        watched = [_WatchedInfo(info, self.keys_read) for info in infos]
        results: list[Any] = []
        for call in (self._one_by_one, self._at_once):
            try:
                results.append(call(achieved, goal, watched))
            except Exception as error:
                results.append(error)
        single, whole = results
        self._is_vectorized = isinstance(whole, np.ndarray) and (
            isinstance(single, Exception) or np.allclose(single, whole, rtol=1e-4, atol=1e-6)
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
            raise InputError(f"{self._name} gave a value that is not finite. Return a number for every goal.")
        return result

    def _one_by_one(self, achieved: Nest, goal: Nest, infos: list[Any]) -> np.ndarray:
        def rows(batch: Nest) -> Any:
            batch = nests.map_leaves(np.array, batch)  # The method may write into its arguments.
            return (
                batch if isinstance(batch, np.ndarray) else [nests.index(batch, i) for i in range(len(infos))]
            )

        return np.array(list(map(self._method, rows(achieved), rows(goal), infos)), float).reshape(len(infos))

    def _at_once(self, achieved: Nest, goal: Nest, infos: list[Any]) -> np.ndarray:
        result = self._method(*nests.map_leaves(np.array, (achieved, goal)), np.array(infos, object))
        return np.array(result, float).reshape(len(infos))

    def _failure(self, error: Exception) -> InputError:
        return InputError(
            f"hindsight cannot call {self._name}(achieved_goal, desired_goal, info): {error!r}. It must "
            "return one number, from the two goals and from numbers that are in each step's info."
        )


class _WatchedInfo(dict[Any, Any]):
    """An `info` that appends each key that is looked up to `keys_read`."""

    def __init__(self, info: Mapping[Any, Any], keys_read: list[Any]) -> None:
        super().__init__(info)
        self._keys_read = keys_read

    def __contains__(self, key: Any) -> bool:
        self._keys_read.append(key)
        return super().__contains__(key)

    def __getitem__(self, key: Any) -> Any:
        self._keys_read.append(key)
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _flat(goals: Nest) -> np.ndarray:
    """Return a batch of goals as one matrix, with a row for each."""
    return np.concatenate([leaf.reshape(len(leaf), -1) for leaf in nests.leaves(goals)], 1)


def _scale_of_wrappers(env: Any, one: float, other: float) -> float:
    """Return by how much the reward wrappers around `compute_reward` stretch the gap between two rewards."""
    wrapped = [one, other]
    around = itertools.takewhile(lambda wrapper: not hasattr(wrapper, _REWARD), calls.wrappers(env))
    for wrapper in reversed(list(around)):
        if isinstance(wrapper, gymnasium.RewardWrapper):
            wrapped = [float(wrapper.reward(reward)) for reward in wrapped]
    return (wrapped[0] - wrapped[1]) / (one - other)


def _check_space(space: Any) -> None:
    if not spaces.has_goals(space):
        raise InputError(
            f"hindsight needs one agent that observes a Dict with {ACHIEVED} and {DESIRED}, not {space}."
        )
    if spaces.layout(space[ACHIEVED]) != spaces.layout(space[DESIRED]):
        raise InputError(
            f"hindsight puts {ACHIEVED} in the place of {DESIRED}, but their spaces differ: "
            f"{space[ACHIEVED]} and {space[DESIRED]}. Give both the same space."
        )


def _random_steps(envs: Any, action_space: Any) -> Iterator[Nest]:
    """Act at random among the allowed actions, and yield the outcome of each step."""
    action_space.seed(0)
    random, seen = np.random.default_rng(0), envs.reset_all()[SOLO]
    while True:
        mask = actions.allowed(action_space, seen.obs, seen.action_mask)
        step = envs.step_all({SOLO: actions.at_random(action_space, mask, random)})[SOLO]
        seen = step.observed
        yield outcome(step)


def outcome(step: Any) -> dict[str, Nest]:
    """The observations that a step led to, also at an episode's end, its raw rewards and its infos."""
    reached = nests.map_leaves(np.array, step.observed.obs)
    for ended, last in ((step.truncated, step.final_obs), (step.terminated, step.terminal_obs)):
        for leaf, rows in zip(nests.leaves(reached), nests.leaves(last), strict=False):
            leaf[ended] = rows
    infos = np.array([_numeric(info) for info in step.infos], object)
    return {"reached": reached, "paid": step.reward, "info": infos}


def _numeric(info: Any) -> dict[Any, Any]:
    def is_numeric(value: Any) -> bool:
        is_array = isinstance(value, (np.ndarray, np.generic))
        return value.dtype.kind in "biuf" if is_array else isinstance(value, numbers.Real)

    return {key: copy.copy(value) for key, value in info.items() if is_numeric(value)}
