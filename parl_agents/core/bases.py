"""PARL's three layers: a Model holds networks, an Algorithm computes losses, and an Agent speaks NumPy.

Each derives from PARL's class where PARL imports, and from a plain one elsewhere. They implement all methods
themselves, so they behave the same on either.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import paddle
from paddle import Tensor

from parl_agents._nests import Nest
from parl_agents._runtime import forking, silent_logs, without_scipy_signal
from parl_agents.core.weights import Weights, check_same_shapes, get_weights, read_weights, set_weights
from parl_agents.errors import InputError


class _Plain:
    """Has the methods that PARL's Algorithm and Agent leave for a subclass to define."""

    def learn(self, *args: Any, **kwargs: Any) -> Any:
        """Update the model from a batch."""
        raise NotImplementedError

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Act greedily."""
        raise NotImplementedError

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        """Act with exploration."""
        raise NotImplementedError


try:
    with silent_logs(), forking(), without_scipy_signal():
        from parl.core.paddle import Agent as _AgentBase
        from parl.core.paddle import Algorithm as _AlgorithmBase
        from parl.core.paddle import Model as _ModelBase
except Exception:  # PARL is missing, or one of its old dependencies fails in any way.
    _ModelBase, _AlgorithmBase, _AgentBase = paddle.nn.Layer, _Plain, _Plain


class Hooks:
    """All that is ever asked of a model, read from any Paddle layer. A default stands for what it lacks."""

    policy: Callable[..., Any] | None = None
    """`policy(obs)` gives the policy for a flat batch."""
    value: Callable[..., Any] | None = None
    """`value(obs)` gives the values. Off-policy, it is `value(obs, action)`."""
    policy_and_value: Callable[..., Any] | None = None
    """It gives both in one pass."""
    policy_output: str = "logits"
    """It says what a bare tensor for discrete actions holds: `logits` or `probabilities`."""
    initial_state: Callable[[int], Nest] | None = None
    """`initial_state(batch)` gives the recurrent state at the start of `batch` episodes."""
    unroll: Callable[..., Any] | None = None
    """`unroll(obs, first, state)` gives the policy and the values for steps [T, B], and the next state."""
    unroll_policy: Callable[..., Any] | None = None
    """It is `unroll` without the critic."""
    recall: Callable[..., Any] | None = None
    """Off-policy, `recall(obs, first, state)` gives a memory's features and the next recurrent state."""
    skip_unroll: bool = False
    """Call `policy` and `value` although there is an `unroll`."""
    auxiliary_losses: Callable[..., Any] | None = None
    """`auxiliary_losses(steps, info)` gives the model's own losses by name, for an update to add."""
    noise_size: int | None = None
    """If it is set, `unroll` also gets the last action, and that many standard normal numbers."""
    raw_inputs: Sequence[str] = ()
    """These paths in the observation are never standardised."""
    critic_only: Sequence[str] = ()
    """Acting can do without these keys of the observation."""
    critic: Any = None
    """A3C's `critic_learning_rate` applies to this layer."""
    Q1: Callable[..., Tensor] | None = None
    """It gives the first critic's value alone."""

    def __init__(self, model: paddle.nn.Layer) -> None:
        for name in Hooks.__annotations__:
            found = getattr(model, name, None)
            if found is not None and getattr(found, "__func__", None) is not Model.unroll:
                setattr(self, name, found)


class Model(_ModelBase):
    """Holds networks. A subclass defines `policy(obs)` and `value(obs)`, or `unroll`, and any of `Hooks`."""

    compilable: ClassVar[bool] = False
    """Set this if the methods are pure Paddle, and may run as a static graph. It is not inherited."""

    def initial_state(self, batch: int) -> Nest:
        """Return the recurrent state before `batch` episodes, as a nest of [batch, ...] tensors."""
        return ()

    def unroll(self, obs: Nest, first: Tensor, state: Nest) -> tuple[Any, Tensor, Nest]:
        """Return the action distribution and the values for `obs` [T, B, ...], and the state after it.

        `first` [T, B] marks the observations that open an episode, where the recurrent state resets.
        """
        raise NotImplementedError

    def get_weights(self) -> Weights:
        """Copy the parameters and buffers."""
        return get_weights(self)

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Load what `get_weights` returned."""
        set_weights(self, weights)

    def sync_weights_to(self, target_model: paddle.nn.Layer, decay: float = 0.0) -> None:
        """Set each parameter of the target to `decay * its own + (1 - decay) * ours`."""
        if target_model is self or not 0 <= decay <= 1:
            raise InputError("sync_weights_to needs another model, and a decay between 0 and 1.")
        ours, theirs = dict(self.named_parameters()), dict(target_model.named_parameters())
        check_same_shapes(theirs, ours)
        with paddle.no_grad():
            for name, parameter in theirs.items():
                parameter.set_value(decay * parameter + (1 - decay) * ours[name])


class Algorithm(_AlgorithmBase):
    """Acts with a model and improves it. Tensors go in, and tensors come out."""

    def __init__(self, model: paddle.nn.Layer) -> None:
        if not isinstance(model, paddle.nn.Layer):
            raise InputError(f"A model must be a pa.Model or a Paddle layer, not a {type(model).__name__}.")
        self.model = model
        """The networks that it acts with and trains."""

    def get_weights(self) -> Weights:
        """Copy the model's weights."""
        return get_weights(self.model)

    def set_weights(self, params: Mapping[str, np.ndarray]) -> None:
        """Load what `get_weights` returned."""
        set_weights(self.model, params)


class Agent(_AgentBase):
    """Stands between an environment's arrays and an algorithm's tensors."""

    _were_training: list[paddle.nn.Layer] | None = None

    def __init__(self, algorithm: Any) -> None:
        self.alg = algorithm
        """The algorithm, which holds the model."""
        self.training = True
        """Whether the agent is in train mode. `train` and `eval` set it."""

    def get_weights(self) -> Weights:
        """Copy all the arrays that acting needs."""
        return self.alg.get_weights()

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Load what `get_weights` returned."""
        self.alg.set_weights(weights)

    def save(self, save_path: str | os.PathLike[str], model: paddle.nn.Layer | None = None) -> None:
        """Write the weights, or those of `model`, in Paddle's format, as PARL does."""
        weights = self.get_weights() if model is None else get_weights(model)
        paddle.save(weights, os.fspath(save_path))

    def restore(self, save_path: str | os.PathLike[str], model: paddle.nn.Layer | None = None) -> None:
        """Load what `save` wrote, here or in PARL. Only arrays are read, so the file can run no code."""
        weights = read_weights(save_path)
        if model is None:
            self.set_weights(self._from_saved(weights, os.fspath(save_path)))
        else:
            set_weights(model, weights)

    def _from_saved(self, weights: Weights, path: str) -> Weights:
        """Let a subclass convert or refuse the arrays that `restore` has read, before any is loaded."""
        return weights

    def save_inference_model(
        self,
        save_path: str | os.PathLike[str],
        input_shape_list: Sequence[Sequence[int | None]],
        input_dtype_list: Sequence[str],
        model: paddle.nn.Layer | None = None,
    ) -> None:
        """Write the model's `forward` for `paddle.jit.load`. The agent's preprocessing is not in it."""
        model = self.alg.model if model is None else model
        if type(model).forward is paddle.nn.Layer.forward:
            raise InputError(f"{type(model).__name__} needs a forward method to be saved for inference.")
        if len(input_shape_list) != len(input_dtype_list):
            raise InputError("save_inference_model needs one dtype for each input shape.")
        inputs = list(map(paddle.static.InputSpec, input_shape_list, input_dtype_list))
        paddle.jit.save(model, os.fspath(save_path), inputs)

    def train(self) -> None:
        """Put layers such as dropout into train mode. After `eval`, only those that were in it before."""
        if self._were_training is None:
            self.alg.model.train()
        for layer in self._were_training or ():
            layer.training = True
        self.training, self._were_training = True, None

    def eval(self) -> None:
        """Put layers such as dropout into eval mode."""
        if self._were_training is None:
            layers = self.alg.model.sublayers(include_self=True)
            self._were_training = [layer for layer in layers if layer.training] or None
        self.alg.model.eval()
        self.training = False
