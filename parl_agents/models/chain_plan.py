"""The oneDNN programs, forward and backward, of a chain of convolutions and linear layers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from ctypes import c_float, c_void_p
from typing import Any, NamedTuple

from parl_agents.errors import InputError
from parl_agents.models import onednn as dnn
from parl_agents.models.onednn import Memory

Shape = tuple[int, ...]


class Link(NamedTuple):
    """One layer. A linear one has no `stride`, and reads pictures with their channels last."""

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
def measure(links: tuple[Link, ...], shape: Shape) -> tuple[Shape, int]:
    """The shape of the output, and the number of multiplications. oneDNN would trust a wrong shape."""
    cost = 0
    for i, link in enumerate(links):
        link.check(shape if link.stride or not i else (shape[0], math.prod(shape[1:])))
        shape = link.output(shape)
        cost += shape[0] * math.prod(shape[2:]) * math.prod(link.weight)
    return shape, cost


def channels_last(shape: Shape) -> Shape:
    """The strides of NCHW pictures in NHWC memory, or of a matrix."""
    if len(shape) == 2:
        return shape[1], 1
    _, channels, rows, columns = shape
    return rows * columns * channels, 1, columns * channels, channels


class _Stage(NamedTuple):
    """What the backward pass needs of a layer's forward pass."""

    link: Link
    operation: c_void_p
    x_shape: Shape
    x: Memory
    y: Memory


class Plan:
    """For one shape of input. It holds the activations, so it serves one pass at a time.

    It is pointed at float32 tensors, of which all but `x` and the weights have their channels last.
    """

    def __init__(self, links: Sequence[Link], shape: Shape, strides: Shape, bfloat16: bool) -> None:
        self._build = build = dnn.Builder()
        self.forward = dnn.Program(build)
        self._backward: dict[tuple[bool, bool], dnn.Program] = {}
        self._pointed: dict[str, tuple[int, ...]] = {}
        self._stages: list[_Stage] = []
        self._dtype = dnn.BFLOAT16 if bfloat16 else dnn.FLOAT32
        layouts = [layout for link in links for layout in self._parameter_layouts(link)]
        self._parameters, self._gradients = (
            list(map(build.outside, layouts)),
            list(map(build.outside, layouts)),
        )
        self._x = x = build.outside(build.layout(shape, dnn.FLOAT32, strides))
        self._dx = build.outside(self._plain(shape, dnn.FLOAT32))
        for i, link in enumerate(links):
            x, shape = self._plan_forward(link, x, shape, is_last=i == len(links) - 1), link.output(shape)
        self._y, self._dy = x, build.outside(x.layout)

    @property
    def size(self) -> int:
        """In bytes."""
        return self._build.size

    def point_forward(self, *addresses: int) -> None:
        """At the input, the output, and each weight and bias."""
        self._point("forward", (self._x, self._y, *self._parameters), addresses)

    def point_backward(self, *addresses: int) -> None:
        """At the gradients of the output, the input and, if they are wanted, each weight and bias."""
        self._point("backward", (self._dy, self._dx, *self._gradients), addresses)

    def _point(self, way: str, memories: Sequence[Memory], addresses: tuple[int, ...]) -> None:
        if self._pointed.get(way) != addresses:
            self._pointed[way] = addresses
            for memory, address in zip(memories, addresses, strict=False):
                memory.point_at(address)

    def backward(self, for_x: bool, for_parameters: bool) -> dnn.Program:
        if (for_x, for_parameters) not in self._backward:
            self._backward[for_x, for_parameters] = self._plan_backward(for_x, for_parameters)
        return self._backward[for_x, for_parameters]

    def _plan_forward(self, link: Link, x: Memory, shape: Shape, is_last: bool) -> Memory:
        build, dtype, y_shape, i = self._build, self._dtype, link.output(shape), len(self._stages)
        if len(shape) > len(y_shape):  # Pictures, read as vectors.
            shape = shape[0], link.weight[0]
            x = build.alias(x, self._plain(shape, dtype))
        layout = self._plain(y_shape, dnn.FLOAT32 if is_last else dtype)
        y = build.outside(layout) if is_last else build.inside(layout)
        weight, bias = self._parameters[2 * i : 2 * i + 2]
        layouts = self._plain(shape, dtype), self._any_weight(link, dtype), bias.layout, y.layout
        operation = self._operation(link, "forward", layouts)
        x = self.forward.converted(x, dnn.wanted(operation, dnn.SRC))
        self.forward.add(operation, {dnn.SRC: x, dnn.WEIGHTS: weight, dnn.BIAS: bias}, {dnn.DST: y})
        self._stages.append(_Stage(link, operation, shape, x, y))
        return y

    def _plan_backward(self, for_x: bool, for_parameters: bool) -> dnn.Program:
        build, program, dy, dtype = self._build, dnn.Program(self._build), self._dy, self._dtype
        for i, stage in reversed(list(enumerate(self._stages))):
            link, hint, x_shape, x, y = stage
            if link.relu:
                dy = self._through_relu(program, y, dy)
            dy = program.converted(dy, self._plain(link.output(x_shape), dtype))
            if for_parameters:
                d_weight, d_bias = self._gradients[2 * i : 2 * i + 2]
                any_weight = self._any_weight(link, dnn.FLOAT32)
                layouts = self._plain(x_shape, dtype), any_weight, d_bias.layout, dy.layout
                program.add(
                    self._operation(link, "backward_weights", layouts, hint),
                    {dnn.SRC: x, dnn.DIFF_DST: dy},
                    {dnn.DIFF_WEIGHTS: d_weight, dnn.DIFF_BIAS: d_bias},
                )
            if i or for_x:
                dx = build.inside(self._plain(x_shape, dtype)) if i else self._dx
                program.add(
                    self._operation(
                        link, "backward_data", (dx.layout, self._any_weight(link, dtype), dy.layout), hint
                    ),
                    {dnn.WEIGHTS: self._parameters[2 * i], dnn.DIFF_DST: dy},
                    {dnn.DIFF_SRC: dx},
                )
                dy = build.alias(dx, self._stages[i - 1].y.layout) if i else dx
        return program

    def _through_relu(self, program: dnn.Program, y: Memory, dy: Memory) -> Memory:
        build, zeros = self._build, (c_float(0), c_float(0))
        both = dnn.RELU_FROM_OUTPUT, y.layout, y.layout
        hint = build.operation("eltwise_forward", build.engine, dnn.FORWARD, *both, *zeros)
        operation = build.operation("eltwise_backward", build.engine, *both, y.layout, *zeros, hint)
        dz = build.inside(y.layout) if dy is self._dy else dy
        program.add(operation, {dnn.DST: y, dnn.DIFF_DST: dy}, {dnn.DIFF_SRC: dz})
        return dz

    def _operation(self, link: Link, direction: str, layouts: Sequence[Any], *hint: c_void_p) -> c_void_p:
        before: list[Any] = [self._build.engine, *([] if hint else [dnn.FORWARD])]
        after = []
        if link.stride:
            before.append(dnn.DIRECT)
            after = [dnn.numbers(pair) for pair in (link.stride, (0, 0), *[[link.padding] * 2] * 2)]
        name = f"{'convolution' if link.stride else 'inner_product'}_{direction}"
        return self._build.operation(name, *before, *layouts, *after, *hint, relu=link.relu and not hint)

    def _plain(self, shape: Shape, dtype: int) -> c_void_p:
        return self._build.layout(shape, dtype, channels_last(shape))

    def _any_weight(self, link: Link, dtype: int) -> c_void_p:
        return self._build.layout(link.weight if link.stride else link.weight[::-1], dtype)

    def _parameter_layouts(self, link: Link) -> tuple[c_void_p, c_void_p]:
        shape = link.weight if link.stride else link.weight[::-1]
        strides = [math.prod(shape[i + 1 :]) for i in range(4)] if link.stride else [1, shape[0]]
        weight = self._build.layout(shape, dnn.FLOAT32, strides)
        return weight, self._build.layout([link.outputs], dnn.FLOAT32, [1])
