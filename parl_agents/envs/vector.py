"""The one interface through which actors step environments, and the builder of its steps.

An adapter passes what each environment gives to an `AgentReader`, which copies and checks it, and tells a
`StepBuilder` where episodes end.
"""

from __future__ import annotations

import abc
import functools
import math
import reprlib
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.envs.calls import WarnOnce
from parl_agents.envs.observations import Observations, check_rewards
from parl_agents.errors import InputError
from parl_agents.preprocessors.actions import allowed, flat_mask

SOLO = ""
"""The name of the agent of a Gymnasium environment."""
SUCCESS = "is_success"
"""The key in `info` from which the success rate comes."""
MASK_METHOD = "action_masks"
"""The method that gives an action mask, as sb3-contrib's MaskablePPO names it."""
MASK_KEYS = (spaces.MASK_KEY, MASK_METHOD)
"""Either key names a mask in `info`."""
MASK_MISSING = (
    "An action mask is missing at some steps, so it is not known what is allowed there. The first reset must "
    "give one, and so must every step that does not end an episode, even if it allows everything."
)

Row = tuple[Nest, np.ndarray | None]
"""What an agent sees in one environment: a copy of the observation, and any action mask beside it."""


class Observed(NamedTuple):
    """What one agent sees in B parallel environments."""

    obs: Nest
    action_mask: np.ndarray | None = None
    """The masks [B, values], if the environments give them apart from `obs`."""
    present: np.ndarray | None = None
    """Where the agent is there to act, [B]. None means that it always is."""


class EnvStep(NamedTuple):
    """One agent's step in B parallel environments. Those whose episode ended have already been reset."""

    observed: Observed
    reward: np.ndarray
    """The rewards, neither clipped nor scaled."""
    terminated: np.ndarray
    truncated: np.ndarray
    """It is never set together with `terminated`, which wins."""
    over: np.ndarray
    """Where the episode is over for the score as well. A lost life terminates without that."""
    final_obs: Nest = None
    """The true last observations of the truncated environments, if there are any."""
    final_mask: np.ndarray | None = None
    info: dict[int, dict[str, float]] | None = None
    """Maps each environment that is `over` to the `Metrics` of its last info. All agents get the same."""
    terminal_obs: Nest = None
    """With goals, these are the true last observations of the terminated environments, if there are any."""
    infos: Sequence[Mapping[str, Any]] = ()
    """With goals, this is each environment's `info` of this step, not of the reset after it."""
    cost: np.ndarray | None = None
    """With `cost_limits`, the cost for each of its keys, as [B, keys]."""


class MultiAgentVectorEnv(abc.ABC):
    """B parallel environments that reset in the step in which they end. Results are dicts by agent."""

    cost_keys: Sequence[str] = ()
    """The keys of `cost_limits`, in the order of a step's `cost`."""
    task_names: Sequence[str] = ()
    task: Any = None
    """With several tasks, each environment's index into `task_names`, [B]."""

    @abc.abstractmethod
    def reset_all(self) -> dict[str, Observed]:
        """Seed the environments and open their first episodes."""

    @abc.abstractmethod
    def step_all(self, actions: Mapping[str, Nest], active: np.ndarray | None = None) -> dict[str, EnvStep]:
        """Take batches of actions. Environments that are not `active` stand still, if they can."""

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each environment or of its wrappers. No snapshot holds what that changes."""
        raise InputError(f"The environment has no method {name!r} that can be called. Add it in a wrapper.")

    def snapshot(self) -> Any:
        """Return what `replay` needs, or None. Functions in it stand for what they return."""
        return None

    def replay(self, snapshot: Any) -> dict[str, Observed] | None:
        """Repeat the steps that led to a snapshot, and return what is seen there, or None on failure."""
        return None

    @abc.abstractmethod
    def close(self) -> None:
        """Close the environments."""


class VectorEnv(MultiAgentVectorEnv):
    """Parallel environments with one agent, whose name is `SOLO`."""

    @abc.abstractmethod
    def reset(self) -> Observed:
        """Seed the environments and open their first episodes."""

    @abc.abstractmethod
    def step(self, actions: Nest, active: np.ndarray | None = None) -> EnvStep:
        """Take a batch of actions, as `step_all` does."""

    def reset_all(self) -> dict[str, Observed]:
        return {SOLO: self.reset()}

    def step_all(self, actions: Mapping[str, Nest], active: np.ndarray | None = None) -> dict[str, EnvStep]:
        return {SOLO: self.step(actions[SOLO], active)}


class AgentReader:
    """Copies, batches and checks one agent's observations and action masks."""

    def __init__(self, observation_space: Any, action_space: Any, name: str = SOLO) -> None:
        self._space = observation_space
        self.observations = Observations(observation_space, name or "obs")
        self.info_masks, self.method_masks = Masks(action_space, name), Masks(action_space, name)
        self.has_masks = False
        """Whether batches have masks. It is set once, as a model's inputs keep one form throughout."""

    @functools.cached_property
    def blank(self) -> Row:
        """What the agent sees where it is absent."""
        return nests.index(spaces.blank(self._space, 1), 0), None

    def read(self, obs: Nest, info: Mapping[str, Any], is_final: bool = False, ask: Any = None) -> Row:
        """Copy what one environment gave.

        Args:
            is_final: Whether the episode ends here, so that no mask is needed.
            ask: The environment, if its `action_masks()` is to be obeyed beside any mask in `info`.
        """
        obs, mask = self.observations.copy(obs), self.info_masks.copy(mask_in(info), is_final)
        if ask is not None:
            mask = both_masks(mask, self.method_masks.copy(ask_mask(ask), is_final))
        return obs, mask

    def batch(self, rows: Sequence[Row]) -> tuple[Nest, np.ndarray | None]:
        """Stack the observations and the masks."""
        obs, masks = zip(*rows, strict=True)
        return self.observations.batch(obs), self.info_masks.batch(masks, self.has_masks)

    def observed(self, rows: Sequence[Row], present: np.ndarray | None = None) -> Observed:
        """Stack rows on which the agent is to act, so that their masks must allow an action."""
        obs, mask = self.batch(rows)
        self.info_masks.check(obs, mask, present)
        return Observed(obs, mask, present)


class StepBuilder:
    """Collects one agent's step in `count` parallel environments, and builds its `EnvStep`.

    The caller writes `reward` and any `cost`, and reports the ends of episodes in the order of the
    environments. It may also write `terminated` itself, unless `has_goals` asks for terminal observations
    and `infos`.
    """

    def __init__(self, reader: AgentReader, count: int, has_goals: bool = False) -> None:
        self._reader, self._has_goals = reader, has_goals
        self.reward = np.zeros(count)
        self.cost: np.ndarray | None = None
        self.terminated, self.truncated = np.zeros(count, bool), np.zeros(count, bool)
        self.infos: list[Mapping[str, Any]] = [{}] * count if has_goals else []
        self._terminal_obs: list[Nest] = []
        self._final_rows: list[Row] = []
        self._final: Row = None, None

    def terminate(self, i: int, obs: Nest) -> None:
        """Report that the agent terminated in environment `i`, with `obs` as the environment gave it."""
        self.terminated[i] = True
        if self._has_goals:
            self._terminal_obs.append(self._reader.observations.copy(obs))

    def truncate(self, i: int, last: Row) -> None:
        """Report that the agent was truncated in environment `i`, where it saw `last`."""
        self.truncated[i] = True
        self._final_rows.append(last)

    def truncate_all(self, truncated: np.ndarray, last: Observed) -> None:
        """Report all truncations at once. `last` has a row for each environment, truncated or not."""
        self.truncated = truncated
        self._final = nests.index(last[:2], truncated)

    def build(self, observed: Observed, metrics: dict[int, dict[str, float]]) -> EnvStep:
        """Build the step. `metrics` has an entry for each environment whose episode is over."""
        check_rewards(self.reward)
        over = np.zeros(len(self.reward), bool)
        for i in metrics:
            over[i] = True
        final = self._reader.batch(self._final_rows) if self._final_rows else self._final
        terminal = self._reader.observations.batch(self._terminal_obs) if self._terminal_obs else None
        flags = self.terminated, self.truncated, over
        return EnvStep(observed, self.reward, *flags, *final, metrics, terminal, self.infos or (), self.cost)


class Masks:
    """Reads and checks one agent's action masks from one source. `name` is that of an agent in a team."""

    def __init__(self, action_space: Any, name: str = "") -> None:
        self._space = action_space
        self._title = f"The action mask of {name}" if name else "The action mask"
        sizes = [size for part in nests.leaves(spaces.as_nest(action_space)) for size in spaces.choices(part)]
        self._starts, self._width = np.cumsum([0, *sizes])[:-1], sum(sizes)
        self._was_missing = False
        self.given = False
        """Whether this source has given a mask."""

    def copy(self, mask: Any, is_final: bool = False) -> np.ndarray | None:
        """Copy a mask as flat booleans. No action follows a final observation, so it needs no mask."""
        self.given |= mask is not None
        self._was_missing |= mask is None and not is_final
        if self.given and self._was_missing:
            raise InputError(MASK_MISSING)
        if mask is None:
            return None
        if isinstance(mask, list):
            mask = np.array(mask) if mask and np.isscalar(mask[0]) else tuple(mask)
        if isinstance(mask, np.ndarray) and mask.shape == (self._width,):
            return spaces.mask_flags(mask)
        self._check_keys(self._space, mask)
        return flat_mask(self._space, mask)

    def copy_batch(self, masks: np.ndarray) -> np.ndarray:
        """Copy the masks of all environments at once."""
        self.given = True
        return flat_mask(self._space, masks, masks.shape[:1])

    def batch(self, rows: Sequence[np.ndarray | None], expected: bool) -> np.ndarray | None:
        """Stack results of `copy` if masks are `expected`. A row that is None allows everything."""
        if expected:
            return np.array([np.ones(self._width, bool) if mask is None else mask for mask in rows])
        if self.given:
            raise InputError(MASK_MISSING)
        return None

    def check(self, obs: Nest, mask: np.ndarray | None, present: np.ndarray | None = None) -> None:
        """Raise if the masks of a batch, in `obs` or beside it, leave a discrete action no value."""
        if self._width and isinstance(obs, dict) and spaces.MASK_KEY in obs:
            self._check_keys(self._space, obs[spaces.MASK_KEY])
            mask = allowed(self._space, obs, mask)
        if mask is None:
            return
        if not np.logical_or.reduceat(mask if present is None else mask[present], self._starts, 1).all():
            raise InputError(
                f"{self._title} is all zeros for a discrete action within an episode, so whatever is chosen "
                "is forbidden. Give 1 for each allowed value and always allow one, such as a no-op, or end "
                "the episode."
            )

    def _check_keys(self, space: Any, mask: Any) -> None:
        if isinstance(mask, Mapping) and isinstance(space, gymnasium.spaces.Dict):
            for key, part in mask.items():
                if key not in space.spaces:
                    raise InputError(
                        f"{self._title} has the key {key!r}, which the action space lacks. Give it the keys "
                        f"of the actions, {list(space.spaces)}, or make it one flat array."
                    )
                self._check_keys(space[key], part)


class EnvMasks:
    """Reads the masks of Gymnasium environments: from `info`, and if it `asks`, from `action_masks()` too."""

    def __init__(self, action_space: Any, asks: bool) -> None:
        self.from_info, self._from_method = Masks(action_space), Masks(action_space) if asks else None

    def read(self, env: gymnasium.Env[Any, Any], info: Any, is_final: bool = False) -> np.ndarray | None:
        """Return what all sources allow after a `reset` or a `step`."""
        mask = self.from_info.copy(mask_in(info), is_final)
        if self._from_method is None:
            return mask
        return both_masks(mask, self._from_method.copy(ask_mask(env), is_final))


def mask_in(info: Any) -> Any:
    """Return the action mask in an `info`, or None."""
    if not (isinstance(info, (dict, Mapping)) and info):
        return None
    return info.get(MASK_METHOD) if (mask := info.get(spaces.MASK_KEY)) is None else mask


def ask_mask(env: gymnasium.Env[Any, Any]) -> Any:
    """Return the mask from the method of `env`, or of the outermost of its wrappers that has one."""
    found = env.get_wrapper_attr(MASK_METHOD)
    return found() if callable(found) else found


def both_masks(one: np.ndarray | None, other: np.ndarray | None) -> np.ndarray | None:
    """Return what two masks both allow. Either may be None."""
    if one is None or other is None:
        return other if one is None else one
    return one & other


def check_mask_method(read: Callable[[], Any]) -> None:
    """Raise if `action_masks()` fails, or its mask does not fit, when `read` reads one."""
    try:
        read()
    except Exception as error:
        raise InputError(
            f"The environment's {MASK_METHOD}() cannot be used: {error!r}. Called without arguments, it must "
            "give 1 or 0 for each value of each discrete action. If it is no such mask, rename it."
        ) from error


def check_no_mask_unread(*observation_spaces: Any) -> None:
    """Raise if the spaces of an agent for which no mask is read have what looks like one."""
    for space in observation_spaces:
        for path in nests.named_leaves(spaces.as_nest(space), "obs"):
            if set(MASK_KEYS) & set(path.split("/")):
                raise InputError(
                    f"{path} is not used as an action mask, so forbidden actions would be taken. Give the "
                    "mask as action_mask, in info or at the top of a Dict observation as it leaves the "
                    "wrappers. A Dict needs no flattening. If it is no mask, rename it."
                )


class Metrics:
    """Reads the numbers that a run logs from an episode's last `info`.

    These are `is_success` and the `keys` of the setting `log_info`, where `a/b` is a key of a nested dict.
    """

    def __init__(self, keys: Sequence[str] = (), warn: WarnOnce | None = None) -> None:
        self._asked, self._warn = keys, warn or WarnOnce()
        self._keys, self._missed = list(dict.fromkeys([*keys, SUCCESS])), set[str]()

    def __call__(self, *infos: Mapping[Any, Any]) -> dict[str, float]:
        """Read one last info, or one for each agent. A metric is the mean over those that have it."""
        metrics = {}
        for key in self._keys:
            if values := [value for info in infos if (value := self._number(info, key)) is not None]:
                metrics[key] = statistics.fmean(values)
            elif key in self._asked and key not in self._missed:
                self._missed.add(key)
                there = {path[1:] for info in infos for path in nests.named_leaves(info, "")}
                self._warn(
                    f"log_info names {key!r}, for which an episode's last info has no finite value, so such "
                    f"episodes are left out of it. That info has: {', '.join(sorted(there)) or 'nothing'}."
                )
        return metrics

    def check(self, info: Mapping[Any, Any]) -> None:
        """Raise if a value is no number, before any episode has ended."""
        for key in self._asked:
            self._number(info, key)

    def _number(self, info: Mapping[Any, Any], key: str) -> float | None:
        if (value := find(info, key)) is None:
            return None
        try:
            number = np.asarray(value).item()
        except (TypeError, ValueError):
            number = None
        if not isinstance(number, (str, bytes)) and hasattr(number, "__float__"):
            return float(number) if math.isfinite(number) else None
        if key not in self._asked:
            self._warn(f"The environment's info[{key!r}] is not one number, so it gives no success rate.")
            return None
        inner = next(iter(value), None) if isinstance(value, Mapping) else None
        raise InputError(
            f"log_info names {key!r}, which is not one number in the environment's info: "
            f"{reprlib.repr(value)}.{'' if inner is None else f' Name a part of it, such as {key}/{inner}.'}"
        )


def find(info: Any, key: str) -> Any:
    """Return the value of a key of `info`, or None. `a/b` is a key of a nested dict."""
    if key in info:
        return info[key]
    outer, _, rest = key.partition("/")
    return find(info[outer], rest) if rest and isinstance(info.get(outer), Mapping) else None
