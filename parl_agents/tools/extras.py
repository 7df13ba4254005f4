"""The optional packages of the tools."""

from __future__ import annotations

import importlib.util

from parl_agents.errors import InputError

MODULES = {
    "video": ("av", "PIL", "pygame"),
    "plot": ("matplotlib", "scipy"),
    "export": ("paddle2onnx", "onnx", "onnxruntime"),
    "tune": ("optuna",),
}


def require(extra: str) -> None:
    if lacking := [name for name in MODULES[extra] if importlib.util.find_spec(name) is None]:
        raise InputError(f"{lacking[0]} is missing. Run: pip install 'parl-agents[{extra}]'")
