"""Atari games, in ALE's own vector environment or one at a time through Gymnasium."""

# ALE and Gymnasium have no public way to change a frame skip or a limit.
# ruff: noqa: SLF001

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import ale_py
import gymnasium
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec, load_env_creator

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.envs import calls, lookup
from parl_agents.envs.adapters.single import LIFE_LOST, FrameWrapper, GymnasiumAdapter
from parl_agents.envs.vector import (
    AgentReader,
    EnvStep,
    MultiAgentVectorEnv,
    Observed,
    StepBuilder,
    VectorEnv,
)
from parl_agents.errors import InputError
from parl_agents.settings.groups import EnvSettings

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)

_VECTOR_KWARGS = {
    "game",
    "full_action_space",
    "max_num_frames_per_episode",
    "repeat_action_probability",
    "frameskip",
}
"""The arguments of a game that the vector environment can serve."""
_FRAME_DEFAULTS = {"frame_size": 84, "frame_stack": 4, "frame_skip": 4}
_STOCK_FRAMESKIPS = (1, 4, (2, 5))
"""The frame skips of ALE's own ids. Any other is the user's choice."""
_NO_FRAME_LIMIT = 2**31 - 1
_MISSED_FIRE, _MOST_FIRE_FRAMES, _FRAMES_TO_SHOW = 1e-5, 240, 110


class AtariAdapter(GymnasiumAdapter):
    """The adapter for an ALE game with raw screens. It adds the usual preprocessing."""

    def make_vector(self, seeds: Sequence[int], threads: int, step_limit: int | None) -> MultiAgentVectorEnv:
        if not step_limit and (arguments := _vector_arguments(self.maker, self.spec.settings)):
            return AtariVector(arguments, self.spec.settings, self._fire, seeds, threads)
        return super().make_vector(seeds, threads, step_limit)

    def _own_kinds(self, unwrapped: Any) -> list[str]:
        return ["atari", unwrapped._game]

    def _describe_frames(self, probe: Any) -> None:
        spec, game = self.spec, probe.unwrapped
        frameskip, sticky = game._frameskip, _sticky_actions(game)
        # What is unset is filled in, so that a run's config states what it did.
        defaults = _FRAME_DEFAULTS | {"sticky_actions": sticky}
        if isinstance(frameskip, int) and frameskip > 1:  # 1 leaves the skipping to the preprocessing.
            defaults["frame_skip"] = frameskip
        unset = {key: value for key, value in defaults.items() if getattr(spec.settings, key) is None}
        spec.settings = spec.settings.model_copy(update=unset | {"grayscale": True})
        if spec.trained != "here":
            self._check_arguments(frameskip, sticky)
        self._fire = Fire.of(game, spec.settings)
        framed = self._with_frames(probe)
        spec.observation_space = framed.observation_space
        if not spec.time_limit and (frames := game.ale.getInt("max_num_frames_per_episode")) > 0:
            spec.time_limit = math.ceil(frames / (spec.settings.frame_skip or 1))
        if spec.trained != "here":
            framed.check_repeats()

    def _with_frames(self, env: Any) -> Any:
        return AtariWrapper(env, self.spec.settings, self._fire)

    def _check_arguments(self, frameskip: Any, sticky: float) -> None:
        """Raise if the game's own frame skip or sticky actions contradict the settings."""
        s, warn = self.spec.settings, self.spec.warn
        if ("frameskip" in s.env_kwargs or frameskip not in _STOCK_FRAMESKIPS) and frameskip != s.frame_skip:
            if frameskip != 1:
                raise InputError(
                    f"The game's frameskip={frameskip} cannot be used together with the setting "
                    f"frame_skip={s.frame_skip}. Give one whole number, in either place."
                )
            warn(f"frameskip=1 leaves the skipping to the preprocessing, where frame_skip={s.frame_skip}.")
        if "repeat_action_probability" in s.env_kwargs and sticky != round(s.sticky_actions or 0, 6):
            raise InputError(
                f"The game's repeat_action_probability={sticky} cannot be used together with the setting "
                f"sticky_actions={s.sticky_actions}. Give only one of them."
            )


def is_stock(maker: Any, settings: EnvSettings) -> bool:
    """Tell whether `maker` makes ALE's own class, with none of the user's code in it or around it."""
    return (
        isinstance(maker, EnvSpec)
        and not (maker.additional_wrappers or settings.wrappers)
        and _is_ales(maker)
    )


def _is_ales(maker: object) -> bool:
    entry = maker.entry_point if isinstance(maker, EnvSpec) else None
    return (load_env_creator(entry) if isinstance(entry, str) else entry) is ale_py.AtariEnv


def resolve_vectorize(maker: Any, s: EnvSettings, as_trained: bool) -> EnvSettings:
    """Settle what `vectorize` means for ALE's ids, whose vector environment clips rewards by default.

    A plain game runs in that environment anyway, so it is taken as without the setting. Earlier releases
    learned from the clipped rewards, and their runs, which are `as_trained`, go on so.
    """
    if not (s.vectorize and _is_ales(maker)):
        return s
    of_one_game = {*inspect.signature(ale_py.AtariEnv).parameters, "max_episode_steps"}
    if is_stock(maker, s) and s.env_kwargs.keys() <= of_one_game:
        return s.model_copy(update={"vectorize": False, "clip_rewards": s.clip_rewards or as_trained})
    return s if as_trained else s.model_copy(update={"env_kwargs": {"reward_clipping": False} | s.env_kwargs})


def _vector_arguments(maker: Any, settings: EnvSettings) -> dict[str, Any] | None:
    """Return the arguments for `AtariVector`, or None if it cannot play this game."""
    # It gives no last info: at an episode's end, its info is already of the next.
    if not is_stock(maker, settings) or maker.max_episode_steps or settings.log_info or settings.cost_limits:
        return None
    game = maker.kwargs | settings.env_kwargs
    limit = game.get("max_num_frames_per_episode") or 0
    game["max_num_frames_per_episode"] = limit if limit > 0 else _NO_FRAME_LIMIT  # As AtariEnv reads it.
    return game if game.keys() <= _VECTOR_KWARGS else None


class Fire(NamedTuple):
    """The action that presses FIRE as a game opens, and the number of frames for which it is held."""

    action: int = 0
    frames: int = 0

    @staticmethod
    def of(game: Any, settings: EnvSettings) -> Fire:
        """Find out by playing a game that was just reset.

        A sticky frame drops a press. So where FIRE changes the game, it is held until it has almost
        surely been taken.
        """
        sticky = settings.sticky_actions
        if not settings.fire_on_reset or "FIRE" not in game.get_action_meanings():
            return Fire()
        action = game.get_action_meanings().index("FIRE")
        if not sticky or sticky == 1:
            return Fire(action, 1)
        frames = min(math.ceil(math.log(_MISSED_FIRE, sticky)), _MOST_FIRE_FRAMES)
        start, screens = game.ale.cloneState(include_rng=True), []
        for held in (ale_py.Action.NOOP, ale_py.Action.FIRE):
            game.ale.restoreState(start)
            for pressed in [held] * frames + [ale_py.Action.NOOP] * _FRAMES_TO_SHOW:
                game.ale.act(pressed)
            screens.append(game.ale.getScreenGrayscale())
        return Fire(action, 1 if np.array_equal(*screens) else frames)


class AtariVector(VectorEnv):
    """Plays in ALE's vector environment, which emulates and preprocesses in C++ on `threads` threads."""

    def __init__(
        self, game: dict[str, Any], settings: EnvSettings, fire: Fire, seeds: Sequence[int], threads: int
    ) -> None:
        s = settings
        assert s.frame_size and s.frame_stack and s.frame_skip
        game = game | {"frameskip": s.frame_skip, "repeat_action_probability": s.sticky_actions}
        with lookup.own_metadata():
            self._env = AtariVectorEnv(
                **game,
                num_envs=len(seeds),
                num_threads=min(threads, len(seeds)),
                autoreset_mode="SameStep",
                img_height=s.frame_size,
                img_width=s.frame_size,
                stack_num=s.frame_stack,
                maxpool=s.frame_skip > 1,
                noop_max=s.noop_max,
                use_fire_reset=s.fire_on_reset,
                reward_clipping=False,
                episodic_life=False,  # It would restart the whole game at each lost life.
            )
        self._reader = AgentReader(self._env.single_observation_space, self._env.single_action_space)
        self._seeds, self._lives_end_episodes = seeds, s.terminal_on_life_loss
        # ALE presses FIRE for one frame, and cannot step one game alone. So the first steps hold it.
        self._fire_action, self._fire_steps = fire.action, math.ceil(max(0, fire.frames - 1) / s.frame_skip)

    def reset(self) -> Observed:
        obs, info = self._env.reset(seed=np.array(self._seeds))
        self._lives = info["lives"]
        self._steps = np.zeros(len(obs), np.int64)
        return Observed(obs)

    def step(self, actions: np.ndarray, active: np.ndarray | None = None) -> EnvStep:
        actions = np.where(self._steps < self._fire_steps, self._fire_action, actions)
        obs, reward, terminated, truncated, info = self._env.step(actions)
        over = terminated | truncated
        self._steps = np.where(over, 0, self._steps + 1)
        if self._lives_end_episodes:
            terminated = terminated | (~over & (info["lives"] < self._lives))
            self._lives = info["lives"]
        step = StepBuilder(self._reader, len(obs))
        step.reward[:], step.terminated[:] = reward, terminated
        if (truncated := truncated & ~terminated).any():
            step.truncate_all(truncated, Observed(info["final_obs"]))
        return step.build(Observed(obs), {i: {} for i in np.flatnonzero(over).tolist()})

    def close(self) -> None:
        vars(self).pop("_env", None)  # ALE ends its threads only when the object goes.


class AtariWrapper(FrameWrapper):
    """Gives one game the frames of `AtariVector`, for what that cannot do, such as rendering."""

    def __init__(self, env: gymnasium.Env[Any, Any], settings: EnvSettings, fire: Fire) -> None:
        super().__init__(env, settings, pool=True)
        self._game = cast(Any, env.unwrapped)
        self._game._frameskip = 1  # Whatever the id says, only this wrapper skips frames.
        if settings.sticky_actions != _sticky_actions(env):
            self._game.ale.setFloat("repeat_action_probability", settings.sticky_actions)
            self._game.load_game()
        self._game.ale = _OpeningEmulator(self._game, settings.noop_max, fire.frames)
        self._lives_end_episodes = settings.terminal_on_life_loss
        # A time limit inside would now count frames, so this wrapper counts steps in its place.
        self._limit = math.inf
        for inner in calls.wrappers(env):
            if isinstance(inner, gymnasium.wrappers.TimeLimit):
                self._limit = min(self._limit, inner._max_episode_steps)
                inner._max_episode_steps = 2**62

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset(seed=seed, options=options)
        self._lives, self._steps = self._game.ale.lives(), 0
        return obs, info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = super().step(action)
        lives = self._game.ale.lives()
        if self._lives_end_episodes and lives < self._lives:
            info = {**info, LIFE_LOST: True}
        self._lives, self._steps = lives, self._steps + 1
        return obs, reward, terminated, truncated or self._steps >= self._limit, info

    def check_repeats(self) -> None:
        """Take one step, and raise if something inside skips frames as well."""
        self.reset()
        before = self._game.ale.getFrameNumber()
        self.step(nests.index(spaces.blank(self.action_space, 1), 0))
        if (frames := self._game.ale.getFrameNumber() - before) > self._skip > 1:
            names = ", ".join(type(wrapper).__name__ for wrapper in calls.wrappers(self.env))
            raise InputError(
                f"A step would be {frames} frames, since frame_skip={self._skip} repeats each action and "
                f"so does the environment or one of its wrappers ({names}). "
                "Remove that, or set frame_skip=1."
            )


class _OpeningEmulator:
    """A game's emulator, whose reset also plays the opening frames.

    So the user's subclass and wrappers see, and may change, the screen that follows them.
    """

    def __init__(self, game: Any, noop_max: int, fire_frames: int) -> None:
        self._game, self._ale, self._noop_max, self._fire_frames = game, game.ale, noop_max, fire_frames

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ale, name)

    def reset_game(self) -> None:
        self._ale.reset_game()
        opening = [ale_py.Action.NOOP] * int(self._game.np_random.integers(max(1, self._noop_max)))
        opening[: self._fire_frames] = [ale_py.Action.FIRE] * self._fire_frames
        for action in opening:
            self._ale.act(action)
            if self._ale.game_over():
                self._ale.reset_game()


def _sticky_actions(env: Any) -> float:
    """Return the chance of a repeated action with which a game was made."""
    return round(env.unwrapped.ale.getFloat("repeat_action_probability"), 6)
