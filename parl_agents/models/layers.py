"""Small building blocks with orthogonal weights, and the reshaping between them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.backend.layers import Conv2D, Linear
from parl_agents.backend.modes import has_hooks
from parl_agents.backend.onednn.sequential import FusedSequential

HIDDEN_GAIN = math.sqrt(2)
_FIRST_BIASES = {"tanh": (-0.5, 0.5), "relu": (0.01, 0.01)}
"""By activation, the range of the biases that `MLP.spread_biases` gives."""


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
    """Linear layers of the given widths, each followed by the activation; and then `last`, without it."""

    def __init__(
        self, inputs: int, widths: Sequence[int], activation: str, last: Linear | None = None
    ) -> None:
        super().__init__()
        self.layers = nn.LayerList([linear(*pair) for pair in itertools.pairwise([inputs, *widths])])
        self.last = last
        self._activation, self._biases = getattr(nn.functional, activation), _FIRST_BIASES[activation]
        self.width = widths[-1]

    def forward(self, x: Tensor) -> Tensor:
        return self._sequential()(x)

    def spread_biases(self) -> None:
        """Give the first layer biases, for inputs that may all be 0, as a normalised constant is.

        With biases of 0 too, no hidden layer would learn from them. One-hot inputs are better off without,
        since biases make all states look alike at first.
        """
        bias = self.layers[0].bias
        bias.set_value(np.linspace(*self._biases, bias.shape[0], dtype=np.float32))

    @staticmethod
    def each(networks: Sequence[nn.Layer], xs: Sequence[Tensor]) -> list[Tensor]:
        """Each network on its input, at the same time where that can be done."""
        if all(type(one) is MLP and not has_hooks(one) for one in networks):
            return FusedSequential.each(list(map(MLP._sequential, networks)), xs)
        return [network(x) for network, x in zip(networks, xs, strict=True)]

    def _sequential(self) -> FusedSequential:
        hidden = [step for layer in self.layers for step in (layer, self._activation)]
        return FusedSequential(*hidden, *([] if self.last is None else [self.last]))


def flat(space: Any, x: Tensor, from_zero: bool = False) -> Tensor:
    """A batch of a simple space's elements as vectors, each choice one-hot. Actions count `from_zero`."""
    if x.ndim != 2:
        x = x.reshape([-1, spaces.size(space)])
    if not (sizes := spaces.choices(space)):
        return x
    starts = [0] * len(sizes) if from_zero else np.ravel(space.start).tolist()
    columns = zip(x.unbind(1), starts, sizes, strict=True)
    return side_by_side([nn.functional.one_hot(column - start, size) for column, start, size in columns])


def side_by_side(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else paddle.concat(parts, -1)


def merge_time(nest: Nest) -> Nest:
    """[T, B, ...] as [T * B, ...]."""
    return nests.map_leaves(lambda leaf: leaf.flatten(0, 1), nest)


def over_time(function: Callable[[Nest], Nest], nest: Nest) -> Nest:
    """Apply a function of flat batches to tensors with two batch axes."""
    batch = nests.leaves(nest)[0].shape[:2]
    return nests.map_leaves(lambda leaf: leaf.reshape([*batch, *leaf.shape[1:]]), function(merge_time(nest)))
