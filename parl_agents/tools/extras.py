"""The optional packages of the tools."""

from __future__ import annotations

import importlib.util
import sys

from parl_agents import _install
from parl_agents.errors import InputError

MODULES = {
    "datasets": ("minari", "h5py"),
    "video": ("av", "PIL", "pygame"),
    "plot": ("matplotlib", "scipy"),
    "export": ("paddle2onnx", "onnx", "onnxruntime"),
    "tune": ("optuna",),
}


def require(extra: str) -> None:
    if lacking := [name for name in MODULES[extra] if importlib.util.find_spec(name) is None]:
        if "paddle2onnx" in lacking and sys.version_info >= (3, 13):
            raise InputError(
                "ONNX needs paddle2onnx, which is for Python 3.12 and earlier. Export there, or to .json."
            )
        raise InputError(f"{lacking[0]} is missing. Run: {_install.command(extra)}")
