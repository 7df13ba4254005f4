"""NumPy arrays as tensors and back, without a copy on the CPU."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

_MAY_USE_GPU = paddle.device.is_compiled_with_cuda()


def to_tensor(array: np.ndarray) -> Tensor:
    """`array` on Paddle's current device. On the CPU the two share their memory."""
    if (_MAY_USE_GPU and paddle.get_device() != "cpu") or not array.flags.writeable:
        return paddle.to_tensor(array)
    return paddle.from_dlpack(array)


def view(tensor: Tensor) -> np.ndarray:
    """The memory of a CPU tensor, as an array."""
    return np.from_dlpack(tensor.detach())


def number(tensor: Tensor) -> float:
    """The value of a scalar tensor, many times faster than `float` gives it."""
    return float(tensor.numpy())
