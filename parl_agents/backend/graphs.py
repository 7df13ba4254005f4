"""Runs a function of tensors as a static graph, in which an operation costs a third of an eager one.

That pays for small networks, whose time goes to starting operations.
"""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents._runtime import cores, silent_logs, streams_preserved
from parl_agents.backend import modes, process, programs
from parl_agents.backend.recording import Recording, with_own_errors
from parl_agents.backend.tensors import to_array, to_tensor, wrapped

ARRAYS = (Tensor, np.ndarray)
_MOST_GRAPHS = 6
"""A function runs eagerly on further shapes, as recording takes as long as a hundred calls."""
_MOST_OUTDATED = 4
"""A function runs eagerly once the Python values that it reads have outdated this many graphs."""
_CPU = paddle.CPUPlace()
_quiet = threading.RLock()
_FLAGS = {
    # On one thread, and with each result's memory kept for the next run. Otherwise eager is faster.
    "FLAGS_enable_pir_in_executor_trace_run": True,
    "FLAGS_eager_delete_tensor_gb": -1.0,
    # It would write over a detached weight, and over what a Python operation reads again.
    "FLAGS_pir_apply_inplace_pass": False,
}


class Compiled:
    """Keeps the graphs of a function, one for each form of its arguments.

    Args:
        function: Takes and returns nests of tensors.
        owner: The object whose layers and attributes the function may read.
        name: What a warning calls the function.
        kept: So many of the first results stay tensors, which the next run overwrites. The others are new
            arrays.
        eagerly: What a new graph of a user's code is checked against, if that is not `function` itself.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        owner: Any,
        name: str,
        kept: int = 0,
        eagerly: Callable[..., Any] | None = None,
    ) -> None:
        self._kept, self._eagerly = kept, eagerly or function
        self._function, self._owner, self._name = function, owner, name
        self._graphs: list[Graph] = []
        self._room = _MOST_GRAPHS

    def fed(self, *arguments: Any) -> Graph | None:
        """Return a graph that is ready to run on these arguments, or None if they need an eager call."""
        leaves: list[Any] = []
        form: list[Any] = [modes.current()]
        flatten(arguments, leaves, form)
        graph = next((one for one in self._graphs if one.form == form and not one.watcher.changed()), None)
        if graph is None and self._room:
            try:
                graph = self._record(arguments, leaves, form)
            except Exception as error:  # Eagerly it either works, or fails with a plain traceback.
                self._room, self._graphs = 0, [one for one in self._graphs if one.form != form]
                lines = re.findall(r"\w+Error: .*", str(error)) or str(error).strip().splitlines() or [""]
                warnings.warn(f"{self._name} cannot be compiled, and runs eagerly: {lines[0]}", stacklevel=2)
                return None
            self._graphs.append(graph)
            self._room -= 1
        if graph:
            graph.feed(leaves)
        return graph

    def _record(self, arguments: Any, leaves: list[Any], form: list[Any]) -> Graph:
        outdated = [one for one in self._graphs if one.form == form]
        if len(outdated) == _MOST_OUTDATED:
            raise TypeError(f"{outdated[-1].watcher.changed()} keeps changing. A graph can follow a buffer.")
        graph = Graph(self._function, self._owner, arguments, leaves, form, self._kept)
        if graph.watcher.has_user_code and graph.is_repeatable and not self._agrees(graph, arguments, leaves):
            raise ValueError("its graph gives another result than eager Paddle")
        return graph

    def _agrees(self, graph: Graph, arguments: Any, leaves: list[Any]) -> bool:
        """Compare the graph with eager Paddle, which differs in places such as the order of random draws."""
        with streams_preserved():
            graph.feed(leaves)
            graph.run()
        with streams_preserved():
            tensors = [to_tensor(one) if isinstance(one, np.ndarray) else one for one in leaves]
            eager = self._eagerly(*builder(arguments, ARRAYS, [])(tensors))
        pairs = zip(nests.leaves(graph.results()), nests.leaves(eager), strict=True)
        # One input that rounds to the other side of a ReLU moves a gradient by more than rounding does.
        return all(_is_near(*pair, 0.02 if i < self._kept else 1e-3) for i, pair in enumerate(pairs))


class Graph:
    """One recorded function, with its own executor. `feed` it, `run` it, and then take its `results`.

    `leaves` and `form` are what `flatten` made of the arguments. The others are as for `Compiled`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        owner: Any,
        arguments: Any,
        leaves: list[Any],
        form: list[Any],
        kept: int,
    ) -> None:
        self.form, self._scope = form, paddle.static.Scope()
        program, recording = paddle.static.Program(), Recording(owner)
        self._python_ops, self.watcher = recording.python_ops, recording.watcher
        with quiet(), _tuned():
            with recording.active(program):
                start = len(recording.inputs)
                inputs = [recording.input(leaf.shape, leaf.dtype) for leaf in leaves]
                result = function(*builder(arguments, ARRAYS, [])(inputs))
                outputs: list[Any] = []
                self._build = builder(result, paddle.pir.Value, outputs)
                paddle.base.executor._add_pir_fetch_ops(program, self._packed(outputs, kept), "output")
                self._python_ops.close()
            parts = programs.optimized(program, self._python_ops.weights if cores() > 1 else ())
            self._parts = {name: _Executor(part, self._scope) for name, part in parts.items()}
            self._branches = [one for name, one in self._parts.items() if isinstance(name, int)]
            is_read = {name for part in self._parts.values() for name in part.inputs}
            names = (f"input_{i}" for i in range(len(recording.inputs)))
            slots = {i: self._scope.var(name).get_tensor() for i, name in enumerate(names) if name in is_read}
            self._arguments = [(i, slots[start + i]) for i in range(len(leaves)) if start + i in slots]
            self._sources: list[Any] = [
                [slots[i], one, None] for i, one in recording.sources.items() if i in slots
            ]
            stream = paddle.get_rng_state("cpu")
            self.feed(leaves)
            before = paddle.get_rng_state("cpu")[0].__getstate__()
            for part in self._parts.values():  # An executor reads the flags, and finds its inputs, only once.
                self._fetched = part.run()
            self.is_random = paddle.get_rng_state("cpu")[0].__getstate__() != before
            paddle.set_rng_state(stream, "cpu")
        self.is_repeatable = recording.is_repeatable

    def __del__(self) -> None:
        """Free the scope, which Paddle would keep for good with all results in it."""
        self._parts, self._branches = {}, []
        self._scope._remove_from_pool()

    def feed(self, leaves: list[Any]) -> None:
        """Hand the graph its arguments, and the present weights and attributes."""
        for entry in self._sources:
            slot, source, address = entry
            # A weight is lent again only if its memory has moved.
            if type(one := source()) is np.ndarray or one.data_ptr() != address:
                entry[2] = _put(slot, one)
        for i, slot in self._arguments:
            _put(slot, leaves[i])

    def run(self) -> None:
        """Run the graph, which any thread may do."""
        if self._branches:
            if common := self._parts.get(programs.COMMON):
                common.run()
            process.share(_Executor.run, self._branches)
        self._fetched = self._parts[programs.REST].run()

    def results(self) -> Any:
        """Return the results of the last run, in the form that the function gives them."""
        fetched = self._fetched._move_to_list()
        found = [*map(wrapped, fetched[: self._kept]), *[one.__array__() for one in fetched[self._kept :]]]
        return self._build([found[i] if row is None else found[i][row] for i, row in self._places])

    def _packed(self, outputs: list[Any], kept: int) -> list[Any]:
        """Stack the outputs of one shape, since each fetch costs as much as three operations."""
        groups: dict[Any, dict[int, Any]] = {}
        keys = [
            i if i < kept or one.dtype != paddle.float32 else str(one.shape) for i, one in enumerate(outputs)
        ]
        for key, one in zip(keys, outputs, strict=True):
            groups.setdefault(key, {})[id(one)] = one
        self._kept = kept
        self._places = [
            (list(groups).index(key), list(groups[key]).index(id(one)) if len(groups[key]) > 1 else None)
            for key, one in zip(keys, outputs, strict=True)
        ]
        return [
            paddle.stack(same) if len(same := list(group.values())) > 1 else same[0]
            for group in groups.values()
        ]


class _Executor:
    """Paddle's bare executor for one program. `Executor.run` would spend longer on its own checks."""

    def __init__(self, program: Any, scope: Any) -> None:
        core = paddle.base.core
        place = core.Place()
        place.set_place(_CPU)
        self.inputs = programs.inputs(program)
        self._plan = core.Plan([core.Job("default")], {"default": program})
        self._executor = core.StandaloneExecutor(place, self._plan, scope)

    def run(self) -> Any:
        """Run the program, and return what it fetches."""
        return with_own_errors(self._executor.run, self.inputs, False)


def _is_near(found: Any, expected: Any, tolerance: float) -> bool:
    found, expected = (
        np.nan_to_num(to_array(one).astype(np.float32)).astype(float) for one in (found, expected)
    )
    return bool(np.linalg.norm(found - expected) <= 1e-4 + tolerance * np.linalg.norm(expected))


def _put(slot: Any, given: Any) -> int | None:
    """Copy an array into an input, or lend it a tensor's memory and return that memory's address."""
    if isinstance(given, np.ndarray):
        slot.set(given, _CPU)
        return None
    whole = given.contiguous()
    slot._share_data_with(whole.get_tensor())
    return whole.data_ptr()


@contextlib.contextmanager
def _tuned() -> Iterator[None]:
    """Set Paddle's flags for this graph alone."""
    flags = paddle.get_flags(list(_FLAGS))
    paddle.set_flags(_FLAGS)
    try:
        yield
    finally:
        paddle.set_flags(flags)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide what Paddle says about static graphs, most of it from C++. One thread at a time gets in."""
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


def flatten(branch: Any, leaves: list[Any], form: list[Any]) -> None:
    """Append a nest's arrays to `leaves`, in the order of `builder`, and all else in it to `form`."""
    if isinstance(branch, (tuple, list)):
        form.append(len(branch))
    else:
        form += (named := branch if isinstance(branch, dict) else vars(branch))
        branch = named.values()
    for part in branch:
        if isinstance(part, ARRAYS):
            leaves.append(part)
            form += type(part), part.dtype, part.shape
        elif part is None or isinstance(part, (int, float, str)):
            form.append(part)
        elif isinstance(part, (dict, tuple, list)) or dataclasses.is_dataclass(part):
            flatten(part, leaves, form)
        else:
            form.append(object())  # Equal to nothing, since it may hold anything.


def builder(tree: Any, kind: Any, leaves: list[Any]) -> Callable[[Sequence[Any]], Any]:
    """Append the leaves of one kind to `leaves`, and return what rebuilds the tree with other leaves."""
    if isinstance(tree, kind):
        leaves.append(tree)
        return operator.itemgetter(len(leaves) - 1)
    if isinstance(tree, (tuple, list)):
        make, parts = getattr(tree, "_make", tuple), [builder(part, kind, leaves) for part in tree]
        return lambda new: make([part(new) for part in parts])
    if isinstance(tree, dict):
        named = [(key, builder(part, kind, leaves)) for key, part in tree.items()]
        return lambda new: {key: part(new) for key, part in named}
    if dataclasses.is_dataclass(tree):
        record: Any = type(tree)
        fields = builder(vars(tree), kind, leaves)
        return lambda new: record(**fields(new))
    return lambda new: tree
