"""Runs a function of tensors as a static graph, in which an operation costs a third of an eager one.

That pays for small networks, whose time goes to starting operations. A traced function must be
pure Paddle: whatever Python decides while it is recorded stays decided.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.core.tensors import to_tensor

# On one thread, and with each result's memory kept for the next run. Otherwise eager is faster.
_FLAGS = {"FLAGS_enable_pir_in_executor_trace_run": True, "FLAGS_eager_delete_tensor_gb": -1.0}
_stand_ins: contextvars.ContextVar[dict[int, Any] | None] = contextvars.ContextVar("stand_ins", default=None)


def is_recording() -> bool:
    return _stand_ins.get() is not None


def flat_gradient(loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """In a traced function, the gradient of `loss` as one vector, with zeros for unused parameters."""
    stand_ins = _stand_ins.get()
    assert stand_ins is not None
    parts = paddle.autograd.ir_backward.grad(loss, [stand_ins[id(p)] for p in parameters], allow_unused=True)
    return paddle.concat(
        [
            (paddle.zeros(parameter.shape) if part is None else part).flatten()
            for parameter, part in zip(parameters, parts, strict=True)
        ]
    )


class Traced:
    """`function` of nests of CPU tensors and of `model`'s weights, recorded once for each set of shapes."""

    def __init__(self, function: Callable[..., Nest], model: nn.Layer) -> None:
        self._function, self._model = function, model
        self._graphs: dict[tuple[Any, ...], _Graph] = {}

    def __call__(self, *inputs: Nest) -> Nest:
        leaves = nests.leaves(inputs)
        shapes = tuple(tuple(leaf.shape) for leaf in leaves)
        if shapes not in self._graphs:
            self._graphs[shapes] = _Graph(self._function, self._model, inputs)
        return self._graphs[shapes].run(leaves)


class _Graph:
    def __init__(self, function: Callable[..., Nest], model: nn.Layer, inputs: Nest) -> None:
        self._weights = [*model.parameters(), *model.buffers()]
        self._names: list[str] = []
        self._scope = paddle.static.Scope()
        program = paddle.static.Program()
        stream = paddle.get_rng_state("cpu")
        with quiet(), _tuned():
            with paddle.base.framework._dygraph_guard(None), paddle.static.program_guard(program):
                with _replaced(model, {id(weight): self._input(weight) for weight in self._weights}):
                    outputs = function(*nests.map_leaves(self._input, inputs))
                self._form = nests.map_leaves(lambda _: 0, outputs)
                self._executor = self._compile(program, nests.leaves(outputs))
            self._slots = [self._scope.var(name).get_tensor() for name in self._names]
            self.run(nests.leaves(inputs))  # The executor reads the flags in its first run.
        paddle.set_rng_state(stream, "cpu")

    def run(self, leaves: Sequence[Tensor]) -> Nest:
        # The weights too, each time: an optimiser may have moved their memory.
        for slot, tensor in zip(self._slots, (*self._weights, *map(Tensor.contiguous, leaves)), strict=True):
            slot._share_data_with(tensor.get_tensor())
        results = iter(self._executor.run(self._names, False)._move_to_list())
        # Copies, as the next run writes into the same memory.
        return nests.map_leaves(lambda _: to_tensor(np.array(next(results))), self._form)

    def _input(self, tensor: Tensor) -> Any:
        self._names.append(f"input_{len(self._names)}")
        value = paddle.static.data(self._names[-1], tensor.shape, tensor.dtype)
        value.stop_gradient = tensor.stop_gradient
        return value

    def _compile(self, program: Any, outputs: list[Any]) -> Any:
        """`Executor.run` would spend longer on its checks than on the graph."""
        core = paddle.base.core
        paddle.base.executor._add_pir_fetch_ops(program, outputs, "output")
        place = core.Place()
        place.set_place(paddle.CPUPlace())
        self._plan = core.Plan([core.Job("default")], {"default": program})
        return core.StandaloneExecutor(place, self._plan, self._scope)


@contextlib.contextmanager
def _replaced(model: nn.Layer, stand_ins: dict[int, Any]) -> Iterator[None]:
    """While this lasts, the model's parameters and buffers are inputs of the graph."""
    tables = [table for layer in model.sublayers(True) for table in (layer._parameters, layer._buffers)]
    originals = [dict(table) for table in tables]
    token = _stand_ins.set(stand_ins)
    try:
        for table in tables:
            table.update(
                {name: stand_ins[id(tensor)] for name, tensor in table.items() if tensor is not None}
            )
        yield
    finally:
        _stand_ins.reset(token)
        for table, original in zip(tables, originals, strict=True):
            table.update(original)


@contextlib.contextmanager
def _tuned() -> Iterator[None]:
    """Sets the flags for this graph alone."""
    flags = paddle.get_flags(list(_FLAGS))
    paddle.set_flags(_FLAGS)
    try:
        yield
    finally:
        paddle.set_flags(flags)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hides what Paddle says about static graphs, most of it from C++."""
    sys.stderr.flush()
    stderr, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 2)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Tensor do not have 'place'")
            yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(nowhere)
