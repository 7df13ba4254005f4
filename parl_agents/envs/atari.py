"""Atari: through ALE's own vector environment, and one game at a time through Gymnasium."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import ale_py
import gymnasium
import numpy as np
from ale_py.vector_env import AtariVectorEnv

from parl_agents.envs.gymnasium_vector import LIFE_LOST
from parl_agents.envs.pixels import FrameWrapper
from parl_agents.envs.vector import EnvStep, Observed, VectorEnv
from parl_agents.settings.groups import EnvSettings

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)

VECTOR_KWARGS = {
    "game",
    "full_action_space",
    "max_num_frames_per_episode",
    "repeat_action_probability",
    "frameskip",
}
"""The arguments of a game that the vector environment can serve."""
FRAME_DEFAULTS = {"frame_size": 84, "frame_stack": 4, "frame_skip": 4, "grayscale": True}


def shows_screen(env: gymnasium.Env[Any, Any]) -> bool:
    """Whether `env` is an ALE game whose observations are still its raw screens."""
    game = env.unwrapped
    return (
        isinstance(game, ale_py.AtariEnv)
        and env.observation_space == game.observation_space
        and len(game.observation_space.shape or ()) > 1
    )


class AtariVector(VectorEnv):
    """Emulation and preprocessing both run in C++, on `threads` threads."""

    def __init__(
        self, game: dict[str, Any], settings: EnvSettings, seeds: Sequence[int], threads: int
    ) -> None:
        s = settings
        assert s.frame_size and s.frame_stack and s.frame_skip
        game = game | {"frameskip": s.frame_skip, "repeat_action_probability": s.sticky_actions}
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
        self._seeds, self._lives_end_episodes = seeds, s.terminal_on_life_loss

    def reset(self) -> Observed:
        obs, info = self._env.reset(seed=np.array(self._seeds))
        self._lives = info["lives"]
        return Observed(obs)

    def step(self, actions: np.ndarray, active: np.ndarray | None = None) -> EnvStep:
        obs, reward, terminated, truncated, info = self._env.step(actions)
        over = terminated | truncated
        if self._lives_end_episodes:
            terminated = terminated | (~over & (info["lives"] < self._lives))
            self._lives = info["lives"]
        truncated = truncated & ~terminated
        # The other rows of `final_obs` hold whatever was in that memory.
        final_obs = info["final_obs"][truncated] if truncated.any() else None
        return EnvStep(Observed(obs), reward.astype(np.float64), terminated, truncated, over, final_obs)

    def close(self) -> None:
        vars(self).pop("_env", None)  # ALE ends its threads only when the object goes.


class AtariWrapper(FrameWrapper):
    """One game with the frames of `AtariVector`, for what that cannot do, such as rendering."""

    def __init__(self, env: gymnasium.Env[Any, Any], settings: EnvSettings) -> None:
        super().__init__(env, settings, pool=True)
        self._game = cast(Any, env.unwrapped)
        self._game._frameskip = 1  # Whatever the id says, only this wrapper skips frames.
        if settings.sticky_actions != sticky_actions(env):
            self._game.ale.setFloat("repeat_action_probability", settings.sticky_actions)
            self._game.load_game()
        self._settings = settings

    def _open(self, **arguments: Any) -> tuple[np.ndarray, dict[str, Any]]:
        screen, info = self.env.reset(**arguments)
        ale, opening = (
            self._game.ale,
            [ale_py.Action.NOOP] * int(self.np_random.integers(max(1, self._settings.noop_max))),
        )
        if self._settings.fire_on_reset and "FIRE" in self._game.get_action_meanings():
            opening[:1] = [ale_py.Action.FIRE]
        for action in opening:
            ale.act(action)
            if ale.game_over():
                ale.reset_game()
        self._lives = ale.lives()
        return ale.getScreenRGB() if screen.ndim == 3 else ale.getScreenGrayscale(), info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = super().step(action)
        if self._settings.terminal_on_life_loss and info["lives"] < self._lives:
            info[LIFE_LOST] = True
        self._lives = info["lives"]
        return obs, reward, terminated, truncated, info


def sticky_actions(env: Any) -> float:
    """The chance of a repeated action with which a game was made."""
    return round(env.unwrapped.ale.getFloat("repeat_action_probability"), 6)
