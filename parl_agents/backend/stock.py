"""Speeds up programs that use Paddle's stock layers and optimisers, as PARL's classes do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.base import reader

from parl_agents import _nests as nests
from parl_agents.backend import modes
from parl_agents.backend.engine import GraphCache, value_and_grad
from parl_agents.backend.optimizer import AdoptedOptimizer, MovingAverage
from parl_agents.backend.tensors import Parameter, to_tensor

_MOST_CHANGES = 4
"""An algorithm whose layers have changed more often than this stays eager."""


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
            function = value_and_grad(_on_batch(loss), adopted.parameters, owner=self._owner)
            self._functions[loss, optimizer] = function, adopted
            self._averages = {}  # The weights are about to move into one buffer.
        function, adopted = self._functions[loss, optimizer]
        if (graph := function.graph(batch)) is None:
            return None
        graph.run()
        gradient, outputs = graph.results()
        adopted.step(gradient)
        return nests.map_leaves(lambda one: to_tensor(np.array(one)), outputs)


def _on_batch(loss: Callable[..., Any]) -> Callable[[Sequence[Any]], Any]:
    def on_batch(batch: Sequence[Any]) -> Any:
        return loss(*batch)

    on_batch.__qualname__ = loss.__qualname__
    return on_batch


def restore() -> None:
    """Give `paddle.io.DataLoader` back Paddle 2's `from_generator`, on which PARL's IMPALA example learns."""
    paddle.io.DataLoader.from_generator = staticmethod(reader.DataLoader.from_generator)
