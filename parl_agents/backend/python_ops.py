"""Steps of a static graph that Python computes, forward and backward.

Paddle's graphs can call Python, but cannot differentiate such a call. So while a graph is recorded,
a placeholder stands for each result, and `gradients` carries the chain rule across the gaps.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import paddle
from paddle import Tensor

Value = Any
"""A tensor of a static graph."""

_numbers = itertools.count()


class PythonOp(Protocol):
    """Both methods give float32 tensors of fixed shapes, which they may use again in the next run."""

    shapes: Sequence[Sequence[int]]
    """Of what `forward` gives."""

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]: ...

    def backward(self, needed: Sequence[bool]) -> Callable[..., Sequence[Tensor]]:
        """From the gradients of the outputs, to those of the inputs and weights that are `needed`."""


class _Call(NamedTuple):
    op: PythonOp
    sources: list[Value]
    placeholders: list[Value]
    results: list[Value]


class PythonOps:
    """Those of one graph, which needs this object for as long as it runs."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._functions: list[Any] = []

    def add(self, op: PythonOp, inputs: list[Value], weights: list[Value]) -> list[Value]:
        """The op reads its weights itself. They are given here for their gradients."""
        results = self.operation(op.forward, inputs, op.shapes)
        # Paddle adds up the gradients from several uses of a value only if its operation has no operands.
        placeholders = [
            paddle.static.data(f"result_{next(_numbers)}", shape, "float32") for shape in op.shapes
        ]
        sources = [*inputs, *weights]
        for placeholder in placeholders:
            placeholder.stop_gradient = not paddle.is_grad_enabled() or all(x.stop_gradient for x in sources)
        self._calls.append(_Call(op, sources, placeholders, results))
        return placeholders

    def gradients(self, loss: Value, weights: Sequence[Value]) -> list[Value | None]:
        """None for a weight that `loss` does not depend on."""
        calls = self._leading_to(weights)
        leaves = [*weights, *(one for call in calls for one in call.placeholders)]
        totals: list[Value | None] = [None] * len(leaves)

        def spread(source: Value, gradient: Value | None) -> None:
            if any(is_it := [source.is_same(leaf) for leaf in leaves]):
                parts = [gradient if flag else None for flag in is_it]
            else:
                parts = paddle.autograd.ir_backward.grad(source, leaves, gradient, allow_unused=True)
            for i, part in enumerate(parts):
                if part is not None:
                    totals[i] = part if totals[i] is None else totals[i] + part

        spread(loss, None)
        end = len(leaves)
        for call in reversed(calls):
            start = end - len(call.placeholders)
            given, end = totals[start:end], start
            if all(one is None for one in given):
                continue
            given = [
                paddle.zeros(s) if one is None else one for one, s in zip(given, call.op.shapes, strict=True)
            ]
            needed = [_depends(source, leaves[:start]) for source in call.sources]
            sources = list(itertools.compress(call.sources, needed))
            # With the results as inputs too, the executor cannot run it before the forward step.
            backward = call.op.backward(needed)
            found = self.operation(
                lambda *inputs, backward=backward: backward(*inputs[:-1]),
                [*given, call.results[0]],
                [source.shape for source in sources],
            )
            for source, gradient in zip(sources, found, strict=True):
                spread(source, gradient)
        return totals[: len(weights)]

    def close(self) -> None:
        """Put the results in the places that were held for them."""
        for call in self._calls:
            for placeholder, result in zip(call.placeholders, call.results, strict=True):
                placeholder.replace_all_uses_with(result)
                operation = placeholder.get_defining_op()
                operation.get_parent_block().remove_op(operation)

    def _leading_to(self, weights: Sequence[Value]) -> list[_Call]:
        """The calls through which a gradient can reach these weights."""
        calls, leaves = [], list(weights)
        for call in self._calls:
            if not call.placeholders[0].stop_gradient and any(_depends(x, leaves) for x in call.sources):
                calls.append(call)
                leaves += call.placeholders
        return calls

    def operation(
        self, function: Callable[..., Sequence[Tensor]], inputs: list[Value], shapes: Sequence[Sequence[int]]
    ) -> list[Value]:
        def packed(parts: Sequence[Any]) -> Any:
            return parts[0] if len(parts) == 1 else tuple(parts)

        # Paddle keeps what it is given for good, so the function and its memory are only lent.
        lent = weakref.ref(function)
        functions = {
            "fn_ptr": lambda *tensors: packed(lent()(*tensors)),  # type: ignore[misc]
            "infer_meta_fn_ptr": lambda *_: packed(
                [paddle.static.MetaTensor(shape=list(shape), dtype=paddle.float32) for shape in shapes]
            ),
        }
        self._functions += function, functions
        return paddle._C_ops._run_python_op(
            *inputs,
            name=f"parl_agents_{next(_numbers)}",
            input_names=[f"input_{i}" for i in range(len(inputs))],
            output_names=[f"output_{i}" for i in range(len(shapes))],
            attrs=functions,
            inplace_map={},
        )


def with_own_errors(run: Callable[..., Any], *arguments: Any) -> Any:
    """Paddle prints what an op raises, Ctrl-C included, and raises an error of its own in its place."""
    earlier = getattr(sys, "last_value", None)
    try:
        return run(*arguments)
    except SystemError:
        if (raised := getattr(sys, "last_value", None)) is not None and raised is not earlier:
            raise raised from None
        raise


def _depends(value: Value, leaves: Sequence[Value]) -> bool:
    """Whether a gradient of `value` can reach one of the leaves."""
    waiting, seen = [value], set()
    while waiting:
        value = waiting.pop()
        if value.stop_gradient or (key := value.hash()) in seen:
            continue
        if any(value.is_same(leaf) for leaf in leaves):
            return True
        seen.add(key)
        waiting += [one for one in value.get_defining_op().operands_source() if one.initialized()]
    return False
