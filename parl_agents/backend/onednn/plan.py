"""The oneDNN programs, forward and backward, of a sequence of convolutions and linear layers."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_float

from parl_agents.backend.onednn import dnnl as dnn
from parl_agents.backend.onednn.dnnl import Memory
from parl_agents.backend.onednn.specs import LayerSpec, Shape
from parl_agents.backend.onednn.stages import Convolution, FoldedConvolution, Product, Stage, folds, plain


class Plan:
    """For one shape of input. It holds the activations, so it serves one pass at a time.

    It is pointed at float32 tensors, of which all but `x` and the weights have their channels last.
    """

    def __init__(self, specs: Sequence[LayerSpec], shape: Shape, strides: Shape, bfloat16: bool) -> None:
        self._build = build = dnn.Builder()
        self.forward = dnn.Program(build)
        self._backward: dict[tuple[bool, bool], dnn.Program] = {}
        self._pointed: dict[str, tuple[int, ...]] = {}
        self._dtype = dtype = dnn.BFLOAT16 if bfloat16 else dnn.FLOAT32
        self._x = x = build.outside(build.layout(shape, dnn.FLOAT32, strides))
        self._dx = build.outside(plain(build, shape, dnn.FLOAT32))
        self._stages: list[Stage] = []
        for i, spec in enumerate(specs):
            if len(shape) == 4 and not spec.stride:  # Images, read as vectors.
                shape = shape[0], spec.weight[0]
                x = build.alias(x, plain(build, shape, dtype))
            if i < len(specs) - 1:
                y = build.inside(plain(build, spec.output(shape), dtype))
            else:
                y = build.outside(plain(build, spec.output(shape), dnn.FLOAT32))
            self._stages.append(_kind(spec, shape, dtype)(build, spec, shape, dtype))
            self._stages[-1].forward(self.forward, x, y)
            x, shape = y, spec.output(shape)
        self._y, self._dy = x, build.outside(x.layout)
        self._parameters = [memory for stage in self._stages for memory in stage.parameters]
        self._gradients = [memory for stage in self._stages for memory in stage.gradients]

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

    def _plan_backward(self, for_x: bool, for_parameters: bool) -> dnn.Program:
        build, program, dy, dtype = self._build, dnn.Program(self._build), self._dy, self._dtype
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

    def _through_relu(self, program: dnn.Program, y: Memory, dy: Memory) -> Memory:
        build, zeros = self._build, (c_float(0), c_float(0))
        both = dnn.RELU_FROM_OUTPUT, y.layout, y.layout
        hint = build.operation("eltwise_forward", build.engine, dnn.FORWARD, *both, *zeros)
        operation = build.operation("eltwise_backward", build.engine, *both, y.layout, *zeros, hint)
        dz = build.inside(y.layout) if dy is self._dy else dy
        program.add(operation, {dnn.DST: y, dnn.DIFF_DST: dy}, {dnn.DIFF_SRC: dz})
        return dz


def _kind(spec: LayerSpec, shape: Shape, dtype: int) -> type[Stage]:
    if not spec.stride:
        return Product
    return FoldedConvolution if folds(spec, shape, dtype) else Convolution
