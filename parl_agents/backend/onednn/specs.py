"""Fused layers, as shapes."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from parl_agents.errors import InputError

Shape = tuple[int, ...]


class LayerSpec(NamedTuple):
    """One layer. A linear one has no `stride`, and reads images with their channels last."""

    weight: Shape
    """As Paddle has it: [filters, channels, rows, columns], or [inputs, outputs]."""
    relu: bool
    stride: Shape = ()
    padding: int = 0

    @property
    def outputs(self) -> int:
        return self.weight[0 if self.stride else 1]

    def check(self, shape: Shape) -> None:
        if not self.stride:
            if shape[1:] != self.weight[:1]:
                raise InputError(f"This Linear takes [batch, {self.weight[0]}], not {list(shape)}.")
        elif len(shape) != 4 or shape[1] != self.weight[1] or min(self.output(shape)[2:]) < 1:
            raise InputError(
                f"This Conv2D takes [batch, {self.weight[1]}, height, width], at least "
                f"{list(self.weight[2:])} large, not {list(shape)}."
            )

    def output(self, shape: Shape) -> Shape:
        if not self.stride:
            return shape[0], self.outputs
        sides = zip(shape[2:], self.weight[2:], self.stride, strict=True)
        return shape[0], self.outputs, *((n + 2 * self.padding - k) // s + 1 for n, k, s in sides)


@functools.lru_cache(256)
def measure(specs: tuple[LayerSpec, ...], shape: Shape) -> tuple[Shape, int]:
    """The shape of the output, and the number of multiplications. oneDNN would trust a wrong shape."""
    cost = 0
    for i, spec in enumerate(specs):
        spec.check(shape if spec.stride or not i else (shape[0], math.prod(shape[1:])))
        shape = spec.output(shape)
        cost += shape[0] * math.prod(shape[2:]) * math.prod(spec.weight)
    return shape, cost


def nhwc_strides(shape: Shape) -> Shape:
    """The strides of NCHW images in NHWC memory, or of a matrix."""
    if len(shape) == 2:
        return shape[1], 1
    _, channels, rows, columns = shape
    return rows * columns * channels, 1, columns * channels, channels
