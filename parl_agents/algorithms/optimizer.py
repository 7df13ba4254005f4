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

from parl_agents.core.tensors import number
from parl_agents.errors import InputError, TrainingError

Group = tuple[Sequence[Tensor], float]
"""Parameters, and what their learning rate is multiplied by."""

_RMSPROP_DECAY = 0.99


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
            for kind, tensor in group.state().items()
        }


class _FlatGroup:
    def __init__(self, parameters: Sequence[Tensor], factor: float, kind: str, epsilon: float) -> None:
        if odd := {str(parameter.dtype) for parameter in parameters} - {"paddle.float32"}:
            raise InputError(f"Parameters must be float32, not {odd.pop()}.")
        self._parameters, self._factor = parameters, factor
        self._ends = np.cumsum([0, *(math.prod(parameter.shape) for parameter in parameters)]).tolist()
        self.size = self._ends[-1]
        self._flat = paddle.create_parameter(
            [self.size], "float32", default_initializer=paddle.nn.initializer.Constant()
        )
        self.gradient = paddle.zeros([self.size])
        self._gradients = [self._part(self.gradient, i) for i in range(len(parameters))]
        self._optimizer: paddle.optimizer.Optimizer
        if kind == "adam":
            self._optimizer = paddle.optimizer.Adam(1.0, epsilon=epsilon, parameters=[self._flat])
        else:  # Paddle's RMSProp adds its epsilon under the root.
            self._optimizer = paddle.optimizer.RMSProp(
                1.0, _RMSPROP_DECAY, epsilon**2, parameters=[self._flat]
            )
        self._optimizer._create_accumulators(
            paddle.static.default_main_program().global_block(), [self._flat]
        )

    def prepare(self) -> None:
        """Have the next backward pass add each parameter's gradient into the zeroed flat one."""
        self.gradient.zero_()
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter._copy_gradient_from(gradient)

    def step(self, gradient: Tensor, learning_rate: float) -> None:
        # Checked at each step: moving the model, or a second optimiser, takes its memory away.
        for i, parameter in enumerate(self._parameters):
            if not parameter._is_shared_buffer_with(self._flat):
                part = self._part(self._flat.detach(), i)
                paddle.assign(parameter.detach(), part)
                part._share_buffer_to(parameter)
        self._flat._copy_gradient_from(gradient)
        self._optimizer.set_lr(learning_rate * self._factor)
        self._optimizer.step()

    def state(self) -> dict[str, Tensor]:
        return {kind: by_name[self._flat.name] for kind, by_name in self._optimizer._accumulators.items()}

    def _part(self, flat: Tensor, i: int) -> Tensor:
        part = flat._slice(self._ends[i], self._ends[i + 1])
        part.get_tensor()._set_dims(list(self._parameters[i].shape))
        return part
