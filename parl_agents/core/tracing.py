"""Runs a function of tensors as a static graph, in which an operation costs a third of an eager one.

That pays for small networks, whose time goes to starting operations. A traced function must be
pure Paddle: whatever Python decides while it is recorded stays decided.
"""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents._runtime import silent_logs
from parl_agents.core.callouts import Callout, Callouts, own_errors
from parl_agents.core.tensors import wrapped

_FLAGS = {
    # On one thread, and with each result's memory kept for the next run. Otherwise eager is faster.
    "FLAGS_enable_pir_in_executor_trace_run": True,
    "FLAGS_eager_delete_tensor_gb": -1.0,
    # It would write over a detached weight, and over what a callout reads again.
    "FLAGS_pir_apply_inplace_pass": False,
}


class _Recording(NamedTuple):
    weights: list[Tensor]
    stand_ins: list[Any]
    callouts: Callouts
    tracer: Any


_recording: contextvars.ContextVar[_Recording] = contextvars.ContextVar("recording")


def is_recording() -> bool:
    return _recording.get(None) is not None


def original(stand_in: Any) -> Tensor:
    """In a traced function, the tensor for which a weight of the model stands."""
    weights, stand_ins, *_ = _recording.get()
    return next(weight for weight, one in zip(weights, stand_ins, strict=True) if one is stand_in)


def call_out(callout: Callout, inputs: list[Any], weights: list[Any]) -> list[Any]:
    """In a traced function, a step that Python computes in each run."""
    return _recording.get().callouts.add(callout, inputs, weights)


def eagerly() -> contextlib.AbstractContextManager[None]:
    """In a traced function, tensors made in this context are real ones."""
    return paddle.base.framework._dygraph_guard(_recording.get().tracer)


def flat_gradient(loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """In a traced function, the gradient of `loss` as one vector, with zeros for unused parameters."""
    weights, stand_ins, callouts, _ = _recording.get()
    by_id = dict(zip(map(id, weights), stand_ins, strict=True))
    parts = callouts.gradients(loss, [by_id[id(parameter)] for parameter in parameters])
    return paddle.concat(
        [
            (paddle.zeros(parameter.shape) if part is None else part).flatten()
            for parameter, part in zip(parameters, parts, strict=True)
        ]
    )


class Traced:
    """`function` of nests of CPU tensors and of `model`'s weights, recorded once for each set of shapes.

    The next call writes over the results.
    """

    def __init__(self, function: Callable[..., Nest], model: nn.Layer) -> None:
        self._function, self._model = function, model
        self._graphs: dict[tuple[Any, ...], _Graph] = {}

    def __call__(self, *inputs: Nest) -> Nest:
        leaves = nests.leaves(inputs)
        shapes = (self._model.training, *(tuple(leaf.shape) for leaf in leaves))
        if shapes not in self._graphs:
            self._graphs[shapes] = _Graph(self._function, self._model, inputs)
        return self._graphs[shapes].run(leaves)


class _Graph:
    def __init__(self, function: Callable[..., Nest], model: nn.Layer, inputs: Nest) -> None:
        self._weights = [*model.parameters(), *model.buffers()]
        self._names: list[str] = []
        self._scope = paddle.static.Scope()
        program = paddle.static.Program()
        stream, tracer = paddle.get_rng_state("cpu"), paddle.base.framework._dygraph_tracer()
        self._callouts, self._has_run = Callouts(), False
        with quiet(), _tuned():
            with paddle.base.framework._dygraph_guard(None), paddle.static.program_guard(program):
                stand_ins = list(map(self._input, self._weights))
                with _replaced(model, _Recording(self._weights, stand_ins, self._callouts, tracer)):
                    outputs = function(*nests.map_leaves(self._input, inputs))
                self._form = nests.map_leaves(lambda _: 0, outputs)
                paddle.base.executor._add_pir_fetch_ops(program, nests.leaves(outputs), "output")
                self._callouts.close()
                self._executor = self._compile(program)
            self._slots = [self._scope.var(name).get_tensor() for name in self._names]
            self._is_read = [not value.use_empty() for value in stand_ins] + [True] * len(
                nests.leaves(inputs)
            )
            self.run(nests.leaves(inputs))  # The executor reads the flags in its first run.
        paddle.set_rng_state(stream, "cpu")

    def run(self, leaves: Sequence[Tensor]) -> Nest:
        # The weights too, each time: an optimiser may have moved their memory.
        pairs = zip(self._slots, (*self._weights, *map(Tensor.contiguous, leaves)), strict=True)
        for slot, tensor in itertools.compress(pairs, self._is_read) if self._has_run else pairs:
            slot._share_data_with(tensor.get_tensor())
        with own_errors():
            results = self._executor.run(self._names, False)._move_to_list()
        self._has_run = True
        return nests.refill(self._form, map(wrapped, results))

    def _input(self, tensor: Tensor) -> Any:
        self._names.append(f"input_{len(self._names)}")
        value = paddle.static.data(self._names[-1], tensor.shape, tensor.dtype)
        value.stop_gradient = tensor.stop_gradient
        return value

    def _compile(self, program: Any) -> Any:
        """`Executor.run` would spend longer on its checks than on the graph."""
        core = paddle.base.core
        place = core.Place()
        place.set_place(paddle.CPUPlace())
        self._plan = core.Plan([core.Job("default")], {"default": program})
        return core.StandaloneExecutor(place, self._plan, self._scope)


@contextlib.contextmanager
def _replaced(model: nn.Layer, recording: _Recording) -> Iterator[None]:
    """While this lasts, the model's parameters and buffers are inputs of the graph."""
    tables = [table for layer in model.sublayers(True) for table in (layer._parameters, layer._buffers)]
    originals = [dict(table) for table in tables]
    stand_ins = dict(zip(map(id, recording.weights), recording.stand_ins, strict=True))
    token = _recording.set(recording)
    try:
        for table in tables:
            table.update(
                {name: stand_ins[id(tensor)] for name, tensor in table.items() if tensor is not None}
            )
        yield
    finally:
        _recording.reset(token)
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
        with warnings.catch_warnings(), silent_logs():
            warnings.filterwarnings("ignore", "Tensor do not have 'place'")
            yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(nowhere)
