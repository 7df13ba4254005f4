"""One clip and one optimiser step on a flat gradient, with the state kept by each parameter's name."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents.backend import modes
from parl_agents.backend.flat import FlatParameters
from parl_agents.backend.tensors import number, split
from parl_agents.errors import InputError, TrainingError

State = Mapping[str, Mapping[str, np.ndarray]]
"""By parameter, then by Paddle's name for the accumulator."""
_BETAS, _RMSPROP_DECAY = (0.9, 0.999), 0.99


class Rule(NamedTuple):
    """How one parameter moves."""

    kind: str | Callable[..., Any]
    """`adam`, `adamw`, `rmsprop`, or what makes a Paddle optimiser."""
    epsilon: float = 1e-8
    weight_decay: float | None = None
    factor: float = 1.0
    """Of the learning rate."""


class Optimizer:
    """`parameters` are in the order of the flat gradient. Those that `state` lacks begin anew."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        rules: Mapping[str, Rule],
        max_grad_norm: float | None,
        state: State,
    ) -> None:
        if odd := {str(one.dtype) for one in parameters.values()} - {"paddle.float32"}:
            raise InputError(f"Parameters must be float32, not {odd.pop()}.")
        self.names = parameters
        self.parameters, self._max_grad_norm = list(parameters.values()), max_grad_norm or math.inf
        is_flat = not modes.current().stock and all(
            isinstance(rules[name].kind, str) and one.regularizer is None and one.place.is_cpu_place()
            for name, one in parameters.items()
        )

        def manner(name: str) -> Any:
            """Neighbours that are alike in this take their step together."""
            age = float(np.sum(state.get(name, {}).get("beta1_pow_acc", _BETAS[0]), dtype=np.float32))
            return rules[name], is_flat and (parameters[name].optimize_attr["learning_rate"], age)

        self._runs = [
            (_Flat if is_flat else _Stock)({name: parameters[name] for name in names}, rule, state)
            for (rule, _), names in itertools.groupby(parameters, manner)
        ]
        self._sizes = [sum(run.sizes) for run in self._runs]
        self._clipped = None
        if not all(one.need_clip for one in self.parameters):
            self._clipped = paddle.concat([paddle.full([one.size], one.need_clip) for one in self.parameters])

    def step(self, gradient: Tensor, learning_rate: float) -> float:
        """Clip `gradient` and follow it. Returns its norm before clipping."""
        if gradient.shape != [sum(self._sizes)]:
            raise TrainingError(
                "The gradient is of other parameters than the learner's. "
                "Where actors compute gradients, layers cannot be frozen or replaced during a run."
            )
        counted = gradient if self._clipped is None else gradient * self._clipped.astype("float32")
        norm = math.sqrt(number(paddle.matmul(counted, counted)))
        if not math.isfinite(norm):
            raise TrainingError("The gradient is not finite. The weights were left as they were.")
        if norm > self._max_grad_norm:
            scaled = gradient.scale(self._max_grad_norm / norm)
            gradient = scaled if self._clipped is None else paddle.where(self._clipped, scaled, gradient)
        parts = [gradient] if len(self._runs) == 1 else split(gradient, self._sizes, 0)
        for run, part in zip(self._runs, parts, strict=True):
            run.step(part, learning_rate)
        return norm

    def get_state(self) -> State:
        return {name: one for run in self._runs for name, one in run.get_state().items()}

    def accumulators(self) -> list[Tensor]:
        return [tensor for run in self._runs for tensor in run.accumulators()]


class _Stock:
    """Paddle's own optimiser."""

    def __init__(self, parameters: Mapping[str, Tensor], rule: Rule, state: State) -> None:
        self._parameters, self._factor = parameters, rule.factor
        self.sizes = [math.prod(one.shape) for one in parameters.values()]
        self._optimizer = _stock(rule, list(parameters.values()))
        block = paddle.base.framework.default_main_program().global_block()
        self._optimizer._create_accumulators(block, list(parameters.values()))
        self._state = {
            name: {
                kind: each[one.name]
                for kind, each in self._optimizer._accumulators.items()
                if one.name in each
            }
            for name, one in parameters.items()
        }
        for name, own in self._state.items():
            for kind in own.keys() & state.get(name, {}).keys():
                own[kind].set_value(state[name][kind])

    def step(self, gradient: Tensor, learning_rate: float) -> None:
        for parameter, part in zip(self._parameters.values(), gradient.split(self.sizes), strict=True):
            parameter.grad = part.reshape(parameter.shape)
        self._optimizer.set_lr(learning_rate * self._factor)
        self._optimizer.step()

    def get_state(self) -> State:
        return {name: {kind: one.numpy() for kind, one in own.items()} for name, own in self._state.items()}

    def accumulators(self) -> list[Tensor]:
        return [tensor for own in self._state.values() for tensor in own.values()]


def _stock(rule: Rule, parameters: list[Tensor]) -> Any:
    kinds: dict[Any, tuple[Any, dict[str, float]]] = {
        "adam": (paddle.optimizer.Adam, {"epsilon": rule.epsilon}),
        "adamw": (paddle.optimizer.AdamW, {"epsilon": rule.epsilon}),
        # Paddle's RMSProp adds its epsilon under the root.
        "rmsprop": (paddle.optimizer.RMSProp, {"epsilon": rule.epsilon**2, "rho": _RMSPROP_DECAY}),
    }
    factory, options = kinds[rule.kind] if isinstance(rule.kind, str) else (rule.kind, {})
    options |= {"learning_rate": 1.0} | (
        {} if rule.weight_decay is None else {"weight_decay": rule.weight_decay}
    )
    try:
        made = factory(parameters=parameters, **options)
    except TypeError as error:
        raise InputError(
            f"optimizer is called with the keywords parameters, {', '.join(options)}: {error}."
        ) from error
    if not isinstance(made, paddle.optimizer.Optimizer) or isinstance(made, paddle.optimizer.LBFGS):
        raise InputError(f"optimizer must make a Paddle optimiser that needs no closure, not {made!r}.")
    if isinstance(made._learning_rate, paddle.optimizer.lr.LRScheduler) or made.get_lr() != 1.0:
        raise InputError(
            "optimizer must pass on the learning_rate that it is given. "
            "Set the rate with learning_rate and learning_rate_schedule."
        )
    return made


class _Flat:
    """Paddle's kernels on one buffer. Its optimisers take 0.1 ms for each parameter, mostly in Python."""

    def __init__(self, parameters: Mapping[str, Tensor], rule: Rule, state: State) -> None:
        self._parameters, self._rule = parameters, rule
        self._weights = FlatParameters(list(parameters.values()))
        self.sizes = self._weights.sizes
        self._factor = rule.factor * self._weights.parameters[0].optimize_attr["learning_rate"]
        self._rate: tuple[float, Tensor] = math.nan, None
        is_adam, first = rule.kind != "rmsprop", state.get(next(iter(parameters)), {})

        def joined(kind: str) -> Tensor:
            pairs = zip(parameters, self.sizes, strict=True)
            parts = [state.get(name, {}).get(kind, np.broadcast_to(0.0, size)) for name, size in pairs]
            return paddle.to_tensor(np.concatenate(parts, axis=None, dtype=np.float32))

        kinds = ("moment1", "moment2") if is_adam else ("mean_square", "momentum", "mean_grad")
        self._moments = {kind: joined(kind) for kind in kinds}
        powers = {f"beta{i}_pow_acc": [beta] for i, beta in enumerate(_BETAS, 1) if is_adam}
        self._powers = {
            kind: paddle.to_tensor(first.get(kind, new), "float32") for kind, new in powers.items()
        }

    def step(self, gradient: Tensor, learning_rate: float) -> None:
        if learning_rate != self._rate[0]:
            self._rate = learning_rate, paddle.full([1], learning_rate * self._factor)
        weights, rate, (kind, epsilon, decay, _) = self._weights.tensor(), self._rate[1], self._rule
        if kind == "adamw":  # Decoupled weight decay (Loshchilov and Hutter, 2019).
            weights.scale_(1 - learning_rate * self._factor * (decay or 0.0))
        elif decay:
            gradient = gradient + decay * weights
        if kind == "rmsprop":
            square, momentum, mean = self._moments.values()
            tensors = weights, square, gradient, momentum, rate, mean, None
            paddle._C_ops.rmsprop_(*tensors, epsilon**2, _RMSPROP_DECAY, 0.0, False, False)
        else:  # The kernel for lists of parameters takes less than half the time of that for a single one.
            moments, powers = ([[one] for one in part.values()] for part in (self._moments, self._powers))
            lists = [weights], [gradient], [rate], *moments, None, *powers, None
            paddle._C_ops.merged_adam_(*lists, *_BETAS, epsilon, False, False, False)

    def get_state(self) -> State:
        flat = {kind: tensor.numpy() for kind, tensor in (self._moments | self._powers).items()}
        return unflattened(flat, self._parameters)

    def accumulators(self) -> list[Tensor]:
        return [*self._moments.values(), *self._powers.values()]


def ids_of_parameters(values: Iterable[Any]) -> set[int]:
    """Of the parameters that are moved by those of `values` which are Paddle's optimisers."""
    lists = [one._param_groups for one in values if isinstance(one, paddle.optimizer.Optimizer)]
    return set(map(id, nests.leaves(lists)))


def unflattened(flat: Mapping[str, np.ndarray], parameters: Mapping[str, Tensor]) -> State:
    """The accumulators of parameters that lay end to end, for each of them."""
    shapes: Sequence[Sequence[int]] = [one.shape for one in parameters.values()]
    ends = itertools.accumulate(map(math.prod, shapes))
    return {
        name: {
            kind: array if kind.endswith("pow_acc") else array[end - math.prod(shape) : end].reshape(shape)
            for kind, array in flat.items()
        }
        for name, shape, end in zip(parameters, shapes, ends, strict=True)
    }
