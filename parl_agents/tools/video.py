"""`parl-agents video`: a trained agent at play, as MP4 or GIF."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import warnings
from collections.abc import Callable, Generator, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from parl_agents import _text
from parl_agents._runtime import seed_everything
from parl_agents.actors.runner import EnvRunner
from parl_agents.actors.self_play import GameRunner
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.errors import InputError
from parl_agents.settings.tools import VideoSettings
from parl_agents.storage.stored_run import StoredRun
from parl_agents.tools import extras, output, rendering
from parl_agents.tools.eval import match_of
from parl_agents.training.evaluation import Match

_MOST_FPS = {".mp4": 60, ".gif": 25}
_ATARI_FPS = 60

Shot = Callable[[], np.ndarray]


def video(dir: str, out: str, stochastic: bool, episodes: Any, seed: Any, seconds: Any, **given: Any) -> None:
    s = VideoSettings.parse({"episodes": episodes, "seed": seed, "seconds": seconds})
    path, name = (
        output.checked_path(out, *_MOST_FPS),
        (run := StoredRun(dir)).config(trust=given.get("trust", False)).env,
    )
    run.checkpoint(given["best"])
    extras.require("video")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    with match_of(dir, **given) as match:
        environment = match.environment
        env, as_rgb = _rendering_env(environment, name), rendering.FrameConverter(environment.warn)
        native = _ATARI_FPS if "atari" in environment.kinds else env.metadata.get("render_fps") or 30
        fps = native / (environment.settings.frame_skip or 1)
        stride = math.ceil(fps / _MOST_FPS[path.suffix.lower()])
        seed_everything(s.seed)
        scores: list[float] = []
        play = _moves if environment.is_turn_based else _steps
        with contextlib.closing(
            play(match, env, lambda: as_rgb(_frame(env, name)), s, match.is_greedy(stochastic), scores)
        ) as shots:
            frames = (shot() for shot in itertools.islice(shots, 0, math.ceil(s.seconds * fps), stride))
            with output.replacing(path) as partial:
                (_write_gif if partial.suffix == ".gif" else _write_mp4)(frames, fps / stride, partial)
    print(f"Returns: {', '.join(map(_text.score, scores)) or 'no episode ended in time'}")
    print(f"Wrote {path}")


def _steps(
    match: Match, env: Any, shoot: Shot, s: VideoSettings, greedy: bool, scores: list[float]
) -> Generator[Shot, None, None]:
    """Before each step, what gives its frame. The returns go into `scores`."""
    envs = match.environment.vector_of(lambda: env, env_seeds(s.seed, Stream.EVALUATION, 1))
    with contextlib.closing(EnvRunner(match.agent, envs, 1, greedy=greedy)) as runner:
        while len(scores) < s.episodes:
            yield shoot
            scores += [episode.score for episode in runner.step()[2].values()]


def _moves(
    match: Match, env: Any, shoot: Shot, s: VideoSettings, greedy: bool, scores: list[float]
) -> Generator[Shot, None, None]:
    """The same of a turn-based game: its opening, and the position after each player's move."""
    from pettingzoo.utils import BaseWrapper

    games: list[list[np.ndarray]] = []

    class Filmed(BaseWrapper):
        def reset(self, *args: Any, **kwargs: Any) -> None:
            super().reset(*args, **kwargs)
            games.append([shoot()])

        def step(self, action: Any) -> None:
            super().step(action)
            if action is not None:
                games[-1].append(shoot())

    seeds = env_seeds(s.seed, Stream.EVALUATION, 1)
    runner = GameRunner(
        match.agent, match.environment, lambda: Filmed(env), seeds, None, match.opponents, greedy=greedy
    )
    with contextlib.closing(runner):
        while (game := len(scores)) < s.episodes:
            scores += [episode.score for episode in runner.step()[2].values()]
            yield from (frame.view for frame in games[game])
            games[game].clear()


def _rendering_env(environment: Environment, name: str) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*render_mode")
            env = environment.make(render_mode="rgb_array")
    except InputError as error:
        if "render_mode" not in str(error):
            raise
        raise InputError(f"{name} cannot render: it does not take render_mode='rgb_array'.") from None
    if any(base.__name__ == "MujocoEnv" for base in type(env.unwrapped).__mro__):
        rendering.prepare_mujoco()
    return env


def _frame(env: Any, name: str) -> np.ndarray:
    frame = None
    with contextlib.suppress(NotImplementedError):
        frame = env.render()
    image = np.asarray(frame)
    if image.ndim not in (2, 3) or image.dtype.kind not in "biuf":
        raise InputError(f"{name} cannot render: with render_mode='rgb_array', it gives no image.")
    return image


def _write_mp4(frames: Iterator[np.ndarray], fps: float, path: Path) -> None:
    import av

    first = next(frames)
    with av.open(str(path), "w") as container:
        stream: Any = container.add_stream("h264", Fraction(fps).limit_denominator(100))
        stream.height, stream.width = (side + side % 2 for side in first.shape[:2])  # H.264 needs even sides.
        for frame in itertools.chain([first], frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def _write_gif(frames: Iterator[np.ndarray], fps: float, path: Path) -> None:
    from PIL import Image

    images = map(Image.fromarray, frames)
    next(images).save(path, save_all=True, append_images=images, duration=round(100 / fps) * 10, loop=0)
