"""A drop-in `Linear` that is fast on a CPU."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn

from parl_agents.core.tracing import is_recording
from parl_agents.models.chains.chain import Chain
from parl_agents.models.chains.links import Link

_LARGE = 250_000
"""From this many weights on, a layer is worth a chain of its own."""


def affine(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """`bias + x @ weight`. The gradient of Paddle's `addmm` crashes on a bias that needs none."""
    if bias.stop_gradient and paddle.is_grad_enabled():
        return bias + paddle.matmul(x, weight)
    return paddle.addmm(bias, x, weight)


class Linear(nn.Linear):
    """`paddle.nn.Linear` on [N, inputs]. A small one is an `addmm`, which takes half the time."""

    def __init__(self, inputs: int, outputs: int, weight_attr: Any = None) -> None:
        super().__init__(inputs, outputs, weight_attr)
        self._chain = Chain([self], [False]) if inputs * outputs >= _LARGE else None

    def forward(self, x: Tensor) -> Tensor:
        return self.stock(x) if self._chain is None else self._chain(x)

    def stock(self, x: Tensor) -> Tensor:
        if paddle.in_dynamic_mode() or is_recording():
            return affine(self.bias, x, self.weight)
        return super().forward(x)

    def link(self, relu: bool) -> Link:
        return Link(tuple(self.weight.shape), relu)
