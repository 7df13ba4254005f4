"""Parameters as views of one flat tensor, so that one operation changes them all."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from parl_agents.errors import InputError


class FlatParameters:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        if odd := {str(parameter.dtype) for parameter in parameters} - {"paddle.float32"}:
            raise InputError(f"Parameters must be float32, not {odd.pop()}.")
        self.parameters = parameters
        self._ends = np.cumsum([0, *(math.prod(parameter.shape) for parameter in parameters)]).tolist()
        self.size = self._ends[-1]
        self._flat = paddle.create_parameter(
            [self.size], "float32", default_initializer=paddle.nn.initializer.Constant()
        )

    def tensor(self) -> Tensor:
        """To be asked anew for each use: moving the model, or a second optimiser, takes its memory away."""
        for i, parameter in enumerate(self.parameters):
            if not parameter._is_shared_buffer_with(self._flat):
                part = self.part(self._flat.detach(), i)
                paddle.assign(parameter.detach(), part)
                part._share_buffer_to(parameter)
        return self._flat

    def part(self, flat: Tensor, i: int) -> Tensor:
        """Of any vector in this order, the view that goes with a parameter."""
        part = flat._slice(self._ends[i], self._ends[i + 1])
        part.get_tensor()._set_dims(list(self.parameters[i].shape))
        return part
