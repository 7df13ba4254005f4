"""The commands that install what is optional. They name its packages, as no index has parl-agents."""

from __future__ import annotations

import shlex
import sys

EXTRAS = {
    "cluster": "click flask flask-cors grpcio nvidia-ml-py protobuf psutil pyzmq requests "
    "scipy>=1.14 setuptools<81 six termcolor",
    "datasets": "h5py>=3.8 minari>=0.5.3 pillow>=10",
    "export": "onnxruntime>=1.20 paddle2onnx>=2.1,<2.2",
    "plot": "matplotlib>=3.9 scipy>=1.14",
    "tune": "optuna>=4",
    "video": "av>=13 pillow>=10 pygame-ce>=2.5",
}
"""As in pyproject.toml."""


def pip(*arguments: str) -> str:
    """Return a pip command for this Python, whether or not its virtual environment is active."""
    return shlex.join([sys.executable, "-m", "pip", *arguments])


def command(extra: str) -> str:
    """Return the command that installs the packages of `extra`."""
    return pip("install", *EXTRAS[extra].split())
