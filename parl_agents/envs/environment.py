"""An environment and its settings: all that an actor needs to make copies of it."""

from __future__ import annotations

import contextlib
import enum
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import gymnasium
import numpy as np

from parl_agents import _spaces as spaces
from parl_agents.envs import (
    agent_lists,
    atari,
    copies,
    kinds,
    lookup,
    masks,
    native,
    results,
    selection,
    statistics,
    zoo,
)
from parl_agents.envs.figures import Figures
from parl_agents.envs.gymnasium_vector import FrameWrapper, GymnasiumVector
from parl_agents.envs.instances import Instance
from parl_agents.envs.native_rows import FirstCopy, SomeRows
from parl_agents.envs.native_vector import NativeVector
from parl_agents.envs.parallel_vector import ParallelVector
from parl_agents.envs.spec import EnvironmentSpec
from parl_agents.envs.vector import SOLO, MultiAgentVectorEnv
from parl_agents.envs.views import Views, view_spaces
from parl_agents.envs.warn_once import WarnOnce
from parl_agents.errors import InputError
from parl_agents.preprocessors import frames
from parl_agents.settings.groups import EnvSettings


class Environment(EnvironmentSpec):
    """`env` is a Gymnasium or PettingZoo id, `module:Id`, callable or instance. Keywords are settings.

    `trained` says that it is for a stored run, and whether that was trained on just this environment. Some
    of what a new run is refused for then passes, as far as that run's policy acts as it did.
    """

    def __init__(
        self,
        env: Any,
        warn: WarnOnce | None = None,
        /,
        critic_only: Sequence[str] = (),
        trained: Literal["here", "elsewhere"] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(EnvSettings.parse(settings), warn, critic_only, trained)
        self._maker, self._critic_only, self._trained = lookup.find(env), critic_only, trained
        self._as_trained = trained == "here"
        self.settings = atari.vectorized(self._maker, self.settings, self._as_trained)
        self._select = selection.Selector(self.settings.observation_keys, self.warn, trained)
        self.agents: list[str] = []
        """The names of a PettingZoo environment's agents, by which its spaces are then Dicts."""
        self.kinds: list[str]
        """The names, from general to particular, under which recipes may know this environment."""
        self.is_instance = isinstance(self._maker, Instance)
        size = lookup.size_parameter(self._maker)
        needs_size = size is not None and size.default is size.empty and not self._is_sized_by_kwargs
        with contextlib.closing(self._make_bare(**{"num_envs": 2} if needs_size else {})) as made:
            self.is_turn_based = zoo.is_turn_based(made)
            """Whether `make` gives a PettingZoo AEC environment, which has no parallel form."""
            self.is_vector = isinstance(made, gymnasium.vector.VectorEnv)
            """Whether it is a `gymnasium.vector.VectorEnv`, which steps all its copies at once."""
            statistics.check_wrappers(made, self._as_trained)
            is_single = isinstance(made, gymnasium.Env) and not self.is_vector  # EnvPool's are both.
            self._is_listed = is_single and agent_lists.is_team(made)
            self._is_reused = copies.was_seen(made)
            self._count_copies(made, size is not None, needs_size)
            self.time_limit = copies.time_limit(made)
            """The most steps that an agent can take in an episode, if that is declared."""
            probe = self._as_one(made)
            (self._examine if isinstance(probe, gymnasium.Env) else self._examine_team)(probe)

    @property
    def is_stock_atari(self) -> bool:
        """Whether it is one of ALE's games as they come, of which any number of copies can be open."""
        return self._is_atari and atari.is_stock(self._maker, self.settings)

    def make(self, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        """One copy of the environment. `kwargs`, such as `render_mode`, join `env_kwargs`."""
        env = self._as_one(self._make_sized(1, **kwargs))
        if not kwargs and self._spaces_of(env) != self._first_spaces:
            env.close()
            raise InputError(
                "The copies of the environment differ in their spaces, and one policy must serve all. Give "
                "them the same spaces: pad the observations, and mask the actions that some lack."
            )
        return self._with_frames(env)

    @contextlib.contextmanager
    def kept_open(self, count: int) -> Iterator[Environment]:
        """Give this environment such that all its vectors, of up to `count` copies, are one that stays open.

        A vector environment may ignore the seed of `reset`, as EnvPool's do. Each new one would then play
        the same episodes.
        """
        if self.is_instance or not self.is_vector:
            yield self
            return
        with contextlib.closing(self._make_sized(count)) as env:
            settings: dict[str, Any] = self.settings.model_dump() | {"env_kwargs": {}, "wrappers": []}
            yield Environment(env, self.warn, self._critic_only, self._trained, **settings)

    def check_duplicate(self, user: str) -> None:
        """Refuse an environment of which `user`, such as a setting, cannot have a copy of its own."""
        if isinstance(self._maker, Instance):
            self._maker.duplicate(user)
        elif self._is_reused:
            raise InputError(f"{user} would reset the environment in which training plays. {copies.SAME}")

    def make_vector(
        self, seeds: Sequence[int], threads: int = 1, step_limit: int | None = None
    ) -> MultiAgentVectorEnv:
        """One copy for each seed. With a `step_limit`, episodes are cut there, and copies can pause."""
        if self.most_copies and len(seeds) > self.most_copies:
            raise InputError(f"The environment has num_envs={self.most_copies}, and {len(seeds)} are needed.")
        if self.is_vector:
            whole = self._native(self._make_sized(len(seeds)), seeds[0], step_limit)
            # Copies may differ on purpose, so an evaluation must not always take the first.
            rows = np.sort(np.random.default_rng(seeds).permutation(whole.env.num_envs)[: len(seeds)])
            return whole if len(rows) == whole.env.num_envs else SomeRows(whole, rows)
        if self._is_atari and not step_limit and (game := atari.vector_arguments(self._maker, self.settings)):
            return atari.AtariVector(game, self.settings, self._fire, seeds, threads)
        return self.vector_of(self.make, seeds, step_limit)

    def vector_of(
        self, make: Callable[[], Any], seeds: Sequence[int], step_limit: int | None = None
    ) -> MultiAgentVectorEnv:
        """Of the copies that `make` gives, stepped one after another."""
        if self.agents:
            views = Views(self.observation_space, self.settings)
            return ParallelVector(make, seeds, views, step_limit, self.warn, self.settings.log_info)

        def make_copy() -> gymnasium.Env[Any, Any]:
            return gymnasium.wrappers.TimeLimit(make(), step_limit) if step_limit else make()

        return GymnasiumVector(make_copy, seeds, self.warn, self.asks_masks, self.settings.log_info)

    @property
    def _is_sized_by_kwargs(self) -> bool:
        return "num_envs" in self.settings.env_kwargs

    def _count_copies(self, made: Any, has_parameter: bool, was_told: bool) -> None:
        if self.settings.vectorize and not self.is_vector:
            raise InputError(
                "vectorize is for an id with a vector_entry_point, and this environment has none."
            )
        if self.is_vector:
            native.check_attributes(made)
        elif self.settings.autoreset_mode and not self._trained:
            raise InputError("autoreset_mode is for a vector environment, and this is none.")
        count = int(made.num_envs) if self.is_vector else 1
        self._takes_size = self.is_vector and (
            has_parameter or self._is_sized_by_kwargs or lookup.has_vector(self._maker)
        )
        self.most_copies = count if (self.is_vector or self.is_instance) and not self._takes_size else None
        """How many copies one vector has, if that cannot be chosen."""
        self.own_copies = self.most_copies or (count if count > 1 and not was_told else None)
        """The `num_envs` that the environment comes with, if any."""

    def _examine(self, probe: gymnasium.Env[Any, Any]) -> None:
        if self.settings.central_critic or self.settings.observe_others:
            raise InputError(
                "central_critic and observe_others are for several agents. For one, critic_only keeps "
                "parts of a Dict observation for the critic."
            )
        spaces.check_supported(getattr(probe, "observation_space", None), "observation")
        spaces.check_supported(getattr(probe, "action_space", None), "action")
        self._first_spaces = self._spaces_of(probe)
        whole = probe.env if isinstance(probe, selection.Selected) else probe
        obs, info = results.reset(whole.reset, 0)
        if isinstance(probe, FirstCopy):
            self._select.check_declared(probe.vector.single_observation_space, probe.opening, "obs")
        else:
            self._select.check_declared(whole.observation_space, obs, "obs")
        if isinstance(probe, selection.Selected):
            probe.observation(obs)
        Figures(self.settings.log_info).check(info)
        self.asks_masks = self._can_ask_masks(probe)
        """Whether masks come from the method `action_masks()`."""
        self.masked_agents = [SOLO] * (masks.in_info(info) is not None or self.asks_masks)
        """Those that get an action mask apart from their observation."""
        inner = probe.simulator if isinstance(probe, FirstCopy) else probe.unwrapped
        if self._is_unmasked(SOLO, probe.observation_space, probe.action_space):
            masks.check_none_unread(getattr(inner, "observation_space", None), whole.observation_space)
        self._is_atari = atari.shows_screen(probe)
        self.kinds = kinds.of(probe, probe.observation_space, probe.action_space, self._critic_only)
        self.source_space: Any = probe.observation_space
        """Of the observations before frames are preprocessed."""
        self.settings = self._completed(probe)
        if self.is_vector and self._changes_frames:
            raise InputError("The frame settings are for single copies. Use gymnasium.wrappers.vector here.")
        self._fire = atari.Fire.of(probe, self.settings) if self._is_atari else atari.Fire()
        framed = self._with_frames(probe)
        if isinstance(framed, atari.AtariWrapper):
            self.time_limit = self.time_limit or atari.time_limit(probe, self.settings.frame_skip or 1)
            if not self._as_trained:
                framed.check_repeats()
        elif self.time_limit:
            self.time_limit = math.ceil(self.time_limit / (self.settings.frame_skip or 1))
        self.observation_space: Any = framed.observation_space
        self.action_space: Any = framed.action_space

    def _examine_team(self, probe: Any) -> None:
        self._is_atari = False
        self._completed(probe)
        if self._changes_frames:
            raise InputError(
                "The frame settings are for one agent. For several, use wrappers, such as SuperSuit's."
            )
        if self.is_turn_based and (self.settings.central_critic or self.settings.observe_others):
            raise InputError(
                "central_critic and observe_others are for agents that act at once, and this game is "
                "turn-based. critic_only keeps parts of a Dict observation for the critic."
            )
        observed, acted = zoo.agent_spaces(probe, self._select)
        self._first_spaces = self._spaces_of(probe)
        first, infos = zoo.opened(probe)
        masked = {str(agent): masks.in_info(info) is not None for agent, info in infos.items()}
        if self.is_turn_based:  # Only the player whose turn it is need have one.
            masked = dict.fromkeys(observed, any(masked.values()))
        self.masked_agents = [name for name in observed if masked.get(name, any(masked.values()))]
        for name, agent in zip(observed, probe.possible_agents, strict=True):
            self._select.check_declared(probe.observation_space(agent), first.get(agent), name)
            if self._is_unmasked(name, observed[name], acted[name]):
                zoo.check_no_mask_unread(probe, agent)
        state_space = zoo.state_space(probe, self.warn) if self.settings.central_critic else None
        self.agents, self.source_space = list(observed), gymnasium.spaces.Dict(list(observed.items()))
        self.observation_space = view_spaces(observed, state_space, self.settings, self._critic_only)
        self.action_space = gymnasium.spaces.Dict(list(acted.items()))
        self.kinds = kinds.of(probe, self.source_space, self.action_space, self._critic_only)

    def _can_ask_masks(self, probe: gymnasium.Env[Any, Any]) -> bool:
        if not (probe.has_wrapper_attr(masks.METHOD) and spaces.options(probe.action_space)):
            return False
        try:
            masks.check_method(lambda: masks.Masks(probe.action_space).copy(masks.ask(probe)))
        except InputError:
            if self._as_trained:
                return False
            raise
        return True

    def _is_unmasked(self, name: str, observation_space: Any, action_space: Any) -> bool:
        """Whether an agent is to learn discrete actions for which no mask is read."""
        is_masked = name in self.masked_agents or spaces.MASK_KEY in getattr(observation_space, "spaces", ())
        return spaces.options(action_space) > 0 and not (is_masked or self._as_trained)

    @staticmethod
    def _spaces_of(env: Any) -> list[Any]:
        """What all copies must have in common."""
        if isinstance(env, gymnasium.Env):
            return [spaces.layout(env.observation_space), env.action_space]
        return [
            (one, spaces.layout(env.observation_space(one)), env.action_space(one))
            for one in env.possible_agents
        ]

    def _make_bare(self, **kwargs: Any) -> Any:
        s = self.settings
        return lookup.make(self._maker, s.env_kwargs | kwargs, s.wrappers, s.vectorize)

    def _make_sized(self, count: int, /, **kwargs: Any) -> Any:
        """With `count` copies, if it is a vector environment whose size can be chosen."""
        if not self._takes_size:
            return self._make_bare(**kwargs)
        if (env := self._make_bare(**kwargs | {"num_envs": count})).num_envs != count:
            env.close()
            raise InputError(f"Given num_envs={count}, the vector environment has {env.num_envs} copies.")
        return env

    def _as_one(self, env: Any) -> Any:
        """What was made, as one Gymnasium or PettingZoo environment."""
        if self.is_vector:
            return FirstCopy(self._native(env, None), self._selected(env.single_observation_space))
        if self._is_listed:
            return agent_lists.AgentLists(env)
        if not isinstance(env, gymnasium.Env):
            return env
        space = self._selected(getattr(env, "observation_space", None))
        return selection.Selected(env, space) if isinstance(space, selection.Selection) else env

    def _native(self, env: Any, seed: int | None, step_limit: int | None = None) -> NativeVector:
        space = self._selected(env.single_observation_space)
        spaces.check_supported(space, "observation")
        s = self.settings
        mode = native.autoreset_mode(env, s.autoreset_mode, self._trained)
        return NativeVector(env, space, mode, seed and int(seed), self.warn, s.log_info, step_limit)

    def _selected(self, space: Any) -> Any:
        return self._select([space])[0]

    def _with_frames(self, env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
        if self._is_atari:
            return atari.AtariWrapper(env, self.settings, self._fire)
        return FrameWrapper(env, self.settings) if self._changes_frames else env

    @property
    def _changes_frames(self) -> bool:
        return frames.changes_images(self.settings) or (self.settings.frame_skip or 1) > 1

    def _completed(self, probe: gymnasium.Env[Any, Any]) -> EnvSettings:
        s = self.settings
        if self._is_atari:
            s = atari.completed(s, probe)
            if not self._as_trained:
                atari.check_arguments(s, probe, self.warn)
            return s
        if s.sticky_actions or s.terminal_on_life_loss:
            raise InputError("sticky_actions and terminal_on_life_loss are for Atari games with raw screens.")
        if s.noop_max not in (0, EnvSettings().noop_max) and not self._trained:
            raise InputError(
                "noop_max is for Atari games with raw screens, so it has no effect here. Leave it out."
            )
        return s


class Stream(enum.IntEnum):
    """What environments are for. Each use has seeds of its own."""

    TRAINING = 0
    EVALUATION = 1
    RANDOM_PLAY = 2
    RENEWAL = 3
    VALIDATION = 4


def env_seeds(seed: int | Sequence[int], stream: Stream, count: int) -> list[int]:
    """Seeds for `count` environments, unrelated to those of any other run's seed or other stream."""
    return (np.random.SeedSequence(seed, spawn_key=(stream,)).generate_state(count) >> 1).tolist()
