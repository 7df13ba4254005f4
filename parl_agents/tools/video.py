"""`parl-agents video`: a trained agent at play, as MP4 or GIF."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import warnings
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from parl_agents._runtime import seed_everything
from parl_agents.actors.runner import EnvRunner
from parl_agents.config.config import Config
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.errors import InputError
from parl_agents.settings.tools import VideoSettings
from parl_agents.storage.run_folder import RunFolder
from parl_agents.tools import extras, output, rendering
from parl_agents.training.api import load
from parl_agents.training.start import check_spaces

_MOST_FPS = {".mp4": 60, ".gif": 25}
_ATARI_FPS = 60


def video(dir: str, out: str, best: bool, stochastic: bool, **given: Any) -> None:
    s, path, folder = VideoSettings.parse(given), output.checked_path(out, *_MOST_FPS), RunFolder(dir)
    config = Config.read(folder)
    folder.checkpoints.read(best)
    extras.require("video")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    environment = config.find_env()
    env = _rendering_env(environment, config.env)
    check_spaces(agent := load(dir, best=best), environment)
    seed_everything(s.seed)

    native = _ATARI_FPS if "atari" in environment.kinds else env.metadata.get("render_fps") or 30
    fps = native / (environment.settings.frame_skip or 1)
    stride = math.ceil(fps / _MOST_FPS[path.suffix.lower()])
    envs = environment.vector_of(lambda: env, env_seeds(s.seed, Stream.EVALUATION, 1))
    with contextlib.closing(EnvRunner(agent, envs, 1, greedy=not stochastic)) as runner:

        def frames() -> Iterator[np.ndarray]:
            scores: list[float] = []
            as_rgb = rendering.FrameConverter(environment.warn)
            for step in range(math.ceil(s.seconds * fps)):
                if step % stride == 0:
                    yield as_rgb(_frame(env, config.env))
                scores += [episode.score for episode in runner.step()[2].values()]
                if len(scores) == s.episodes:
                    break
            print(f"Returns: {', '.join(f'{score:.2f}' for score in scores) or 'no episode ended in time'}")

        with output.replacing(path) as partial:
            (_write_gif if partial.suffix == ".gif" else _write_mp4)(frames(), fps / stride, partial)
    print(f"Wrote {path}")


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
