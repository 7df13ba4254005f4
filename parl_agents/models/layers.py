"""Small building blocks with orthogonal weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from paddle import Tensor, nn

from parl_agents.models.convolution import Conv2D
from parl_agents.models.linear import Linear

HIDDEN_GAIN = math.sqrt(2)


def linear(inputs: int, outputs: int, gain: float = HIDDEN_GAIN) -> Linear:
    return Linear(inputs, outputs, weight_attr=nn.initializer.Orthogonal(gain))


def convolution(
    inputs: int,
    outputs: int,
    kernel: int,
    stride: int,
    padding: int = 0,
    *,
    relu: bool = True,
    gain: float = HIDDEN_GAIN,
) -> Conv2D:
    return Conv2D(
        inputs, outputs, kernel, stride, padding, relu=relu, weight_attr=nn.initializer.Orthogonal(gain)
    )


class MLP(nn.Layer):
    """Linear layers of the given widths, each followed by the activation."""

    def __init__(self, inputs: int, widths: Sequence[int], activation: str) -> None:
        super().__init__()
        self.layers = nn.LayerList([linear(*pair) for pair in itertools.pairwise([inputs, *widths])])
        self._activation = getattr(nn.functional, activation)
        self.width = widths[-1]

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = self._activation(layer(x))
        return x
