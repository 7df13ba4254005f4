"""Speeds up programs that use Paddle's stock layers and optimisers, as PARL's classes do."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.base import reader

from parl_agents import _nests as nests
from parl_agents.backend import modes, recording
from parl_agents.backend.engine import GraphCache, value_and_grad
from parl_agents.backend.layers import FusedSequential, Linear
from parl_agents.backend.optimizer import AdoptedOptimizer, MovingAverage
from parl_agents.backend.recording import Value
from parl_agents.backend.tensors import Parameter, to_tensor

_MOST_CHANGES = 4
"""An algorithm whose layers have changed more often than this stays eager."""
_LEAST_TO_FUSE = 4e6
"""With fewer multiplications in a hidden layer, the graph's own operations are faster."""


class StockSteps(GraphCache):
    """Steps Paddle's own optimisers, on gradients from graphs where the model allows it.

    The losses are methods of `owner`, whose attribute `compilable` switches graphs on or off.
    """

    def __init__(self, owner: Any) -> None:
        super().__init__(owner)
        self._averages: dict[Any, MovingAverage] = {}
        self._changes = 0

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_averages": {}, "_changes": 0}

    def take(self, optimizer: Any, loss: Callable[..., Any], batch: Sequence[Any]) -> Any:
        """Take one step on `loss(*batch)` and return its result, whose first tensor is minimised."""
        is_detached = all(getattr(one, "stop_gradient", True) for one in nests.leaves(batch))
        if is_detached and self._may_compile():
            outputs = self._compiled(optimizer, loss, batch)
            if outputs is not None:
                return outputs
        outputs = loss(*batch)
        optimizer.clear_grad()
        nests.leaves(outputs)[0].backward()
        optimizer.step()
        return outputs

    def follow(self, target: nn.Layer, model: nn.Layer, tau: float) -> None:
        """Move the target's parameters toward the model's by Polyak averaging."""
        ours, theirs = (
            [one for one in modes.tensors_in([m]) if isinstance(one, Parameter)] for m in (target, model)
        )
        if (key := tuple(map(id, ours + theirs))) not in self._averages:
            self._averages[key] = MovingAverage(list(zip(ours, theirs, strict=True)))
        self._averages[key].update(tau)

    def _may_compile(self) -> bool:
        if not self._owner.compilable or self._changes > _MOST_CHANGES:
            return False
        if self.refresh():
            self._changes += 1
        return self.compiles

    def _compiled(self, optimizer: Any, loss: Callable[..., Any], batch: Sequence[Any]) -> Any:
        """Take the step by a graph and return the outputs, or return None if there is no graph."""
        if (loss, optimizer) not in self._functions:
            adopted = AdoptedOptimizer(optimizer)
            function = value_and_grad(_fused(loss, self._owner), adopted.parameters, owner=self._owner)
            self._functions[loss, optimizer] = function, adopted
            self._averages = {}  # The weights are about to move into one buffer.
        function, adopted = self._functions[loss, optimizer]
        if (graph := function.graph(batch)) is None:
            return None
        graph.run()
        gradient, outputs = graph.results()
        adopted.step(gradient)
        return nests.map_leaves(lambda one: to_tensor(np.array(one)), outputs)


def _fused(loss: Callable[..., Any], owner: Any) -> Callable[[Sequence[Any]], Any]:
    def fused_loss(batch: Sequence[Any]) -> Any:
        with _fusing(modes.layers_of(owner).values()):
            return loss(*batch)

    fused_loss.__qualname__ = loss.__qualname__
    return fused_loss


@contextlib.contextmanager
def _fusing(roots: Iterable[nn.Layer]) -> Iterator[None]:
    """Record Paddle's own linear layers and ReLUs as ours within this context.

    A layer that more than halves its input is taken for a head. The chain of layers and ReLUs that leads to
    it is recorded anew as one fused step. The graph drops the operations that this replaces, unless something
    else reads them.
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
            if (
                steps
                and 2 * self.weight.shape[1] < x.shape[1]
                and x.shape[0] * x.shape[1] ** 2 > _LEAST_TO_FUSE
            ):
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


def restore() -> None:
    """Give `paddle.io.DataLoader` back Paddle 2's `from_generator`, on which PARL's IMPALA example learns."""
    paddle.io.DataLoader.from_generator = staticmethod(reader.DataLoader.from_generator)
