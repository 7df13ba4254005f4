"""Steps of Paddle's own optimisers, on gradients from graphs where the model allows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents.backend import graphs, modes, process
from parl_agents.backend.flat import FlatParameters, MovingAverage
from parl_agents.backend.gradients import value_and_grad
from parl_agents.backend.recording import layers_of
from parl_agents.backend.stock_layers import fusing
from parl_agents.backend.tensors import Parameter, split, to_tensor

_MOST_CHANGES = 4
_ADAM_STATE = ("moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc")


class StockSteps:
    """The losses are methods of `owner`, which has a `model` and says whether it is `compilable`."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._steps: dict[Any, _Step] = {}
        self._averages: dict[Any, MovingAverage] = {}
        self._layers: list[Any] = []
        self._changes, self._compiles = 0, False
        process.tune_process()

    def __reduce__(self) -> Any:
        """A copy records graphs of its own."""
        return StockSteps, (None,), {"_owner": self._owner}

    def take(self, optimizer: Any, loss: Callable[..., Any], batch: Sequence[Any]) -> Any:
        """What `loss(*batch)` gives, of which the first is minimised."""
        is_detached = all(getattr(one, "stop_gradient", True) for one in nests.leaves(batch))
        if (
            is_detached
            and self._may_compile()
            and (outputs := self._compiled(optimizer, loss, batch)) is not None
        ):
            return outputs
        outputs = loss(*batch)
        optimizer.clear_grad()
        nests.leaves(outputs)[0].backward()
        optimizer.step()
        return outputs

    def follow(self, target: nn.Layer, model: nn.Layer, tau: float) -> None:
        """Polyak averaging of the parameters."""
        ours, theirs = (
            [one for one in modes.tensors_in([m]) if isinstance(one, Parameter)] for m in (target, model)
        )
        if (key := tuple(map(id, ours + theirs))) not in self._averages:
            self._averages[key] = MovingAverage(list(zip(ours, theirs, strict=True)))
        self._averages[key].update(tau)

    def _may_compile(self) -> bool:
        owner = self._owner
        if not owner.compilable or self._changes > _MOST_CHANGES:
            return False
        roots = layers_of(owner).values()
        if (layers := modes.fingerprint(roots)) != self._layers:
            self._layers, self._steps, self._changes = layers, {}, self._changes + 1
            self._compiles = graphs.is_small(owner.model) and not graphs.obstacle(roots)
        return self._compiles

    def _compiled(self, optimizer: Any, loss: Callable[..., Any], batch: Sequence[Any]) -> Any:
        if (step := self._steps.get((loss, optimizer))) is None:
            step = self._steps[loss, optimizer] = _Step(self._owner, loss, optimizer)
            self._averages = {}  # The weights are about to move into one buffer.
        if (graph := step.value_and_grad.graph(batch)) is None:
            return None
        graph.run()
        gradient, outputs = graph.results()
        step.apply(gradient)
        return nests.map_leaves(lambda one: to_tensor(np.array(one)), outputs)


class _Step:
    """One loss with its optimiser. Plain Adam takes one call of its kernel, on views of its own state."""

    def __init__(self, owner: Any, loss: Callable[..., Any], optimizer: Any) -> None:
        groups = [one["params"] if isinstance(one, dict) else [one] for one in optimizer._param_groups]
        parameters = self._parameters = [one for group in groups for one in group if not one.stop_gradient]
        self._optimizer = optimizer

        def quickened(batch: Sequence[Any]) -> Any:
            with fusing(layers_of(owner).values()):
                return loss(*batch)

        self.value_and_grad = value_and_grad(quickened, parameters, (), owner, loss.__qualname__)
        self._flat: list[FlatParameters] = []
        if _is_plain_adam(optimizer):
            optimizer._create_accumulators(
                paddle.base.framework.default_main_program().global_block(), parameters
            )
            state = [[optimizer._get_accumulator(kind, one) for one in parameters] for kind in _ADAM_STATE]
            self._flat = [FlatParameters(tensors) for tensors in (parameters, *state)]

    @paddle.no_grad()
    def apply(self, gradient: Tensor) -> None:
        optimizer = self._optimizer
        if not self._flat:
            parts = split(gradient, [math.prod(one.shape) for one in self._parameters], 0)
            for parameter, part in zip(self._parameters, parts, strict=True):
                parameter.grad = part.reshape(parameter.shape)
            optimizer.step()
            return
        weights, first, second, *powers = (one.tensor() for one in self._flat)
        rate, betas = (
            to_tensor(np.array([optimizer.get_lr()], np.float32)),
            (optimizer._beta1, optimizer._beta2),
        )
        ages = [one.parameters[:1] for one in self._flat[3:]]
        lists = [weights], [gradient], [rate], [first], [second], None, *ages, None
        paddle._C_ops.merged_adam_(*lists, *betas, optimizer._epsilon, False, True, False)
        for power, beta in zip(powers, betas, strict=True):
            power.scale_(beta)


def _is_plain_adam(optimizer: Any) -> bool:
    return (
        type(optimizer) is paddle.optimizer.Adam
        and not (optimizer._grad_clip or optimizer.regularization or optimizer._amsgrad)
        and all(
            isinstance(one, Parameter) and one.regularizer is None and one.optimize_attr["learning_rate"] == 1
            for one in optimizer._param_groups
        )
    )
