"""Attention, and the encoder that attends to a set of entities."""

from __future__ import annotations

import math
from typing import Any

import paddle
import paddle.nn.functional as F
from gymnasium.spaces import Box
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.errors import InputError
from parl_agents.models.layers import MLP, flat, linear, over_time, side_by_side
from parl_agents.settings.models import NetworkSettings

HEADS = 4
_MASK_SUFFIX = "_mask"


class Attention(nn.Layer):
    """Multi-head attention (Vaswani et al., 2017) of queries [B, Q, ...] to items [B, K, ...]."""

    def __init__(self, query_inputs: int, item_inputs: int, width: int) -> None:
        super().__init__()
        self._each = -(-width // HEADS)
        self.width = HEADS * self._each
        self.query = linear(query_inputs, self.width, gain=1.0)
        self.key, self.value = (linear(item_inputs, self.width, gain=1.0) for _ in range(2))

    def forward(
        self, queries: Tensor, items: Tensor, allowed: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """[B, Q, width], and the weights [B, heads, Q, K]. `allowed` [B, Q, K] is 0 or 1."""
        q, k, v = (
            over_time(layer, x).reshape([*x.shape[:2], HEADS, self._each]).transpose([0, 2, 1, 3])
            for layer, x in ((self.query, queries), (self.key, items), (self.value, items))
        )
        allowed = allowed.unsqueeze(1)
        scores = paddle.matmul(q, k, transpose_y=True) / math.sqrt(self._each) + 1e9 * (allowed - 1)
        # The last factor makes the weights zero, not even, where nothing is allowed.
        weights = F.softmax(scores if bias is None else scores + bias) * allowed
        return paddle.matmul(weights, v).transpose([0, 2, 1, 3]).flatten(2), weights


class AttentionEncoder(nn.Layer):
    """A 2-D Box [entities, features] is a set. A part of its name and `_mask` says which entities exist.

    All other parts make the query.
    """

    def __init__(self, space: Any, settings: NetworkSettings) -> None:
        super().__init__()
        self._parts = nests.named_leaves(spaces.as_nest(space), "obs")
        self.sets = {
            path: mask if (mask := path + _MASK_SUFFIX) in self._parts else None
            for path, part in self._parts.items()
            if isinstance(part, Box) and len(part.shape) == 2 and not spaces.image_shape(part)
        }
        if not self.sets:
            raise InputError(
                f"encoder=attention needs entities, a Box of shape (entities, features), and {space} has "
                "none. With several agents, observe_others=true adds them."
            )
        for path, name in self.sets.items():
            if name and self._parts[name].shape != (wanted := self._parts[path].shape[:1]):
                raise InputError(f"The mask {name} has shape {self._parts[name].shape}; expected {wanted}.")
        self._own = [path for path in self._parts if path not in (*self.sets, *self.sets.values())]
        width, activation = settings.hidden_sizes[0], settings.activation
        self.entities = nn.LayerList(
            [MLP(self._parts[path].shape[1], [width], activation) for path in self.sets]
        )
        self.own = MLP(sum(spaces.width(self._parts[path]) for path in self._own) or 1, [width], activation)
        self.attention = Attention(width, width, width)
        self.mlp = MLP(width + self.attention.width, settings.hidden_sizes[1:] or [width], activation)
        self.width = self.mlp.width

    def forward(self, obs: nests.Nest) -> tuple[Tensor, Tensor]:
        """Features [N, width], and the weights [N, heads, entities], the sets side by side."""
        parts = nests.named_leaves(obs, "obs")
        sets = [parts[path] for path in self.sets]
        exists = [
            (parts[mask].astype("float32") != 0).astype("float32")
            if mask
            else paddle.ones_like(parts[path][:, :, 0])
            for path, mask in self.sets.items()
        ]
        known = [flat(self._parts[path], parts[path]) for path in self._own]
        own = self.own(side_by_side(known) if known else paddle.ones_like(exists[0][:, :1]))
        items = paddle.concat([over_time(*pair) for pair in zip(self.entities, sets, strict=True)], 1)
        attended, weights = self.attention(own.unsqueeze(1), items, side_by_side(exists).unsqueeze(1))
        return self.mlp(side_by_side([own, attended.squeeze(1)])), weights.squeeze(2)
