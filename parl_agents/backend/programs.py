"""Rewrites a recorded program so that it runs faster and gives the same numbers.

What is constant is computed once. Networks that share no weight, such as an actor and a critic, become
programs of their own, which can run side by side.
"""

from __future__ import annotations

import collections
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import paddle

from parl_agents.backend.recording import Value

Program = Any
Operation = Any
CONSTANT, COMMON, REST = "constant", "common", "rest"
"""The names of a program's parts that run once, before its branches, and after them."""

_RESHAPES = ("reshape", "flatten", "squeeze", "unsqueeze")
_SHAPE_ONLY = {"add_grad": 2, "subtract_grad": 2, "sum_grad": 1, "mean_grad": 1, "full_like": 1}
"""These operations read nothing but the shapes of their first so many operands."""
_FOLDED = {"full", "full_int_array", "full_like", "assign_value_", "arange", "scale", "reshape", "multiply"}
_FOLDED |= {"add", "divide", "add_grad", "subtract_grad", "sum_grad", "mean_grad"}
"""On constants, these operations give constants."""
_RANDOM = re.compile("rand|uniform|gaussian|nomial|bernoulli|dropout|poisson|gamma|dirichlet|gumbel|rrelu")
_LEAST_FOR_A_BRANCH = 200.0
"""In microseconds, as `_cost` counts them. A shorter branch is over before a thread has woken."""
_numbers = itertools.count()


def optimized(program: Program, weights: Sequence[str]) -> dict[Any, Program]:
    """Return the parts that do the work of `program` in one scope, in the order in which they must run.

    Beside `CONSTANT`, `COMMON` and `REST`, there is a numbered branch for each group of the inputs `weights`
    whose gradient takes long, and can be computed without the others. A program that writes in place or
    has control flow stays as it is.
    """
    _prune(program)
    if any(one.num_regions() or _writes(one) for one in _operations(program)):
        return {REST: program}
    with paddle.base.framework._dygraph_guard(None), paddle.static.program_guard(program):
        _simplify(program)
        constants = dict.fromkeys(_constants(_operations(program)), CONSTANT)
        return _cut(program, _branches(program, weights) | constants)


def inputs(program: Program) -> list[str]:
    """Return the names under which a program finds its inputs in the scope."""
    return [one.attrs()["name"] for one in program.global_block().ops if _kind(one) == "data"]


def _simplify(program: Program) -> None:
    """Replace operations by cheaper ones, and let none wait for an operand whose values it ignores."""
    for operation in _operations(program):
        paddle.pir.set_insertion_point(operation)
        kind, operands = _kind(operation), operation.operands()
        if kind.removesuffix("_grad") in _RESHAPES:
            _reshape_once(operation)
        elif kind == "addmm_grad":
            _sum_by_product(operation)
        elif kind == "multiply_grad":  # The gradient of one factor needs only the other's values.
            for operand, other in zip(operands, operation.results()[::-1], strict=False):
                if not other.initialized():
                    _keep_shape_only(operand)
        for operand in operands[: _SHAPE_ONLY.get(kind, 0)]:
            _keep_shape_only(operand)
    paddle.pir.reset_insertion_point_to_end()
    _prune(program)


def _cut(program: Program, part_of: Mapping[int, Any]) -> dict[Any, Program]:
    """Move each operation that `part_of` names into that part. The others stay in `program`."""
    numbers = sorted({part for part in part_of.values() if isinstance(part, int)})
    parts = {
        name: paddle.static.Program() for name in (CONSTANT, COMMON, *numbers) if name in part_of.values()
    }
    parts[REST] = program
    name_of, stand_ins = dict[int, str](), dict[Any, Value]()

    def passed(value: Value, to: Any) -> Value:
        """Return the input of a part that stands for a value of another."""
        source = value.get_defining_op()
        if value.hash() not in name_of:
            is_input = _kind(source) == "data"
            name_of[value.hash()] = name = source.attrs()["name"] if is_input else f"passed_{next(_numbers)}"
            if not is_input:
                with paddle.static.program_guard(parts[part_of[_key(source)]]):
                    _publish(value, name)
        if (key := (to, value.hash())) not in stand_ins:
            with paddle.static.program_guard(parts[to]):
                stand_ins[key] = paddle.static.data(name_of[value.hash()], value.shape, value.dtype)
        return stand_ins[key]

    for operation in _operations(program):
        part = part_of.get(_key(operation), REST)
        for operand in operation.operands():
            source = operand.source()
            if source.initialized() and part_of.get(_key(source.get_defining_op()), REST) != part:
                operand.set_source(passed(source, part))
        parts[part].global_block().move_op_to_block_end(operation)
    for operation in program.global_block().ops:
        if _kind(operation) == "data" and operation.result(0).use_empty():
            program.global_block().remove_op(operation)
    return parts


def _publish(value: Value, name: str) -> None:
    """Keep a value in the scope. One that has no memory of its own is copied there."""
    source = value.get_defining_op()
    if source.name().endswith("_") or not source.name().startswith("pd_op."):
        value = paddle.assign(value)
    value.persistable = True
    paddle._pir_ops.set_persistable_value(value, name)


def _prune(program: Program) -> None:
    passes = paddle.pir.PassManager(3)
    for name in ("common_subexpression_elimination_pass", "dead_code_elimination_pass"):
        passes.add_pass(name, {})
    passes.run(program)


def _keep_shape_only(operand: Any) -> None:
    """Give zeros to an operand whose values are not read, so that it waits for no other operation."""
    value = operand.source()
    if min(value.shape, default=1) > 0:
        operand.set_source(paddle.zeros(value.shape, value.dtype))


def _reshape_once(operation: Operation) -> None:
    """Make one reshape of several in a row, as each is a copy."""
    result, source = operation.result(0), operation.operand_source(_kind(operation).endswith("_grad"))
    while _kind(earlier := source.get_defining_op()) == "reshape":
        source = earlier.operand_source(0)
    if result.initialized() and min([1, *result.shape, *source.shape]) > 0:
        result.replace_all_uses_with(source if source.shape == result.shape else source.reshape(result.shape))


def _sum_by_product(operation: Operation) -> None:
    """Compute a bias's gradient as a product with ones. Paddle's sum over rows takes five times as long."""
    bias, x, weight, dy = operation.operands_source()
    d_bias, dx, d_weight = operation.results()
    attributes = operation.attrs()
    if len(bias.shape) == 1 and bias.shape == dy.shape[1:] and attributes["alpha"] == attributes["beta"] == 1:
        pairs = (
            (d_bias, lambda: paddle.matmul(paddle.ones(dy.shape[:1], dy.dtype), dy)),
            (dx, lambda: paddle.matmul(dy, weight, transpose_y=True)),
            (d_weight, lambda: paddle.matmul(x, dy, transpose_x=True)),
        )
        for result, compute in pairs if dy.shape[0] > 0 else ():
            if result.initialized():
                result.replace_all_uses_with(compute())


def _constants(operations: Sequence[Operation]) -> set[int]:
    """Return the operations whose results are the same in each run."""
    found: set[int] = set()
    for operation in operations:
        if _kind(operation) in _FOLDED and all(_key(one) in found for one in _sources(operation)):
            found.add(_key(operation))
    return found


def _branches(program: Program, weights: Sequence[str]) -> dict[int, Any]:
    """Return the part of each operation that is in a branch, or that several branches need."""
    operations = _operations(program)
    if not weights or any(_RANDOM.search(_kind(one)) for one in operations):  # Draws must keep their order.
        return {}
    data = {one.attrs()["name"]: one for one in program.global_block().ops if _kind(one) == "data"}
    reads = {_key(data[name]): {i} for i, name in enumerate(weights) if name in data}
    group = {i: frozenset([i]) for i in range(len(weights))}
    for operation in operations:
        read = reads[_key(operation)] = set().union(
            *(reads.get(_key(one), ()) for one in _sources(operation))
        )
        if _kind(operation).endswith("_grad") or _kind(operation).startswith("parl_agents"):
            joined = frozenset().union(*{group[i] for i in read})
            group |= dict.fromkeys(joined, joined)

    groups_of = {key: {min(group[i]) for i in read} for key, read in reads.items()}
    costs = collections.Counter[int]()
    for operation in operations:
        if len(groups := groups_of[_key(operation)]) == 1:
            costs[min(groups)] += _cost(operation)  # type: ignore[assignment]
    numbers = {one: i for i, (one, cost) in enumerate(costs.most_common()) if cost >= _LEAST_FOR_A_BRANCH}
    if len(numbers) < 2:
        return {}

    part_of: dict[int, Any] = {}
    needed_by = collections.defaultdict[int, set[Any]](set)
    for operation in reversed(operations):
        groups, users = groups_of[_key(operation)], needed_by[_key(operation)]
        if len(groups) == 1 and groups <= numbers.keys() and _kind(operation) != "fetch":
            part_of[_key(operation)] = numbers[min(groups)]
        elif users:
            part_of[_key(operation)] = min(users) if len(users) == 1 else COMMON
        for source in _sources(operation) if _key(operation) in part_of else ():
            needed_by[_key(source)].add(part_of[_key(operation)])
    return part_of if all(_can_pass(operation, part_of) for operation in operations) else {}


def _can_pass(operation: Operation, part_of: Mapping[int, Any]) -> bool:
    """Return whether each operand from another part is a plain tensor, which a scope can hold."""
    return all(
        value.is_dense_tensor_type()
        for value in operation.operands_source()
        if value.initialized() and part_of.get(_key(value.get_defining_op())) != part_of.get(_key(operation))
    )


def _cost(operation: Operation) -> float:
    """Estimate an operation's time in microseconds, from its shapes."""
    tensors = [one for one in operation.operands_source() if one.initialized() and one.is_dense_tensor_type()]
    sizes = [abs(math.prod(one.shape)) for one in tensors]
    if _kind(operation).startswith(("matmul", "addmm")):  # Its multiplications are √(mk · kn · mn).
        result = next(one for one in operation.results() if one.initialized())
        return 1 + math.sqrt(math.prod(sorted([*sizes, abs(math.prod(result.shape))])[-3:])) / 5e4
    return 50.0 if _kind(operation).startswith("parl_agents") else 1 + max(sizes, default=0) / 4e3


def _operations(program: Program) -> list[Operation]:
    return [one for one in program.global_block().ops if _kind(one) != "data"]


def _sources(operation: Operation) -> Iterator[Operation]:
    return (one.get_defining_op() for one in operation.operands_source() if one.initialized())


def _writes(operation: Operation) -> bool:
    return _kind(operation).endswith("_") and _kind(operation) not in ("share_data_", "assign_value_")


def _kind(operation: Operation) -> str:
    return operation.name().partition(".")[2]


def _key(operation: Operation) -> int:
    return operation.id()
