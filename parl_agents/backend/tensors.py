"""Turns NumPy arrays into tensors and back, and chooses the device that they live on."""

from __future__ import annotations

import contextlib
import copyreg
import ctypes
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from parl_agents._runtime import streams_preserved
from parl_agents.backend import modes
from parl_agents.errors import InputError

Parameter = paddle.base.framework.EagerParamBase
_MAY_USE_GPU = paddle.device.is_compiled_with_cuda()
_CPU, _SMALL = paddle.CPUPlace(), 200_000


def uses_gpu() -> bool:
    """Return whether Paddle's current device is a GPU."""
    return _MAY_USE_GPU and paddle.get_device() != "cpu"


def uploaded(array: np.ndarray) -> np.ndarray | Tensor:
    """Return a tensor of the same dtype if the current device is a GPU, and otherwise the array itself."""
    return paddle.to_tensor(array) if uses_gpu() else array


def to_tensor(array: np.ndarray | Tensor) -> Tensor:
    """Return `array` as a tensor on Paddle's current device. On the CPU, a large one is not copied."""
    if uses_gpu() or not array.flags.writeable or modes.current().stock:
        return paddle.to_tensor(array)
    if array.nbytes > _SMALL or not array.size or not paddle.in_dynamic_mode():
        return paddle.from_dlpack(array)
    # Paddle leaks about 64 bytes for each tensor that is not an operation's result, and these are many.
    tensor = paddle._C_ops.empty([0], paddle.float32, _CPU)
    tensor.get_tensor().set(array, _CPU)
    return tensor


def writable(tensor: Tensor) -> np.ndarray:
    """Return a float32 vector on the CPU as an array that shares its memory."""
    return np.ctypeslib.as_array((ctypes.c_float * tensor.shape[0]).from_address(tensor.data_ptr()))


def constant(array: np.ndarray) -> Tensor:
    """Do what `to_tensor` does, in code that may be recorded as a graph."""
    return to_tensor(array) if paddle.in_dynamic_mode() else paddle.assign(array)


def number(tensor: Tensor) -> float:
    """Return the value of a scalar tensor, many times faster than `float` does."""
    return float(tensor.numpy())


def to_array(value: Tensor | float) -> np.ndarray:
    """Return a tensor or a number as an array."""
    return value.numpy() if isinstance(value, Tensor) else np.asarray(value)


def split(x: Tensor, sizes: list[int], axis: int) -> list[Tensor]:
    """Do what `paddle.split` does, without the checks that take longer than a small split."""
    return paddle.split(x, sizes, axis) if modes.current().stock else paddle._C_ops.split(x, sizes, axis)


def minibatches(x: Tensor, places: Tensor, sizes: list[int]) -> list[Tensor]:
    """Pick the steps at `places` [1, N, 2] from `x` [T, B, ...], and cut them into tensors [1, size, ...]."""
    ops = paddle._C_ops  # Paddle's wrappers take longer than these kernels.
    return ops.split(ops.gather_nd(x, places), sizes, 1)


def _parameter(array: np.ndarray, trainable: bool, attributes: dict[str, Any]) -> Tensor:
    parameter = Parameter.from_tensor(paddle.to_tensor(array), trainable=trainable)
    vars(parameter).update(attributes)
    return parameter


# Paddle pickles a parameter as a plain tensor, which has lost its rate, and which no optimiser takes.
copyreg.pickle(Parameter, lambda one: (_parameter, (one.detach().clone().numpy(), one.trainable, vars(one))))


def choose_device(device: str, make_models: Callable[[], Iterable[nn.Layer]]) -> None:
    """Make `device` Paddle's current one. Unless it names a GPU's number, the current GPU stays.

    `auto` takes a GPU only for a large model. A small one spends its time on starting operations, which the
    CPU does faster. `make_models` is called only to find that out.
    """
    gpus = gpu_count()
    if device == "auto":
        device = "gpu" if gpus and not _are_small(make_models) else "cpu"
    if device == "gpu" and paddle.get_device().startswith("gpu"):
        return
    if device != "cpu" and int(device.partition(":")[2] or 0) >= gpus:
        raise InputError(
            f"device={device} needs that GPU and the paddlepaddle-gpu build, and Paddle sees {gpus} GPUs. "
            "Set device=cpu."
        )
    paddle.set_device(device)


def gpu_count() -> int:
    """Return how many GPUs Paddle can use."""
    return paddle.device.cuda.device_count() if paddle.device.is_compiled_with_cuda() else 0


@contextlib.contextmanager
def device_kept() -> Iterator[None]:
    """Restore Paddle's current device when this context ends."""
    earlier = paddle.get_device()
    try:
        yield
    finally:
        paddle.set_device(earlier)


def _are_small(make_models: Callable[[], Iterable[nn.Layer]]) -> bool:
    with device_kept(), streams_preserved():
        paddle.set_device("cpu")
        return all(map(modes.is_small, make_models()))
