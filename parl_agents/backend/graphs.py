"""Runs a function of tensors as a static graph, in which an operation costs a tenth of an eager one.

That pays for small networks, whose time goes to starting operations. Paddle records and differentiates the
function, `lowering` translates that, and ONNX Runtime runs it.
"""

from __future__ import annotations

import contextlib
import ctypes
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
from parl_agents._runtime import silent_logs, streams_preserved
from parl_agents.backend import modes
from parl_agents.backend.lowering import Lowering
from parl_agents.backend.nodes import Node
from parl_agents.backend.recording import Recording
from parl_agents.backend.sessions import Program
from parl_agents.backend.tensors import to_array, to_tensor
from parl_agents.errors import InputError

ARRAYS = (Tensor, np.ndarray)
_MOST_GRAPHS = 6
"""A function runs eagerly on further shapes, as recording takes as long as a hundred calls."""
_MOST_OUTDATED = 4
"""A function runs eagerly once the Python values that it reads have outdated this many graphs."""
_quiet = threading.RLock()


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
    """One recorded function, with its own memory. `feed` it, `run` it, and then take its `results`.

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
        program, recording = paddle.static.Program(), Recording(owner)
        with quiet():
            with recording.active(program):
                inputs = [recording.input(leaf.shape, leaf.dtype) for leaf in leaves]
                result = function(*builder(arguments, ARRAYS, [])(inputs))
            outputs: list[Any] = []
            self._build = builder(result, paddle.pir.Value, outputs)
            node_of = Lowering(program, recording)
        gradients = {node_of(weight): node_of(gradient) for weight, gradient in recording.gradients}
        self._program = Program(list(map(node_of, outputs)), node_of.draws, gradients)
        self.form, self.watcher, self.is_repeatable = form, recording.watcher, recording.is_repeatable
        self.draws_late = self._program.draws_late

        arrays, is_read = self._program.arrays, {one.attributes["name"]: one for one in self._program.inputs}
        self._arguments = [
            (i, array := arrays[is_read[one.name]], array.ctypes.data)
            for i, one in enumerate(inputs)
            if one.name in is_read
        ]
        sources = recording.sources
        self._sources = [_Source(sources[name], node) for name, node in is_read.items() if name in sources]
        self._outputs = [arrays[one] for one in self._program.outputs]
        self._kept = [paddle.from_dlpack(self._outputs.pop(0)) for _ in range(kept)]

    def feed(self, leaves: list[Any]) -> None:
        """Hand the graph its arguments, the present weights and attributes, and new random numbers."""
        for source in self._sources:
            if (now := source.read()) is not source.tensor or now.data_ptr() != source.address:
                source.bind(now, self._program)
        for i, array, address in self._arguments:
            if isinstance(leaf := leaves[i], np.ndarray):
                array[...] = leaf
            else:
                leaf = leaf if leaf.is_contiguous() else leaf.contiguous()
                ctypes.memmove(address, leaf.data_ptr(), array.nbytes)
        self._program.draw()

    def run(self) -> None:
        """Run the graph, which any thread may do."""
        self._program.run()

    def results(self) -> Any:
        """Return the results of the last run, in the form that the function gives them."""
        return self._build([*self._kept, *[array.copy() for array in self._outputs]])


class _Source:
    """An input that is no argument, such as a weight. `read` gives its present value."""

    def __init__(self, read: Callable[[], Any], node: Node) -> None:
        self.read, self._node = read, node
        self.tensor: Any = None
        self.address = 0

    def bind(self, now: Tensor | np.ndarray, program: Program) -> None:
        """Let the program read a tensor where it lies, or copy an array into it."""
        node = self._node
        if isinstance(now, np.ndarray):
            program.arrays[node][...] = now
            return
        if tuple(now.shape) != node.shape or now.dtype.name.lower() != node.dtype.name:
            raise InputError(
                f"A tensor of the model was {node.dtype} {list(node.shape)}, and has become {now.dtype} "
                f"{now.shape} within an update. Replace it between updates, or set compile=false."
            )
        self._memory = now.detach().contiguous()  # This keeps it valid, even if the tensor moves.
        self.tensor, self.address = now, self._memory.data_ptr()
        program.bind(node, self.address)


def _is_near(found: Any, expected: Any, tolerance: float) -> bool:
    found, expected = (
        np.nan_to_num(to_array(one).astype(np.float32)).astype(float) for one in (found, expected)
    )
    return bool(np.linalg.norm(found - expected) <= 1e-4 + tolerance * np.linalg.norm(expected))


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
