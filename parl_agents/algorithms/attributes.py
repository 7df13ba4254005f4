"""An algorithm's own attributes, and what has changed in its model beside the weights, as named arrays."""

from __future__ import annotations

import contextlib
import inspect
import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from parl_agents.algorithms.python_values import PythonValues, Unsavable, is_fixed
from parl_agents.backend import modes
from parl_agents.backend.python_state import own_attributes
from parl_agents.backend.recording import layers_of
from parl_agents.backend.tensors import Parameter
from parl_agents.core.weights import get_weights, set_weights
from parl_agents.errors import InputError

_TENSOR, _JSON, _IN_MODEL, _LAYERS = "tensor:", "json:", "model:", "layers:"
_ELSEWHERE = ("model", "settings", "progress", "steps", "peers", "_outputs", "_log_scales")


class Attributes:
    """It is made once the algorithm is complete, and compares later values with those of that moment."""

    def __init__(self, algorithm: Any) -> None:
        self._algorithm = algorithm
        self.frozen_at_first = {name for name, one in algorithm.model.named_parameters() if one.stop_gradient}
        self._values = PythonValues(self._of_algorithm() | self._in_model())
        self._kinds: dict[str, str] | None = self._present_kinds()
        self._unchanged = self._encoded(self._python_values() | self._in_model())

    def arrays(self) -> dict[str, np.ndarray]:
        """The algorithm's numbers, arrays, tensors and layers."""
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
        """The algorithm's other attributes, for a checkpoint. One that a resume would lose is refused."""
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
        """What a new agent would lack: the Python values that have ever changed, and new kinds of layer."""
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
        """Take what the methods above gave. Other keys are passed over.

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
        """Of the model's layers, and of the functions that it holds, such as an activation."""
        return {name: type(layer).__name__ for name, layer in self._layers().items() if name} | {
            key.removeprefix(_IN_MODEL).replace(":", ".").lstrip("."): value.__name__
            for key, value in self._in_model().items()
            if inspect.isfunction(value) and self._values.was_made(key)
        }

    def _in_model(self) -> dict[str, Any]:
        return {
            f"{_IN_MODEL}{path}:{name}": value
            for path, layer in self._layers().items()
            if not type(layer).__module__.startswith("parl_agents.")
            for name, value in (own_attributes(layer) | _loose_tensors(layer)).items()
        }

    def _encoded(self, values: Mapping[str, Any]) -> dict[str, str]:
        """As JSON, without caches that cannot be encoded. Each process keeps its own random numbers."""
        found, saved = {}, self._saved_ids() | self._values.generator_ids() if values else set()
        for key, value in values.items():
            with contextlib.suppress(Unsavable):
                found[key] = json.dumps(self._values.encode(value, key, saved))
        return found

    def _saved_ids(self) -> set[int]:
        layers = modes.layers_in(layers_of(self._algorithm).values())
        loose = {id(one) for layer in self._layers().values() for one in _loose_tensors(layer).values()}
        return set(map(id, [self._algorithm, *layers, *self._algorithm.engine.tensors()])) - loose


def under(state: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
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
