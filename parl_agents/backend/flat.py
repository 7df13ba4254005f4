"""Parameters as views of one flat tensor, so that one operation changes them all."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from parl_agents.backend import modes

_homes: weakref.WeakValueDictionary[int, FlatParameters] = weakref.WeakValueDictionary()
"""By a parameter's id."""


class FlatParameters:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        self.sizes = [math.prod(parameter.shape) for parameter in parameters]
        self._flat = paddle.zeros([sum(self.sizes)])
        _homes.update(dict.fromkeys(map(id, parameters), self))

    def tensor(self) -> Tensor:
        """To be asked anew for each use: moving the model, or a second optimiser, takes its memory away."""
        if all(map(self._flat._is_shared_buffer_with, self.parameters)):
            return self._flat
        ends = itertools.accumulate(self.sizes)
        for parameter, end, size in zip(self.parameters, ends, self.sizes, strict=True):
            if not parameter._is_shared_buffer_with(self._flat):
                part = self._flat._slice(end - size, end)
                part.get_tensor()._set_dims(list(parameter.shape))
                paddle.assign(parameter.detach().contiguous(), part)
                parameter.get_tensor()._share_data_with(part.get_tensor())
        return self._flat


class MovingAverage:
    """Of pairs (target, source). One operation moves all targets whose sources lie in one flat tensor."""

    def __init__(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        twins = {id(source): target for target, source in pairs}
        homes = dict.fromkeys(_homes[key] for key in twins if key in _homes and not modes.current().stock)
        self._flat = [
            (FlatParameters([twins.pop(id(one), paddle.zeros_like(one)) for one in home.parameters]), home)
            for home in homes
        ]
        self._single = [pair for pair in pairs if id(pair[1]) in twins]

    @paddle.no_grad()
    def update(self, tau: float) -> None:
        pairs: list[Any] = [(target.tensor(), source.tensor()) for target, source in self._flat]
        for target, source in pairs + self._single:
            target.scale_(1 - tau).add_(source.scale(tau))


def memory_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Few tensors that hold all of these."""
    homes = dict.fromkeys(_homes[id(one)] for one in tensors if id(one) in _homes)
    return [home.tensor() for home in homes] + [one for one in tensors if id(one) not in _homes]
