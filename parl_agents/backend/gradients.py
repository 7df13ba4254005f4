"""`value_and_grad`: all that an algorithm meets of the speed code."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.backend import recording, threads
from parl_agents.backend.graphs import Compiled, Graph
from parl_agents.backend.tensors import to_array


class value_and_grad:
    """From `loss_fn`, a function of a batch that gives the outputs as arrays and the flat gradient.

    The first tensor that `loss_fn` gives is the loss. Parameters that it does not depend on get zeros.
    If it has an `owner`, which holds its layers, it is compiled.
    Run eagerly, it leaves out the gradients of the `others`.
    """

    def __init__(
        self,
        loss_fn: Callable[[Any], Nest],
        parameters: Sequence[Tensor],
        others: Sequence[Tensor] = (),
        owner: Any = None,
        name: str = "The loss",
    ) -> None:
        self._loss_fn, self._parameters, self._others = loss_fn, parameters, others
        self._compiled = None
        if owner is not None:
            self._compiled = Compiled(self._record, owner, name, 1, lambda batch: self._eagerly(batch)[::-1])

    def __call__(self, batch: Any) -> tuple[Nest, Tensor]:
        return value_and_grad.each([self], batch)[0]

    def graph(self, batch: Any) -> Graph | None:
        """Ready to run on this batch, and to give the gradient and the outputs. None if it runs eagerly."""
        return self._compiled.fed(batch) if self._compiled else None

    @staticmethod
    def each(functions: Sequence[value_and_grad], batch: Any) -> list[tuple[Nest, Tensor]]:
        """Of several losses at the same weights: side by side on the cores, where that is repeatable."""
        results: list[Any] = [function.graph(batch) or function._eagerly(batch) for function in functions]
        graphs = [one for one in results if isinstance(one, Graph)]
        if len(graphs) > 1 and sum(graph.is_random for graph in graphs) < 2:
            threads.share(Graph.run, graphs)
        else:
            for graph in graphs:
                graph.run()
        return [one.results()[::-1] if isinstance(one, Graph) else one for one in results]

    def _eagerly(self, batch: Any) -> tuple[Nest, Tensor]:
        for parameter in self._parameters:
            parameter.clear_gradient(False)
        with _frozen(self._others):
            outputs = self._loss_fn(batch)
            nests.leaves(outputs)[0].backward()
        gradient = self._flat([_dense(parameter) for parameter in self._parameters])
        return nests.map_leaves(to_array, outputs), gradient

    def _record(self, batch: Any) -> tuple[Tensor, Nest]:
        active = recording.current()
        assert active
        active.state.follow(self._loss_fn, "the loss")
        outputs = self._loss_fn(batch)
        weights = list(map(active.stand_in, self._parameters))
        return self._flat(active.python_ops.gradients(nests.leaves(outputs)[0], weights)), outputs

    def _flat(self, gradients: Sequence[Tensor | None]) -> Tensor:
        pairs = zip(self._parameters, gradients, strict=True)
        parts = [paddle.zeros(one.shape) if part is None else part for one, part in pairs]
        return paddle.concat([part if part.ndim == 1 else part.flatten() for part in parts])


def _dense(parameter: Tensor) -> Tensor | None:
    """Its gradient. That of a sparse embedding has only the rows that were looked up."""
    if (gradient := parameter._grad_ivar()) is None or not gradient.is_selected_rows():
        return gradient
    whole = np.zeros(parameter.shape, np.float32)
    np.add.at(whole, gradient.rows(), gradient.numpy())
    return paddle.to_tensor(whole)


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
