"""The lists, dicts and helper objects of an algorithm or a model, as arrays that a checkpoint can hold.

No class is ever looked up by a stored name. So plain data are rebuilt, while any other object has to be
one that the constructor makes, and only its contents are stored.
"""

from __future__ import annotations

import base64
import collections
import copy
import dataclasses
import functools
import inspect
import logging
import random
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from parl_agents.backend.python_state import MISSING, is_constant, is_plain_object, refill
from parl_agents.backend.tensors import Parameter
from parl_agents.errors import InputError

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_MUTABLE = (list, set, dict, collections.deque)
_DEEPEST = 20


class Unsavable(InputError):
    """A value that a checkpoint cannot hold."""


class PythonValues:
    """Encodes values by their paths. It is made from those that the constructor has set."""

    def __init__(self, first: Mapping[str, Any]) -> None:
        self._made: dict[str, Any] = {}
        """By path, the objects that cannot be rebuilt from data."""
        for path, value in first.items():
            self._note(value, path, set())

    def was_made(self, path: str) -> bool:
        return path in self._made

    def generator_ids(self) -> set[int]:
        return {id(one) for one in self._made.values() if type(one) in _GENERATORS}

    def encode(self, value: Any, path: str, saved: Collection[int] = (), depth: int = 0) -> Any:
        """`value` in JSON's types. `saved` has the ids of the objects whose contents are left out."""
        made = self._made.get(path, MISSING)
        # Text that the constructor sets may be a secret, and it will set it again.
        is_same_text = isinstance(value, str) and isinstance(made, str) and value == made
        if is_same_text or (value is made and (id(value) in saved or is_fixed(value))):
            return ["made"]
        encoded = self._contents(value, made, path, saved, depth)
        is_mutable = isinstance(value, (*_MUTABLE, np.ndarray)) or _is_helper(value)
        return ["in place", encoded] if value is made and is_mutable else encoded

    def _contents(self, value: Any, made: Any, path: str, saved: Collection[int], depth: int) -> Any:
        kind = type(value)

        def parts() -> list[Any]:
            return [self.encode(part, f"{path}/{key}", saved, depth + 1) for key, part in _parts(value)]

        if value is None or kind in (bool, int, float, str):
            return value
        if depth > _DEEPEST:
            raise Unsavable(f"{path.partition('/')[0]} is nested too deeply, or refers to itself")
        if isinstance(value, (np.ndarray, np.generic, Tensor)) and not isinstance(value, Parameter):
            array = np.array(value, order="C")
            if not array.dtype.hasobject and not array.dtype.names:
                form = "tensor" if isinstance(value, Tensor) else "array" if kind is np.ndarray else "scalar"
                return [form, array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]
        elif kind is bytes:
            return ["bytes", value.hex()]
        elif kind in _SEQUENCES.values():
            return [kind.__name__, sorted(parts(), key=str) if kind in (set, frozenset) else parts()]
        elif kind is collections.deque:
            return ["deque", parts(), value.maxlen]
        elif kind in _MAPPINGS.values():
            return [kind.__name__, parts(), self.encode(list(value), f"{path}/keys", saved, depth + 1)]
        elif kind is collections.defaultdict and (
            kind is type(made) or value.default_factory in _FACTORIES.values()
        ):
            keys = self.encode(list(value), f"{path}/keys", saved, depth + 1)
            return ["defaultdict", parts(), keys, getattr(value.default_factory, "__name__", None)]
        elif kind is type(made) and _is_record(value):
            return ["record", parts()]
        elif kind is type(made) and kind in _GENERATORS:
            return ["generator", self.encode(_GENERATORS[kind][0](value), path)]
        elif kind is type(made) and _is_helper(value):
            return ["object", parts(), list(_fields(value))]
        raise Unsavable(f"{path.replace('/', '.')} is a {kind.__name__}, which a checkpoint cannot hold")

    def decode(self, encoded: Any, path: str, in_place: bool) -> Any:
        """What `encode` was given. With `in_place`, the constructor's own objects get their contents back.

        Whatever else refers to them then stays in step. That may be a global, which other agents read too.
        """
        if not isinstance(encoded, list):
            return encoded
        form, *fields = encoded

        def parts(keys: Iterable[Any] | None = None) -> dict[Any, Any]:
            pairs = enumerate(fields[0]) if keys is None else zip(keys, fields[0], strict=True)
            return {key: self.decode(part, f"{path}/{key}", in_place) for key, part in pairs}

        if form in ("tensor", "array", "scalar"):
            array = np.frombuffer(base64.b64decode(fields[2]), str(fields[0])).reshape(fields[1]).copy()
            return paddle.to_tensor(array) if form == "tensor" else array if form == "array" else array[()]
        if form == "bytes":
            return bytes.fromhex(fields[0])
        if form in _SEQUENCES:
            return _SEQUENCES[form](parts().values())
        if form == "deque":
            return collections.deque(parts().values(), fields[1])
        made = self._made.get(path, MISSING)
        if form in _MAPPINGS or form == "defaultdict":
            items = parts(self.decode(fields[1], f"{path}/keys", False))
            if form in _MAPPINGS:
                return _MAPPINGS[form](items)
            return collections.defaultdict(getattr(made, "default_factory", _FACTORIES.get(fields[2])), items)
        if form == "in place":
            value = self.decode(fields[0], path, in_place)
            return _refilled(made, value) if in_place else value
        if form == "made" and made is not MISSING:
            return made
        if form == "record" and _is_record(made):
            return made._make(parts().values())
        if form == "generator" and type(made) in _GENERATORS:
            value = made if in_place else copy.deepcopy(made)
            _GENERATORS[type(made)][1](value, self.decode(fields[0], path, False))
            return value
        if form == "object" and _is_helper(made):
            return _with_fields(copy.copy(made), parts(fields[1]))
        raise InputError(f"The checkpoint has the state of {path}, which the constructor no longer makes.")

    def _note(self, value: Any, path: str, seen: set[int]) -> None:
        if value is None or isinstance(value, (int, float)):
            return
        self._made[path] = value
        if id(value) not in seen:
            seen.add(id(value))
            for key, part in _parts(value):
                self._note(part, f"{path}/{key}", seen)


_GENERATORS: dict[type, tuple[Any, Any]] = {
    np.random.Generator: (
        lambda one: one.bit_generator.state,
        lambda one, to: setattr(one.bit_generator, "state", to),
    ),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
}
"""For each kind of generator of random numbers, what gets its state and what sets it."""


def is_fixed(value: Any) -> bool:
    """Whether training leaves it as it is, as with a function, a class, a space or a logger."""
    is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    return is_code or is_constant(value) or isinstance(value, (logging.Logger, functools.partial))


def _refilled(made: Any, value: Any) -> Any:
    """`made` with the contents of `value`, if they fit into it."""
    if type(made) is not type(value) or getattr(made, "shape", None) != getattr(value, "shape", None):
        return value
    if isinstance(made, np.ndarray):
        if made.flags.writeable:
            made[...] = value
    elif isinstance(made, _MUTABLE):
        refill(made, value)
    else:
        _with_fields(made, _fields(value))
    return made


def _is_record(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_make")


def _is_helper(value: Any) -> bool:
    """Paddle's optimisers keep their state under names that differ from process to process."""
    is_paddles = isinstance(value, (nn.Layer, Tensor, paddle.optimizer.Optimizer))
    return (is_plain_object(value) or dataclasses.is_dataclass(value)) and not (is_paddles or is_fixed(value))


def _fields(helper: Any) -> dict[str, Any]:
    if hasattr(helper, "__dict__"):
        return vars(helper)
    return {field.name: getattr(helper, field.name) for field in dataclasses.fields(helper)}


def _with_fields(helper: Any, fields: Mapping[str, Any]) -> Any:
    """Past the checks of a frozen class."""
    for name, value in fields.items():
        if hasattr(helper, "__dict__"):
            vars(helper)[name] = value
        else:
            object.__setattr__(helper, name, value)
    return helper


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, (list, tuple, set, frozenset, collections.deque)):
        return list(enumerate(value))
    return list(
        value.items() if isinstance(value, dict) else _fields(value).items() if _is_helper(value) else ()
    )
