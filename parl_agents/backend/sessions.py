"""Runs nodes on ONNX Runtime, on memory that is bound once, so that a run allocates and converts nothing.

Most graphs are one session. Python's steps cut a graph into several that run in turn. Networks that share no
weight, such as an actor and a critic, get a session each, and those run side by side.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from parl_agents._runtime import onnx_runtime
from parl_agents.backend import process
from parl_agents.backend.nodes import CONSTANT, INPUT, PYTHON, Node, ancestry
from parl_agents.errors import TrainingError

_LEAST_FOR_A_BRANCH = 200.0
"""In microseconds, as `_cost` counts them. A shorter branch is over before a thread has woken."""
_Place = tuple[int, int]
"""When a node is computed: the number of its stage, and of its branch within the stage."""


class Program:
    """Computes `outputs` into its `arrays`. Fill or `bind` the `inputs`, then call `draw` and `run`.

    Args:
        outputs: The results.
        draws: Random numbers that are drawn whether or not a result needs them.
        gradients: The gradient of each weight that has one, by which branches are found.
    """

    def __init__(self, outputs: list[Node], draws: list[Node], gradients: Mapping[Node, Node]) -> None:
        self.outputs = [Node("Identity", [one], one.shape, one.dtype) for one in outputs]
        nodes = ancestry([*self.outputs, *draws])
        self.inputs = [node for node in nodes if node.kind == INPUT]
        places = _stages(nodes, self.outputs)
        if max(stage for stage, _ in places.values()) == 1:
            places |= _branches([node for node in places if places[node][0]], gradients)

        passed = {*self.outputs, *draws}
        passed |= {x for y in places for x in y.operands if places.get(x, places[y]) != places[y]}
        self.arrays = {node: np.zeros(node.shape, node.dtype) for node in passed}
        parts = collections.defaultdict[_Place, list[Node]](list)
        for node in nodes:
            if node.kind == PYTHON or (node in passed and node.kind != INPUT):
                parts[places[node]].append(node)

        self._first = parts.pop((0, 0), [])
        self._sessions: list[_Session] = []
        self._stages: list[Callable[[], None]] = []
        for stage in sorted({stage for stage, _ in parts}):
            own = [parts[place] for place in sorted(parts) if place[0] == stage]
            self._stages.append(self._stage(own))
        self.draws_late = any(places[node][0] for node in draws)
        """Whether `run` draws random numbers too, since they depend on what it computes."""

    def bind(self, node: Node, address: int) -> None:
        """Read an input from this memory, which must stay valid, in place of its array."""
        for session in self._sessions:
            session.bind(node, address)

    def draw(self) -> None:
        """Take the Python steps that have no operands. Above all, these draw random numbers."""
        _call(self.arrays, self._first)

    def run(self) -> None:
        """Compute the outputs, which any thread may do."""
        for stage in self._stages:
            stage()

    def _stage(self, parts: Sequence[Sequence[Node]]) -> Callable[[], None]:
        if parts[0][0].kind == PYTHON:
            return functools.partial(_call, self.arrays, parts[0])
        sessions = [_Session(part, self.arrays) for part in parts]
        self._sessions += sessions
        is_alone = len(sessions) == 1
        return sessions[0].run if is_alone else functools.partial(process.share, _Session.run, sessions)


def _call(arrays: Mapping[Node, np.ndarray], steps: Sequence[Node]) -> None:
    for node in steps:
        arrays[node][...] = node.attributes["function"](*[arrays[one] for one in node.operands])


class _Session:
    """One session on one thread. It computes `outputs` into their `arrays`, from the arrays of others."""

    def __init__(self, outputs: Sequence[Node], arrays: Mapping[Node, np.ndarray]) -> None:
        given = arrays.keys() - outputs
        nodes = ancestry(outputs, given.__contains__)
        self._inputs, self._arrays = given.intersection(nodes), arrays
        runtime = onnx_runtime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4  # Errors are raised, and need not be printed too.
        model = _model(nodes, self._inputs, outputs)
        self._session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._binding = self._session.io_binding()
        for node in self._inputs:
            self.bind(node, arrays[node].ctypes.data)
        for node in outputs:
            self._binding.bind_output(*_memory(node, arrays[node].ctypes.data))

    def bind(self, node: Node, address: int) -> None:
        if node in self._inputs:
            self._binding.bind_input(*_memory(node, address))

    def run(self) -> None:
        try:
            self._session.run_with_iobinding(self._binding)
        except RuntimeError as error:
            raise TrainingError(
                "A compiled graph failed, most likely on an index that is negative or too large. "
                f"Set compile=false to see the line that fails. ONNX Runtime says: {error}"
            ) from None


def _memory(node: Node, address: int) -> tuple[Any, ...]:
    return _name(node), "cpu", 0, node.dtype.type, node.shape, address


def _name(node: Node) -> str:
    return f"v{node.number}"


def _model(nodes: Sequence[Node], inputs: set[Node], outputs: Sequence[Node]) -> bytes:
    """Write an ONNX model. Equal constants become one, as each costs the runtime time at its start."""
    from onnx import helper, numpy_helper

    code = helper.np_dtype_to_tensor_dtype
    names, constants, operators = {}, dict[Any, Any](), []
    for node in nodes:
        names[node] = name = _name(node)
        if node.kind == CONSTANT:
            if (key := (node.dtype, node.shape, node.value.tobytes())) not in constants:
                constants[key] = numpy_helper.from_array(node.value, name)
            names[node] = constants[key].name
        elif node not in inputs:
            attributes = {"to": code(node.dtype)} if node.kind == "Cast" else node.attributes
            operands = [names[one] for one in node.operands]
            operators.append(helper.make_node(node.kind, operands, [name], name, **attributes))
    ends = [
        [helper.make_tensor_value_info(names[one], code(one.dtype), one.shape) for one in side]
        for side in (filter(inputs.__contains__, nodes), outputs)
    ]
    graph = helper.make_graph(operators, "step", ends[0], ends[1], list(constants.values()))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    return model.SerializeToString()


def _stages(nodes: Sequence[Node], outputs: Sequence[Node]) -> dict[Node, _Place]:
    """Give each node its earliest stage. Inputs and Python's steps have even ones, and sessions odd ones.

    What follows from constants alone has none, since each session that needs it computes it at its start.
    """
    stages, last_draw = dict[Node, int](), 0
    kept = {*outputs, *(x for node in nodes if node.kind == PYTHON for x in node.operands)}
    for node in nodes:
        earlier = [stages[one] for one in node.operands if one in stages]
        if node.kind in (INPUT, PYTHON):
            stages[node] = (max(earlier, default=0) + 1) // 2 * 2
            if node.attributes.get("draws"):
                stages[node] = last_draw = max(stages[node], last_draw)
        elif earlier or node in kept:
            stages[node] = max(earlier, default=0) | 1
    return {node: (stage, 0) for node, stage in stages.items()}


def _branches(nodes: Sequence[Node], gradients: Mapping[Node, Node]) -> dict[Node, _Place]:
    """Find groups of weights whose gradient takes long, and needs no other group's weights.

    Stage 1 is then what several groups need, stage 2 has a branch for each group, and stage 3 is the rest.
    """
    reads = collections.defaultdict(int, {weight: 1 << i for i, weight in enumerate(gradients)})  # As bits.
    groups = list(reads.values())
    for node in nodes:
        reads[node] = functools.reduce(operator.or_, [reads[one] for one in node.operands])
    for weight, gradient in gradients.items():
        together = reads[weight] | reads[gradient]
        groups = [one for one in groups if not one & together] + [sum(x for x in groups if x & together)]

    within = {x: [node for node in nodes if reads[node] and reads[node] | x == x] for x in groups}
    long = [part for part in within.values() if sum(map(_cost, part)) >= _LEAST_FOR_A_BRANCH]
    if len(long) < 2:
        return {}
    places = dict.fromkeys(nodes, (3, 0))
    for number, part in enumerate(long):
        for node in places.keys() & ancestry(part):
            places[node] = (2, number) if places[node] == (3, 0) else (1, 0)
    return places


def _cost(node: Node) -> float:
    """Estimate an operator's time in microseconds, from its shapes."""
    if node.kind in ("Gemm", "MatMul"):
        return 1 + node.size * node.operands[0].shape[-2 if node.attributes.get("transA") else -1] / 4e4
    return 1 + node.size / 4e3
