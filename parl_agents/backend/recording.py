"""Records a function as a static graph, whose inputs stand in for all that may change."""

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
from parl_agents.backend.python_values import MISSING, Watcher
from parl_agents.backend.tensors import to_tensor

Value = Any
"""A tensor of a static graph."""

_current: contextvars.ContextVar[Recording | None] = contextvars.ContextVar("recording", default=None)
current = _current.get
_VIEWS = {"share_data_", "slice", "strided_slice", "reshape", "flatten", "squeeze", "unsqueeze", "transpose"}


class Recording:
    """One recording of a function that reads the attributes of `owner`.

    If the function changes anything, the recording raises an error.
    """

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self.inputs: list[Value] = []
        self.sources: dict[str, Callable[[], Any]] = {}
        """The function that gives each input's value, by the input's name. The arguments have none."""
        self.steps: dict[str, tuple[Callable[..., np.ndarray], Sequence[Value]]] = {}
        """The inputs that Python computes within a run, each with its function and its operands."""
        self.gradients: list[tuple[Value, Value]] = []
        """Each weight that has a gradient, with that gradient."""
        self._layers = modes.layers_in(modes.layers_of(owner).values())
        self.watcher = Watcher(owner, self._layers)
        """Watches the Python values that the graph has as constants."""
        self.is_repeatable = True
        """Whether feeding it once more leaves no trace but in the global random streams."""
        self._stand_ins: dict[Any, tuple[Value, Any]] = {}

    def input(self, shape: Sequence[int], dtype: Any, source: Callable[[], Any] | None = None) -> Value:
        """Add an input to the graph. `source` gives its value before each run, unless it is an argument."""
        name = f"input_{len(self.inputs)}"
        if source:
            self.sources[name] = source
        self.inputs.append(paddle.static.data(name, shape, dtype))
        return self.inputs[-1]

    def stand_in(self, tensor: Tensor, source: Callable[[], Tensor] | None = None) -> Value:
        """Return the input that stands for a tensor. `source` gives that tensor, if it may be replaced."""
        if id(tensor) not in self._stand_ins:
            value = self.input(tensor.shape, tensor.dtype, source or (lambda: tensor))
            value.stop_gradient = tensor.stop_gradient
            self._stand_ins[id(tensor)] = value, tensor
        return self._stand_ins[id(tensor)][0]

    def differentiate(self, loss: Value, parameters: Sequence[Tensor]) -> list[Value | None]:
        """Return the gradient of `loss` for each parameter, or None for one that it does not depend on."""
        weights = list(map(self.stand_in, parameters))
        found = paddle.autograd.ir_backward.grad(loss, weights, allow_unused=True)
        self.gradients = [pair for pair in zip(weights, found, strict=True) if pair[1] is not None]
        return found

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
            self.watcher.assume_form(owner, name)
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
    if not name.endswith("_") or name == "share_data_":
        return False
    target = operation.operand_source(1 if name == "assign_out_" else 0)
    return target.get_defining_op().name().removeprefix("pd_op.") in {"data", *_VIEWS}


def fed(source: Callable[[], np.ndarray], shape: Sequence[int]) -> Tensor:
    """Return the float32 array that `source` gives, as a tensor. A graph asks for it anew before each run."""
    if recording := current():
        recording.is_repeatable = False
        return recording.input(shape, paddle.float32, source)
    return to_tensor(source())


def in_numpy(function: Callable[..., np.ndarray], *tensors: Tensor) -> Tensor:
    """Apply a function of arrays as an operation without a gradient. Its result has the first's shape."""
    if recording := current():
        result = recording.input(tensors[0].shape, paddle.float32)
        recording.steps[result.name] = function, [one.astype("float32") for one in tensors]
        return result
    return to_tensor(function(*(one.numpy() for one in tensors)))
