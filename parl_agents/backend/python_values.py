"""Walks the Python values that a user's algorithm and model hold.

Graphs and checkpoints agree here on which values have state, what their `parts` are, and how to `refill` them
in place. A `Watcher` compares them before each run of a graph, and a checkpoint encodes them.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import dis
import enum
import functools
import inspect
import logging
import numbers
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import gymnasium
import numpy as np
import paddle
from paddle import nn

from parl_agents.backend import modes
from parl_agents.core.bases import Agent, Algorithm, Hooks
from parl_agents.settings.base import Settings

MISSING = object()
_LIBRARIES = {
    *("paddle", "numpy", "gymnasium", "pydantic", "parl", "parl_agents", "abc", "builtins", "collections"),
    *("contextlib", "copy", "dataclasses", "enum", "functools", "_functools", "itertools", "math"),
    *("operator", "_operator", "types", "typing", "warnings", "_warnings"),
}
"""These packages' functions depend on nothing but their arguments, except for NumPy's random numbers."""
_IMMUTABLE = (
    *(type(None), str, bytes, numbers.Number, range, slice, enum.Enum, os.PathLike),
    *(np.generic, np.dtype, np.ufunc, paddle.dtype, gymnasium.Space),
)
_MACHINERY: list[type] = [
    *(Settings, Hooks, Algorithm, Agent),
    *(nn.initializer.Initializer, paddle.ParamAttr, paddle.regularizer.WeightDecayRegularizer),
]
MUTABLE_CONTAINERS = (list, set, dict, collections.deque)
CONTAINERS = (tuple, frozenset, *MUTABLE_CONTAINERS)
_LAYER_INTERNALS = frozenset(vars(nn.Layer()))
_MOST_VALUES = 100_000
"""Comparing more before each run would cost what the graph saves."""

_Class = TypeVar("_Class", bound=type)


def machinery(kind: _Class) -> _Class:
    """Mark a class of this library whose objects hold nothing that a graph or a checkpoint has to follow.

    The mark does not cover a user's subclass.
    """
    _MACHINERY.append(kind)
    return kind


def is_constant(value: Any) -> bool:
    """Return whether `value` holds no state: it is a number, text, a space or marked `machinery`."""
    return isinstance(value, _IMMUTABLE) or (
        isinstance(value, tuple(_MACHINERY)) and _is_library(type(value))
    )


def is_fixed(value: Any) -> bool:
    """Return whether training leaves `value` as it is, as it does a constant, a function or a logger."""
    is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    return is_code or is_constant(value) or isinstance(value, (logging.Logger, functools.partial))


def is_helper(value: Any) -> bool:
    """Return whether `value` is an object whose whole state is in its fields.

    Paddle's optimisers are not, since they keep their state under names that differ between processes.
    """
    is_paddles = isinstance(value, (nn.Layer, paddle.Tensor, paddle.optimizer.Optimizer))
    return (_is_plain_object(value) or dataclasses.is_dataclass(value)) and not (
        is_paddles or is_fixed(value)
    )


def _is_plain_object(value: Any) -> bool:
    """Return whether `vars` shows all the state of `value`."""
    is_python = type(value).__new__ is object.__new__ or isinstance(value, types.SimpleNamespace)
    return is_python and hasattr(value, "__dict__")


def parts(value: Any) -> dict[Any, Any]:
    """Return what a container or a helper object holds, by index, key or field. Other values hold nothing."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, CONTAINERS):
        return dict(enumerate(value))
    if not is_helper(value):
        return {}
    if hasattr(value, "__dict__"):
        return dict(vars(value))
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def refill(value: Any, contents: Any) -> None:
    """Change an array, a mutable container or a helper object in place. A helper takes a dict of fields."""
    if isinstance(value, np.ndarray):
        if value.flags.writeable:
            value[...] = contents
    elif isinstance(value, MUTABLE_CONTAINERS):
        value.clear()
        (value.update if isinstance(value, (set, dict)) else value.extend)(contents)
    elif hasattr(value, "__dict__"):
        vars(value).update(contents)
    else:
        for name, field in contents.items():
            object.__setattr__(value, name, field)  # The class may be frozen.


def own_attributes(layer: nn.Layer) -> dict[str, Any]:
    """Return the attributes that a layer adds to Paddle's, without parameters, buffers and sublayers."""
    return {name: value for name, value in vars(layer).items() if name not in _LAYER_INTERNALS}


def is_ours(kind: type) -> bool:
    """Return whether this library defines the class, rather than Paddle or a user."""
    return kind.__module__.partition(".")[0] == "parl_agents"


def names_in(code: types.CodeType) -> set[str]:
    """Return the attributes, globals, keywords and strings that this code mentions."""
    return texts_in(code).union(*(one.co_names for one in _with_nested(code)))


def texts_in(code: types.CodeType) -> set[str]:
    """Return the keywords and strings that this code mentions."""
    constants = [value for one in _with_nested(code) for value in one.co_consts]
    flat = [part for value in constants for part in (value if isinstance(value, tuple) else [value])]
    return {part for part in flat if isinstance(part, str)}


class _Place(NamedTuple):
    """Holds something that can change, with the value that it had."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    value: Any

    def is_unchanged(self) -> bool:
        try:
            return (now := self.read()) is self.value or bool(now == self.value)
        except Exception:  # Such as two arrays, which have no one truth value.
            return False


class Watcher:
    """Watches the Python values that a graph has as constants.

    Those are all that the user's code can reach from `owner`: attributes, globals and the variables of
    closures. It follows the names that the code mentions. What it cannot watch, such as a clock or a random
    generator, raises TypeError. The owner's own attributes are followed as they are read.
    """

    def __init__(self, owner: Any, layers: Iterable[nn.Layer]) -> None:
        self.has_user_code = False
        self._places: list[_Place] = []
        self._names: set[str] = set()
        self._namespaces: list[tuple[Any, set[str]]] = []
        """Modules, classes and objects, each with the names that have been followed in it."""
        self._size = 0
        layers = list(layers)
        self._seen: dict[Any, Any] = {id(one): one for one in (owner, *layers, *modes.tensors_in(layers))}
        self._namespaces += [(kind, set()) for kind in type(owner).__mro__ if not _is_library(kind)]
        for layer in layers:
            self._add_layer(layer)
        self.follow(None, "")

    def changed(self) -> str | None:
        """Return the name of a value that has changed, or None."""
        return next((place.name for place in self._places if not place.is_unchanged()), None)

    def undo(self) -> None:
        """Put back whatever has changed."""
        for place in self._places:
            if not place.is_unchanged():
                place.write(place.value)

    def assume(self, owner: Any, name: str, value: Any) -> None:
        """Watch an attribute that has been read, and that recording cannot set."""
        if (id(owner), name) not in self._seen:
            self._seen[id(owner), name] = owner
            read = functools.partial(getattr, owner, name, MISSING)
            self._places.append(_Place(f"self.{name}", read, lambda _: None, value))

    def assume_form(self, owner: Any, name: str) -> None:
        """Watch the shape and the dtype of an attribute that is a tensor."""

        def form() -> Any:
            return (tensor := getattr(owner, name)).shape, tensor.dtype

        if (id(owner), name) not in self._seen:
            self._seen[id(owner), name] = owner
            self._watch(f"self.{name}", form, lambda _: None)

    def follow(self, value: Any, name: str) -> None:
        """Watch `value`, and all that can be reached from it."""
        self._add(value, name)
        while pending := [(one, done, new) for one, done in self._namespaces if (new := self._names - done)]:
            for namespace, done, new in pending:
                done |= new
                for key in new & vars(namespace).keys():
                    if isinstance(namespace, (type, types.ModuleType)):
                        self._add_variable(namespace, key)
                    else:
                        self._add(vars(namespace)[key], key)

    def _add(self, value: Any, name: str) -> None:
        if id(value) in self._seen or is_constant(value):
            return
        self._seen[id(value)] = value
        self._count(1, name)
        if isinstance(value, types.FunctionType):
            self._add_function(value)
        elif (wrapped := _parts_of_callable(value)) is not None:
            for part in wrapped:
                self._add(part, name)
        elif isinstance(value, types.ModuleType):
            if value is np:
                self._namespaces.append((types.SimpleNamespace(random=np.random), set()))
            elif not _is_library(value):
                self._namespaces.append((value, set()))
        elif isinstance(value, type):
            self._add_class(value, is_called=True)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._count(value.size, name)
            self._watch_contents(name, value)
        elif isinstance(value, CONTAINERS):
            self._count(len(value), name)
            if isinstance(value, MUTABLE_CONTAINERS):
                self._watch_contents(name, value)
            for part in parts(value).values():
                self._add(part, name)
        elif isinstance(value, nn.Layer) and not modes.tensors_in([value]):
            for layer in modes.layers_in([value]):
                self._add_layer(layer)
        elif _is_plain_object(value) and not isinstance(value, nn.Layer):
            self._add_object(value, name)
        elif not _is_stateless(value):
            raise TypeError(f"it reads {name}, a {type(value).__name__} whose changes a graph cannot follow")

    def _add_layer(self, layer: nn.Layer) -> None:
        layer._built |= type(layer)._build_once is nn.Layer._build_once  # Recording would set it.
        if not _is_library(type(layer)):
            self._add_object(layer, f"an attribute of {type(layer).__name__}")
            name, shapes = f"a buffer of {type(layer).__name__}", functools.partial(_buffer_shapes, layer)
            self._watch(name, shapes, lambda _: None)
            return
        attributes = own_attributes(layer)
        if attributes and type(layer).__module__.startswith("paddle."):
            self._watch_contents(f"an attribute of {type(layer).__name__}", vars(layer))
        for name, value in attributes.items():
            if isinstance(value, types.FunctionType):
                self._add(value, name)

    def _add_object(self, value: Any, name: str) -> None:
        self._watch_contents(name, vars(value))
        self._namespaces.append((value, set()))
        self._add_class(type(value), is_called=False)

    def _add_class(self, kind: type, is_called: bool) -> None:
        """Beside the methods that the user's code names, Python and the library call some by themselves."""
        has_hooks = any(base.__module__.startswith(("paddle.", "parl_agents.")) for base in kind.__mro__)
        for base in [base for base in kind.__mro__ if not _is_library(base)]:
            if not any(base is namespace for namespace, _ in self._namespaces):
                self._namespaces.append((base, set()))
            for name, method in vars(base).items():
                is_special = name.startswith("__") and (is_called or name != "__init__")
                if callable(method) and (is_special or (has_hooks and not name.startswith("_"))):
                    self._add(method, name)

    def _add_function(self, function: types.FunctionType) -> None:
        code, is_users = function.__code__, not _is_library_name(function.__globals__.get("__name__"))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                value = cell.cell_contents
                if is_users and name != "__class__":
                    read = functools.partial(getattr, cell, "cell_contents")
                    self._watch(name, read, functools.partial(setattr, cell, "cell_contents"))
                    self._add(value, name)
                elif isinstance(value, (types.FunctionType, types.MethodType)):  # What a decorator wraps.
                    self._add(value, name)
        self._add(getattr(function, "__wrapped__", None), function.__name__)
        if not is_users:
            return
        self.has_user_code = True
        self._names |= {name for name in names_in(code) if not name.startswith("__")}
        self._add((function.__defaults__, function.__kwdefaults__), f"a default of {function.__name__}")
        for step in [step for one in _with_nested(code) for step in dis.get_instructions(one)]:
            if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
                self._add_global(function.__globals__, step.argval)
            elif step.opname == "IMPORT_NAME":
                self._add(sys.modules.get(step.argval, MISSING), step.argval)

    def _add_global(self, variables: dict[str, Any], name: str) -> None:
        if name in variables and (id(variables), name) not in self._seen:
            self._seen[id(variables), name] = variables
            self._watch(
                name, functools.partial(variables.get, name), lambda one: variables.update({name: one})
            )
            self._add(variables[name], name)

    def _add_variable(self, namespace: Any, name: str) -> None:
        variables = vars(namespace)
        self._watch(name, functools.partial(variables.get, name), functools.partial(setattr, namespace, name))
        self._add(variables[name], name)

    def _watch(self, name: str, read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        self._places.append(_Place(name, read, write, read()))

    def _watch_contents(self, name: str, container: Any) -> None:
        earlier = copy.copy(container)
        if isinstance(container, np.ndarray):
            self._watch(name, container.tobytes, lambda _: refill(container, earlier))
        else:
            self._places.append(
                _Place(name, lambda: container, lambda _: refill(container, earlier), earlier)
            )

    def _count(self, values: int, name: str) -> None:
        self._size += values
        if self._size > _MOST_VALUES:
            raise TypeError(f"it reads {name}, which holds too much to be watched for changes")


def _is_stateless(value: Any) -> bool:
    """Return whether this is a library's function, an annotation, or the getter of a named tuple's field."""
    is_function = inspect.isroutine(value) and _is_library(value)
    return is_function or inspect.isdatadescriptor(value) or type(value).__module__ == "typing"


def _parts_of_callable(value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, (staticmethod, classmethod)):
        return (value.__func__,)
    if isinstance(value, functools.cached_property):
        return (value.func,)
    return (value.fget,) if isinstance(value, property) else None


def _buffer_shapes(layer: nn.Layer) -> list[list[int] | None]:
    """Return the shapes of a layer's buffers. A graph follows their values by itself."""
    return [None if one is None else list(one.shape) for one in layer._buffers.values()]


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for value in code.co_consts:
        if isinstance(value, types.CodeType):
            yield from _with_nested(value)


def _is_library(value: Any) -> bool:
    """Return whether a module, a class or a function belongs to one of the `_LIBRARIES`."""
    if isinstance(value, types.BuiltinMethodType) and isinstance(value.__self__, type):
        value = value.__self__
    return _is_library_name(value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None))


def _is_library_name(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES and not str(module).startswith("numpy.random")
