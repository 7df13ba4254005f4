"""Translates a recorded Paddle program into nodes of ONNX operators, or raises `NotImplementedError`."""

from __future__ import annotations

from typing import Any

import paddle

from parl_agents.backend import nodes
from parl_agents.backend.nodes import Node
from parl_agents.backend.recording import Recording, Value
from parl_agents.backend.rules import DECOMPOSED, RULES, Operation


class Lowering:
    """The nodes of a program. Call it with one of the program's values to get that value's node."""

    def __init__(self, program: Any, recording: Recording) -> None:
        self._recording, self._nodes = recording, dict[int, Any]()
        self.draws: list[Node] = []
        """The random numbers. They are drawn even if nothing reads them, as eager Paddle would."""
        with paddle.base.framework._dygraph_guard(None), paddle.static.program_guard(program):
            for operation in list(program.global_block().ops):
                if operation.name() != "pd_op.data":  # A Python step's result stands before its operands.
                    self._translate(operation)
            paddle.pir.reset_insertion_point_to_end()

    def __call__(self, value: Value) -> Any:
        if value is None or not value.initialized():
            return None
        if value.hash() not in self._nodes:
            self._translate(value.get_defining_op())
        return self._nodes[value.hash()]

    def _translate(self, operation: Any) -> None:
        op, results = Operation(operation), operation.results()
        found: Any
        if op.kind == "data":
            found = self._data(op)
        elif op.kind in RULES:
            found = RULES[op.kind](op, *map(self, operation.operands_source()))
        elif op.kind in DECOMPOSED:
            core = paddle.base.core
            paddle.pir.set_insertion_point(operation)
            decompose = core.call_decomp_vjp if op.kind.endswith("_grad") else core.call_decomp_rule
            found = tuple(self(values[0]) if values else None for values in decompose(operation))
        else:
            raise NotImplementedError(f"graphs lack Paddle's operation {op.kind}")
        for result, node in zip(results, found if isinstance(found, tuple) else [found], strict=False):
            if result.initialized():
                is_array = isinstance(node, Node) and -1 not in result.shape
                self._nodes[result.hash()] = node.reshape(result.shape) if is_array else node
        if op.kind == "assign_value_":  # The only operation here that writes in place.
            self._nodes[operation.operand_source(0).hash()] = found
        if isinstance(found, Node) and found.attributes.get("draws"):
            self.draws.append(found)

    def _data(self, op: Operation) -> Node:
        if step := self._recording.steps.get(op["name"]):
            return nodes.in_python(step[0], list(map(self, step[1])), op.shape, op.dtype, draws=False)
        return Node(nodes.INPUT, [], op.shape, op.dtype, name=op["name"])
