"""While a graph is recorded, Paddle's own linear layers and ReLUs in a user's model run as ours do."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import nn

from parl_agents.backend import modes, recording
from parl_agents.backend.layers import Linear
from parl_agents.backend.onednn.sequential import FusedSequential
from parl_agents.backend.python_ops import Value

_LEAST = 4e6
"""Multiplications in a hidden layer, below which the graph's own operations are faster."""


@contextlib.contextmanager
def fusing(roots: Iterable[nn.Layer]) -> Iterator[None]:
    """A layer that more than halves its input is taken for a head.

    The chain of layers and ReLUs that leads to it is recorded anew as one fused step. The graph drops the
    operations that this replaces, unless something else reads them.
    """
    chains: dict[Any, tuple[Value, list[Any]]] = {}  # By a layer's result: its chain's input and steps.
    trunks: dict[Any, Value] = {}

    class Chained(Linear):
        gains_alone = False

        def stock(self, x: Value) -> Value:
            if x.ndim != 2:
                return nn.Linear.forward(self, x)
            maker = x.get_defining_op()
            key = (
                (maker.operand_source(0).hash(), paddle.is_grad_enabled())
                if maker.name() == "pd_op.relu"
                else None
            )
            start, steps = chains.get(key, (x, []))
            if steps and 2 * self.weight.shape[1] < x.shape[1] and x.shape[0] * x.shape[1] ** 2 > _LEAST:
                if key not in trunks:
                    trunks[key] = FusedSequential(*steps)(start)
                return super().stock(trunks[key])
            y = super().stock(x)
            chains[y.hash(), paddle.is_grad_enabled()] = start, [*steps, self, F.relu]
            return y

    layers = modes.layers_in(roots) if recording.current() else []
    plain = [one for one in layers if type(one) is nn.Linear and one.bias is not None]
    try:
        for layer in plain:
            object.__setattr__(layer, "__class__", Chained)
        yield
    finally:
        for layer in plain:
            object.__setattr__(layer, "__class__", nn.Linear)
