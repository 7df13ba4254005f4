"""The oneDNN operations of each kind of layer."""

from __future__ import annotations

import abc
import math
from ctypes import c_void_p
from typing import Any

from parl_agents.backend.onednn import dnnl as dnn
from parl_agents.backend.onednn.dnnl import Builder, Memory, Program
from parl_agents.backend.onednn.specs import LayerSpec, Shape, nhwc_strides


def plain(build: Builder, shape: Shape, dtype: int) -> c_void_p:
    return build.layout(shape, dtype, nhwc_strides(shape))


class Stage(abc.ABC):
    """One layer for inputs of one `shape`, multiplied in `dtype`. Its methods add steps to a program."""

    x: Memory
    y: Memory

    def __init__(self, build: Builder, spec: LayerSpec, shape: Shape, dtype: int) -> None:
        self._build, self.spec, self.shape, self._dtype = build, spec, shape, dtype
        layouts = [
            build.layout(one, dnn.FLOAT32, [math.prod(one[i + 1 :]) for i in range(len(one))])
            for one in (spec.weight, (spec.outputs,) if spec.stride else (1, spec.outputs))
        ]
        self.parameters = list(map(build.outside, layouts))
        """The weight and the bias."""
        self.gradients = list(map(build.outside, layouts))

    def forward(self, program: Program, x: Memory, y: Memory) -> None:
        self.x, self.y = program.converted(x, plain(self._build, self.shape, self._dtype)), y
        self._forward(program, *self.parameters)

    @abc.abstractmethod
    def _forward(self, program: Program, weight: Memory, bias: Memory) -> None: ...

    @abc.abstractmethod
    def to_parameters(self, program: Program, dy: Memory) -> None:
        """From the gradient of the output, before its ReLU, to `gradients`."""

    @abc.abstractmethod
    def to_input(self, program: Program, dy: Memory, dx: Memory) -> None: ...


class Convolution(Stage):
    def _forward(self, program: Program, weight: Memory, bias: Memory) -> None:
        layouts = self.x.layout, self._any_weight(self._dtype), bias.layout, self.y.layout
        self._hint = self._build.operation(
            "convolution_forward", self._build.engine, dnn.FORWARD, *self._form(*layouts), relu=self.spec.relu
        )
        program.add(self._hint, {dnn.SRC: self.x, dnn.WEIGHTS: weight, dnn.BIAS: bias}, {dnn.DST: self.y})

    def to_parameters(self, program: Program, dy: Memory) -> None:
        d_weight, d_bias = self.gradients
        program.add(
            self._backward("weights", self.x.layout, self._any_weight(dnn.FLOAT32), d_bias.layout, dy.layout),
            {dnn.SRC: self.x, dnn.DIFF_DST: dy},
            {dnn.DIFF_WEIGHTS: d_weight, dnn.DIFF_BIAS: d_bias},
        )

    def to_input(self, program: Program, dy: Memory, dx: Memory) -> None:
        program.add(
            self._backward("data", dx.layout, self._any_weight(self._dtype), dy.layout),
            {dnn.WEIGHTS: self.parameters[0], dnn.DIFF_DST: dy},
            {dnn.DIFF_SRC: dx},
        )

    def _backward(self, to: str, *layouts: c_void_p) -> c_void_p:
        build = self._build
        return build.operation(f"convolution_backward_{to}", build.engine, *self._form(*layouts), self._hint)

    def _form(self, *layouts: c_void_p) -> list[Any]:
        dilation, padding = (0, 0), (self.spec.padding,) * 2
        return [dnn.DIRECT, *layouts, *map(dnn.numbers, (self.spec.stride, dilation, padding, padding))]

    def _any_weight(self, dtype: int) -> c_void_p:
        return self._build.layout(self.spec.weight, dtype)


class Product(Stage):
    """A linear layer. oneDNN's own would first rearrange the weight, which takes longer than acting."""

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
            operation, {dnn.SRC: a, dnn.WEIGHTS: b} | ({dnn.BIAS: bias} if bias else {}), {dnn.DST: to}
        )


def folds(spec: LayerSpec, shape: Shape, dtype: int) -> bool:
    """The gain was measured in float32 with AVX-512. With AVX2 some layers lose."""
    step = spec.stride[1]
    fits = step > 1 and not (spec.padding or shape[3] % step or spec.weight[3] % step)
    return fits and dtype == dnn.FLOAT32 and dnn.has_avx512()


class FoldedConvolution(Stage):
    """With the channels last, the pixels of one stride lie together, and can be read as one wider pixel."""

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
