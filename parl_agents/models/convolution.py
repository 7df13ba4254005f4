"""A drop-in `Conv2D` that is fast on a CPU."""

from __future__ import annotations

from typing import Any

from paddle import Tensor, nn

from parl_agents.models.chains.chain import Chain
from parl_agents.models.chains.links import Link

_Pair = tuple[int, int]


class Conv2D(nn.Conv2D):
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
        self._margin = padding
        self._chain = Chain([self], [relu])

    def forward(self, x: Tensor) -> Tensor:
        return self._chain(x)

    def stock(self, x: Tensor) -> Tensor:
        return super().forward(x)

    def link(self, relu: bool) -> Link:
        return Link(tuple(self.weight.shape), relu, tuple(self._stride), self._margin)
