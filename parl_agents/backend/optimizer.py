"""Moves weights: optimisers that follow one flat gradient, and target networks that follow a model.

Parameters can be views of one flat tensor, so that one operation changes them all.
"""

from __future__ import annotations

import copy
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents.backend import modes
from parl_agents.backend.soap import Eigenbases
from parl_agents.backend.tensors import Parameter, number, split, to_tensor
from parl_agents.errors import InputError, TrainingError

State = Mapping[str, Mapping[str, np.ndarray]]
"""An optimiser's state, by parameter and then by Paddle's name for the accumulator."""
_BETAS = 0.9, 0.999
_ADAM_STATE = ("moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc")

_homes: weakref.WeakValueDictionary[int, FlatParameters] = weakref.WeakValueDictionary()
"""The flat buffer that each parameter lies in, by the parameter's id."""


class _RMSProp(NamedTuple):
    """One of the published forms of RMSProp. Each divides the gradient by √(mean square + ε^power)."""

    decay: float
    epsilon_power: int
    first_square: float = 0.0
    """The mean square before the first step."""
    is_centered: bool = False
    """Whether the square of the mean gradient is taken from the mean square (Graves, 2013)."""


_RMSPROPS: dict[Any, _RMSProp] = {
    "rmsprop": _RMSProp(0.99, 2),
    "tf_rmsprop": _RMSProp(0.99, 1, first_square=1.0),
    "dqn_rmsprop": _RMSProp(0.95, 1, is_centered=True),
}


class Rule(NamedTuple):
    """Says how one parameter moves."""

    kind: str | Callable[..., Any]
    """This is `adam`, `adamw`, `soap`, the name of a form of RMSProp, or a factory of a Paddle optimiser."""
    epsilon: float = 1e-8
    weight_decay: float | None = None
    factor: float = 1.0
    """The learning rate is multiplied by this."""


class Optimizer:
    """Clips a flat gradient and takes one step on it. It keeps its state by each parameter's name.

    Args:
        parameters: By name, in the order of the flat gradient.
        rules: How each parameter moves, by its name.
        max_grad_norm: The norm that the gradient is clipped to, if any.
        state: What `get_state` returned. A parameter that it lacks begins anew.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        rules: Mapping[str, Rule],
        max_grad_norm: float | None,
        state: State,
    ) -> None:
        if odd := [name for name, one in parameters.items() if one.dtype != paddle.float32]:
            raise InputError(f"Parameters must be float32, and {odd[0]} is {parameters[odd[0]].dtype}.")
        self.names = parameters
        self.parameters, self._max_grad_norm = list(parameters.values()), max_grad_norm or math.inf
        is_flat = not modes.current().stock and all(
            isinstance(rules[name].kind, str) and one.regularizer is None and one.place.is_cpu_place()
            for name, one in parameters.items()
        )

        def step_key(name: str) -> Any:
            """Neighbouring parameters with equal keys take their step together."""
            age = float(np.sum(state.get(name, {}).get("beta1_pow_acc", _BETAS[0]), dtype=np.float32))
            return rules[name], is_flat and (parameters[name].optimize_attr["learning_rate"], age)

        usual = _Flat if is_flat else _Stock
        self._runs = [
            (_Soap if rule.kind == "soap" else usual)({name: parameters[name] for name in names}, rule, state)
            for (rule, _), names in itertools.groupby(parameters, step_key)
        ]
        self._sizes = [sum(run.sizes) for run in self._runs]
        self._clipped = None
        if not all(one.need_clip for one in self.parameters):
            self._clipped = paddle.concat([paddle.full([one.size], one.need_clip) for one in self.parameters])

    def step(self, gradient: Tensor, learning_rate: float) -> float:
        """Clip `gradient` and follow it. Return its norm before clipping."""
        if gradient.shape != [sum(self._sizes)]:
            raise TrainingError(
                "The gradient is of other parameters than the learner's. "
                "Where actors compute gradients, layers cannot be frozen or replaced during a run."
            )
        counted = gradient if self._clipped is None else gradient * self._clipped.astype("float32")
        norm = math.sqrt(number(paddle._C_ops.matmul(counted, counted, False, False)))
        if not math.isfinite(norm):
            raise TrainingError("The gradient is not finite. The weights were left as they were.")
        if norm > self._max_grad_norm:
            scaled = paddle._C_ops.scale(gradient, self._max_grad_norm / norm, 0.0, True)
            gradient = scaled if self._clipped is None else paddle.where(self._clipped, scaled, gradient)
        parts = [gradient] if len(self._runs) == 1 else split(gradient, self._sizes, 0)
        for run, part in zip(self._runs, parts, strict=True):
            run.step(part, learning_rate)
        return norm

    def get_state(self) -> State:
        """Return the accumulators of each parameter, as arrays."""
        return {name: one for run in self._runs for name, one in run.get_state().items()}

    def accumulators(self) -> list[Tensor]:
        """Return the tensors that hold the state."""
        return [tensor for run in self._runs for tensor in run.accumulators()]


class _ByParameter:
    """The base of the steppers that keep the accumulators of each parameter apart."""

    _state: dict[str, dict[str, Tensor]]

    def get_state(self) -> State:
        return {name: {kind: one.numpy() for kind, one in own.items()} for name, own in self._state.items()}

    def accumulators(self) -> list[Tensor]:
        return [tensor for own in self._state.values() for tensor in own.values()]


class _Stock(_ByParameter):
    """Steps parameters of one rule with Paddle's own optimiser."""

    def __init__(self, parameters: Mapping[str, Tensor], rule: Rule, state: State) -> None:
        self._parameters, self._factor = parameters, rule.factor
        self.sizes = [math.prod(one.shape) for one in parameters.values()]
        self._optimizer = _stock(rule, list(parameters.values()))
        _create_accumulators(self._optimizer, list(parameters.values()))
        self._state = {
            name: {
                kind: each[one.name]
                for kind, each in self._optimizer._accumulators.items()
                if one.name in each
            }
            for name, one in parameters.items()
        }
        for name, own in self._state.items():
            if isinstance(rule.kind, str) and (form := _RMSPROPS.get(rule.kind)):
                own["mean_square"].fill_(form.first_square)
            for kind in own.keys() & state.get(name, {}).keys():
                own[kind].set_value(state[name][kind])

    def step(self, gradient: Tensor, learning_rate: float) -> None:
        self._optimizer.set_lr(learning_rate * self._factor)
        _stock_step(self._optimizer, list(self._parameters.values()), gradient)


def _stock(rule: Rule, parameters: list[Tensor]) -> Any:
    kinds: dict[Any, tuple[Any, dict[str, float]]] = {
        "adam": (paddle.optimizer.Adam, {"epsilon": rule.epsilon}),
        "adamw": (paddle.optimizer.AdamW, {"epsilon": rule.epsilon}),
    }
    for name, form in _RMSPROPS.items():
        own = {"epsilon": rule.epsilon**form.epsilon_power, "rho": form.decay, "centered": form.is_centered}
        kinds[name] = paddle.optimizer.RMSProp, own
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
    """Steps parameters of one rule with Paddle's kernels, on one buffer.

    Paddle's optimisers take 0.1 ms for each parameter, mostly in Python.
    """

    def __init__(self, parameters: Mapping[str, Tensor], rule: Rule, state: State) -> None:
        self._parameters, self._rule = parameters, rule
        self._weights = FlatParameters(list(parameters.values()))
        self.sizes = self._weights.sizes
        self._factor = rule.factor * self._weights.parameters[0].optimize_attr["learning_rate"]
        self._rate: tuple[float, Tensor] = math.nan, None
        self._form = form = _RMSPROPS.get(rule.kind)
        is_adam, first = form is None, state.get(next(iter(parameters)), {})

        def joined(kind: str) -> Tensor:
            pairs = zip(parameters, self.sizes, strict=True)
            start = form.first_square if form and kind == "mean_square" else 0.0
            parts = [state.get(name, {}).get(kind, np.broadcast_to(start, size)) for name, size in pairs]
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
        if form := self._form:
            square, momentum, mean = self._moments.values()
            tensors = weights, square, gradient, momentum, rate, mean, None
            paddle._C_ops.rmsprop_(
                *tensors, epsilon**form.epsilon_power, form.decay, 0.0, form.is_centered, False
            )
        else:
            _adam_step(
                weights, gradient, rate, [*self._moments.values(), *self._powers.values()], _BETAS, epsilon
            )

    def get_state(self) -> State:
        flat = {kind: tensor.numpy() for kind, tensor in (self._moments | self._powers).items()}
        return unflattened(flat, self._parameters)

    def accumulators(self) -> list[Tensor]:
        return [*self._moments.values(), *self._powers.values()]


class _Soap(_ByParameter):
    """Steps each parameter by Adam in its `Eigenbases`. Weight decay is decoupled, as in AdamW."""

    def __init__(self, parameters: Mapping[str, Tensor], rule: Rule, state: State) -> None:
        self._parameters, self._rule = parameters, rule
        self.sizes = [math.prod(one.shape) for one in parameters.values()]
        self._bases = {name: Eigenbases(one.shape, state.get(name, {})) for name, one in parameters.items()}
        self._state = {}
        for name, bases in self._bases.items():
            new = np.zeros(bases.shape), np.zeros(bases.shape), [_BETAS[0]], [_BETAS[1]]
            stored = map(state.get(name, {}).get, _ADAM_STATE, new)
            adam = {
                kind: paddle.to_tensor(one, "float32") for kind, one in zip(_ADAM_STATE, stored, strict=True)
            }
            self._state[name] = adam | bases.tensors()

    @paddle.no_grad()
    def step(self, gradient: Tensor, learning_rate: float) -> None:
        parts = split(gradient, self.sizes, 0)
        for (name, parameter), part in zip(self._parameters.items(), parts, strict=True):
            bases, adam = self._bases[name], [self._state[name][kind] for kind in _ADAM_STATE]
            rate = learning_rate * self._rule.factor * parameter.optimize_attr["learning_rate"]
            matrix, move = part.reshape(bases.shape), paddle.zeros(bases.shape)
            if parameter.regularizer is not None:
                matrix = matrix + parameter.regularizer(parameter, part, _block()).reshape(bases.shape)
            bases.follow(matrix, *adam[:2])
            _adam_step(move, bases.rotated(matrix), paddle.full([1], rate), adam, _BETAS, self._rule.epsilon)
            if self._rule.weight_decay:
                parameter.scale_(1 - rate * self._rule.weight_decay)
            parameter.add_(bases.rotated(move, back=True).reshape(parameter.shape))


class AdoptedOptimizer:
    """Steps an existing Paddle optimiser on a flat gradient. The state stays in that optimiser.

    Plain Adam takes one call of the kernel, on flat views of the parameters and of the optimiser's state.
    """

    def __init__(self, optimizer: Any) -> None:
        groups = [one["params"] if isinstance(one, dict) else [one] for one in optimizer._param_groups]
        self.parameters = [one for group in groups for one in group if not one.stop_gradient]
        self._optimizer = optimizer
        self._flat: list[FlatParameters] = []
        if _is_plain_adam(optimizer):
            _create_accumulators(optimizer, self.parameters)
            state = [
                [optimizer._get_accumulator(kind, one) for one in self.parameters] for kind in _ADAM_STATE
            ]
            self._flat = [FlatParameters(tensors) for tensors in (self.parameters, *state)]

    @paddle.no_grad()
    def step(self, gradient: Tensor) -> None:
        """Follow `gradient`, at the optimiser's own learning rate."""
        optimizer = self._optimizer
        if not self._flat:
            _stock_step(optimizer, self.parameters, gradient)
            return
        weights, first, second, *powers = (one.tensor() for one in self._flat)
        rate = to_tensor(np.array([optimizer.get_lr()], np.float32))
        betas = optimizer._beta1, optimizer._beta2
        # Each parameter has its own powers of β. They are equal, so the kernel reads those of the first.
        state = [first, second, *(one.parameters[0] for one in self._flat[3:])]
        _adam_step(weights, gradient, rate, state, betas, optimizer._epsilon, keep_powers=True)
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


def _adam_step(
    weights: Tensor,
    gradient: Tensor,
    rate: Tensor,
    state: Sequence[Tensor],
    betas: Sequence[float],
    epsilon: float,
    keep_powers: bool = False,
) -> None:
    """Take one step of Adam in place. `state` is in the order of `_ADAM_STATE`."""
    # The kernel for lists of parameters takes less than half the time of that for a single one.
    first, second, first_power, second_power = state
    lists = [weights], [gradient], [rate], [first], [second], None, [first_power], [second_power], None
    paddle._C_ops.merged_adam_(*lists, *betas, epsilon, False, keep_powers, False)


def _stock_step(optimizer: Any, parameters: Sequence[Tensor], gradient: Tensor) -> None:
    parts = split(gradient, [math.prod(one.shape) for one in parameters], 0)
    for parameter, part in zip(parameters, parts, strict=True):
        parameter.grad = part.reshape(parameter.shape)
    optimizer.step()


def _create_accumulators(optimizer: Any, parameters: list[Tensor]) -> None:
    """Create now the state that Paddle would create at the first step."""
    optimizer._create_accumulators(_block(), parameters)


def _block() -> Any:
    """Return the block of a static graph that some of Paddle's calls ask for, even in eager mode."""
    return paddle.base.framework.default_main_program().global_block()


def ids_of_parameters(values: Iterable[Any]) -> set[int]:
    """Return the ids of the parameters that the Paddle optimisers among `values` move."""
    lists = [one._param_groups for one in values if isinstance(one, paddle.optimizer.Optimizer)]
    return set(map(id, nests.leaves(lists)))


def unflattened(flat: Mapping[str, np.ndarray], parameters: Mapping[str, Tensor]) -> State:
    """Cut the accumulators of parameters that lay end to end into those of each parameter."""
    shapes: Sequence[Sequence[int]] = [one.shape for one in parameters.values()]
    ends = itertools.accumulate(map(math.prod, shapes))
    return {
        name: {
            kind: array if kind.endswith("pow_acc") else array[end - math.prod(shape) : end].reshape(shape)
            for kind, array in flat.items()
        }
        for name, shape, end in zip(parameters, shapes, ends, strict=True)
    }


class FlatParameters:
    """Makes parameters views of one flat tensor."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        self.sizes = [math.prod(parameter.shape) for parameter in parameters]
        self._flat = paddle.zeros([sum(self.sizes)])
        _homes.update(dict.fromkeys(map(id, parameters), self))

    def tensor(self) -> Tensor:
        """Return the flat tensor.

        Ask for it at each use, since moving the model, or a second optimiser, takes its memory away.
        """
        if all(map(self._flat._is_shared_buffer_with, self.parameters)):
            return self._flat
        ends = itertools.accumulate(self.sizes)
        for parameter, end, size in zip(self.parameters, ends, self.sizes, strict=True):
            if not parameter._is_shared_buffer_with(self._flat):
                part = self._flat._slice(end - size, end)
                part.get_tensor()._set_dims(list(parameter.shape))
                paddle.assign(parameter.detach().contiguous(), part)
                parameter.get_tensor()._share_data_with(part.get_tensor())
        return self._flat


class MovingAverage:
    """Moves targets toward their sources, with one operation for all sources in one flat tensor.

    `pairs` has each target with its source.
    """

    def __init__(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        twins = {id(source): target for target, source in pairs}
        homes = dict.fromkeys(_homes[key] for key in twins if key in _homes and not modes.current().stock)
        self._flat = [
            (FlatParameters([twins.pop(id(one), paddle.zeros_like(one)) for one in home.parameters]), home)
            for home in homes
        ]
        self._single = [pair for pair in pairs if id(pair[1]) in twins]

    @paddle.no_grad()
    def update(self, tau: float) -> None:
        """Move each target by the share `tau` of the way to its source."""
        pairs: list[Any] = [(target.tensor(), source.tensor()) for target, source in self._flat]
        for target, source in pairs + self._single:  # Paddle's wrappers take longer than these kernels.
            paddle._C_ops.scale_(target, 1 - tau, 0.0, True)
            paddle._C_ops.add_(target, paddle._C_ops.scale(source, tau, 0.0, True))


def memory_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return a few tensors that hold the memory of all of these."""
    homes = dict.fromkeys(_homes[id(one)] for one in tensors if id(one) in _homes)
    return [home.tensor() for home in homes] + [one for one in tensors if id(one) not in _homes]


class TargetNetwork(nn.Layer):
    """A copy of a model, with its methods, that stays in eval mode and gets no gradient."""

    _average: MovingAverage | None

    def __init__(self, source: nn.Layer) -> None:
        super().__init__()
        self.__dict__.update(_source=source, _pairs=[])  # Not as parts of this layer.
        self.rebuild()

    def forward(self, *inputs: Any) -> Any:
        return self.model(*inputs)

    def soft_update(self, tau: float) -> None:
        """Take a Polyak average, θ' ← τθ + (1 - τ)θ'. Running statistics and frozen weights are copied."""
        if self._average is None:
            self._average = MovingAverage([pair for pair in self._pairs if not pair[1].stop_gradient])
        self._average.update(tau)
        for own, source in self._copied:
            paddle.assign(source.detach(), own)

    def rebuild(self) -> None:
        """Copy the source anew after its layers have changed. Unchanged layers keep their averages."""
        earlier, model = {id(source): own for own, source in self._pairs}, copy.deepcopy(self._source)
        modes.set_training(modes.layers_in([model]), False)
        pairs = list(zip(modes.tensors_in([model]), modes.tensors_in([self._source]), strict=True))
        for own, source in pairs:
            own.stop_gradient = True
            if id(source) in earlier:
                own.set_value(earlier[id(source)].clone())
        self.model = model
        self.__dict__.update(
            _pairs=pairs, _copied=[pair for pair in pairs if pair[1].stop_gradient], _average=None
        )

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self.model.state_dict(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name == "model" or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self.model, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_average": None}
