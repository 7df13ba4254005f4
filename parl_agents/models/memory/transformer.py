"""A memory that attends to the last few steps of the episode."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor, nn

from parl_agents._nests import Nest
from parl_agents.models.attention import HEADS, Attention
from parl_agents.models.layers import MLP, over_time, side_by_side
from parl_agents.settings.models import ModelSettings


class Transformer(nn.Layer):
    """One block, whose state is the inputs in its window. Position is a learned bias by distance."""

    def __init__(self, inputs: int, settings: ModelSettings) -> None:
        super().__init__()
        self._inputs, self._past = inputs, settings.memory_window - 1
        self.attention = Attention(inputs, inputs, settings.memory_size)
        self.mlp = MLP(inputs + self.attention.width, [settings.memory_size], settings.activation)
        self.width = self.mlp.width
        # At first each head looks to a distance of its own, 1, 2, 4 or 8, and the later ones more widely.
        favourite = 2.0 ** np.arange(HEADS)
        start = -3 * np.abs(np.arange(self._past + 1)[:, None] - favourite) / favourite
        self.bias = self.create_parameter(start.shape, default_initializer=nn.initializer.Assign(start))

    def initial_state(self, batch: int) -> Nest:
        return {
            "inputs": paddle.zeros([batch, self._past, self._inputs]),
            "filled": paddle.zeros([batch, self._past]),
        }

    def forward(self, x: Tensor, first: Tensor, state: Nest) -> tuple[Tensor, Nest]:
        steps, queries = x.shape[0], x.transpose([1, 0, 2])
        items = paddle.concat([state["inputs"], queries], 1)
        # Episodes are numbered from 0, which is the state's. An empty slot belongs to none.
        episode = first.astype("float32").cumsum(0).transpose([1, 0])
        episodes = paddle.concat([state["filled"] - 1, episode], 1)
        together = (episode.unsqueeze(2) == episodes.unsqueeze(1)).astype("float32")

        distance = self._past + np.arange(steps)[:, None] - np.arange(self._past + steps)
        in_window = paddle.assign(((distance >= 0) & (distance <= self._past)).astype(np.float32))
        rows = paddle.assign(distance.clip(0, self._past).ravel())
        bias = paddle.index_select(self.bias, rows).transpose([1, 0]).reshape([HEADS, *distance.shape])

        attended, _ = self.attention(queries, items, together * in_window, bias)
        state = {"inputs": items[:, steps:], "filled": together[:, -1, steps:]}
        return over_time(self.mlp, side_by_side([x, attended.transpose([1, 0, 2])])), state
