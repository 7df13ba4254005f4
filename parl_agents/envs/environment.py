"""An environment and its settings: all that an actor needs to make parallel environments of it."""

from __future__ import annotations

import contextlib
import copy
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np

from parl_agents.envs import calls, lookup
from parl_agents.envs.adapters import Adapter, atari, native, parallel, single, tasks, turn_based
from parl_agents.envs.calls import WarnOnce
from parl_agents.envs.spec import EnvironmentSpec, Trained
from parl_agents.envs.vector import MultiAgentVectorEnv
from parl_agents.errors import InputError
from parl_agents.settings.groups import EnvSettings


class Environment(EnvironmentSpec):
    """An environment with its settings, from which any number of instances can be made in any process.

    The constructor opens the environment once, to check it and to fill in the `EnvironmentSpec`.

    Args:
        env: A Gymnasium or PettingZoo id, `module:Id`, a callable or an instance. A list of
            those, or the text `A,B`, stands for several tasks.
        warn: Issues the warnings about the environment, each once.
        critic_only: The keys of a Dict observation that only the critic sees.
        trained: For a stored run, whether it was trained on this environment or on another.
        **settings: The environment's settings, such as `env_kwargs` or `frame_size`.
    """

    name: str
    """Its name in the metrics, if it is one of several tasks."""
    _first_env = 0

    def __init__(
        self,
        env: Any,
        warn: WarnOnce | None = None,
        /,
        critic_only: Sequence[str] = (),
        trained: Trained = None,
        **settings: Any,
    ) -> None:
        self._maker = maker = lookup.find(env)
        parsed = atari.resolve_vectorize(maker, EnvSettings.parse(settings), trained == "here")
        super().__init__(parsed, warn, critic_only, trained)
        if isinstance(maker, lookup.Tasks):
            if tasks.are_games(maker):
                settings["env_kwargs"] = {tasks.FULL_ACTIONS: True} | parsed.env_kwargs
            self.tasks = tasks.open_each(
                maker, lambda one: Environment(one, self.warn, critic_only, trained, **settings)
            )
            tasks.describe(self)
            self._check_limits()
            return
        self.is_instance = isinstance(maker, lookup.Instance)
        size = {"num_envs": 2} if lookup.needs_size(maker, parsed) else {}
        with contextlib.closing(lookup.make(maker, parsed, **size)) as made:
            self._is_reused = calls.was_seen(made)
            self._adapter = _adapter_class(made)(self, maker)
            self._adapter.examine(made)
            self.name = lookup.import_name(env) or _own_name(env, made)
        self._check_limits()

    def _check_limits(self) -> None:
        if self.settings.cost_limits and (self.agents or self.tasks):
            raise InputError(
                "cost_limits is for one agent in one task, and this environment has several "
                f"{'tasks' if self.tasks else 'agents'}. Leave it out, and put the costs into the rewards."
            )

    @property
    def is_stock_atari(self) -> bool:
        """Whether it is an unmodified ALE game, of which any number can be open at once."""
        if self.tasks:
            return all(task.is_stock_atari for task in self.tasks.values())
        return isinstance(self._adapter, atari.AtariAdapter) and atari.is_stock(self._maker, self.settings)

    def make(self, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        """Make a single environment. `kwargs`, such as `render_mode`, are added to `env_kwargs`."""
        if self.tasks:
            raise InputError(
                f"This needs one environment, and there are several tasks: {', '.join(self.tasks)}. "
                "Choose one, with env= or --set env=."
            )
        return self._adapter.make(**kwargs)

    def make_vector(
        self, seeds: Sequence[int], threads: int = 1, step_limit: int | None = None
    ) -> MultiAgentVectorEnv:
        """Make a vector of parallel environments.

        Args:
            seeds: One seed for each parallel environment.
            threads: The number of threads that a simulator in C++ may use.
            step_limit: If given, episodes are truncated after this many steps, and environments can pause.
        """
        if self.most_copies and len(seeds) > self.most_copies:
            raise InputError(f"The environment has num_envs={self.most_copies}, and {len(seeds)} are needed.")
        if self.tasks:
            return tasks.TaskVector(self.tasks, self._first_env, seeds, threads, step_limit)
        return self._adapter.make_vector(seeds, threads, step_limit)

    def starting_at(self, first_env: int) -> Environment:
        """Return a copy for an actor whose parallel environments begin at the run's index `first_env`."""
        share = copy.copy(self)
        share._first_env = first_env  # noqa: SLF001
        return share

    def vector_of(
        self, make: Callable[[], Any], seeds: Sequence[int], step_limit: int | None = None
    ) -> MultiAgentVectorEnv:
        """Make a vector that steps the single environments from `make` one after another."""
        return self._adapter.vector_of(make, seeds, step_limit)

    @contextlib.contextmanager
    def kept_open(self, count: int, seeds: Sequence[int] = ()) -> Iterator[Environment]:
        """Yield this environment such that all its vectors, of size up to `count`, are one that stays open.

        A vector environment may ignore the seed of `reset`, as EnvPool's do. Each new one would then play
        the same episodes. With the `seeds` of the coming episodes, a single environment stays open too, and
        plays them in turn. An Atari game obeys its seed, and is left as it is.
        """
        if self.is_instance or not (self.is_vector or (seeds and "atari" not in self.kinds)):
            yield self
            return
        with contextlib.closing(self._adapter.make_bare(count)) as env:
            settings: dict[str, Any] = self.settings.model_dump() | {"env_kwargs": {}, "wrappers": []}
            yield Environment(
                lookup.Instance(env, seeds), self.warn, self.critic_only, self.trained, **settings
            )

    def check_duplicate(self, user: str) -> None:
        if self.tasks:
            for task in self.tasks.values():
                task.check_duplicate(user)
        elif isinstance(self._maker, lookup.Instance):
            self._maker.duplicate(user)
        elif self._is_reused:
            raise InputError(f"{user} would reset the environment that training uses. {calls.SAME}")


def _own_name(env: Any, made: Any) -> str:
    """Name what cannot be imported: by the function's name, or else by the id or the class that it makes."""
    if (name := getattr(env, "__name__", "")).isidentifier():
        return name
    simulator = calls.innermost(made)
    return getattr(getattr(simulator, "spec", None), "id", None) or type(simulator).__name__


def _adapter_class(env: Any) -> type[Adapter]:
    """Choose the adapter for an environment's kind."""
    if isinstance(env, gymnasium.vector.VectorEnv):  # This comes first, as EnvPool's are Envs too.
        return native.NativeAdapter
    if not isinstance(env, gymnasium.Env):
        return turn_based.TurnBasedAdapter if lookup.is_turn_based(env) else parallel.ParallelAdapter
    if parallel.has_agent_lists(env):
        return parallel.AgentListsAdapter
    return atari.AtariAdapter if lookup.shows_screen(env) else single.GymnasiumAdapter


class Stream(enum.IntEnum):
    """The uses of environments, each of which has seeds of its own."""

    TRAINING = 0
    EVALUATION = 1
    RANDOM_PLAY = 2
    RENEWAL = 3
    VALIDATION = 4


def env_seeds(seed: int | Sequence[int], stream: Stream, count: int) -> list[int]:
    """Return seeds for `count` environments, unrelated to those of any other run's seed or stream."""
    return (np.random.SeedSequence(seed, spawn_key=(stream,)).generate_state(count) >> 1).tolist()
