"""The gradient of an off-policy loss for one optimiser's parameters: eager, or from a static graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from paddle import Tensor, nn

from parl_agents.backend import graphs
from parl_agents.backend.optimizer import FlatOptimizer, trainable
from parl_agents.data.transitions import TransitionBatch


class Outcome(NamedTuple):
    """Of one update."""

    errors: Tensor
    """[N]: by how much each step's value missed its target. An actor's loss has None."""
    metrics: dict[str, Tensor | float]


Loss = Callable[[TransitionBatch], tuple[Tensor, Outcome]]


class Gradient:
    """Of `loss`, flat, for the parameters of `optimizer`. `layers` hold all weights that the loss reads."""

    def __init__(self, loss: Loss, optimizer: FlatOptimizer, layers: nn.Layer, traced: bool) -> None:
        self._loss, self._optimizer = loss, optimizer
        own = set(map(id, optimizer.parameters))
        self._others = [one for one in trainable(layers.parameters()) if id(one) not in own]
        self._graph = graphs.Traced(self._record, layers) if traced else None

    @staticmethod
    def each(gradients: Sequence[Gradient], sample: TransitionBatch) -> list[tuple[Tensor, Outcome]]:
        if traced := [one._graph for one in gradients if one._graph]:
            return [(flat, Outcome(*parts)) for flat, parts in graphs.Traced.together(traced, *sample)]
        return [one._eagerly(sample) for one in gradients]

    def _eagerly(self, sample: TransitionBatch) -> tuple[Tensor, Outcome]:
        with _frozen(self._others):
            value, outcome = self._loss(sample)
            return self._optimizer.gradient(value), outcome

    def _record(self, *parts: Any) -> tuple[Tensor, Outcome]:
        value, outcome = self._loss(TransitionBatch(*parts))
        return graphs.flat_gradient(value, self._optimizer.parameters), outcome


@contextlib.contextmanager
def _frozen(parameters: Sequence[Tensor]) -> Iterator[None]:
    """A gradient passes through their layers, and is not computed for them."""
    for parameter in parameters:
        parameter.stop_gradient = True
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.stop_gradient = False
