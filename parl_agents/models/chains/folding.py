"""A strided convolution as one with fewer columns and more channels, whose gradients oneDNN takes faster."""

from __future__ import annotations

from ctypes import c_void_p

from parl_agents.models.chains import onednn as dnn
from parl_agents.models.chains.links import Link, Shape
from parl_agents.models.chains.onednn import Builder, Memory, Program
from parl_agents.models.chains.stages import Convolution, Stage, plain


def folds(link: Link, shape: Shape, dtype: int) -> bool:
    """The gain was measured in float32 with AVX-512. With AVX2 some layers lose."""
    step = link.stride[1]
    fits = step > 1 and not (link.padding or shape[3] % step or link.weight[3] % step)
    return fits and dtype == dnn.FLOAT32 and dnn.has_avx512()


class FoldedConvolution(Stage):
    """With the channels last, the pixels of one stride lie together, and can be read as one wider pixel."""

    def __init__(self, build: Builder, link: Link, shape: Shape, dtype: int) -> None:
        super().__init__(build, link, shape, dtype)
        folded = link._replace(weight=self._fold(link.weight), stride=(link.stride[0], 1))
        self._inner = Convolution(build, folded, self._fold(shape), dtype)

    def _forward(self, program: Program, weight: Memory, bias: Memory) -> None:
        weight = program.converted(weight, self._plain(self.link.weight))
        self._inner.parameters = [self._folded(weight, self.link.weight), bias]
        self._inner.forward(program, self._folded(self.x, self.shape), self.y)

    def to_parameters(self, program: Program, dy: Memory) -> None:
        d_weight, d_bias = self.gradients
        channels_last = self._build.inside(self._plain(self.link.weight))
        self._inner.gradients = [self._folded(channels_last, self.link.weight), d_bias]
        self._inner.to_parameters(program, dy)
        program.copy(channels_last, d_weight)

    def to_input(self, program: Program, dy: Memory, dx: Memory) -> None:
        self._inner.to_input(program, dy, self._folded(dx, self.shape))

    def _fold(self, shape: Shape) -> Shape:
        (count, channels, rows, columns), step = shape, self.link.stride[1]
        return count, channels * step, rows, columns // step

    def _folded(self, memory: Memory, shape: Shape) -> Memory:
        return self._build.alias(memory, self._plain(self._fold(shape)))

    def _plain(self, shape: Shape) -> c_void_p:
        return plain(self._build, shape, self._dtype)
