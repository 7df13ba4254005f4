"""Batches on their way through fused layers: the tensors that oneDNN's plans are pointed at."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from parl_agents._runtime import cores
from parl_agents.backend import threads
from parl_agents.backend.onednn import dnnl
from parl_agents.backend.onednn.plan import Plan
from parl_agents.backend.onednn.specs import LayerSpec, Shape, measure

_CPU = paddle.CPUPlace()
_LEAST_FOR_A_THREAD = 15e6
"""Fewer multiplications than these are over before a thread has woken."""
_MOST_ROWS = 512
"""Of a piece, so that large batches of any size share most of their plans."""
_MOST_IDLE_BYTES = 300e6


class Work(NamedTuple):
    """A network, and the form of its input."""

    specs: tuple[LayerSpec, ...]
    parameters: Sequence[Tensor]
    bfloat16: bool
    shape: Shape
    strides: Shape


class _Piece(NamedTuple):
    network: int
    start: int
    plan: Plan
    key: Any


class _Shelf:
    """Plans that no pass holds. They take tens of milliseconds to make, so the last used are kept."""

    def __init__(self) -> None:
        self._plans: list[tuple[Any, Plan]] = []
        self._size, self._lock = 0, threading.RLock()

    def take(self, key: Any) -> Plan:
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
        with self._lock:
            self._plans += [(piece.key, piece.plan) for piece in pieces]
            self._size += sum(piece.plan.size for piece in pieces)
            while self._size > _MOST_IDLE_BYTES:
                self._size -= self._plans.pop(0)[1].size


class Pass:
    """Networks that run side by side, on all cores. If those are more, the batches are cut into pieces.

    If it may `keep` them, it holds the plans, and with them the activations, until it is dropped.
    """

    _shelf = _Shelf()

    def __init__(self, works: Sequence[Work], keep: bool) -> None:
        self._works, self._pieces = works, []
        measured = [measure(work.specs, work.shape) for work in works]
        self.shapes = [shape for shape, _ in measured]
        self._is_shared = sum(cost for _, cost in measured) >= 2 * _LEAST_FOR_A_THREAD
        self._keeps, self._cuts = keep, []
        for i, (work, (_, cost)) in enumerate(zip(works, measured, strict=True)):
            batch = work.shape[0]
            count = max(1, min(cores() // len(works), batch, int(cost / _LEAST_FOR_A_THREAD)))
            rows = min(-(-batch // count), _MOST_ROWS)
            self._cuts += [(i, start, min(rows, batch - start)) for start in range(0, batch, rows)]
        if keep:
            self._pieces = [self._borrow(*cut) for cut in self._cuts]
            weakref.finalize(self, self._shelf.put, *self._pieces).atexit = False

    def new_outputs(self) -> list[Tensor]:
        return list(map(_empty, self.shapes))

    def new_gradients(self, for_x: bool, for_parameters: bool) -> tuple[list[Tensor], list[list[Tensor]]]:
        """For each network's input, and for the parameters in each piece."""
        shares = [self._works[piece.network].parameters for piece in self._pieces if for_parameters]
        return (
            [_empty(work.shape) for work in self._works if for_x],
            [[paddle._C_ops.empty(one.shape, paddle.float32, _CPU) for one in share] for share in shares],
        )

    def forward(self, xs: Sequence[Tensor], ys: Sequence[Tensor]) -> None:
        addresses = [
            [tensor.data_ptr() for tensor in (x, y, *work.parameters)]
            for x, y, work in zip(xs, ys, self._works, strict=True)
        ]

        def point(piece: _Piece) -> dnnl.Program:
            x, y, *parameters = addresses[piece.network]
            x += 4 * piece.start * self._works[piece.network].strides[0]
            piece.plan.point_forward(x, y + _offset(piece, self.shapes[piece.network]), *parameters)
            return piece.plan.forward

        def run_once(cut: tuple[int, int, int]) -> None:
            point(piece := self._borrow(*cut)).run()
            self._shelf.put(piece)

        if self._keeps:
            self._each(dnnl.Program.run, list(map(point, self._pieces)))
        else:
            self._each(run_once, self._cuts)

    def backward(self, dys: Sequence[Tensor], dxs: list[Tensor], shares: list[list[Tensor]]) -> list[Tensor]:
        """`dys` have their channels last. Returns the gradients of all networks' parameters, in order."""
        programs = []
        for k, piece in enumerate(self._pieces):
            i = piece.network
            piece.plan.point_backward(
                dys[i].data_ptr() + _offset(piece, self.shapes[i]),
                dxs[i].data_ptr() + _offset(piece, self._works[i].shape) if dxs else 0,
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
            threads.share(function, items)
        else:
            for item in items:
                function(item)

    def _borrow(self, network: int, start: int, rows: int) -> _Piece:
        specs, _, bfloat16, shape, strides = self._works[network]
        key = specs, (rows, *shape[1:]), strides, bfloat16
        return _Piece(network, start, self._shelf.take(key), key)


def _offset(piece: _Piece, shape: Shape) -> int:
    return 4 * piece.start * math.prod(shape[1:])


def _empty(shape: Shape) -> Tensor:
    tensor = paddle._C_ops.empty([shape[0], *shape[2:], shape[1]], paddle.float32, _CPU)
    return tensor.transpose([0, 3, 1, 2]) if len(shape) == 4 else tensor
