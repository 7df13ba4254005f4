"""Plans oneDNN's programs, forward and backward, for a chain of convolutions and linear layers."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Sequence
from ctypes import c_float, c_void_p
from typing import Any, NamedTuple

from parl_agents.backend import dnnl
from parl_agents.backend.dnnl import Builder, Memory, Program
from parl_agents.errors import InputError

Shape = tuple[int, ...]


class LayerSpec(NamedTuple):
    """Describes one layer. A linear one has no `stride`, and reads images with their channels last."""

    weight: Shape
    """The weight's shape in Paddle: [filters, channels, rows, columns], or [inputs, outputs]."""
    relu: bool
    stride: Shape = ()
    padding: int = 0

    @property
    def outputs(self) -> int:
        """The number of filters or output units."""
        return self.weight[0 if self.stride else 1]

    def check(self, shape: Shape) -> None:
        """Refuse an input of a shape that the layer cannot take."""
        if not self.stride:
            if shape[1:] != self.weight[:1]:
                raise InputError(f"This Linear takes [batch, {self.weight[0]}], not {list(shape)}.")
        elif len(shape) != 4 or shape[1] != self.weight[1] or min(self.output(shape)[2:]) < 1:
            raise InputError(
                f"This Conv2D takes [batch, {self.weight[1]}, height, width], at least "
                f"{list(self.weight[2:])} large, not {list(shape)}."
            )

    def output(self, shape: Shape) -> Shape:
        """Return the shape of the output for an input of this shape."""
        if not self.stride:
            return shape[0], self.outputs
        sides = zip(shape[2:], self.weight[2:], self.stride, strict=True)
        return shape[0], self.outputs, *((n + 2 * self.padding - k) // s + 1 for n, k, s in sides)


@functools.lru_cache(256)
def measure(specs: tuple[LayerSpec, ...], shape: Shape) -> tuple[Shape, int]:
    """Return the output's shape and the number of multiplications. oneDNN would trust a wrong shape."""
    cost = 0
    for i, spec in enumerate(specs):
        spec.check(shape if spec.stride or not i else (shape[0], math.prod(shape[1:])))
        shape = spec.output(shape)
        cost += shape[0] * math.prod(shape[2:]) * math.prod(spec.weight)
    return shape, cost


def nhwc_strides(shape: Shape) -> Shape:
    """Return the strides of NCHW images in NHWC memory, or of a matrix."""
    if len(shape) == 2:
        return shape[1], 1
    _, channels, rows, columns = shape
    return rows * columns * channels, 1, columns * channels, channels


class Plan:
    """Holds the programs and the activations for one shape of input, so it serves one pass at a time.

    It is pointed at float32 tensors, of which all but the input and the weights have their channels last.
    """

    def __init__(self, specs: Sequence[LayerSpec], shape: Shape, strides: Shape, bfloat16: bool) -> None:
        self._build = build = dnnl.Builder()
        self.forward = dnnl.Program(build)
        self._backward: dict[tuple[bool, bool], dnnl.Program] = {}
        self._pointed: dict[str, tuple[int, ...]] = {}
        self._dtype = dtype = dnnl.BFLOAT16 if bfloat16 else dnnl.FLOAT32
        self._x = x = build.outside(build.layout(shape, dnnl.FLOAT32, strides))
        self._dx = build.outside(plain(build, shape, dnnl.FLOAT32))
        self._stages: list[Stage] = []
        for i, spec in enumerate(specs):
            if len(shape) == 4 and not spec.stride:  # Images, read as vectors.
                shape = shape[0], spec.weight[0]
                x = build.alias(x, plain(build, shape, dtype))
            if i < len(specs) - 1:
                y = build.inside(plain(build, spec.output(shape), dtype))
            else:
                y = build.outside(plain(build, spec.output(shape), dnnl.FLOAT32))
            self._stages.append(_kind(spec, shape, dtype)(build, spec, shape, dtype))
            self._stages[-1].forward(self.forward, x, y)
            x, shape = y, spec.output(shape)
        self._y, self._dy = x, build.outside(x.layout)
        self._parameters = [memory for stage in self._stages for memory in stage.parameters]
        self._gradients = [memory for stage in self._stages for memory in stage.gradients]

    @property
    def size(self) -> int:
        """The memory that it holds, in bytes."""
        return self._build.size

    def point_forward(self, *addresses: int) -> None:
        """Point it at the input, the output, and each weight and bias."""
        self._point("forward", (self._x, self._y, *self._parameters), addresses)

    def point_backward(self, *addresses: int) -> None:
        """Point it at the gradients of the output, the input and, if wanted, each weight and bias."""
        self._point("backward", (self._dy, self._dx, *self._gradients), addresses)

    def _point(self, way: str, memories: Sequence[Memory], addresses: tuple[int, ...]) -> None:
        if self._pointed.get(way) != addresses:
            self._pointed[way] = addresses
            for memory, address in zip(memories, addresses, strict=False):
                memory.point_at(address)

    def backward(self, for_x: bool, for_parameters: bool) -> dnnl.Program:
        """Return the program for the gradients of the input, of the parameters, or of both."""
        if (for_x, for_parameters) not in self._backward:
            self._backward[for_x, for_parameters] = self._plan_backward(for_x, for_parameters)
        return self._backward[for_x, for_parameters]

    def _plan_backward(self, for_x: bool, for_parameters: bool) -> dnnl.Program:
        build, program, dy, dtype = self._build, dnnl.Program(self._build), self._dy, self._dtype
        for i, stage in reversed(list(enumerate(self._stages))):
            if stage.spec.relu:
                dy = self._through_relu(program, stage.y, dy)
            dy = program.converted(dy, plain(build, stage.spec.output(stage.shape), dtype))
            if for_parameters:
                stage.to_parameters(program, dy)
            if i:
                stage.to_input(program, dy, dx := build.inside(plain(build, stage.shape, dtype)))
                dy = build.alias(dx, self._stages[i - 1].y.layout)
            elif for_x:
                stage.to_input(program, dy, self._dx)
        return program

    def _through_relu(self, program: dnnl.Program, y: Memory, dy: Memory) -> Memory:
        build, zeros = self._build, (c_float(0), c_float(0))
        both = dnnl.RELU_FROM_OUTPUT, y.layout, y.layout
        hint = build.operation("eltwise_forward", build.engine, dnnl.FORWARD, *both, *zeros)
        operation = build.operation("eltwise_backward", build.engine, *both, y.layout, *zeros, hint)
        dz = build.inside(y.layout) if dy is self._dy else dy
        program.add(operation, {dnnl.DST: y, dnnl.DIFF_DST: dy}, {dnnl.DIFF_SRC: dz})
        return dz


def _kind(spec: LayerSpec, shape: Shape, dtype: int) -> type[Stage]:
    if not spec.stride:
        return Product
    return FoldedConvolution if folds(spec, shape, dtype) else Convolution


def plain(build: Builder, shape: Shape, dtype: int) -> c_void_p:
    """Return the layout of a dense tensor with its channels last."""
    return build.layout(shape, dtype, nhwc_strides(shape))


class Stage(abc.ABC):
    """Adds one layer's operations to a program, for inputs of one `shape` that are multiplied in `dtype`."""

    x: Memory
    y: Memory

    def __init__(self, build: Builder, spec: LayerSpec, shape: Shape, dtype: int) -> None:
        self._build, self.spec, self.shape, self._dtype = build, spec, shape, dtype
        layouts = [
            build.layout(one, dnnl.FLOAT32, [math.prod(one[i + 1 :]) for i in range(len(one))])
            for one in (spec.weight, (spec.outputs,) if spec.stride else (1, spec.outputs))
        ]
        self.parameters = list(map(build.outside, layouts))
        """The weight and the bias."""
        self.gradients = list(map(build.outside, layouts))

    def forward(self, program: Program, x: Memory, y: Memory) -> None:
        """Add the operations from the input `x` to the output `y`."""
        self.x, self.y = program.converted(x, plain(self._build, self.shape, self._dtype)), y
        self._forward(program, *self.parameters)

    @abc.abstractmethod
    def _forward(self, program: Program, weight: Memory, bias: Memory) -> None: ...

    @abc.abstractmethod
    def to_parameters(self, program: Program, dy: Memory) -> None:
        """Add the operations from the gradient of the output, before its ReLU, to `gradients`."""

    @abc.abstractmethod
    def to_input(self, program: Program, dy: Memory, dx: Memory) -> None:
        """Add the operations from that gradient to the input's, `dx`."""


class Convolution(Stage):
    """The stage of a convolution."""

    def _forward(self, program: Program, weight: Memory, bias: Memory) -> None:
        layouts = self.x.layout, self._any_weight(self._dtype), bias.layout, self.y.layout
        self._hint = self._build.operation(
            "convolution_forward",
            self._build.engine,
            dnnl.FORWARD,
            *self._form(*layouts),
            relu=self.spec.relu,
        )
        program.add(self._hint, {dnnl.SRC: self.x, dnnl.WEIGHTS: weight, dnnl.BIAS: bias}, {dnnl.DST: self.y})

    def to_parameters(self, program: Program, dy: Memory) -> None:
        d_weight, d_bias = self.gradients
        program.add(
            self._backward(
                "weights", self.x.layout, self._any_weight(dnnl.FLOAT32), d_bias.layout, dy.layout
            ),
            {dnnl.SRC: self.x, dnnl.DIFF_DST: dy},
            {dnnl.DIFF_WEIGHTS: d_weight, dnnl.DIFF_BIAS: d_bias},
        )

    def to_input(self, program: Program, dy: Memory, dx: Memory) -> None:
        program.add(
            self._backward("data", dx.layout, self._any_weight(self._dtype), dy.layout),
            {dnnl.WEIGHTS: self.parameters[0], dnnl.DIFF_DST: dy},
            {dnnl.DIFF_SRC: dx},
        )

    def _backward(self, to: str, *layouts: c_void_p) -> c_void_p:
        build = self._build
        return build.operation(f"convolution_backward_{to}", build.engine, *self._form(*layouts), self._hint)

    def _form(self, *layouts: c_void_p) -> list[Any]:
        dilation, padding = (0, 0), (self.spec.padding,) * 2
        return [dnnl.DIRECT, *layouts, *map(dnnl.numbers, (self.spec.stride, dilation, padding, padding))]

    def _any_weight(self, dtype: int) -> c_void_p:
        return self._build.layout(self.spec.weight, dtype)


class Product(Stage):
    """The stage of a linear layer, as a matrix product.

    oneDNN's own linear layer would first rearrange the weight, which takes longer than acting.
    """

    def _forward(self, program: Program, weight: Memory, bias: Memory) -> None:
        self._weight = program.converted(weight, plain(self._build, self.spec.weight, self._dtype))
        self._multiply(program, self.x, self._weight, self.y, bias, self.spec.relu)

    def to_parameters(self, program: Program, dy: Memory) -> None:
        d_weight, d_bias = self.gradients
        self._multiply(program, self._transposed(self.x, self.shape), dy, d_weight)
        self._multiply(program, self._build.ones(self.shape[0], self._dtype), dy, d_bias)

    def to_input(self, program: Program, dy: Memory, dx: Memory) -> None:
        self._multiply(program, dy, self._transposed(self._weight, self.spec.weight), dx)

    def _transposed(self, matrix: Memory, shape: Shape) -> Memory:
        # A single row or column is its own transpose in memory, and oneDNN misreads it with other strides.
        strides = (shape[0], 1) if 1 in shape else (1, shape[1])
        return self._build.alias(matrix, self._build.layout(shape[::-1], self._dtype, strides))

    def _multiply(
        self,
        program: Program,
        a: Memory,
        b: Memory,
        to: Memory,
        bias: Memory | None = None,
        relu: bool = False,
    ) -> None:
        layouts = a.layout, b.layout, bias and bias.layout, to.layout
        operation = self._build.operation("matmul", self._build.engine, *layouts, relu=relu)
        program.add(
            operation, {dnnl.SRC: a, dnnl.WEIGHTS: b} | ({dnnl.BIAS: bias} if bias else {}), {dnnl.DST: to}
        )


def folds(spec: LayerSpec, shape: Shape, dtype: int) -> bool:
    """Return whether to fold this convolution. That gains in float32 with AVX-512, and can lose with AVX2."""
    step = spec.stride[1]
    fits = step > 1 and not (spec.padding or shape[3] % step or spec.weight[3] % step)
    return fits and dtype == dnnl.FLOAT32 and dnnl.has_avx512()


class FoldedConvolution(Stage):
    """A convolution that reads the pixels of one stride, which lie together, as one wider pixel."""

    def __init__(self, build: Builder, spec: LayerSpec, shape: Shape, dtype: int) -> None:
        super().__init__(build, spec, shape, dtype)
        folded = spec._replace(weight=self._fold(spec.weight), stride=(spec.stride[0], 1))
        self._inner = Convolution(build, folded, self._fold(shape), dtype)

    def _forward(self, program: Program, weight: Memory, bias: Memory) -> None:
        weight = program.converted(weight, self._plain(self.spec.weight))
        self._inner.parameters = [self._folded(weight, self.spec.weight), bias]
        self._inner.forward(program, self._folded(self.x, self.shape), self.y)

    def to_parameters(self, program: Program, dy: Memory) -> None:
        d_weight, d_bias = self.gradients
        channels_last = self._build.inside(self._plain(self.spec.weight))
        self._inner.gradients = [self._folded(channels_last, self.spec.weight), d_bias]
        self._inner.to_parameters(program, dy)
        program.copy(channels_last, d_weight)

    def to_input(self, program: Program, dy: Memory, dx: Memory) -> None:
        self._inner.to_input(program, dy, self._folded(dx, self.shape))

    def _fold(self, shape: Shape) -> Shape:
        (count, channels, rows, columns), step = shape, self.spec.stride[1]
        return count, channels * step, rows, columns // step

    def _folded(self, memory: Memory, shape: Shape) -> Memory:
        return self._build.alias(memory, self._plain(self._fold(shape)))

    def _plain(self, shape: Shape) -> c_void_p:
        return plain(self._build, shape, self._dtype)
