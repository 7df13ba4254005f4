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
from parl_agents.backend.onednn.sequential import FusedSequential, together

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
    """Linear layers of the given widths, each followed by the activation; and then `last`, without it."""

    def __init__(
        self, inputs: int, widths: Sequence[int], activation: str, last: Linear | None = None
    ) -> None:
        super().__init__()
        self.layers = nn.LayerList([linear(*pair) for pair in itertools.pairwise([inputs, *widths])])
        self.last = last
        self._activation = getattr(nn.functional, activation)
        self.width = widths[-1]
        ending = [] if last is None else [last]
        relus = [True] * len(widths) + [False] * len(ending)
        self._fused = FusedSequential([*self.layers, *ending], relus) if activation == "relu" else None

    def forward(self, x: Tensor) -> Tensor:
        if self._fused is not None:
            return self._fused(x)
        for layer in self.layers:
            x = self._activation(layer(x))
        return x if self.last is None else self.last(x)

    @staticmethod
    def each(networks: Sequence[MLP], xs: Sequence[Tensor]) -> list[Tensor]:
        """Each network on its input, at the same time where that can be done."""
        chains = [network._fused for network in networks if network._fused]
        if len(chains) == len(networks):
            return together(chains, xs)
        return [network(x) for network, x in zip(networks, xs, strict=True)]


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
