"""A target network: a copy of a model that follows it slowly."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import paddle

from parl_agents.backend.flat import FlatParameters


class Target:
    """Only the parameters in `followed` move, and the buffers, which are copied."""

    def __init__(self, model: paddle.nn.Layer, followed: Sequence[FlatParameters]) -> None:
        self.model = copy.deepcopy(model)
        self.model.train()
        twins = dict(zip(map(id, model.parameters()), self.model.parameters(), strict=True))
        self._pairs = [(FlatParameters([twins[id(p)] for p in one.parameters]), one) for one in followed]
        self._buffers = list(zip(self.model.buffers(), model.buffers(), strict=True))

    @paddle.no_grad()
    def follow(self, tau: float) -> None:
        for own, followed in self._pairs:
            own.tensor().scale_(1 - tau).add_(followed.tensor().scale(tau))
        for buffer, original in self._buffers:
            paddle.assign(original, buffer)
