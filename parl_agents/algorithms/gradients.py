"""The gradient of an off-policy loss for one optimiser's parameters: eager, or from a static graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from paddle import Tensor, nn

from parl_agents.algorithms.optimizer import FlatOptimizer, trainable
from parl_agents.core import tracing
from parl_agents.core.sample import Sample


class Outcome(NamedTuple):
    """Of one update."""

    errors: Tensor
    """[N]: by how much each step's value missed its target. An actor's loss has None."""
    metrics: dict[str, Tensor | float]


Loss = Callable[[Sample], tuple[Tensor, Outcome]]


def gradient_of(loss: Loss, optimizer: FlatOptimizer, layers: nn.Layer, traced: bool) -> Loss:
    """Like `loss`, with the flat gradient in its place. `layers` hold all weights that it reads."""
    own = set(map(id, optimizer.parameters))
    others = [one for one in trainable(layers.parameters()) if id(one) not in own]

    def eager(sample: Sample) -> tuple[Tensor, Outcome]:
        with _frozen(others):
            value, outcome = loss(sample)
            return optimizer.gradient(value), outcome

    def record(*parts: Any) -> tuple[Tensor, Outcome]:
        value, outcome = loss(Sample(*parts))
        return tracing.flat_gradient(value, optimizer.parameters), outcome

    graph = tracing.Traced(record, layers)

    def from_graph(sample: Sample) -> tuple[Tensor, Outcome]:
        gradient, outcome = graph(*sample)
        return gradient, Outcome(*outcome)

    return from_graph if traced else eager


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
