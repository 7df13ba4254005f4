"""Runs convolutions, linear layers and ReLUs on the CPU as one step, eagerly or in a graph."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from parl_agents.backend import modes, recording
from parl_agents.backend.onednn import dnnl
from parl_agents.backend.onednn.passes import Pass, Work
from parl_agents.backend.onednn.specs import LayerSpec, measure, nhwc_strides

_LEAST_FOR_A_CALL = 1e6
"""With fewer multiplications, linear layers gain less than the call costs."""


class Fusable(nn.Layer):
    """A layer with a `weight` and a `bias` that oneDNN can run."""

    gains_alone = True
    bfloat16 = False
    """Multiply in bfloat16 in training, if the CPU can."""

    def forward(self, x: Tensor) -> Tensor:
        fused = self.gains_alone and _fused([[self]], [x], called=self)
        return fused[0] if fused else self.stock(x)

    def stock(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def spec(self) -> LayerSpec:
        raise NotImplementedError


class FusedSequential:
    """Calls layers and functions in turn, and gives what `nn.Sequential` would. It keeps no weights.

    Paddle's own operations do it in an export, on a GPU, where a layer has a hook, and where oneDNN is
    missing or would gain nothing. Images come out as NCHW views of NHWC memory, which it reads as it is.
    """

    def __init__(self, *steps: Callable[[Tensor], Tensor]) -> None:
        self._steps = steps

    def __call__(self, x: Tensor) -> Tensor:
        return FusedSequential.each([self], [x])[0]

    @staticmethod
    def each(networks: Sequence[FusedSequential], xs: Sequence[Tensor]) -> list[Tensor]:
        """Each on its input, side by side on the cores."""
        if fused := _fused([network._steps for network in networks], xs):
            return fused
        ys = list(xs)
        for i, network in enumerate(networks):
            for step in network._steps:
                ys[i] = step(ys[i])
        return ys


def _fused(
    networks: Sequence[Sequence[Any]], xs: Sequence[Tensor], called: Any = None
) -> list[Tensor] | None:
    """None unless oneDNN can run them all. The hooks of the layer that was `called` fire anyway."""
    active, works, parameters = recording.current(), [], []
    if modes.current().stock or not (active or paddle.in_dynamic_mode()) or dnnl.library() is None:
        return None
    for steps, x in zip(networks, xs, strict=True):
        layers, specs = _read(steps, called)
        if (
            not specs
            or x.dtype != paddle.float32
            or (specs[0].stride if active else not x.place.is_cpu_place())
        ):
            return None
        if measure(specs, tuple(x.shape))[1] < (1 if specs[0].stride else _LEAST_FOR_A_CALL):
            return None
        parameters += (own := [one for layer in layers for one in (layer.weight, layer.bias)])
        own = [active.original(one) if active and one is not None else one for one in own]
        if not _is_intact(own, specs):
            return None
        bfloat16 = layers[0].bfloat16 and modes.current().mixed and dnnl.has_bfloat16()
        works.append(Work(specs, own, bfloat16, tuple(x.shape), nhwc_strides(tuple(x.shape))))
    if active:
        return active.python_ops.add(_FusedOp(works, active), list(xs), parameters)
    xs = [
        x if tuple(x.get_strides()) == work.strides else x.contiguous()
        for x, work in zip(xs, works, strict=True)
    ]
    works = [work._replace(strides=tuple(x.get_strides())) for x, work in zip(xs, works, strict=True)]
    if paddle.is_grad_enabled() and not all(tensor.stop_gradient for tensor in (*xs, *parameters)):
        return _Step.apply(Pass(works, keep=True), *xs, *parameters)
    one = Pass(works, keep=False)
    one.forward(xs, ys := one.new_outputs())
    return ys


def _read(steps: Sequence[Any], called: Any) -> tuple[list[Fusable], tuple[LayerSpec, ...]]:
    """The layers with their specs, or none if a step is unknown."""
    layers: list[Fusable] = []
    specs: list[LayerSpec] = []
    waiting = list(steps)
    while waiting:
        step = waiting.pop(0)
        if step is F.relu and specs:
            specs[-1] = specs[-1]._replace(relu=True)
        elif step is called or (_is_as_built(step, Fusable) and not modes.has_hooks(step)):
            layers.append(step)
            specs.append(step.spec())
        elif _is_as_built(step, nn.Sequential) and not modes.has_hooks(step):
            waiting[:0] = step.children()
        elif step is not flatten_maps:  # A linear layer's spec implies it.
            return [], ()
    return layers, tuple(specs)


def _is_as_built(step: Any, kind: type[nn.Layer]) -> bool:
    return getattr(getattr(step, "forward", None), "__func__", None) is kind.forward


def _is_intact(parameters: Sequence[Tensor], specs: Sequence[LayerSpec]) -> bool:
    """oneDNN reads the weights' memory as the specs lay it out, whatever a user has put there, and where."""
    shapes = [shape for spec in specs for shape in (spec.weight, (spec.outputs,))]
    return all(
        one is not None
        and (tuple(one.shape), one.dtype) == (shape, paddle.float32)
        and one.is_contiguous()
        and one.place.is_cpu_place()
        for one, shape in zip(parameters, shapes, strict=True)
    )


def flatten_maps(x: Tensor) -> Tensor:
    """Feature maps as vectors, with their channels last as in memory. Vectors stay as they are."""
    return x if x.ndim == 2 else x.transpose([0, 2, 3, 1]).reshape([-1, math.prod(x.shape[1:])])


def allow_bfloat16(model: nn.Layer) -> None:
    for layer in model.sublayers():
        if isinstance(layer, Fusable):
            layer.bfloat16 = True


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
    def __init__(self, works: Sequence[Work], active: recording.Recording) -> None:
        self._pass, self._eagerly = Pass(works, keep=True), active.eagerly
        self.shapes: Sequence[Sequence[int]] = self._pass.shapes
        with self._eagerly():
            self._ys = self._pass.new_outputs()

    def forward(self, *xs: Tensor) -> Sequence[Tensor]:
        self._read_again = xs
        self._pass.forward(xs, self._ys)
        return self._ys

    def backward(self, needed: Sequence[bool]) -> Callable[..., Sequence[Tensor]]:
        with self._eagerly():
            return _backward(self._pass, needed)


def _backward(one: Pass, needed: Sequence[bool]) -> Callable[..., list[Tensor]]:
    """From the gradients of the outputs to those that are `needed`, of the inputs and then the weights."""
    count = len(one.shapes)
    dxs, shares = one.new_gradients(any(needed[:count]), any(needed[count:]))

    def run(*dys: Tensor) -> list[Tensor]:
        gradients = one.backward(dys, dxs, shares)
        return [*itertools.compress(dxs, needed[:count]), *itertools.compress(gradients, needed[count:])]

    return run
