"""While a function is recorded as a static graph, inputs of the graph stand in for all that may change."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from parl_agents.backend import modes
from parl_agents.backend.python_ops import PythonOps, Value
from parl_agents.backend.python_state import MISSING, PythonState
from parl_agents.backend.tensors import to_tensor

_current: contextvars.ContextVar[Recording | None] = contextvars.ContextVar("recording", default=None)
current = _current.get
_VIEWS = {"share_data_", "slice", "strided_slice", "reshape", "flatten", "squeeze", "unsqueeze", "transpose"}


class Recording:
    """Of a function that reads the attributes of `owner`. One that changes anything raises an error."""

    def __init__(self, owner: Any) -> None:
        self._owner, self._tracer = owner, paddle.base.framework._dygraph_tracer()
        self.python_ops = PythonOps()
        self.inputs: list[Value] = []
        self.sources: dict[int, Callable[[], Any]] = {}
        """By an input's number, what gives its present value. The function's arguments have none."""
        self._layers = modes.layers_in(layers_of(owner).values())
        self.state = PythonState(owner, self._layers)
        """The Python values that the graph has as constants."""
        self.is_repeatable = True
        """Whether feeding it once more leaves no trace but in the global random streams."""
        self._stand_ins: dict[Any, tuple[Value, Any]] = {}

    def input(self, shape: Sequence[int], dtype: Any, source: Callable[[], Any] | None = None) -> Value:
        if source:
            self.sources[len(self.inputs)] = source
        self.inputs.append(paddle.static.data(f"input_{len(self.inputs)}", shape, dtype))
        return self.inputs[-1]

    def stand_in(self, tensor: Tensor, source: Callable[[], Tensor] | None = None) -> Value:
        if id(tensor) not in self._stand_ins:
            value = self.input(tensor.shape, tensor.dtype, source or (lambda: tensor))
            value.stop_gradient = tensor.stop_gradient
            self._stand_ins[id(tensor)] = value, tensor
        return self._stand_ins[id(tensor)][0]

    def original(self, stand_in: Value) -> Tensor:
        return next(tensor for value, tensor in self._stand_ins.values() if value is stand_in)

    def eagerly(self) -> contextlib.AbstractContextManager[None]:
        """Tensors made in this context are real ones."""
        return paddle.base.framework._dygraph_guard(self._tracer)

    @contextlib.contextmanager
    def active(self, program: Any) -> Iterator[None]:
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
            changed = self.state.changed()
            for table, original in zip(tables, originals, strict=True):
                table.update(original)
            self.state.undo()  # The eager call that follows does it again.
        if changed:
            raise TypeError(f"it changes {changed}")
        if self.state.has_user_code and any(map(_writes_in_place, program.global_block().ops)):
            raise TypeError("it changes a buffer or an input in place")

    def _watching(self, kind: type) -> type:
        """A subclass that tells this recording of each attribute that is read."""
        depth = 0

        def read(owner: Any, name: str) -> Any:
            nonlocal depth
            if isinstance(found := getattr(kind, name, None), property):  # Its own reads are watched.
                self.state.follow(found, f"self.{name}")
                return object.__getattribute__(owner, name)
            depth += 1
            try:
                value = object.__getattribute__(owner, name)
            except AttributeError:
                self.state.assume(owner, name, MISSING)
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
            self.state.follow(value, f"self.{name}")
            if not isinstance(value, (nn.Layer, types.MethodType)):
                self.state.assume(owner, name, value)
        return value


def _writes_in_place(operation: Any) -> bool:
    """Whether it writes to an input of the graph, or to what eager Paddle would have as a view."""
    name = operation.name().removeprefix("pd_op.")
    if name == "batch_norm_":
        return not operation.attrs()["is_test"]
    if not name.endswith("_") or name in ("share_data_", "rnn_"):
        return False
    target = operation.operand_source(1 if name == "assign_out_" else 0)
    return target.get_defining_op().name().removeprefix("pd_op.") in {"data", *_VIEWS}


def layers_of(owner: Any) -> dict[str, nn.Layer]:
    return {name: value for name, value in vars(owner).items() if isinstance(value, nn.Layer)}


def randn(shape: Sequence[int]) -> Tensor:
    """`paddle.randn`. A graph's are drawn before it runs, so that graphs can run side by side."""
    if recording := current():
        return recording.input(shape, paddle.float32, lambda: paddle.randn(shape))
    return paddle.randn(shape)


def fed(source: Callable[[], np.ndarray], shape: Sequence[int]) -> Tensor:
    """The float32 array that `source` gives. A graph asks it anew before each run."""
    if recording := current():
        recording.is_repeatable = False
        return recording.input(shape, paddle.float32, source)
    return to_tensor(source())


def in_numpy(function: Callable[..., np.ndarray], *tensors: Tensor) -> Tensor:
    """A function of arrays, whose result is shaped like the first, as an operation without a gradient."""

    def call(*tensors: Tensor) -> list[Tensor]:
        return [to_tensor(function(*(one.numpy() for one in tensors)))]

    if recording := current():
        result = recording.python_ops.operation(
            call, [one.astype("float32") for one in tensors], [tensors[0].shape]
        )[0]
        result.stop_gradient = True
        return result
    return call(*tensors)[0]
