"""LSTM and GRU. Paddle's own cannot reset in the middle of a sequence."""

from __future__ import annotations

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.backend.layers import affine
from parl_agents.models.layers import linear, over_time
from parl_agents.settings.models import ModelSettings


class _Recurrent(nn.Layer):
    """The inputs' share of the gates is computed for all steps at once."""

    gates: int
    parts: tuple[str, ...]

    def __init__(self, inputs: int, settings: ModelSettings) -> None:
        super().__init__()
        self.width = settings.memory_size
        self.from_input = linear(inputs, self.gates * self.width, gain=1.0)
        self.from_hidden = self.create_parameter(
            [self.width, self.gates * self.width], default_initializer=nn.initializer.Orthogonal()
        )

    def initial_state(self, batch: int) -> Nest:
        return {part: paddle.zeros([batch, self.width]) for part in self.parts}

    def forward(self, x: Tensor, first: Tensor, state: Nest) -> tuple[Tensor, Nest]:
        kept = (1 - first.astype("float32")).unsqueeze(-1).tile([1, 1, self.width])
        hidden = []
        for gates, keep in zip(over_time(self.from_input, x).unbind(0), kept.unbind(0), strict=True):
            state = self.step(gates, nests.map_leaves(keep.multiply, state))
            hidden.append(state["hidden"])
        return paddle.stack(hidden), state

    def step(self, gates: Tensor, state: Nest) -> Nest:
        raise NotImplementedError


class LSTM(_Recurrent):
    """Hochreiter and Schmidhuber (1997), with a forget gate."""

    gates, parts = 4, ("hidden", "cell")

    def step(self, gates: Tensor, state: Nest) -> Nest:
        write, forget, candidate, read = affine(gates, state["hidden"], self.from_hidden).split(4, -1)
        cell = F.sigmoid(forget) * state["cell"] + F.sigmoid(write) * candidate.tanh()
        return {"hidden": F.sigmoid(read) * cell.tanh(), "cell": cell}


class GRU(_Recurrent):
    """Cho et al. (2014)."""

    gates, parts = 3, ("hidden",)

    def step(self, gates: Tensor, state: Nest) -> Nest:
        hidden = state["hidden"]
        (x_reset, x_update, x_new), (h_reset, h_update, h_new) = (
            share.split(3, -1) for share in (gates, paddle.matmul(hidden, self.from_hidden))
        )
        candidate = (x_new + F.sigmoid(x_reset + h_reset) * h_new).tanh()
        return {"hidden": candidate + F.sigmoid(x_update + h_update) * (hidden - candidate)}
