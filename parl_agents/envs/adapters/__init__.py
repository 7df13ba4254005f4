"""One adapter for each kind of environment, and what they have in common.

| module | adapter | kind of environment |
|---|---|---|
| `single` | `GymnasiumAdapter` | a `gymnasium.Env` |
| `atari` | `AtariAdapter` | an ALE game with raw screens |
| `native` | `NativeAdapter` | a `gymnasium.vector.VectorEnv` |
| `parallel` | `ParallelAdapter`, `AgentListsAdapter` | several agents that act at once |
| `turn_based` | `TurnBasedAdapter` | a PettingZoo AEC game |

`tasks` joins several environments with one agent, of any of these kinds, into one.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import ObservationWrapper, RewardWrapper
from gymnasium.vector import AsyncVectorEnv

from parl_agents.envs import calls, lookup
from parl_agents.envs.observations import Selector
from parl_agents.envs.spec import EnvironmentSpec
from parl_agents.envs.vector import Metrics, MultiAgentVectorEnv
from parl_agents.errors import InputError
from parl_agents.preprocessors.frames import changes_images


class Adapter(abc.ABC):
    """Fills in the `spec` for one kind of environment, and makes single ones and vectors with `maker`."""

    _first_spaces: list[Any]
    """The result of `_spaces_of` for the environment that was examined."""

    def __init__(self, spec: EnvironmentSpec, maker: lookup.Maker) -> None:
        self.spec, self.maker = spec, maker
        self._select = Selector(spec.settings.observation_keys, spec.warn, spec.trained)

    def examine(self, made: Any) -> None:
        """Check an environment that was just made, and fill in the spec."""
        _check_wrappers(made, self.spec.trained == "here")
        self._count_envs(made)
        self.spec.time_limit = calls.time_limit(made)
        self._describe(made, self._adapt(made))

    def make(self, **kwargs: Any) -> Any:
        """Make a single environment with the spec's spaces."""
        env = self._adapt(self.make_bare(1, **kwargs))
        if not kwargs and self._spaces_of(env) != self._first_spaces:
            env.close()
            raise InputError(
                "The parallel environments differ in their spaces, and one policy must serve all. Give "
                "them the same spaces: pad the observations, and mask the actions that some lack."
            )
        return env

    def make_bare(self, count: int, /, **kwargs: Any) -> Any:
        """Make the environment with only the user's wrappers. `count` is for one whose size can be chosen."""
        return lookup.make(self.maker, self.spec.settings, **kwargs)

    def make_vector(self, seeds: Sequence[int], threads: int, step_limit: int | None) -> MultiAgentVectorEnv:
        """Make one parallel environment for each seed, in the fastest way that this kind has."""
        return self.vector_of(self.make, seeds, step_limit)

    @abc.abstractmethod
    def vector_of(
        self, make: Callable[[], Any], seeds: Sequence[int], step_limit: int | None
    ) -> MultiAgentVectorEnv:
        """Make a vector that steps the single environments from `make` one after another."""

    def _count_envs(self, made: Any) -> None:
        self.spec.refuse_vector_settings()
        if self.spec.is_instance:
            self.spec.most_copies = self.spec.own_copies = 1

    def _adapt(self, env: Any) -> Any:
        """Give a bare environment the API of a single one: Gymnasium's, or for a team PettingZoo's."""
        return env

    @abc.abstractmethod
    def _describe(self, made: Any, probe: Any) -> None:
        """Fill in the spaces, masks and kinds. `probe` is the adapted form of `made`."""

    @abc.abstractmethod
    def _spaces_of(self, env: Any) -> list[Any]:
        """Return what all parallel environments must have in common."""

    @property
    def _changes_frames(self) -> bool:
        return changes_images(self.spec.settings) or (self.spec.settings.frame_skip or 1) > 1


class SerialVector(MultiAgentVectorEnv):
    """The base of vectors that hold a single environment for each seed, and step one after another."""

    def __init__(self, spec: EnvironmentSpec, make: Callable[[], Any], seeds: Sequence[int]) -> None:
        self._seeds = seeds
        self._metrics = Metrics(spec.settings.log_info, spec.warn)
        self._envs: list[Any] = []
        with contextlib.ExitStack() as opened:  # After a failure, none stays open.
            for _ in seeds:
                self._envs.append(self._make_next(make))
                opened.callback(self._envs[-1].close)
            if len({id(env.unwrapped) for env in self._envs}) < len(seeds):
                raise InputError(calls.SAME)
            opened.pop_all()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return calls.call(self._envs, name, args, kwargs)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _make_next(self, make: Callable[[], Any]) -> Any:
        try:
            return make()
        except Exception as error:
            if not self._envs or isinstance(error, InputError):
                raise
            raise InputError(
                f"Parallel environment {len(self._envs) + 1} cannot be made: {error!r}. If only one can be "
                "open in a process, set num_envs=1, or set actors to num_envs."
            ) from error

    def _indices(self, active: np.ndarray | None) -> Sequence[int]:
        return range(len(self._envs)) if active is None else np.flatnonzero(active).tolist()


def _check_wrappers(env: Any, as_trained: bool) -> None:
    """Raise if a wrapper keeps running statistics, which no checkpoint holds.

    A stored policy acts alike under any scale of rewards, so `as_trained` allows statistics of those.
    """
    for wrapper in calls.wrappers(env):
        if not getattr(wrapper, "update_running_mean", vars(wrapper).get("training", True)):
            continue
        held = {name: value for name, value in vars(wrapper).items() if name not in ("env", "aec_env")}
        if isinstance(wrapper, (ObservationWrapper, RewardWrapper)):  # It may keep the numbers itself.
            held["rewards" if isinstance(wrapper, RewardWrapper) else "observations"] = wrapper
        for name, value in held.items():
            is_of_rewards = any(word in name for word in ("ret_", "return", "rew"))
            if _is_running(name, value) and not (is_of_rewards and as_trained):
                raise InputError(
                    f"The wrapper {type(wrapper).__name__} keeps running statistics, which no checkpoint "
                    "holds, so evaluation and resume would get different values from training. Remove it "
                    f"and set {'scale_rewards' if is_of_rewards else 'normalize_observations'}=true, or "
                    "give it fixed statistics and update_running_mean=False in a callable that makes it."
                )
    if isinstance(inner := env.unwrapped, AsyncVectorEnv) and any(
        any(inner.call("has_wrapper_attr", name)) for name in ("obs_rms", "return_rms")
    ):
        with contextlib.closing(inner.env_fns[0]()) as one:
            _check_wrappers(one, as_trained)


def _is_running(name: str, value: Any) -> bool:
    """Tell whether `value` is named as in Gymnasium and SB3, or made like their `RunningMeanStd`."""
    if value is not None and name in ("obs_rms", "return_rms", "ret_rms"):
        return True
    values = value.values() if isinstance(value, Mapping) else [value]
    return any({"mean", "count"} <= getattr(one, "__dict__", {}).keys() for one in values)
