"""Saves an algorithm's state beside the weights as named arrays, and restores it.

That state is the optimisers' accumulators, the algorithm's attributes, and whatever has changed in the
model's Python values and kinds of layer.
"""

from __future__ import annotations

import base64
import collections
import contextlib
import copy
import inspect
import json
import math
import random
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents.backend import modes
from parl_agents.backend.optimizer import State, unflattened
from parl_agents.backend.python_values import (
    MISSING,
    MUTABLE_CONTAINERS,
    is_fixed,
    is_helper,
    is_ours,
    machinery,
    own_attributes,
    parts,
    refill,
)
from parl_agents.backend.tensors import Parameter
from parl_agents.core.weights import get_weights, set_weights
from parl_agents.errors import InputError

_TENSOR, _JSON, _IN_MODEL, _LAYERS = "tensor:", "json:", "model:", "layers:"
_ELSEWHERE = ("model", "settings", "progress", "steps", "peers", "_outputs", "_log_scales")
"""An algorithm's attributes that are saved in another way, or not at all."""
_OPTIMIZER, _FROZEN = "optimizer:", "stop_gradient:"
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_DEEPEST = 20
_GENERATORS: dict[type, tuple[Any, Any]] = {
    np.random.Generator: (
        lambda one: one.bit_generator.state,
        lambda one, to: setattr(one.bit_generator, "state", to),
    ),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
}
"""The getter and the setter of the state, for each kind of random generator."""


@machinery
class Attributes:
    """Saves and restores the attributes of an algorithm and of the user's layers in its model.

    It is made once the algorithm is complete, and compares later values with those of that moment.
    """

    def __init__(self, algorithm: Any) -> None:
        self._algorithm = algorithm
        self.frozen_at_first = {name for name, one in algorithm.model.named_parameters() if one.stop_gradient}
        self._values = ValueEncoder(self._of_algorithm() | self._in_model())
        self._kinds: dict[str, str] | None = self._present_kinds()
        self._unchanged = self._encoded(self._python_values() | self._in_model())

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the algorithm's numbers, arrays, tensors and layers."""
        found: dict[str, np.ndarray] = {}
        for name, value in self._of_algorithm().items():
            if isinstance(value, nn.Layer):
                found |= {f"{name}/{key}": array for key, array in get_weights(value).items()}
            elif isinstance(value, Tensor):
                found[name if isinstance(value, Parameter) else _TENSOR + name] = (
                    value.detach().clone().numpy()
                )
            elif _is_array(value):
                found[name] = np.array(value, order="C")
        return found

    def others(self, left_out: Collection[str]) -> dict[str, np.ndarray]:
        """Return the algorithm's other attributes as JSON. Raise an error if a resume would lose one.

        `left_out` names those that the user's `get_state` saves.
        """
        kind, saved = type(self._algorithm), self._saved_ids()
        try:
            for name, value in self._of_algorithm().items():
                # A cached property, such as the target network, makes its layer when it is asked for.
                is_known = name in left_out or self._values.was_made(name) or hasattr(kind, name)
                if isinstance(value, (nn.Layer, Parameter)) and not is_known:
                    raise Unsavable(f"{name} has weights and was made after __init__")
            return {
                _JSON + name: _as_array(json.dumps(self._values.encode(value, name, saved)))
                for name, value in self._python_values(left_out).items()
            }
        except Unsavable as error:
            raise InputError(
                f"{kind.__name__}.{error}, so a resumed run would lose it. Use numbers, text, arrays, and "
                "lists or dicts of those; make layers and other objects in __init__, with nn.LayerList for "
                "a list of layers; or save it yourself in get_state and set_state."
            ) from None

    def changes(self, with_algorithm: bool = False, left_out: Collection[str] = ()) -> dict[str, np.ndarray]:
        """Return what a new agent would lack: Python values that have changed, and new kinds of layer.

        The algorithm's own values are included only `with_algorithm`, and never those that are `left_out`.
        """
        encoded = self._encoded(self._in_model() | (self._python_values(left_out) if with_algorithm else {}))
        self._unchanged = {key: one for key, one in self._unchanged.items() if encoded.get(key, one) == one}
        found = {_JSON + key: _as_array(one) for key, one in encoded.items() if key not in self._unchanged}
        kinds = self._present_kinds()
        return found if kinds == self._kinds else found | {_LAYERS: _as_array(json.dumps(kinds))}

    def check_layers(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Refuse weights that were learned by layers of other kinds."""
        if _LAYERS not in arrays:
            return
        theirs, ours = json.loads(arrays[_LAYERS].tobytes()), self._present_kinds()
        if odd := [name for name in theirs | ours if theirs.get(name) != ours.get(name)]:
            raise InputError(
                f"The part {odd[0]} was changed to {theirs.get(odd[0])} during training, and this model "
                f"has {ours.get(odd[0])}. Pass a model= that builds the layers as they were then. Worker "
                "processes build their own model, so change layers only with actors=0."
            )
        self._kinds = None  # The run's first model may still be the one that its config names.

    def take(self, arrays: Mapping[str, np.ndarray], resuming: bool) -> None:
        """Restore what the methods above returned, and ignore other keys.

        Only a resumed run changes objects in place, as a global may be shared with an agent that is learning.
        """
        algorithm, own = self._algorithm, vars(self._algorithm)
        for name in dict.fromkeys(key.partition("/")[0] for key in arrays if "/" in key):
            if name != "model" and isinstance(layer := getattr(algorithm, name, None), nn.Layer):
                set_weights(layer, under(arrays, f"{name}/"))
        self._set_python_values(under(arrays, _JSON), resuming)
        for key, array in arrays.items():
            if not (name := key.removeprefix(_TENSOR)).isidentifier():
                continue
            if isinstance(own.get(name), Parameter):
                own[name].set_value(array)
            elif key.startswith(_TENSOR):
                own[name] = paddle.to_tensor(array)
            else:
                own[name] = array.copy() if array.ndim else array.item()

    def _set_python_values(self, arrays: Mapping[str, np.ndarray], in_place: bool) -> None:
        if not arrays:
            return
        values = self._python_values() | self._in_model()
        present, layers = self._encoded({key: values[key] for key in values.keys() & arrays}), self._layers()
        for key, array in arrays.items():
            path, is_in_model, name = key.removeprefix(_IN_MODEL).rpartition(":")
            holder = layers.get(path) if is_in_model else None if name in _ELSEWHERE else self._algorithm
            text = array.tobytes().decode()
            if holder is not None and (in_place or text != present.get(key)):
                value = self._values.decode(json.loads(text), key, in_place)
                if is_in_model and isinstance(value, Tensor):
                    setattr(holder, name, value)
                else:
                    vars(holder)[name] = value

    def _python_values(self, left_out: Collection[str] = ()) -> dict[str, Any]:
        return {
            name: value
            for name, value in self._of_algorithm().items()
            if not (name in left_out or isinstance(value, (nn.Layer, Tensor)) or _is_array(value))
            and (isinstance(value, (type(None), str, bytes, int)) or not is_fixed(value))
        }

    def _of_algorithm(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._algorithm).items() if name not in _ELSEWHERE}

    def _layers(self) -> dict[str, nn.Layer]:
        return dict(modes.named_layers(self._algorithm.model))

    def _present_kinds(self) -> dict[str, str]:
        """Name the class of each of the model's layers, and each function in it, such as an activation."""
        return {name: type(layer).__name__ for name, layer in self._layers().items() if name} | {
            key.removeprefix(_IN_MODEL).replace(":", ".").lstrip("."): value.__name__
            for key, value in self._in_model().items()
            if inspect.isfunction(value) and self._values.was_made(key)
        }

    def _in_model(self) -> dict[str, Any]:
        return {
            f"{_IN_MODEL}{path}:{name}": value
            for path, layer in self._layers().items()
            if not is_ours(type(layer))
            for name, value in (own_attributes(layer) | _loose_tensors(layer)).items()
        }

    def _encoded(self, values: Mapping[str, Any]) -> dict[str, str]:
        """Encode values as JSON, except caches that cannot be. Each process keeps its own random numbers."""
        found, saved = {}, self._saved_ids() | self._values.generator_ids() if values else set()
        for key, value in values.items():
            with contextlib.suppress(Unsavable):
                found[key] = json.dumps(self._values.encode(value, key, saved))
        return found

    def _saved_ids(self) -> set[int]:
        layers = modes.layers_in(modes.layers_of(self._algorithm).values())
        loose = {id(one) for layer in self._layers().values() for one in _loose_tensors(layer).values()}
        return set(map(id, [self._algorithm, *layers, *self._algorithm.engine.tensors()])) - loose


def under(state: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """Return the arrays whose keys begin with `prefix`, without that prefix."""
    return {key[len(prefix) :]: array for key, array in state.items() if key.startswith(prefix)}


def _loose_tensors(layer: nn.Layer) -> dict[str, Tensor]:
    """Paddle keeps a tensor that is assigned to a layer as a buffer, and leaves it out of the weights."""
    buffers = dict(layer.named_buffers(include_sublayers=False))
    saved = layer.state_dict(include_sublayers=False) if buffers else {}
    return {name: one for name, one in buffers.items() if name not in saved}


def _as_array(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8).copy()


def _is_array(value: Any) -> bool:
    return isinstance(value, (int, float, np.ndarray, np.generic)) and np.asarray(value).dtype.kind in "biuf"


class Unsavable(InputError):
    """A checkpoint cannot hold this value."""


class ValueEncoder:
    """Turns lists, dicts and helper objects into JSON's types and back. Each value goes by its path.

    No class is ever looked up by a stored name. So plain data are rebuilt, while any other object has to be
    among `first`, the values that the constructor has set, and only its contents are stored.
    """

    def __init__(self, first: Mapping[str, Any]) -> None:
        self._made: dict[str, Any] = {}
        """The objects that the constructor made, by their paths."""
        for path, value in first.items():
            self._remember(value, path, set())

    def was_made(self, path: str) -> bool:
        """Return whether the constructor made the object at this path."""
        return path in self._made

    def generator_ids(self) -> set[int]:
        """Return the ids of the random generators that the constructor made."""
        return {id(one) for one in self._made.values() if type(one) in _GENERATORS}

    def encode(self, value: Any, path: str, saved: Collection[int] = (), depth: int = 0) -> Any:
        """Return `value` in JSON's types. `saved` has the ids of the objects that are saved elsewhere."""
        made = self._made.get(path, MISSING)
        # Text that the constructor sets may be a secret, and it will set it again.
        is_same_text = isinstance(value, str) and isinstance(made, str) and value == made
        if is_same_text or (value is made and (id(value) in saved or is_fixed(value))):
            return ["made"]
        encoded = self._contents(value, made, path, saved, depth)
        is_mutable = isinstance(value, (*MUTABLE_CONTAINERS, np.ndarray)) or is_helper(value)
        return ["in place", encoded] if value is made and is_mutable else encoded

    def _contents(self, value: Any, made: Any, path: str, saved: Collection[int], depth: int) -> Any:
        kind = type(value)

        def inner() -> list[Any]:
            return [
                self.encode(part, f"{path}/{key}", saved, depth + 1) for key, part in parts(value).items()
            ]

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
            return [kind.__name__, sorted(inner(), key=str) if kind in (set, frozenset) else inner()]
        elif kind is collections.deque:
            return ["deque", inner(), value.maxlen]
        elif kind in _MAPPINGS.values():
            return [kind.__name__, inner(), self.encode(list(value), f"{path}/keys", saved, depth + 1)]
        elif kind is collections.defaultdict and (
            kind is type(made) or value.default_factory in _FACTORIES.values()
        ):
            keys = self.encode(list(value), f"{path}/keys", saved, depth + 1)
            return ["defaultdict", inner(), keys, getattr(value.default_factory, "__name__", None)]
        elif kind is type(made) and _is_record(value):
            return ["record", inner()]
        elif kind is type(made) and kind in _GENERATORS:
            return ["generator", self.encode(_GENERATORS[kind][0](value), path)]
        elif kind is type(made) and is_helper(value):
            return ["object", inner(), list(parts(value))]
        raise Unsavable(f"{path.replace('/', '.')} is a {kind.__name__}, which a checkpoint cannot hold")

    def decode(self, encoded: Any, path: str, in_place: bool) -> Any:
        """Return the value that `encode` was given.

        With `in_place`, the constructor's own objects get their contents back, so whatever else refers to
        them stays in step. That may be a global, which other agents read too.
        """
        if not isinstance(encoded, list):
            return encoded
        form, *fields = encoded

        def inner(keys: Iterable[Any] | None = None) -> dict[Any, Any]:
            pairs = enumerate(fields[0]) if keys is None else zip(keys, fields[0], strict=True)
            return {key: self.decode(part, f"{path}/{key}", in_place) for key, part in pairs}

        if form in ("tensor", "array", "scalar"):
            array = np.frombuffer(base64.b64decode(fields[2]), str(fields[0])).reshape(fields[1]).copy()
            return paddle.to_tensor(array) if form == "tensor" else array if form == "array" else array[()]
        if form == "bytes":
            return bytes.fromhex(fields[0])
        if form in _SEQUENCES:
            return _SEQUENCES[form](inner().values())
        if form == "deque":
            return collections.deque(inner().values(), fields[1])
        made = self._made.get(path, MISSING)
        if form in _MAPPINGS or form == "defaultdict":
            items = inner(self.decode(fields[1], f"{path}/keys", False))
            if form in _MAPPINGS:
                return _MAPPINGS[form](items)
            return collections.defaultdict(getattr(made, "default_factory", _FACTORIES.get(fields[2])), items)
        if form == "in place":
            value = self.decode(fields[0], path, in_place)
            return _refilled(made, value) if in_place else value
        if form == "made" and made is not MISSING:
            return made
        if form == "record" and _is_record(made):
            return made._make(inner().values())
        if form == "generator" and type(made) in _GENERATORS:
            value = made if in_place else copy.deepcopy(made)
            _GENERATORS[type(made)][1](value, self.decode(fields[0], path, False))
            return value
        if form == "object" and is_helper(made):
            value = copy.copy(made)
            refill(value, inner(fields[1]))
            return value
        raise InputError(f"The checkpoint has the state of {path}, which the constructor no longer makes.")

    def _remember(self, value: Any, path: str, seen: set[int]) -> None:
        if value is None or isinstance(value, (int, float)):
            return
        self._made[path] = value
        if id(value) not in seen:
            seen.add(id(value))
            for key, part in parts(value).items():
                self._remember(part, f"{path}/{key}", seen)


def _refilled(made: Any, value: Any) -> Any:
    """Return `made` with the contents of `value` if they fit into it, and otherwise `value`."""
    if type(made) is not type(value) or getattr(made, "shape", None) != getattr(value, "shape", None):
        return value
    refill(made, parts(value) if is_helper(value) else value)
    return made


def _is_record(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_make")


def optimizer_arrays(algorithm: Any, frozen_at_first: Collection[str]) -> dict[str, np.ndarray]:
    """Return the optimisers' accumulators, and the `stop_gradient` flags that have changed."""
    accumulators = {
        f"{_OPTIMIZER}{optimizer}:{name}:{kind}": array
        for optimizer, by_parameter in algorithm.engine.get_state().items()
        for name, own in by_parameter.items()
        for kind, array in own.items()
    }
    flags = {name: one.stop_gradient for name, one in algorithm.model.named_parameters()}
    changed = {
        _FROZEN + name: np.array(flag) for name, flag in flags.items() if flag != (name in frozen_at_first)
    }
    return accumulators | changed


def restore_optimizers(algorithm: Any, state: Mapping[str, np.ndarray]) -> None:
    """Restore what `optimizer_arrays` returned. If it is another optimiser's state, warn and start anew."""
    for name, parameter in algorithm.model.named_parameters():
        parameter.stop_gradient = bool(state.get(_FROZEN + name, parameter.stop_gradient))
    states: dict[str, Any] = states_of_formats_1_and_2(state, algorithm.parameters_by_optimizer())
    for key, array in under(state, _OPTIMIZER).items():
        optimizer, rest = key.split(":", 1)
        name, kind = rest.rsplit(":", 1)
        states.setdefault(optimizer, {}).setdefault(name, {})[kind] = array
    if _are_equal(states, current := algorithm.engine.get_state(make=False)):
        return  # The graphs that have been recorded stay.
    if states and _kinds(states) != _kinds(current):
        algorithm.engine.set_state({})
        if _kinds(states) != _kinds(algorithm.engine.get_state()):
            warnings.warn(
                f"The run was stored with another optimizer than {algorithm.settings.optimizer}. "
                "The weights are kept, and the optimizer begins anew.",
                stacklevel=1,
            )
            states = {}
    algorithm.engine.set_state(states)


def states_of_formats_1_and_2(
    state: Mapping[str, np.ndarray], parameters: Mapping[str, Mapping[str, Tensor]]
) -> dict[str, State]:
    """Read the optimisers' state of those checkpoint formats. For a later format, return an empty dict.

    They store each accumulator flat, as `[OPTIMIZER/]GROUP/KIND`, and no names of parameters. So
    `parameters` has to give each optimiser's parameters by name, in order and with the frozen ones.
    """
    states: dict[str, State] = {}
    for optimizer, members in parameters.items():
        flat: dict[str, list[np.ndarray]] = {}
        for group in (f"{optimizer}/0/", "0/", "1/"):
            for kind, array in under(state, group).items():
                flat.setdefault(kind, []).append(array)
        if not flat:
            continue
        joined = {
            kind: parts[0] if kind.endswith("pow_acc") else np.concatenate(parts)
            for kind, parts in flat.items()
        }
        size = max(array.size for kind, array in joined.items() if not kind.endswith("pow_acc"))
        learned = {name: one for name, one in members.items() if not one.stop_gradient}
        fitting = [one for one in (learned, members) if sum(math.prod(p.shape) for p in one.values()) == size]
        if fitting:
            states[optimizer] = unflattened(joined, fitting[0])
        else:
            warnings.warn(
                "Other layers are frozen than when the run was stored, so the optimizer begins anew.",
                stacklevel=1,
            )
    return states


def _are_equal(states: Mapping[str, State], others: Mapping[str, State]) -> bool:
    one, other = (nests.named_leaves(each, "") for each in (states, others))
    return one.keys() == other.keys() and all(np.array_equal(one[key], other[key]) for key in one)


def _kinds(states: Mapping[str, State]) -> set[str]:
    return {kind for state in states.values() for accumulators in state.values() for kind in accumulators}
