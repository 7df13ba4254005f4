"""Weights as dicts of arrays: copied from and into any Paddle layer, and read safely from a file."""

from __future__ import annotations

import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from parl_agents.errors import InputError

Weights = dict[str, np.ndarray]
ATTRIBUTES = "algorithm/"
"""The prefix, among an agent's weights, of an algorithm's own attributes. Those may come and go."""
_PADDLE_NAMES = "StructuredToParameterName@@"
"""The key under which Paddle saves its own names of the parameters."""


def get_weights(layer: paddle.nn.Layer) -> Weights:
    """Copy a layer's parameters and buffers."""
    # Without the clone, `numpy` would keep a tensor's strides, and copy all of a buffer that it lies in.
    return {name: tensor.detach().clone().numpy() for name, tensor in layer.state_dict().items()}


def set_weights(layer: paddle.nn.Layer, weights: Mapping[str, np.ndarray]) -> None:
    """Set all of a layer's parameters and buffers, or none if one does not fit."""
    tensors = layer.state_dict()
    check_same_shapes(tensors, weights)
    for name, tensor in tensors.items():
        array = np.asarray(weights[name], str(tensor.dtype).removeprefix("paddle."), order="C")
        tensor.set_value(array if tensor.is_contiguous() else paddle.to_tensor(array))


def check_same_shapes(expected: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Raise unless both have arrays or tensors of the same names and shapes."""
    if odd := sorted(expected.keys() ^ given.keys()):
        raise InputError(
            f"The weights are of another model: only one side has {', '.join(odd)}. "
            "Build the model as it was when they were saved, with the same encoder and layers."
        )
    for name, tensor in expected.items():
        if list(given[name].shape) != list(tensor.shape):
            raise InputError(
                f"The weight {name} has shape {list(given[name].shape)}; "
                f"the model needs {list(tensor.shape)}."
            )


def read_weights(path: str | os.PathLike[str]) -> Weights:
    """Read the arrays in a pickle of `agent.save` or `paddle.save`, without running anything that it names.

    A file that holds anything but arrays of numbers by name raises an `InputError`.
    """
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
        """Return a stand-in for each name that arrays need. Nothing is imported."""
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
