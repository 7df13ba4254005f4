"""One clip and one optimiser step for all parameters, which for that share one flat buffer.

Paddle's optimisers cost about 0.1 ms for each parameter, more than a small network's whole
gradient. One buffer also gives optimiser state that does not depend on generated parameter names.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import paddle
from paddle import Tensor

from parl_agents.backend.flat import FlatParameters
from parl_agents.backend.tensors import number
from parl_agents.errors import InputError, TrainingError

Group = tuple[Sequence[Tensor], float]
"""Parameters, and what their learning rate is multiplied by."""

_BETAS, _RMSPROP_DECAY = (0.9, 0.999), 0.99


def trainable(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter for parameter in parameters if not parameter.stop_gradient]


class FlatOptimizer:
    """Adam or RMSProp over groups of parameters, on one flat gradient."""

    def __init__(
        self, groups: Sequence[Group], kind: str, epsilon: float, max_grad_norm: float | None
    ) -> None:
        self._groups = [
            _FlatGroup(parameters, factor, kind, epsilon) for parameters, factor in groups if parameters
        ]
        if not self._groups:
            raise InputError("The model has no parameters to learn.")
        self.parameters = [parameter for parameters, _ in groups for parameter in parameters]
        """In the order of the flat gradient."""
        self.weights = [group.weights for group in self._groups]
        self._max_grad_norm = max_grad_norm or math.inf

    def gradient(self, loss: Tensor) -> Tensor:
        """The gradient of `loss`, flat. Parameters that it does not depend on get zeros."""
        for group in self._groups:
            group.prepare()
        loss.backward()
        return paddle.concat([group.gradient for group in self._groups])

    @paddle.no_grad()
    def step(self, gradient: Tensor, learning_rate: float) -> float:
        """Clip `gradient` and follow it. Returns its norm before clipping."""
        norm = math.sqrt(number(paddle.matmul(gradient, gradient)))
        if not math.isfinite(norm):
            raise TrainingError("The gradient is not finite. The weights were left as they were.")
        if norm > self._max_grad_norm:
            gradient = gradient * (self._max_grad_norm / norm)
        start = 0
        for group in self._groups:
            is_whole = len(self._groups) == 1  # Then no slice, of which Paddle leaks a little each time.
            group.step(gradient if is_whole else gradient._slice(start, start + group.size), learning_rate)
            start += group.size
        return norm

    def get_state(self) -> dict[str, np.ndarray]:
        """The running moments, by group and kind."""
        return {name: tensor.numpy() for name, tensor in self._state().items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Take what `get_state` gave."""
        for name, tensor in self._state().items():
            tensor.set_value(state[name])

    def _state(self) -> dict[str, Tensor]:
        return {
            f"{i}/{kind}": tensor
            for i, group in enumerate(self._groups)
            for kind, tensor in group.state.items()
        }


class _FlatGroup:
    """Calls the kernels of Paddle's optimisers, whose Python takes longer than they do."""

    def __init__(self, parameters: Sequence[Tensor], factor: float, kind: str, epsilon: float) -> None:
        self.weights, self._factor, self._kind, self._epsilon = (
            FlatParameters(parameters),
            factor,
            kind,
            epsilon,
        )
        self.size = self.weights.size
        self.gradient = paddle.zeros([self.size])
        self._gradients = [self.weights.part(self.gradient, i) for i in range(len(parameters))]
        self._rate: tuple[float, Tensor] = math.nan, None
        if kind == "adam":
            self.state = {f"moment{i}": paddle.zeros([self.size]) for i in (1, 2)}
            self.state |= {f"beta{i + 1}_pow_acc": paddle.full([1], beta) for i, beta in enumerate(_BETAS)}
        else:
            self.state = {
                name: paddle.zeros([self.size]) for name in ("mean_square", "momentum", "mean_grad")
            }

    def prepare(self) -> None:
        """Have the next backward pass add each parameter's gradient into the zeroed flat one."""
        self.gradient.zero_()
        for parameter, gradient in zip(self.weights.parameters, self._gradients, strict=True):
            parameter._copy_gradient_from(gradient)

    def step(self, gradient: Tensor, learning_rate: float) -> None:
        if learning_rate != self._rate[0]:
            self._rate = learning_rate, paddle.full([1], learning_rate * self._factor)
        weights, rate, epsilon = self.weights.tensor(), self._rate[1], self._epsilon
        if self._kind == "adam":
            mean, square, *powers = self.state.values()
            # The kernel for lists of parameters takes less than half the time of the one for a single one.
            lists = [
                one if one is None else [one]
                for one in (weights, gradient, rate, mean, square, None, *powers)
            ]
            paddle._C_ops.merged_adam_(*lists, None, *_BETAS, epsilon, False, False, False)
        else:  # Paddle's RMSProp adds its epsilon under the root.
            square, momentum, mean = self.state.values()
            tensors = weights, square, gradient, momentum, rate, mean, None
            paddle._C_ops.rmsprop_(*tensors, epsilon**2, _RMSPROP_DECAY, 0.0, False, False)
