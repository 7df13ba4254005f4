"""The Model layer: networks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import paddle
from paddle import Tensor

from parl_agents._nests import Nest
from parl_agents.core.bases import ModelBase
from parl_agents.errors import InputError

Weights = dict[str, np.ndarray]
ATTRIBUTES = "algorithm/"
"""The prefix, among an agent's weights, of an algorithm's own attributes. Those may come and go."""


class Hooks:
    """All that is ever asked of a model, read from any Paddle layer. The defaults stand for what it lacks."""

    policy: Callable[..., Any] | None = None
    """`policy(obs)`, on a flat batch."""
    value: Callable[..., Any] | None = None
    """`value(obs)`; off-policy, `value(obs, action)`."""
    policy_and_value: Callable[..., Any] | None = None
    """Both in one pass."""
    policy_output: str = "logits"
    """Or `probabilities`."""
    initial_state: Callable[[int], Nest] | None = None
    unroll: Callable[..., Any] | None = None
    unroll_policy: Callable[..., Any] | None = None
    """`unroll` without the critic."""
    recall: Callable[..., Any] | None = None
    """Off-policy: `recall(obs, first, state)` gives a memory's features and its next state."""
    skip_unroll: bool = False
    """Call `policy` and `value` although there is an `unroll`."""
    auxiliary_losses: Callable[..., Any] | None = None
    noise_size: int | None = None
    """If set, `unroll` also gets the last action, and so many standard normal numbers."""
    raw_inputs: Sequence[str] = ()
    """Paths in the observation that are never standardised."""
    critic_only: Sequence[str] = ()
    """Keys of the observation that acting can do without."""
    critic: Any = None
    """The layer that A3C's `critic_learning_rate` is for."""
    Q1: Callable[..., Tensor] | None = None
    """The first critic's value alone."""

    def __init__(self, model: paddle.nn.Layer) -> None:
        for name in Hooks.__annotations__:
            found = getattr(model, name, None)
            if found is not None and getattr(found, "__func__", None) is not Model.unroll:
                setattr(self, name, found)


class Model(ModelBase):
    """Holds networks. A subclass defines `policy(obs)` and `value(obs)`, or `unroll`, and any of `Hooks`."""

    compilable: ClassVar[bool] = False
    """Its methods are pure Paddle, so they may run as a static graph. A subclass has to say so anew."""

    def initial_state(self, batch: int) -> Nest:
        """The memory of `batch` episodes that have not begun: a nest of [batch, ...] tensors."""
        return ()

    def unroll(self, obs: Nest, first: Tensor, state: Nest) -> tuple[Any, Tensor, Nest]:
        """The action distribution and the values of `obs` [T, B, ...], and the state after it.

        `first` [T, B] marks the observations that open an episode, where memory resets.
        """
        raise NotImplementedError

    def get_weights(self) -> Weights:
        """A copy of the parameters and buffers."""
        return get_weights(self)

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Take what `get_weights` gave."""
        set_weights(self, weights)

    def sync_weights_to(self, target_model: paddle.nn.Layer, decay: float = 0.0) -> None:
        """Set each parameter of the target to `decay * its own + (1 - decay) * ours`."""
        if target_model is self or not 0 <= decay <= 1:
            raise InputError("sync_weights_to needs another model, and a decay between 0 and 1.")
        ours, theirs = dict(self.named_parameters()), dict(target_model.named_parameters())
        _check_alike(theirs, ours)
        with paddle.no_grad():
            for name, parameter in theirs.items():
                parameter.set_value(decay * parameter + (1 - decay) * ours[name])


def get_weights(layer: paddle.nn.Layer) -> Weights:
    """A copy of any layer's parameters and buffers."""
    # Without the clone, `numpy` would keep a tensor's strides, and copy all of a buffer that it lies in.
    return {name: tensor.detach().clone().numpy() for name, tensor in layer.state_dict().items()}


def set_weights(layer: paddle.nn.Layer, weights: Mapping[str, np.ndarray]) -> None:
    """Set all of a layer's parameters and buffers, or none if one does not fit."""
    tensors = layer.state_dict()
    _check_alike(tensors, weights)
    for name, tensor in tensors.items():
        array = np.asarray(weights[name], str(tensor.dtype).removeprefix("paddle."), order="C")
        tensor.set_value(array if tensor.is_contiguous() else paddle.to_tensor(array))


def _check_alike(expected: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    if odd := sorted(expected.keys() ^ given.keys()):
        raise InputError(f"The weights are of another model: only one side has {', '.join(odd)}.")
    for name, tensor in expected.items():
        if list(given[name].shape) != list(tensor.shape):
            raise InputError(
                f"The weight {name} has shape {list(given[name].shape)}; "
                f"the model needs {list(tensor.shape)}."
            )
