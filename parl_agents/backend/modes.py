"""Walks a model's layers, and sets how they run: stock or fast, in which precision, in train or eval mode."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

# Paddle enters eager mode through a context manager that only the importing thread's local storage holds.
# If it were collected with that thread, every later call in the process would build a static graph.
_EAGER_MODE = paddle.base.framework.global_var._functional_dygraph_context_manager
_MOST_WEIGHTS_IN_A_GRAPH = 1_000_000

DROPOUTS = (nn.Dropout, nn.Dropout2D, nn.Dropout3D, nn.AlphaDropout, nn.FeatureAlphaDropout)
_BATCH_NORMS = (nn.BatchNorm, nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D, nn.SyncBatchNorm)


class Mode(NamedTuple):
    """Says which fast paths the layers may take."""

    stock: bool = False
    """Whether only Paddle's own eager operations run."""
    mixed: bool = False
    """Whether the layers of a model with `precision=mixed` multiply in bfloat16."""


_mode = contextvars.ContextVar("mode", default=Mode())  # noqa: B039 (a tuple)
current = _mode.get


class running:
    """A context in which this mode holds. It is entered for each step of acting, so it is no generator."""

    def __init__(self, mode: Mode) -> None:
        self._mode = mode

    def __enter__(self) -> None:
        self._token = _mode.set(self._mode)

    def __exit__(self, *exception: object) -> None:
        _mode.reset(self._token)


def layers_of(owner: Any) -> dict[str, nn.Layer]:
    """Return the layers among an object's attributes, by name."""
    return {name: value for name, value in vars(owner).items() if isinstance(value, nn.Layer)}


def layers_in(roots: Iterable[nn.Layer]) -> list[nn.Layer]:
    """Return the roots and all their sublayers. Paddle's `sublayers` takes longer than a small network."""
    found = list(roots)
    for layer in found:
        found += [part for part in layer._sub_layers.values() if part is not None]
    return found


def named_layers(root: nn.Layer) -> list[tuple[str, nn.Layer]]:
    """Return all layers with their paths, such as `trunk.0`. The root's path is empty."""
    found = [("", root)]
    for path, layer in found:
        parts = layer._sub_layers.items()
        found += [(f"{path}.{name}".lstrip("."), part) for name, part in parts if part is not None]
    return found


def tensors_in(roots: Iterable[nn.Layer]) -> list[Tensor]:
    """Return the parameters and buffers, each once."""
    tables = [table for layer in layers_in(roots) for table in (layer._parameters, layer._buffers)]
    return list({id(one): one for table in tables for one in table.values() if one is not None}.values())


def in_train_mode(root: nn.Layer) -> list[nn.Layer]:
    """Return the layers that are in train mode."""
    return [layer for layer in layers_in([root]) if layer.training]


def set_training(layers: Iterable[nn.Layer], training: bool) -> None:
    """Set the mode of these layers alone. `Layer.train` would also change their sublayers."""
    for layer in layers:
        vars(layer)["training"] = training


class evaluating:
    """A context of eval mode, after which each layer is again in the mode that it had."""

    def __init__(self, root: nn.Layer) -> None:
        self._root = root

    def __enter__(self) -> None:
        self._layers = in_train_mode(self._root)
        set_training(self._layers, False)

    def __exit__(self, *exception: object) -> None:
        set_training(self._layers, True)


@contextlib.contextmanager
def inference(root: nn.Layer) -> Iterator[None]:
    """Switch off gradients, and put `root` in eval mode."""
    with paddle.no_grad(), evaluating(root):
        yield


def has_hooks(layer: nn.Layer) -> bool:
    """Return whether a hook runs before or after this layer."""
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks)


def keeps_statistics(layer: nn.Layer) -> bool:
    """Return whether a pass in train mode may change what the layer saves, as in batch normalisation."""
    return isinstance(layer, _BATCH_NORMS) or bool(
        layer._buffers.keys() - layer._non_persistable_buffer_names_set
    )


def depends_on_mode(layer: nn.Layer) -> bool:
    """Return whether this is a dropout or a batch normalisation in train mode."""
    return isinstance(layer, DROPOUTS + _BATCH_NORMS) and layer.training


def fingerprint(roots: Iterable[nn.Layer]) -> list[Any]:
    """List all that graphs and optimisers assume about these layers. Equal lists mean no change."""
    found: list[Any] = []
    for layer in layers_in(roots):
        found += layer, layer.training, has_hooks(layer)
        for one in layer._parameters.values():
            if one is not None:
                found += id(one), one.stop_gradient, one.optimize_attr["learning_rate"], one.regularizer
    return found


def obstacle(roots: Iterable[nn.Layer]) -> str | None:
    """Return why a graph would not do what these layers do eagerly, or None if it would."""
    for layer in layers_in(roots):
        if has_hooks(layer):
            return f"a {type(layer).__name__} has a hook"
        if depends_on_mode(layer):
            return f"a {type(layer).__name__} is in train mode"
        if not all(one.place.is_cpu_place() for one in layer.parameters(include_sublayers=False)):
            return "the model is not on the CPU"
    return None


def is_small(model: nn.Layer) -> bool:
    """Return whether the model's time goes to starting operations, rather than to their arithmetic."""
    has_convolutions = any(isinstance(layer, (nn.Conv2D, nn.Conv3D)) for layer in layers_in([model]))
    return (
        not has_convolutions
        and sum(math.prod(one.shape) for one in model.parameters()) <= _MOST_WEIGHTS_IN_A_GRAPH
    )
