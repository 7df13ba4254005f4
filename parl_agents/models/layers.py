"""Small building blocks with orthogonal initial weights, and the reshaping between them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.backend.layers import Conv2D, FusedSequential, Linear
from parl_agents.backend.modes import has_hooks

HIDDEN_GAIN = math.sqrt(2)
POLICY_GAIN = 0.01
"""A new policy is close to uniform, or to the middle of its range, whatever it sees."""
ATTENTION_HEADS = 4
_FIRST_BIASES = {"tanh": (-0.5, 0.5), "relu": (0.01, 0.01)}
"""The range of the biases that `MLP.spread_biases` sets, by activation."""


def linear(inputs: int, outputs: int, gain: float = HIDDEN_GAIN) -> Linear:
    """Make a linear layer whose weights are orthogonal, times `gain`."""
    return Linear(inputs, outputs, weight_attr=nn.initializer.Orthogonal(gain))


def convolution(*sizes: Any, relu: bool = True, gain: float = HIDDEN_GAIN) -> Conv2D:
    """Make a convolution with orthogonal weights. `sizes` are the positional arguments of `Conv2D`."""
    return Conv2D(*sizes, relu=relu, weight_attr=nn.initializer.Orthogonal(gain))


class MLP(nn.Layer):
    """Linear layers of the given `widths`, each with the activation, and then the layer `last` without it.

    With `layer_norm`, each of the hidden layers is normalised before its activation.
    """

    def __init__(
        self,
        inputs: int,
        widths: Sequence[int],
        activation: str,
        last: Linear | None = None,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.layers = nn.LayerList([linear(*pair) for pair in itertools.pairwise([inputs, *widths])])
        self.norms = nn.LayerList(map(nn.LayerNorm, widths)) if layer_norm else ()
        self.last = last
        self._activation, self._biases = getattr(F, activation), _FIRST_BIASES[activation]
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
        """Apply each network to its own input, in parallel where that is possible."""
        if all(type(one) is MLP and not has_hooks(one) for one in networks):
            return FusedSequential.each(list(map(MLP._sequential, networks)), xs)
        return [network(x) for network, x in zip(networks, xs, strict=True)]

    def _sequential(self) -> FusedSequential:
        pairs = itertools.zip_longest(self.layers, self.norms)
        steps = [step for pair in pairs for step in (*pair, self._activation)]
        return FusedSequential(*(step for step in (*steps, self.last) if step is not None))


class Attention(nn.Layer):
    """Multi-head attention (Vaswani et al., 2017) of queries [B, Q, inputs] to items [B, K, inputs]."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self._head_width = math.ceil(width / ATTENTION_HEADS)
        self.width = ATTENTION_HEADS * self._head_width
        self.query, self.key, self.value = (linear(inputs, self.width, gain=1.0) for _ in range(3))

    def forward(
        self, queries: Tensor, items: Tensor, allowed: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return features [B, Q, width] and the weights [B, heads, Q, K]. `allowed` [B, Q, K] is 0 or 1."""
        q, k, v = (
            self._heads(self.query, queries),
            self._heads(self.key, items),
            self._heads(self.value, items),
        )
        allowed = allowed.unsqueeze(1)
        scores = paddle.matmul(q, k, transpose_y=True) / math.sqrt(self._head_width) + 1e9 * (allowed - 1)
        # The last factor makes the weights zero, not uniform, where no item is allowed.
        weights = F.softmax(scores if bias is None else scores + bias) * allowed
        return paddle.matmul(weights, v).transpose([0, 2, 1, 3]).flatten(2), weights

    def _heads(self, projection: nn.Layer, x: Tensor) -> Tensor:
        shape = [0, 0, ATTENTION_HEADS, self._head_width]  # A 0 keeps the length of that axis.
        return each_item(projection, x).reshape(shape).transpose([0, 2, 1, 3])


def as_vectors(space: Any, x: Tensor, from_zero: bool = False) -> Tensor:
    """Flatten a batch of a simple space's elements, with discrete values one-hot.

    Discrete values count from the space's `start`, or `from_zero`, as sampled actions do.
    """
    if x.ndim != 2:
        x = x.reshape([-1, spaces.size(space)])
    if not (sizes := spaces.choices(space)):
        return x
    starts = [0] * len(sizes) if from_zero else np.ravel(space.start).tolist()
    columns = zip(x.unbind(1), starts, sizes, strict=True)
    return side_by_side([F.one_hot(column - start, size) for column, start, size in columns])


def side_by_side(tensors: list[Tensor]) -> Tensor:
    """Concatenate along the last axis. A single tensor is not copied."""
    return tensors[0] if len(tensors) == 1 else paddle.concat(tensors, -1)


def merge_time(nest: Nest) -> Nest:
    """Reshape tensors from [T, B, ...] to [T * B, ...]."""
    return nests.map_leaves(lambda leaf: leaf.flatten(0, 1), nest)


def split_time(nest: Nest, batch: Sequence[int]) -> Nest:
    """Reshape tensors from [T * B, ...] to [T, B, ...], where `batch` is [T, B]."""

    def split(leaf: Tensor) -> Tensor:
        if batch[0] == 1 and -1 in leaf.shape[1:]:  # An export of sets has two axes of unknown length.
            return leaf.unsqueeze(0)
        return leaf.reshape([*batch, *leaf.shape[1:]])

    return nests.map_leaves(split, nest)


def over_time(function: Callable[[Nest], Nest], nest: Nest) -> Nest:
    """Apply a function of flat batches to tensors with two batch axes."""
    return split_time(function(merge_time(nest)), nests.leaves(nest)[0].shape[:2])


def each_item(layer: nn.Layer, x: Tensor) -> Tensor:
    """Apply layers to items [B, K, inputs]. They stay as they are if K is unknown, in an export."""
    return layer(x) if x.shape[1] == -1 else over_time(layer, x)
