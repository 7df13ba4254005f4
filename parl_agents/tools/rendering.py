"""Finds a way for MuJoCo to draw without a display."""

from __future__ import annotations

import logging
import os
import subprocess
import sys

from parl_agents.errors import InputError

_PROBE = """
import mujoco
with mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 8, 8) as renderer:
    renderer.render()
"""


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
