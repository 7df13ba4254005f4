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

import numpy as np
import paddle
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents._runtime import silent_logs
from parl_agents.backend import threads
from parl_agents.backend.python_ops import PythonOp, PythonOps, with_own_errors
from parl_agents.backend.tensors import wrapped

_CPU = paddle.CPUPlace()
_FLAGS = {
    # On one thread, and with each result's memory kept for the next run. Otherwise eager is faster.
    "FLAGS_enable_pir_in_executor_trace_run": True,
    "FLAGS_eager_delete_tensor_gb": -1.0,
    # It would write over a detached weight, and over what an op reads again.
    "FLAGS_pir_apply_inplace_pass": False,
}


class _Recording(NamedTuple):
    weights: list[Tensor]
    stand_ins: list[Any]
    python_ops: PythonOps
    tracer: Any
    noise: Callable[[Sequence[int]], Any]


_recording: contextvars.ContextVar[_Recording] = contextvars.ContextVar("recording")


def is_recording() -> bool:
    return _recording.get(None) is not None


def original(stand_in: Any) -> Tensor:
    """In a traced function, the tensor for which a weight of the model stands."""
    weights, stand_ins, *_ = _recording.get()
    return next(weight for weight, one in zip(weights, stand_ins, strict=True) if one is stand_in)


def python_op(op: PythonOp, inputs: list[Any], weights: list[Any]) -> list[Any]:
    """In a traced function, a step that Python computes in each run."""
    return _recording.get().python_ops.add(op, inputs, weights)


def randn(shape: Sequence[int]) -> Tensor:
    """`paddle.randn`. A graph's are drawn before it runs, so graphs that run at once stay repeatable."""
    return _recording.get().noise(shape) if is_recording() else paddle.randn(shape)


def eagerly() -> contextlib.AbstractContextManager[None]:
    """In a traced function, tensors made in this context are real ones."""
    return paddle.base.framework._dygraph_guard(_recording.get().tracer)


def flat_gradient(loss: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """In a traced function, the gradient of `loss` as one vector, with zeros for unused parameters."""
    weights, stand_ins, python_ops, *_ = _recording.get()
    by_id = dict(zip(map(id, weights), stand_ins, strict=True))
    found = python_ops.gradients(loss, [by_id[id(parameter)] for parameter in parameters])
    parts = [
        paddle.zeros(one.shape) if part is None else part for one, part in zip(parameters, found, strict=True)
    ]
    return paddle.concat([part if part.ndim == 1 else part.flatten() for part in parts])


class Traced:
    """`function` of nests of CPU tensors and of `model`'s weights, recorded once for each set of shapes.

    The next call writes over the results.
    """

    def __init__(self, function: Callable[..., Nest], model: nn.Layer) -> None:
        self._function, self._model = function, model
        self._graphs: dict[tuple[Any, ...], _Graph] = {}

    def __call__(self, *inputs: Nest) -> Nest:
        graph = self._fed(inputs)
        graph.run()
        return graph.results()

    @staticmethod
    def together(functions: Sequence[Traced], *inputs: Nest) -> list[Nest]:
        """Each on the same inputs, side by side on the cores. The slowest should come first."""
        graphs = [function._fed(inputs) for function in functions]
        threads.share(_Graph.run, graphs)
        return [graph.results() for graph in graphs]

    def on_arrays(self, *inputs: Nest) -> Nest:
        """From arrays to new arrays. For a small graph, making tensors would take as long as running it."""
        leaves = nests.leaves(inputs)
        graph = self._graph("arrays", leaves, lambda: nests.map_leaves(paddle.to_tensor, inputs))
        graph.feed(leaves)
        graph.run()
        return graph.results(np.array)

    def _fed(self, inputs: Nest) -> _Graph:
        leaves = nests.leaves(inputs)
        graph = self._graph("tensors", leaves, lambda: inputs)
        graph.feed(leaves)
        return graph

    def _graph(self, kind: str, leaves: Sequence[Any], example: Callable[[], Nest]) -> _Graph:
        """One for each kind of input: an array is copied into memory that a tensor would have lent."""
        key = (kind, self._model.training, *[tuple(leaf.shape) for leaf in leaves])
        if (graph := self._graphs.get(key)) is None:
            graph = self._graphs[key] = _Graph(self._function, self._model, example())
        return graph


class _Graph:
    def __init__(self, function: Callable[..., Nest], model: nn.Layer, inputs: Nest) -> None:
        self._weights = [*model.parameters(), *model.buffers()]
        self._inputs: dict[str, Any] = {}
        self._noise_shapes: list[list[int]] = []
        self._scope, self._python_ops = paddle.static.Scope(), PythonOps()
        program = paddle.static.Program()
        stream, tracer = paddle.get_rng_state("cpu"), paddle.base.framework._dygraph_tracer()
        with quiet(), _tuned():
            with paddle.base.framework._dygraph_guard(None), paddle.static.program_guard(program):
                stand_ins = list(map(self._stand_in, self._weights))
                recording = _Recording(self._weights, stand_ins, self._python_ops, tracer, self._noise)
                with _replaced(model, recording):
                    outputs = function(*nests.map_leaves(self._stand_in, inputs))
                self._form = nests.map_leaves(lambda _: 0, outputs)
                paddle.base.executor._add_pir_fetch_ops(program, nests.leaves(outputs), "output")
                self._python_ops.close()
                self._executor = self._compile(program)
            self._names = list(self._inputs)
            self._slots = [self._scope.var(name).get_tensor() for name in self._names]
            self._is_read = [True] * len(self._slots)
            self.feed(nests.leaves(inputs))
            self.run()  # The executor reads the flags in its first run.
            self._is_read = [not value.use_empty() for value in self._inputs.values()]
        paddle.set_rng_state(stream, "cpu")

    def feed(self, leaves: Sequence[Any]) -> None:
        # The weights too, each time: an optimiser may have moved their memory.
        given = (*self._weights, *leaves, *map(paddle.randn, self._noise_shapes))
        for slot, one in itertools.compress(zip(self._slots, given, strict=True), self._is_read):
            if isinstance(one, np.ndarray):
                slot.set(one, _CPU)
            else:
                whole = one.contiguous()
                slot._share_data_with(whole.get_tensor())

    def run(self) -> None:
        """On any thread."""
        self._fetched = with_own_errors(self._executor.run, self._names, False)

    def results(self, convert: Callable[[Any], Any] = wrapped) -> Nest:
        return nests.refill(self._form, map(convert, self._fetched._move_to_list()))

    def _stand_in(self, tensor: Tensor) -> Any:
        value = self._input(tensor.shape, tensor.dtype)
        value.stop_gradient = tensor.stop_gradient
        return value

    def _noise(self, shape: Sequence[int]) -> Any:
        self._noise_shapes.append(list(shape))
        return self._input(shape, paddle.float32)

    def _input(self, shape: Sequence[int], dtype: Any) -> Any:
        name = f"input_{len(self._inputs)}"
        self._inputs[name] = paddle.static.data(name, shape, dtype)
        return self._inputs[name]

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
