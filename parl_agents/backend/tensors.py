"""NumPy arrays as tensors and back."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

_MAY_USE_GPU = paddle.device.is_compiled_with_cuda()
_CPU, _SMALL = paddle.CPUPlace(), 200_000


def to_tensor(array: np.ndarray) -> Tensor:
    """`array` on Paddle's current device. On the CPU, a large one is not copied."""
    if (_MAY_USE_GPU and paddle.get_device() != "cpu") or not array.flags.writeable:
        return paddle.to_tensor(array)
    if array.nbytes > _SMALL or not array.size or not paddle.in_dynamic_mode():
        return paddle.from_dlpack(array)
    # Paddle leaks about 64 bytes for each tensor that is not an operation's result, and these are many.
    tensor = paddle._C_ops.empty([0], paddle.float32, _CPU)
    tensor.get_tensor().set(array, _CPU)
    return tensor


def wrapped(dense: Any) -> Tensor:
    """What a static graph gave, as a tensor of the same memory."""
    tensor = paddle._C_ops.empty([0], paddle.float32, _CPU)
    tensor.get_tensor()._share_data_with(dense)
    return tensor


def constant(array: np.ndarray) -> Tensor:
    """`to_tensor` for code that may be recorded as a graph."""
    return to_tensor(array) if paddle.in_dynamic_mode() else paddle.assign(array)


def number(tensor: Tensor) -> float:
    """The value of a scalar tensor, many times faster than `float` gives it."""
    return float(tensor.numpy())
