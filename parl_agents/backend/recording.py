"""Records a function as a static graph, whose inputs stand in for all that may change.

A graph can also have steps that Python computes. Paddle cannot differentiate those, so a placeholder stands
for each of their results while recording, and `PythonOps.gradients` carries the chain rule across the gaps.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import paddle
from paddle import Tensor, nn

from parl_agents.backend import modes
from parl_agents.backend.python_values import MISSING, Watcher
from parl_agents.backend.tensors import to_tensor

Value = Any
"""A tensor of a static graph."""

_CPU = paddle.CPUPlace()
_numbers = itertools.count()
_current: contextvars.ContextVar[Recording | None] = contextvars.ContextVar("recording", default=None)
current = _current.get
_VIEWS = {"share_data_", "slice", "strided_slice", "reshape", "flatten", "squeeze", "unsqueeze", "transpose"}


class Recording:
    """One recording of a function that reads the attributes of `owner`.

    If the function changes anything, the recording raises an error.
    """

    def __init__(self, owner: Any) -> None:
        self._owner, self._tracer = owner, paddle.base.framework._dygraph_tracer()
        self.python_ops = PythonOps()
        self.inputs: list[Value] = []
        self.sources: dict[int, Callable[[], Any]] = {}
        """The function that gives each input's value, by its number. The arguments have none."""
        self._layers = modes.layers_in(modes.layers_of(owner).values())
        self.watcher = Watcher(owner, self._layers)
        """Watches the Python values that the graph has as constants."""
        self.is_repeatable = True
        """Whether feeding it once more leaves no trace but in the global random streams."""
        self._stand_ins: dict[Any, tuple[Value, Any]] = {}

    def input(self, shape: Sequence[int], dtype: Any, source: Callable[[], Any] | None = None) -> Value:
        """Add an input to the graph. `source` gives its value before each run, unless it is an argument."""
        if source:
            self.sources[len(self.inputs)] = source
        self.inputs.append(paddle.static.data(f"input_{len(self.inputs)}", shape, dtype))
        return self.inputs[-1]

    def stand_in(self, tensor: Tensor, source: Callable[[], Tensor] | None = None) -> Value:
        """Return the input that stands for a tensor. `source` gives that tensor, if it may be replaced."""
        if id(tensor) not in self._stand_ins:
            value = self.input(tensor.shape, tensor.dtype, source or (lambda: tensor))
            value.stop_gradient = tensor.stop_gradient
            self._stand_ins[id(tensor)] = value, tensor
        return self._stand_ins[id(tensor)][0]

    def original(self, stand_in: Value) -> Tensor:
        """Return the tensor that an input stands for."""
        return next(tensor for value, tensor in self._stand_ins.values() if value is stand_in)

    def eagerly(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which real tensors are made."""
        return paddle.base.framework._dygraph_guard(self._tracer)

    @contextlib.contextmanager
    def active(self, program: Any) -> Iterator[None]:
        """Record into `program` within this context, with stand-ins for the owner's tensors."""
        owner, kind = self._owner, type(self._owner)
        tables = [table for layer in self._layers for table in (layer._parameters, layer._buffers)]
        originals, token = [dict(table) for table in tables], _current.set(self)
        try:
            with (
                paddle.base.framework._dygraph_guard(None),
                paddle.static.program_guard(program),
                warnings.catch_warnings(),
            ):
                warnings.filterwarnings("error", "In static graph mode")  # It would skip a write in place.
                for table, original in zip(tables, originals, strict=True):
                    for key, one in original.items():
                        table[key] = (
                            one if one is None else self.stand_in(one, functools.partial(table.get, key))
                        )
                owner.__class__ = self._watching(kind)
                yield
        finally:
            object.__setattr__(owner, "__class__", kind)
            _current.reset(token)
            changed = self.watcher.changed()
            for table, original in zip(tables, originals, strict=True):
                table.update(original)
            self.watcher.undo()  # The eager call that follows does it again.
        if changed:
            raise TypeError(f"it changes {changed}")
        if self.watcher.has_user_code and any(map(_writes_in_place, program.global_block().ops)):
            raise TypeError("it changes a buffer or an input in place")

    def _watching(self, kind: type) -> type:
        """Return a subclass that tells this recording of each attribute that is read."""
        depth = 0

        def read(owner: Any, name: str) -> Any:
            nonlocal depth
            if isinstance(found := getattr(kind, name, None), property):  # Its own reads are watched.
                self.watcher.follow(found, f"self.{name}")
                return object.__getattribute__(owner, name)
            depth += 1
            try:
                value = object.__getattribute__(owner, name)
            except AttributeError:
                self.watcher.assume(owner, name, MISSING)
                raise
            finally:
                depth -= 1
            return value if depth else self._attribute(name, value)

        def write(owner: Any, name: str, value: Any) -> None:
            raise AttributeError(f"it sets self.{name}")

        return type(kind)(kind.__name__, (kind,), {"__getattribute__": read, "__setattr__": write})

    def _attribute(self, name: str, value: Any) -> Any:
        owner = self._owner
        if isinstance(value, Tensor):
            return self.stand_in(value, lambda: getattr(owner, name))
        if isinstance(value, (float, np.floating)) and value:  # Zero may switch a term off.
            return self.input([], paddle.float32, lambda: np.array(getattr(owner, name), np.float32))
        if not name.startswith("__"):
            self.watcher.follow(value, f"self.{name}")
            if not isinstance(value, (nn.Layer, types.MethodType)):
                self.watcher.assume(owner, name, value)
        return value


def _writes_in_place(operation: Any) -> bool:
    """Return whether an operation writes to an input of the graph, or to what would be a view eagerly."""
    name = operation.name().removeprefix("pd_op.")
    if name == "batch_norm_":
        return not operation.attrs()["is_test"]
    if not name.endswith("_") or name in ("share_data_", "rnn_"):
        return False
    target = operation.operand_source(1 if name == "assign_out_" else 0)
    return target.get_defining_op().name().removeprefix("pd_op.") in {"data", *_VIEWS}


def randn(shape: Sequence[int]) -> Tensor:
    """Do what `paddle.randn` does. A graph's noise is drawn first, so graphs can run side by side."""
    if recording := current():
        return recording.input(
            shape, paddle.float32, lambda: paddle._C_ops.gaussian(shape, 0.0, 1.0, 0, paddle.float32, _CPU)
        )
    return paddle.randn(shape)


def fed(source: Callable[[], np.ndarray], shape: Sequence[int]) -> Tensor:
    """Return the float32 array that `source` gives, as a tensor. A graph asks for it anew before each run."""
    if recording := current():
        recording.is_repeatable = False
        return recording.input(shape, paddle.float32, source)
    return to_tensor(source())


def in_numpy(function: Callable[..., np.ndarray], *tensors: Tensor) -> Tensor:
    """Apply a function of arrays as an operation without a gradient. Its result has the first's shape."""

    def call(*tensors: Tensor) -> list[Tensor]:
        return [to_tensor(function(*(one.numpy() for one in tensors)))]

    if recording := current():
        result = recording.python_ops.operation(
            call, [one.astype("float32") for one in tensors], [tensors[0].shape]
        )[0]
        result.stop_gradient = True
        return result
    return call(*tensors)[0]


class PythonOp(Protocol):
    """A step of a graph that Python computes.

    Both methods give float32 tensors of fixed shapes, which they may use again in the next run.
    """

    shapes: Sequence[Sequence[int]]
    """The shapes of the outputs."""

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Compute the outputs."""

    def backward(self, needed: Sequence[bool]) -> Callable[..., Sequence[Tensor]]:
        """Return a function from the outputs' gradients to those of the `needed` inputs and weights."""


class _Call(NamedTuple):
    op: PythonOp
    sources: list[Value]
    placeholders: list[Value]
    results: list[Value]


class PythonOps:
    """The Python steps of one graph, which needs this object for as long as it runs."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._functions: list[Any] = []
        self.weights: Sequence[str] = ()
        """The names of the inputs for which `gradients` was called."""

    def add(self, op: PythonOp, inputs: list[Value], weights: list[Value]) -> list[Value]:
        """Add a step, and return the placeholders of its results. `weights` are given for their gradients."""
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
        """Return the gradient of `loss` for each weight, or None for one that it does not depend on."""
        self.weights, calls = [one.name for one in weights], self._leading_to(weights)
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
        """Return the calls through which a gradient can reach these weights."""
        calls, leaves = [], list(weights)
        for call in self._calls:
            if not call.placeholders[0].stop_gradient and any(_depends(x, leaves) for x in call.sources):
                calls.append(call)
                leaves += call.placeholders
        return calls

    def operation(
        self, function: Callable[..., Sequence[Tensor]], inputs: list[Value], shapes: Sequence[Sequence[int]]
    ) -> list[Value]:
        """Add a call of `function` without a gradient. Its results are float32, with these shapes."""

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
    """Call `run`, and raise again what a Python step raised, Ctrl-C included. Paddle would replace that."""
    earlier = getattr(sys, "last_value", None)
    try:
        return run(*arguments)
    except SystemError:
        if (raised := getattr(sys, "last_value", None)) is not None and raised is not earlier:
            raise raised from None
        raise


def _depends(value: Value, leaves: Sequence[Value]) -> bool:
    """Return whether a gradient of `value` can reach one of the leaves."""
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
