"""Runs a chain of convolutions and linear layers on the CPU as one step, eager or in a traced graph."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from parl_agents.backend import graphs
from parl_agents.backend.onednn import dnnl
from parl_agents.backend.onednn.passes import Pass, Work
from parl_agents.backend.onednn.specs import measure, nhwc_strides

_LEAST_FOR_A_CALL = 1e6
"""With fewer multiplications, linear layers gain less than the call costs."""


class FusedSequential:
    """Calls layers that have a `spec` and a `stock` way, each perhaps followed by a ReLU.

    Paddle's own operations do it in an export, on a GPU, and where oneDNN is missing or would gain
    nothing. Images come out as NCHW views of NHWC memory, which the next chain reads as it is.
    """

    def __init__(self, layers: Sequence[Any], relus: Sequence[bool]) -> None:
        self._layers = layers
        self._specs = tuple(layer.spec(relu) for layer, relu in zip(layers, relus, strict=True))
        self.bfloat16 = False
        """Multiply in bfloat16 while the layers are in training mode, if the CPU can."""

    def __call__(self, x: Tensor) -> Tensor:
        return together([self], [x])[0]

    def _stock(self, x: Tensor) -> Tensor:
        for layer, spec in zip(self._layers, self._specs, strict=True):
            x = layer.stock(x if spec.stride else flatten_maps(x))
            x = nn.functional.relu(x) if spec.relu else x
        return x

    def _can_fuse(self, x: Tensor) -> bool:
        has_images = bool(self._specs[0].stride)
        if paddle.in_dynamic_mode():
            is_here = x.dtype == paddle.float32 and x.place.is_cpu_place() and self._is_intact()
        else:
            is_here = graphs.is_recording() and not has_images
        least = 1 if has_images else _LEAST_FOR_A_CALL
        return is_here and measure(self._specs, tuple(x.shape))[1] >= least and dnnl.library() is not None

    def _is_intact(self) -> bool:
        """oneDNN reads the weights' memory as it was laid out, whatever a user has put there since."""
        shapes = [shape for spec in self._specs for shape in (spec.weight, (spec.outputs,))]
        return all(
            one is not None
            and (tuple(one.shape), one.dtype) == (shape, paddle.float32)
            and one.is_contiguous()
            for one, shape in zip(self._parameters(), shapes, strict=True)
        )

    def _parameters(self) -> list[Tensor]:
        return [getattr(layer, name) for layer in self._layers for name in ("weight", "bias")]

    def _work(self, parameters: list[Tensor], shape: Sequence[int], strides: Sequence[int]) -> Work:
        bfloat16 = self.bfloat16 and self._layers[0].training and dnnl.has_bfloat16()
        return Work(self._specs, parameters, bfloat16, tuple(shape), tuple(strides))


def together(chains: Sequence[FusedSequential], xs: Sequence[Tensor]) -> list[Tensor]:
    """Each chain on its input, side by side on the cores."""
    if not all(map(FusedSequential._can_fuse, chains, xs)):
        return list(map(FusedSequential._stock, chains, xs))
    each = [chain._parameters() for chain in chains]
    parameters = list(itertools.chain(*each))
    if not paddle.in_dynamic_mode():
        works = [
            chain._work(list(map(graphs.original, own)), x.shape, nhwc_strides(tuple(x.shape)))
            for chain, own, x in zip(chains, each, xs, strict=True)
        ]
        return graphs.python_op(_FusedOp(works), list(xs), parameters)
    xs = [x if tuple(x.get_strides()) == nhwc_strides(tuple(x.shape)) else x.contiguous() for x in xs]
    works = [
        chain._work(own, x.shape, x.get_strides()) for chain, own, x in zip(chains, each, xs, strict=True)
    ]
    if paddle.is_grad_enabled() and not all(tensor.stop_gradient for tensor in (*xs, *parameters)):
        return _Step.apply(Pass(works, keep=True), *xs, *parameters)
    one = Pass(works, keep=False)
    one.forward(xs, ys := one.new_outputs())
    return ys


def flatten_maps(x: Tensor) -> Tensor:
    """Feature maps as vectors, with their channels last as in memory. Vectors stay as they are."""
    return x if x.ndim == 2 else x.transpose([0, 2, 3, 1]).reshape([-1, math.prod(x.shape[1:])])


def allow_bfloat16(model: nn.Layer) -> None:
    for layer in model.sublayers(include_self=True):
        if isinstance(chain := getattr(layer, "_fused", None), FusedSequential):
            chain.bfloat16 = True


class _Step(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, one: Pass, *sources: Tensor) -> list[Tensor]:
        xs, ys = sources[: len(one.shapes)], one.new_outputs()
        one.forward(xs, ys)
        ctx.one, ctx.needed = one, [not tensor.stop_gradient for tensor in sources]
        ctx.read_again = [tensor.detach() for tensor in (*sources, *ys)]
        return ys

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        dys = tuple((dy.transpose([0, 2, 3, 1]) if dy.ndim == 4 else dy).contiguous() for dy in dys)
        found = iter(_backward(ctx.one, ctx.needed)(*dys))
        return tuple(next(found) if is_needed else None for is_needed in ctx.needed)


class _FusedOp:
    def __init__(self, works: Sequence[Work]) -> None:
        self._pass = Pass(works, keep=True)
        self.shapes: Sequence[Sequence[int]] = self._pass.shapes
        with graphs.eagerly():
            self._ys = self._pass.new_outputs()

    def forward(self, *xs: Tensor) -> Sequence[Tensor]:
        self._read_again = xs
        self._pass.forward(xs, self._ys)
        return self._ys

    def backward(self, needed: Sequence[bool]) -> Callable[..., Sequence[Tensor]]:
        with graphs.eagerly():
            return _backward(self._pass, needed)


def _backward(one: Pass, needed: Sequence[bool]) -> Callable[..., list[Tensor]]:
    """From the gradients of the outputs to those that are `needed`, of the inputs and then the weights."""
    count = len(one.shapes)
    dxs, shares = one.new_gradients(any(needed[:count]), any(needed[count:]))

    def run(*dys: Tensor) -> list[Tensor]:
        gradients = one.backward(dys, dxs, shares)
        return [*itertools.compress(dxs, needed[:count]), *itertools.compress(gradients, needed[count:])]

    return run
