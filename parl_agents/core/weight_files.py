"""Reads the pickles that `agent.save` and `paddle.save` write, without running anything that they name."""

from __future__ import annotations

import os
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from parl_agents.errors import InputError

_PADDLE_NAMES = "StructuredToParameterName@@"
"""The key under which Paddle saves its own names of the parameters."""


def read_weights(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The arrays of numbers in a file, by name. A file that holds anything else is refused."""
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with open(path, "rb") as file:
            found = _ArrayUnpickler(file, encoding="latin1").load()
        if not isinstance(found, dict):
            raise ValueError(f"it holds a {type(found).__name__.lstrip('_')}, not a dict")
        return {name: _array(name, one) for name, one in found.items() if name != _PADDLE_NAMES}
    except Exception as error:  # A damaged pickle can fail in any way.
        raise InputError(
            f"{path} is no file of weights: {str(error).rstrip('.')}. Only arrays by name are read, "
            "as agent.save(path) and paddle.save(model.state_dict(), path) write them."
        ) from error


class _Dtype:
    """Stands in for `np.dtype`, whose pickled state could make NumPy take bytes for pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "biufc":
            raise ValueError(f"it holds an array of {self.dtype}, not of numbers")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for a NumPy array, which is pickled as an empty one and a state."""

    def __init__(self, *_: Any) -> None:
        self.array: np.ndarray | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, data = state
        self.array = _from_bytes(data, dtype, shape, "F" if is_fortran else "C")


def _from_bytes(data: Any, dtype: _Dtype, shape: Any = (), order: Any = "C") -> np.ndarray:
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order).copy()


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Nothing is imported. Each name that arrays need has a stand-in here."""
        match module.partition(".")[0], name:
            case "numpy", "ndarray" | "_reconstruct":
                return _Array
            case "numpy", "dtype":
                return _Dtype
            case "numpy", "_frombuffer":
                return lambda *arguments: _from_bytes(*arguments)
            case "numpy", "scalar":
                return lambda dtype, data: _from_bytes(data, dtype)
            case "collections", "OrderedDict":
                return lambda: {}
            case "builtins" | "__builtin__", "tuple":  # Paddle saves a tensor as its name and its array.
                return lambda pair: pair[1]
            case "_codecs", "encode":  # Protocol 2 has bytes as text.
                return lambda text, _: text.encode("latin1")
            case "builtins" | "__builtin__", "bytes":
                return lambda: b""
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def _array(name: Any, value: Any) -> np.ndarray:
    array = value.array if isinstance(value, _Array) else value
    if not (isinstance(name, str) and isinstance(array, np.ndarray)):
        raise ValueError(f"its entry {name!r} is no array")
    return array
