"""Runs a function of tensors as a static graph, in which an operation costs a third of an eager one.

That pays for small networks, whose time goes to starting operations.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from parl_agents._runtime import silent_logs
from parl_agents.backend import modes
from parl_agents.backend.python_ops import with_own_errors
from parl_agents.backend.recording import MISSING, Recording
from parl_agents.backend.tensors import wrapped

_MOST_GRAPHS = 6
"""Of one function. Further shapes run eagerly, as recording takes as long as a hundred calls."""
_MOST_WEIGHTS = 1_000_000
_CPU, _ARRAYS, _quiet = paddle.CPUPlace(), (Tensor, np.ndarray), threading.RLock()
_FLAGS = {
    # On one thread, and with each result's memory kept for the next run. Otherwise eager is faster.
    "FLAGS_enable_pir_in_executor_trace_run": True,
    "FLAGS_eager_delete_tensor_gb": -1.0,
    # It would write over a detached weight, and over what a Python operation reads again.
    "FLAGS_pir_apply_inplace_pass": False,
}


def obstacle(roots: Iterable[nn.Layer]) -> str | None:
    """Why a graph would not do what these layers do eagerly."""
    for layer in modes.layers_in(roots):
        if modes.has_hooks(layer):
            return f"a {type(layer).__name__} has a hook"
        if modes.depends_on_mode(layer):
            return f"a {type(layer).__name__} is in train mode"
        if not all(one.place.is_cpu_place() for one in layer.parameters(include_sublayers=False)):
            return "the model is not on the CPU"
    return None


def is_worthwhile(model: nn.Layer) -> bool:
    """With convolutions, or many weights, the time goes to arithmetic."""
    has_convolutions = any(isinstance(layer, nn.Conv2D) for layer in model.sublayers())
    return not has_convolutions and sum(math.prod(one.shape) for one in model.parameters()) <= _MOST_WEIGHTS


class Compiled:
    """The graphs of `function`, one for each form of its arguments. It may read the attributes of `owner`."""

    def __init__(self, function: Callable[..., Any], owner: Any, name: str) -> None:
        self._function, self._owner, self._name = function, owner, name
        self._graphs: list[Graph] = []
        self._room = _MOST_GRAPHS

    def fed(self, *arguments: Any) -> Graph | None:
        """A graph that is ready to run on these. None if the function has to run eagerly."""
        leaves: list[Any] = []
        form: list[Any] = [modes.current()]
        _flatten(arguments, leaves, form)
        graph = next((one for one in self._graphs if one.form == form and one.is_current()), None)
        if graph is None and self._room:
            try:
                graph = Graph(self._function, self._owner, arguments, leaves, form)
            except Exception as error:  # Eagerly it either works, or fails with a plain traceback.
                self._room = 0
                reason = (re.findall(r"\w+Error: .*", str(error)) or str(error).strip().splitlines() or [""])[
                    0
                ]
                warnings.warn(f"{self._name} cannot be compiled, and runs eagerly: {reason}", stacklevel=2)
                return None
            self._graphs.append(graph)
            self._room -= 1
        if graph:
            graph.feed(leaves)
        return graph


class Graph:
    def __init__(
        self, function: Callable[..., Any], owner: Any, arguments: Any, leaves: list[Any], form: list[Any]
    ) -> None:
        self.form, self._owner = form, owner
        self._scope, program, recording = paddle.static.Scope(), paddle.static.Program(), Recording(owner)
        self._python_ops, self._assumed = recording.python_ops, recording.assumed
        with quiet(), _tuned():
            with recording.active(program):
                start = len(recording.inputs)
                given = _mapped(lambda leaf: recording.input(leaf.shape, leaf.dtype), arguments, _ARRAYS)
                outputs: list[Any] = []
                self._result = _mapped(
                    functools.partial(_Output, outputs), function(*given), paddle.pir.Value
                )
                paddle.base.executor._add_pir_fetch_ops(program, outputs, "output")
                self._python_ops.close()
                self._executor = self._compile(program)
            self._names = [f"input_{i}" for i in range(len(recording.inputs))]
            slots = [self._scope.var(name).get_tensor() for name in self._names]
            self._arguments = list(enumerate(slots[start : start + len(leaves)]))
            self._sources = [(slots[i], source) for i, source in recording.sources.items()]
            stream = paddle.get_rng_state("cpu")
            self.feed(leaves)
            before = paddle.get_rng_state("cpu")[0].__getstate__()
            self.run()  # The executor reads the flags in its first run.
            self.is_random = paddle.get_rng_state("cpu")[0].__getstate__() != before
            paddle.set_rng_state(stream, "cpu")
        is_read = [not value.use_empty() for value in recording.inputs]
        self._arguments = [pair for pair in self._arguments if is_read[start + pair[0]]]
        self._sources = [(slots[i], source) for i, source in recording.sources.items() if is_read[i]]

    def __del__(self) -> None:
        """Paddle keeps every scope for good, with all results in it."""
        self._executor = None
        self._scope._remove_from_pool()

    def is_current(self) -> bool:
        return [getattr(self._owner, name, MISSING) for name in self._assumed] == list(self._assumed.values())

    def feed(self, leaves: list[Any]) -> None:
        # The weights too, each time: an optimiser may have moved their memory.
        given = [(slot, source()) for slot, source in self._sources]
        for slot, one in given + [(slot, leaves[i]) for i, slot in self._arguments]:
            if isinstance(one, np.ndarray):
                slot.set(one, _CPU)
            else:
                whole = one.contiguous()
                slot._share_data_with(whole.get_tensor())

    def run(self) -> None:
        """On any thread."""
        self._fetched = with_own_errors(self._executor.run, self._names, False)

    def results(self, tensors: int = 0) -> Any:
        """As new arrays, but for the first few, which are tensors that the next run writes over."""
        found = self._fetched._move_to_list()
        supply = iter([*map(wrapped, found[:tensors]), *map(np.array, found[tensors:])])
        return _mapped(lambda _: next(supply), self._result, _Output)

    def _compile(self, program: Any) -> Any:
        """`Executor.run` would spend longer on its checks than on the graph."""
        core = paddle.base.core
        place = core.Place()
        place.set_place(_CPU)
        self._plan = core.Plan([core.Job("default")], {"default": program})
        return core.StandaloneExecutor(place, self._plan, self._scope)


class _Output:
    """The place of one in a function's result."""

    def __init__(self, outputs: list[Any], value: Any) -> None:
        outputs.append(value)


def _flatten(tree: Any, leaves: list[Any], form: list[Any]) -> None:
    """Collect the arrays in the order of `_mapped`, and all else that a graph depends on."""
    if isinstance(tree, _ARRAYS):
        leaves.append(tree)
        form += type(tree), tree.dtype, tree.shape
    elif tree is None or isinstance(tree, (int, float, str)):
        form.append(tree)
    else:
        parts = vars(tree) if _is_record(tree) else tree
        if not isinstance(parts, (dict, tuple, list)):
            form.append(object())  # Equal to nothing, since it may hold anything.
            return
        form += parts if isinstance(parts, dict) else (len(parts),)
        for part in parts.values() if isinstance(parts, dict) else parts:
            _flatten(part, leaves, form)


def _mapped(function: Callable[[Any], Any], tree: Any, kind: Any) -> Any:
    """With `function` applied to the leaves of one kind. Named tuples and dataclasses stay what they are."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {key: _mapped(function, part, kind) for key, part in tree.items()}
    if isinstance(tree, (tuple, list)):
        return getattr(tree, "_make", tuple)([_mapped(function, part, kind) for part in tree])
    return tree.__class__(**_mapped(function, vars(tree), kind)) if _is_record(tree) else tree


def _is_record(tree: Any) -> bool:
    return dataclasses.is_dataclass(tree)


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
    """Hides what Paddle says about static graphs, most of it from C++. One thread at a time."""
    with _quiet, warnings.catch_warnings(), silent_logs(), open(os.devnull, "w") as nowhere:
        warnings.filterwarnings("ignore", "Tensor do not have 'place'")
        sys.stderr.flush()
        stderr = os.dup(2)
        try:
            os.dup2(nowhere.fileno(), 2)
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
