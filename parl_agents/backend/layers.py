"""Drop-ins for `Linear` and `Conv2D` that are fast on a CPU."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn

from parl_agents.backend import modes, recording
from parl_agents.backend.onednn.sequential import Fusable
from parl_agents.backend.onednn.specs import LayerSpec

_LARGE = 250_000
"""From this many weights on, a layer gains by oneDNN even alone."""
_Pair = tuple[int, int]


def affine(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`bias + x @ weight`. The gradient of Paddle's `addmm` crashes on a bias that needs none."""
    if bias.stop_gradient and paddle.is_grad_enabled():
        return bias + paddle.matmul(x, weight)
    return paddle.addmm(bias, x, weight)


class Linear(Fusable, nn.Linear):
    """`paddle.nn.Linear` on [N, inputs]. A small one is an `addmm`, which takes half the time."""

    def __init__(self, inputs: int, outputs: int, weight_attr: Any = None) -> None:
        super().__init__(inputs, outputs, weight_attr)
        self.gains_alone = inputs * outputs >= _LARGE

    def stock(self, x: Tensor) -> Tensor:
        if (paddle.in_dynamic_mode() or recording.current()) and not modes.current().stock:
            return affine(self.bias, x, self.weight)
        return nn.Linear.forward(self, x)

    def spec(self) -> LayerSpec:
        return LayerSpec(tuple(self.weight.shape), False)


class Conv2D(Fusable, nn.Conv2D):
    """`paddle.nn.Conv2D`, with the same weights and results, and a ReLU after it if `relu`.

    Inputs and outputs are NCHW, but outputs are views of NHWC memory, which the next such layer
    reads without a copy. On a GPU, in a static graph, or for other dtypes the stock layer runs.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | _Pair,
        stride: int | _Pair = 1,
        padding: int = 0,
        *,
        relu: bool = False,
        weight_attr: Any = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, weight_attr=weight_attr)
        self._margin, self._relu = padding, relu

    def stock(self, x: Tensor) -> Tensor:
        y = nn.Conv2D.forward(self, x)
        return nn.functional.relu(y) if self._relu else y

    def spec(self) -> LayerSpec:
        return LayerSpec(tuple(self.weight.shape), self._relu, tuple(self._stride), self._margin)
