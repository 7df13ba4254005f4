"""A drop-in `Linear` that is fast on a CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from parl_agents.core.tensors import view
from parl_agents.core.tracing import is_recording
from parl_agents.models import threads

_LARGE = 200e6
"""From this many multiplications on, a product is cut in pieces for threads."""


class Linear(nn.Linear):
    """`paddle.nn.Linear` on [N, inputs]. A small one is an `addmm`, which takes half the time."""

    def __init__(self, inputs: int, outputs: int, weight_attr: Any = None) -> None:
        super().__init__(inputs, outputs, weight_attr)
        self._size = inputs * outputs

    def forward(self, x: Tensor) -> Tensor:
        if not paddle.in_dynamic_mode():
            return paddle.addmm(self.bias, x, self.weight) if is_recording() else super().forward(x)
        if x.shape[0] * self._size >= _LARGE and x.place.is_cpu_place():
            return _SharedProduct.apply(x, self.weight) + self.bias
        return paddle.addmm(self.bias, x, self.weight)


class _SharedProduct(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.x, ctx.weight = view(x), view(weight)
        ctx.needed = [not x.stop_gradient, not weight.stop_gradient]
        return _product(ctx.x, ctx.weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return (
            _product(view(dy), ctx.weight.T) if ctx.needed[0] else None,
            _product(ctx.x.T, view(dy)) if ctx.needed[1] else None,
        )


def _product(a: np.ndarray, b: np.ndarray) -> Tensor:
    out = np.empty((len(a), b.shape[1]), np.float32)
    rows = max(128, len(a) // 8)
    pieces = [slice(start, start + rows) for start in range(0, len(a), rows)]
    threads.share(lambda piece: np.matmul(a[piece], b, out=out[piece]), pieces, len(a) * b.size)
    return paddle.from_dlpack(out)
