"""`parl-agents video`: a trained agent at play, as MP4 or GIF."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Generator, Iterator
from fractions import Fraction
from typing import Any, BinaryIO

import numpy as np

from parl_agents._runtime import seed_everything
from parl_agents.envs.calls import WarnOnce
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.errors import InputError
from parl_agents.settings.tools import VideoSettings
from parl_agents.storage.stored_run import StoredRun
from parl_agents.tools import checked_path, open_output, require
from parl_agents.tools.eval import evaluator_from_flags
from parl_agents.training.evaluation import Evaluator, format_return, play

_MOST_FPS = {".mp4": 60, ".gif": 25}
_ATARI_FPS = 60
_MOST_CHANNELS = 4
_PROBE = """
import mujoco
with mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 8, 8) as renderer:
    renderer.render()
"""

_Shot = Callable[[], np.ndarray]
"""A function that returns a frame. Frames that a video skips are then never rendered."""


def video(dir: str, out: str, stochastic: bool, episodes: Any, seed: Any, seconds: Any, **flags: Any) -> None:
    """Record a video of the run in `dir`. The arguments are the flags of `parl-agents video`."""
    s = VideoSettings.parse({"episodes": episodes, "seed": seed, "seconds": seconds})
    path, run = checked_path(out, *_MOST_FPS), StoredRun(dir)
    name, ending = run.config(trust=flags.get("trust", False)).env, path.suffix.lower()
    run.checkpoint(flags["best"])  # Without one, fail before anything is loaded.
    require("video")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    with evaluator_from_flags(dir, **flags) as evaluator:
        environment = evaluator.environment
        env, as_rgb = _rendering_env(environment, name), FrameConverter(environment.warn)
        native_fps = _ATARI_FPS if "atari" in environment.kinds else env.metadata.get("render_fps") or 30
        fps = native_fps / (environment.settings.frame_skip or 1)
        stride = math.ceil(fps / _MOST_FPS[ending])
        seed_everything(s.seed)
        returns: list[float] = []
        greedy = evaluator.is_greedy(stochastic)
        shots = _shots(evaluator, env, lambda: as_rgb(_frame(env, name)), s, greedy, returns)
        with contextlib.closing(shots), open_output(path) as file:
            frames = (shot() for shot in itertools.islice(shots, 0, math.ceil(s.seconds * fps), stride))
            write = _write_gif if ending == ".gif" else _write_mp4
            write(frames, fps / stride, file)
    print(f"Returns: {', '.join(map(format_return, returns)) or 'no episode ended in time'}")
    print(f"Wrote {path}")


def _shots(
    evaluator: Evaluator, env: Any, shoot: _Shot, s: VideoSettings, greedy: bool, returns: list[float]
) -> Generator[_Shot, None, None]:
    """Yield a shot before each step, or for each position of a game. Episodes' returns go into `returns`."""
    environment, seeds = evaluator.environment, env_seeds(s.seed, Stream.EVALUATION, 1)
    games: list[list[np.ndarray]] = []
    make = functools.partial(_filmed, env, shoot, games) if environment.is_turn_based else lambda: env
    playing = play(
        evaluator.agent, environment, seeds, make=make, opponents=evaluator.opponents, greedy=greedy
    )
    with contextlib.closing(playing):
        while (episode := len(returns)) < s.episodes:
            returns += [one.score for one in next(playing).episodes.values()]
            if environment.is_turn_based:
                yield from (frame.view for frame in games[episode])
                games[episode].clear()
            elif len(returns) < s.episodes:
                yield shoot


def _filmed(env: Any, shoot: _Shot, games: list[list[np.ndarray]]) -> Any:
    """Wrap a turn-based game so that it adds each position to `games`, as one step holds several moves."""
    from pettingzoo.utils import BaseWrapper

    class Filmed(BaseWrapper):
        def reset(self, *args: Any, **kwargs: Any) -> None:
            super().reset(*args, **kwargs)
            games.append([shoot()])

        def step(self, action: Any) -> None:
            super().step(action)
            if action is not None:
                games[-1].append(shoot())

    return Filmed(env)


def _rendering_env(environment: Environment, name: str) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*render_mode")
            env = environment.make(render_mode="rgb_array")
    except InputError as error:
        if "render_mode" not in str(error):
            raise
        raise InputError(
            f"{name} cannot render: it does not take render_mode='rgb_array'. Add that parameter, and a "
            "render() that returns an image."
        ) from None
    if any(base.__name__ == "MujocoEnv" for base in type(env.unwrapped).__mro__):
        prepare_mujoco()
    return env


def _frame(env: Any, name: str) -> np.ndarray:
    frame = None
    with contextlib.suppress(NotImplementedError):
        frame = env.render()
    image = np.asarray(frame)
    if image.ndim not in (2, 3) or image.dtype.kind not in "biuf":
        raise InputError(f"{name} cannot render: with render_mode='rgb_array', it gives no image.")
    return image


def _write_mp4(frames: Iterator[np.ndarray], fps: float, file: BinaryIO) -> None:
    import av

    first = next(frames)
    with av.open(file, "w", "mp4") as container:
        stream: Any = container.add_stream("h264", Fraction(fps).limit_denominator(100))
        stream.height, stream.width = (side + side % 2 for side in first.shape[:2])  # H.264 needs even sides.
        for frame in itertools.chain([first], frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def _write_gif(frames: Iterator[np.ndarray], fps: float, file: BinaryIO) -> None:
    from PIL import Image

    images = map(Image.fromarray, frames)
    milliseconds = round(100 / fps) * 10  # A GIF counts in hundredths of a second.
    next(images).save(file, "GIF", save_all=True, append_images=images, duration=milliseconds, loop=0)


class FrameConverter:
    """Turns one video's frames, grey or in colour and with channels first or last, into uint8 [H, W, 3].

    Floats are taken to lie in [0, 1] until a frame is clearly brighter than that, and then in [0, 255].
    """

    def __init__(self, warn: WarnOnce) -> None:
        self._warn, self._peak = warn, 0.0

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        frame = np.atleast_3d(frame)
        if frame.shape[2] > _MOST_CHANNELS >= frame.shape[0]:
            frame = frame.transpose(1, 2, 0)
        frame = frame[:, :, :3] if frame.shape[2] >= 3 else frame[:, :, [0, 0, 0]]  # Without any alpha.
        if frame.dtype != np.uint8:
            is_whole, frame = frame.dtype.kind in "iu", np.nan_to_num(frame.astype(np.float32))
            self._peak = max(self._peak, float(frame.max()))
            frame = np.rint(frame if is_whole or self._peak > 2 else 255 * frame)
            if frame.min() < 0 or frame.max() > 255:
                self._warn("The environment renders values outside [0, 1] or [0, 255]. They are clipped.")
            frame = frame.clip(0, 255)
        return np.ascontiguousarray(frame, np.uint8)


def prepare_mujoco() -> str:
    """Set and return a `MUJOCO_GL` with which MuJoCo draws. One that the user has set is only checked.

    Each is tried in a process of its own, as it may crash.
    """
    if sys.platform != "linux":
        return "the system's OpenGL"
    chosen = os.environ.get("MUJOCO_GL")
    usual = ["egl", "osmesa", "glfw"] if "DISPLAY" in os.environ else ["egl", "osmesa"]
    for backend in [chosen] if chosen else usual:
        env = os.environ | {"MUJOCO_GL": backend}
        if not subprocess.run([sys.executable, "-c", _PROBE], env=env, capture_output=True).returncode:
            os.environ["MUJOCO_GL"] = backend
            logging.getLogger("OpenGL").setLevel(logging.WARNING)
            return backend
    raise InputError(
        f"MuJoCo cannot draw{f' with MUJOCO_GL={chosen}' if chosen else ''}. On Debian or Ubuntu, run "
        "`apt install libegl1 libgl1 libgl1-mesa-dri`, or `apt install libosmesa6`."
    )
