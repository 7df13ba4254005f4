"""Runs convolutions, linear layers and ReLUs on the CPU as one eager step of oneDNN.

This module joins autograd, and shares a batch among the cores. `plans` chooses oneDNN's
operations, and `dnnl` calls them.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from parl_agents._runtime import cores
from parl_agents.backend import dnnl, modes, process, recording
from parl_agents.backend.plans import LayerSpec, Plan, Shape, measure, nhwc_strides
from parl_agents.backend.python_values import machinery

_LARGE = 250_000
"""From this many weights on, a layer gains by oneDNN even alone."""
_Pair = tuple[int, int]
_LEAST_FOR_A_CALL = 1e6
"""With fewer multiplications, linear layers gain less than the call costs."""
_CPU = paddle.CPUPlace()
_LEAST_FOR_A_THREAD = 15e6
"""Fewer multiplications than these are over before a thread has woken."""
_MOST_ROWS = 512
"""A piece has at most this many rows, so that large batches of any size share most of their plans."""
_MOST_IDLE_BYTES = 300e6


class Fusable(nn.Layer):
    """The base of layers with a `weight` and a `bias` that oneDNN can run."""

    gains_alone = True
    bfloat16 = False
    """Whether it multiplies in bfloat16 during training, if the CPU can."""

    def forward(self, x: Tensor) -> Tensor:
        fused = self.gains_alone and _fused([[self]], [x], called=self)
        return fused[0] if fused else self.stock(x)

    def stock(self, x: Tensor) -> Tensor:
        """Compute the layer with Paddle's own operations."""
        raise NotImplementedError

    def spec(self) -> LayerSpec:
        """Describe the layer to oneDNN."""
        raise NotImplementedError


def affine(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Return `bias + x @ weight`. The gradient of Paddle's `addmm` crashes on a bias that needs none."""
    if bias.stop_gradient and paddle.is_grad_enabled():
        return bias + paddle.matmul(x, weight)
    return paddle.addmm(bias, x, weight)


class Linear(Fusable, nn.Linear):
    """`paddle.nn.Linear` on [N, inputs]. A small one is an `addmm`, which takes half the time."""

    def __init__(self, inputs: int, outputs: int, weight_attr: Any = None) -> None:
        super().__init__(inputs, outputs, weight_attr)
        self.gains_alone = inputs * outputs >= _LARGE

    def stock(self, x: Tensor) -> Tensor:
        if (paddle.in_dynamic_mode() or recording.current()) and not modes.current().stock:
            return affine(self.bias, x, self.weight)
        return nn.Linear.forward(self, x)

    def spec(self) -> LayerSpec:
        return LayerSpec(tuple(self.weight.shape), False)


class Conv2D(Fusable, nn.Conv2D):
    """`paddle.nn.Conv2D`, with the same weights and results, and a ReLU after it if `relu`.

    Inputs and outputs are NCHW, but outputs are views of NHWC memory, which the next such layer
    reads without a copy. On a GPU, in a static graph, or for other dtypes the stock layer runs.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | _Pair,
        stride: int | _Pair = 1,
        padding: int = 0,
        *,
        relu: bool = False,
        weight_attr: Any = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, weight_attr=weight_attr)
        self._margin, self._relu = padding, relu

    def stock(self, x: Tensor) -> Tensor:
        y = nn.Conv2D.forward(self, x)
        return nn.functional.relu(y) if self._relu else y

    def spec(self) -> LayerSpec:
        return LayerSpec(tuple(self.weight.shape), self._relu, tuple(self._stride), self._margin)


@machinery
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
        """Run each network on its input, side by side on the cores."""
        if fused := _fused([network._steps for network in networks], xs):
            return fused
        ys = list(xs)
        for i, network in enumerate(networks):
            for step in network._steps:
                ys[i] = step(ys[i])
        return ys


def _fused(chains: Sequence[Sequence[Any]], xs: Sequence[Tensor], called: Any = None) -> list[Tensor] | None:
    """Run the chains, or return None unless oneDNN can run them all. `called` has had its hooks fire."""
    networks, parameters = [], []
    if modes.current().stock or not paddle.in_dynamic_mode() or dnnl.library() is None:
        return None
    for steps, x in zip(chains, xs, strict=True):
        layers, specs = _read(steps, called)
        if not specs or x.dtype != paddle.float32 or not x.place.is_cpu_place():
            return None
        if measure(specs, tuple(x.shape))[1] < (1 if specs[0].stride else _LEAST_FOR_A_CALL):
            return None
        parameters += (own := [one for layer in layers for one in (layer.weight, layer.bias)])
        if not _is_intact(own, specs):
            return None
        bfloat16 = layers[0].bfloat16 and modes.current().mixed and dnnl.has_bfloat16()
        networks.append(NetworkSpec(specs, own, bfloat16, tuple(x.shape), nhwc_strides(tuple(x.shape))))
    xs = [
        x if tuple(x.get_strides()) == network.strides else x.contiguous()
        for x, network in zip(xs, networks, strict=True)
    ]
    networks = [
        network._replace(strides=tuple(x.get_strides())) for x, network in zip(xs, networks, strict=True)
    ]
    if paddle.is_grad_enabled() and not all(tensor.stop_gradient for tensor in (*xs, *parameters)):
        return _Step.apply(FusedPass(networks, keep=True), *xs, *parameters)
    one = FusedPass(networks, keep=False)
    one.forward(xs, ys := one.new_outputs())
    return ys


def _read(steps: Sequence[Any], called: Any) -> tuple[list[Fusable], tuple[LayerSpec, ...]]:
    """Return the layers with their specs, or none if a step is unknown."""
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
    """Return whether the weights lie in memory as the specs say. oneDNN would read them so in any case."""
    shapes = [shape for spec in specs for shape in (spec.weight, (spec.outputs,))]
    return all(
        one is not None
        and (tuple(one.shape), one.dtype) == (shape, paddle.float32)
        and one.is_contiguous()
        and one.place.is_cpu_place()
        for one, shape in zip(parameters, shapes, strict=True)
    )


def flatten_maps(x: Tensor) -> Tensor:
    """Flatten feature maps, with their channels last as in memory. Vectors stay as they are."""
    return x if x.ndim == 2 else x.transpose([0, 2, 3, 1]).reshape([-1, math.prod(x.shape[1:])])


def allow_bfloat16(model: nn.Layer) -> None:
    """Let the model's fused layers multiply in bfloat16 during training."""
    for layer in model.sublayers():
        if isinstance(layer, Fusable):
            layer.bfloat16 = True


class _Step(paddle.autograd.PyLayer):
    """Joins a fused pass to eager autograd."""

    @staticmethod
    def forward(ctx: Any, one: FusedPass, *sources: Tensor) -> list[Tensor]:
        xs, ys = sources[: len(one.shapes)], one.new_outputs()
        one.forward(xs, ys)
        ctx.one, ctx.needed = one, [not tensor.stop_gradient for tensor in sources]
        ctx.read_again = [tensor.detach() for tensor in (*sources, *ys)]
        return ys

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        dys = tuple((dy.transpose([0, 2, 3, 1]) if dy.ndim == 4 else dy).contiguous() for dy in dys)
        one, needed, count = ctx.one, ctx.needed, len(dys)
        dxs, shares = one.new_gradients(any(needed[:count]), any(needed[count:]))
        found = [*(dxs or [None] * count), *one.backward(dys, dxs, shares)]
        return tuple(found[i] if is_needed else None for i, is_needed in enumerate(needed))


class NetworkSpec(NamedTuple):
    """Describes a chain of layers, and the form of its input."""

    specs: tuple[LayerSpec, ...]
    parameters: Sequence[Tensor]
    bfloat16: bool
    shape: Shape
    strides: Shape


class _Piece(NamedTuple):
    """Holds the plan for one network's rows from `start` on."""

    network: int
    start: int
    plan: Plan
    key: Any


class _PlanCache:
    """Caches the plans that no pass holds, since each takes tens of milliseconds to make."""

    def __init__(self) -> None:
        self._plans: list[tuple[Any, Plan]] = []
        self._size, self._lock = 0, threading.RLock()

    def take(self, key: Any) -> Plan:
        """Remove and return the latest plan for these arguments of `Plan`, or make one."""
        with self._lock:
            # A copy, as the garbage collector can drop a pass, and so call `put`, at any moment.
            plan = next((plan for its_key, plan in self._plans[::-1] if its_key == key), None)
            if plan is not None and (key, plan) in self._plans:
                self._plans.remove((key, plan))
                self._size -= plan.size
            else:
                plan = None
        return plan or Plan(*key)

    def put(self, *pieces: _Piece) -> None:
        """Take these pieces' plans back, and drop the oldest ones if the cache is full."""
        with self._lock:
            self._plans += [(piece.key, piece.plan) for piece in pieces]
            self._size += sum(piece.plan.size for piece in pieces)
            while self._size > _MOST_IDLE_BYTES:
                self._size -= self._plans.pop(0)[1].size


class FusedPass:
    """Runs networks side by side on the cores. If there are more cores, it cuts the batches into pieces.

    With `keep`, it holds the plans, and with them the activations for `backward`, until it is dropped.
    """

    _plans = _PlanCache()

    def __init__(self, networks: Sequence[NetworkSpec], keep: bool) -> None:
        self._networks, self._pieces = networks, []
        measured = [measure(network.specs, network.shape) for network in networks]
        self.shapes = [shape for shape, _ in measured]
        self._is_shared = sum(cost for _, cost in measured) >= 2 * _LEAST_FOR_A_THREAD
        self._keeps, self._cuts = keep, []
        for i, (network, (_, cost)) in enumerate(zip(networks, measured, strict=True)):
            batch = network.shape[0]
            count = max(1, min(cores() // len(networks), batch, int(cost / _LEAST_FOR_A_THREAD)))
            rows = min(-(-batch // count), _MOST_ROWS)
            self._cuts += [(i, start, min(rows, batch - start)) for start in range(0, batch, rows)]
        if keep:
            self._pieces = [self._borrow(*cut) for cut in self._cuts]
            weakref.finalize(self, self._plans.put, *self._pieces).atexit = False

    def new_outputs(self) -> list[Tensor]:
        """Allocate each network's output."""
        return list(map(_empty, self.shapes))

    def new_gradients(self, for_x: bool, for_parameters: bool) -> tuple[list[Tensor], list[list[Tensor]]]:
        """Allocate the gradients of each network's input, and of the parameters in each piece."""
        shares = [self._networks[piece.network].parameters for piece in self._pieces if for_parameters]
        return (
            [_empty(network.shape) for network in self._networks if for_x],
            [[paddle._C_ops.empty(one.shape, paddle.float32, _CPU) for one in share] for share in shares],
        )

    def forward(self, xs: Sequence[Tensor], ys: Sequence[Tensor]) -> None:
        """Run each network on its input in `xs`, and write to `ys`."""
        addresses = [
            [tensor.data_ptr() for tensor in (x, y, *network.parameters)]
            for x, y, network in zip(xs, ys, self._networks, strict=True)
        ]

        def point(piece: _Piece) -> dnnl.Program:
            x, y, *parameters = addresses[piece.network]
            x += 4 * piece.start * self._networks[piece.network].strides[0]
            piece.plan.point_forward(x, y + _offset(piece, self.shapes[piece.network]), *parameters)
            return piece.plan.forward

        def run_once(cut: tuple[int, int, int]) -> None:
            point(piece := self._borrow(*cut)).run()
            self._plans.put(piece)

        if self._keeps:
            self._each(dnnl.Program.run, list(map(point, self._pieces)))
        else:
            self._each(run_once, self._cuts)

    def backward(self, dys: Sequence[Tensor], dxs: list[Tensor], shares: list[list[Tensor]]) -> list[Tensor]:
        """Fill `dxs`, and return all networks' parameter gradients. `dys` have their channels last."""
        programs = []
        for k, piece in enumerate(self._pieces):
            i = piece.network
            piece.plan.point_backward(
                dys[i].data_ptr() + _offset(piece, self.shapes[i]),
                dxs[i].data_ptr() + _offset(piece, self._networks[i].shape) if dxs else 0,
                *(tensor.data_ptr() for tensor in (shares[k] if shares else ())),
            )
            programs.append(piece.plan.backward(bool(dxs), bool(shares)))
        self._each(dnnl.Program.run, programs)
        sums: dict[int, list[Tensor]] = {}
        for piece, share in zip(self._pieces, shares, strict=False):
            if sums.setdefault(piece.network, share) is not share:
                for total, part in zip(sums[piece.network], share, strict=True):
                    paddle._C_ops.add_(total, part)
        return [gradient for share in sums.values() for gradient in share]

    def _each(self, function: Any, items: Sequence[Any]) -> None:
        if self._is_shared:
            process.share(function, items)
        else:
            for item in items:
                function(item)

    def _borrow(self, network: int, start: int, rows: int) -> _Piece:
        specs, _, bfloat16, shape, strides = self._networks[network]
        key = specs, (rows, *shape[1:]), strides, bfloat16
        return _Piece(network, start, self._plans.take(key), key)


def _offset(piece: _Piece, shape: Shape) -> int:
    return 4 * piece.start * math.prod(shape[1:])


def _empty(shape: Shape) -> Tensor:
    tensor = paddle._C_ops.empty([shape[0], *shape[2:], shape[1]], paddle.float32, _CPU)
    return tensor.transpose([0, 3, 1, 2]) if len(shape) == 4 else tensor
