"""`OnPolicy.update` with each gradient from a static graph, for a loss that is pure Paddle."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from parl_agents.algorithms.minibatches import Batch
from parl_agents.algorithms.on_policy import OnPolicy
from parl_agents.backend import graphs
from parl_agents.errors import TrainingError


class TracedUpdate:
    """Gives the weights of the plain update. Its metrics are of the last batch, after that step."""

    def __init__(self, algorithm: OnPolicy[Any]) -> None:
        self._algorithm = algorithm
        self._parameters = algorithm.optimizer.parameters
        self._gradient = graphs.Traced(self._record, algorithm.model)

    def __call__(self, rollout: Any) -> dict[str, float]:
        algorithm = self._algorithm
        entropy_coeff = paddle.full([], algorithm.entropy_coeff)
        for batch in algorithm.batches(rollout):
            try:
                norm = algorithm.apply(self._gradient(vars(batch), entropy_coeff))
            except TrainingError:
                algorithm.loss(batch).checked()  # It names the term, if the loss is the cause.
                raise
        with paddle.no_grad():
            return algorithm.loss(batch).metrics() | {"grad_norm": norm}

    def _record(self, batch: dict[str, Any], entropy_coeff: Tensor) -> Tensor:
        algorithm = self._algorithm
        scheduled = algorithm.entropy_coeff
        if algorithm.settings.entropy_coeff:  # An input of the graph, as it follows a schedule.
            algorithm.entropy_coeff = entropy_coeff
        try:
            loss = algorithm.loss(Batch(**batch)).loss.total_loss
        finally:
            algorithm.entropy_coeff = scheduled
        return graphs.flat_gradient(loss, self._parameters)
