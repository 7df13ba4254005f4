"""A drop-in `Conv2D` that is fast on a CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from parl_agents.core.tensors import view
from parl_agents.errors import InputError
from parl_agents.models import patches


class Conv2D(nn.Conv2D):
    """`paddle.nn.Conv2D`, with the same weights and results, and a ReLU after it if `relu`.

    Inputs and outputs are NCHW, but outputs are views of NHWC memory, which the next such layer
    reads without a copy. On a GPU, in a static graph, or for other dtypes the stock layer runs.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | patches.Pair,
        stride: int | patches.Pair = 1,
        padding: int = 0,
        *,
        relu: bool = False,
        weight_attr: Any = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, weight_attr=weight_attr)
        self._relu, self._margin = relu, padding

    def forward(self, x: Tensor) -> Tensor:
        if not (paddle.in_dynamic_mode() and x.place.is_cpu_place() and x.dtype == paddle.float32):
            y = super().forward(x)
            return nn.functional.relu(y) if self._relu else y
        _, channels, *kernel = self.weight.shape
        if (
            x.ndim != 4
            or x.shape[1] != channels
            or any(side + 2 * self._margin < k for side, k in zip(x.shape[2:], kernel, strict=True))
        ):
            raise InputError(
                f"This Conv2D takes [batch, {channels}, height, width], at least {kernel} large, not "
                f"{list(x.shape)}."
            )
        return _Convolution.apply(x, self.weight, self.bias, tuple(self._stride), self._margin, self._relu)


class _Convolution(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, stride: patches.Pair, margin: int, relu: bool
    ) -> Tensor:
        pictures = _nhwc(x)
        size = (pictures.shape[1] + 2 * margin, pictures.shape[2] + 2 * margin)
        ctx.x = patches.contiguous(patches.pad(pictures, (margin, margin), size))
        ctx.kernel = view(weight).transpose(2, 3, 1, 0)
        y = patches.forward(ctx.x, ctx.kernel, view(bias), stride, relu)
        ctx.stride, ctx.margin, ctx.relu_of = stride, margin, y if relu else None
        ctx.needed = [not tensor.stop_gradient for tensor in (x, weight, bias)]
        return _nchw(y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx, d_kernel, d_bias = patches.backward(
            ctx.x, ctx.kernel, ctx.stride, _nhwc(dy), ctx.relu_of, ctx.needed[0]
        )
        inside = slice(ctx.margin, -ctx.margin or None)
        gradients = (
            None if dx is None else _nchw(np.ascontiguousarray(dx[:, inside, inside])),
            paddle.from_dlpack(np.ascontiguousarray(d_kernel.transpose(3, 2, 0, 1))),
            paddle.from_dlpack(d_bias),
        )
        return tuple(
            gradient if needed else None for gradient, needed in zip(gradients, ctx.needed, strict=True)
        )


def _nhwc(tensor: Tensor) -> np.ndarray:
    return view(tensor).transpose(0, 2, 3, 1)


def _nchw(array: np.ndarray) -> Tensor:
    return paddle.from_dlpack(array.transpose(0, 3, 1, 2))
