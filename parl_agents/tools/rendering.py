"""Rendered frames as RGB bytes, and a way for MuJoCo to draw without a display."""

from __future__ import annotations

import logging
import os
import subprocess
import sys

import numpy as np

from parl_agents.envs.calls import WarnOnce
from parl_agents.errors import InputError

_PROBE = """
import mujoco
with mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 8, 8) as renderer:
    renderer.render()
"""
_MOST_CHANNELS = 4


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
    """Choose `MUJOCO_GL`, unless the user has. Each is tried in a process of its own, as it may crash."""
    if sys.platform != "linux":
        return "the system's OpenGL"
    chosen = os.environ.get("MUJOCO_GL")
    for backend in [chosen] if chosen else ["egl", "osmesa", *["glfw"] * ("DISPLAY" in os.environ)]:
        env = os.environ | {"MUJOCO_GL": backend}
        if not subprocess.run([sys.executable, "-c", _PROBE], env=env, capture_output=True).returncode:
            os.environ["MUJOCO_GL"] = backend
            logging.getLogger("OpenGL").setLevel(logging.WARNING)
            return backend
    raise InputError(
        f"MuJoCo cannot draw{f' with MUJOCO_GL={chosen}' if chosen else ''}. On Debian or Ubuntu, run "
        "`apt install libegl1 libgl1 libgl1-mesa-dri`, or `apt install libosmesa6`."
    )
