"""The share of a network's hidden units that are dormant (Sokar et al., 2023)."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from paddle import Tensor, nn

from parl_agents.backend.modes import has_hooks

_THRESHOLD = 0.025
"""τ: a unit is dormant if its mean absolute activation is at most this share of its layer's mean."""


def dormant_share(model: nn.Layer, forward: Callable[[], Any]) -> float | None:
    """Return the share of dormant units among those that `forward` uses, or None if it has no hidden layer.

    A model's activation functions cannot be seen from outside. So a linear layer's units are read where the
    next one takes them, and a convolution's channels are taken to end in a ReLU. A model with hooks of its
    own is left alone, since they would take this pass for one of training.
    """
    if any(map(has_hooks, model.sublayers(include_self=True))):
        return None
    calls: list[tuple[nn.Layer, np.ndarray, Tensor]] = []

    def note(layer: nn.Layer, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if inputs:
            calls.append((layer, inputs[0].numpy(), output))

    with contextlib.ExitStack() as hooks:
        for layer in model.sublayers(include_self=True):
            if isinstance(layer, (nn.Linear, nn.Conv2D)):
                hooks.callback(layer.register_forward_post_hook(note).remove)
        forward()

    activities, width, observation = [], None, calls[0][1] if calls else ()
    for layer, x, y in calls:
        if isinstance(layer, nn.Conv2D):
            activities.append(y.numpy().clip(0).mean((0, 2, 3)))
        elif x.shape[-1] == width and not np.array_equal(x, observation):
            activities.append(np.abs(x).reshape(-1, width).mean(0))
        width = None if isinstance(layer, nn.Conv2D) else y.shape[-1]
    is_dormant = [one <= _THRESHOLD * one.mean() for one in activities]
    return float(np.concatenate(is_dormant).mean()) if is_dormant else None
