"""An algorithm's state beside its model's weights: its own attributes, and its optimisers' accumulators."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import schedules
from parl_agents.backend.optimizer import Rule, State, unflattened
from parl_agents.backend.recording import is_constant
from parl_agents.backend.tensors import Parameter
from parl_agents.core.model import get_weights, set_weights
from parl_agents.errors import InputError
from parl_agents.settings.algorithms import OPTIMIZERS

_OPTIMIZER, _TENSOR, _FROZEN = "optimizer:", "tensor:", "stop_gradient:"
_PLAIN = (numbers.Real, np.ndarray, np.bool_)
_ELSEWHERE = ("model", "progress", "steps")
_ADAMW_DECAY = 0.01


def parameters(algorithm: Any) -> dict[str, Tensor]:
    """The model's under their own names, and the algorithm's under those of its attributes."""
    found = dict(algorithm.model.named_parameters())
    for name, value in vars(algorithm).items():
        if isinstance(value, nn.Layer) and name != "model":
            found |= dict(value.named_parameters(f"self.{name}"))
        elif isinstance(value, Parameter):
            found[f"self.{name}"] = value
    first = {id(one): name for name, one in reversed(found.items())}
    return {name: one for name, one in found.items() if first[id(one)] == name}


def grouped(algorithm: Any) -> dict[str, tuple[dict[str, Tensor], dict[str, Rule]]]:
    """By optimiser: its parameters by name, frozen ones too, and the rule for each."""
    s, names = algorithm.settings, {id(one): name for name, one in parameters(algorithm).items()}
    kind = s.optimizer if s.optimizer in OPTIMIZERS else schedules.function_of("The optimizer", s.optimizer)
    usual = {"adamw": _ADAMW_DECAY, "adam": 0.0, "rmsprop": 0.0}.get(kind)  # type: ignore[arg-type]
    decay = usual if s.weight_decay is None else s.weight_decay
    found: dict[str, tuple[dict[str, Tensor], dict[str, Rule]]] = {}
    if not isinstance(by_optimizer := algorithm.parameter_groups(), Mapping):
        raise InputError('parameter_groups must give lists by name, such as {"model": [...]}.')
    for optimizer, groups in by_optimizer.items():
        members, rules = found[optimizer] = {}, {}
        for given in groups:
            group: dict[str, Any] = given if isinstance(given, dict) else {"params": [given]}
            if odd := group.keys() - {"params", "learning_rate", "weight_decay"}:
                raise InputError(
                    f"A parameter group has params, learning_rate and weight_decay, not {odd.pop()}."
                )
            own = group.get("weight_decay", decay) if decay is not None else group.get("weight_decay") or None
            for parameter in group["params"]:
                if (name := names.get(id(parameter))) is None:
                    raise InputError(
                        f"A parameter of the optimiser {optimizer} would not be saved. "
                        "Make it part of the model, or an attribute of the algorithm."
                    )
                members[name] = parameter
                rules[name] = Rule(kind, s.optimizer_epsilon, own, group.get("learning_rate", 1.0))
    return found


def attributes(algorithm: Any) -> dict[str, np.ndarray]:
    """Those that are numbers, arrays, tensors or layers."""
    found: dict[str, np.ndarray] = {}
    for name, value in vars(algorithm).items():
        if name in _ELSEWHERE:
            continue
        if isinstance(value, nn.Layer):
            found |= {f"{name}/{key}": array for key, array in get_weights(value).items()}
        elif isinstance(value, Tensor):
            found[name if isinstance(value, Parameter) else _TENSOR + name] = value.detach().clone().numpy()
        elif isinstance(value, _PLAIN):
            found[name] = np.array(value, order="C")
    return found


def set_attributes(algorithm: Any, arrays: Mapping[str, np.ndarray]) -> None:
    for name, value in list(vars(algorithm).items()):
        if isinstance(value, nn.Layer) and (own := under(arrays, f"{name}/")) and name != "model":
            set_weights(value, own)
    for key, array in arrays.items():
        if (name := key.removeprefix(_TENSOR)).isidentifier():
            if isinstance(present := vars(algorithm).get(name), Parameter):
                present.set_value(array)
            elif name != key:
                vars(algorithm)[name] = paddle.to_tensor(array)
            else:
                vars(algorithm)[name] = array.item() if not array.ndim else array.copy()


def warn_of_the_unsaved(algorithm: Any) -> None:
    for name, value in vars(algorithm).items():
        if not (isinstance(value, (nn.Layer, Tensor, *_PLAIN)) or is_constant(value)):
            warnings.warn(
                f"{type(algorithm).__name__}.{name} is not saved, so a resumed run begins it anew. "
                "Make it a number, an array, a tensor or a layer, or extend get_state and set_state.",
                stacklevel=1,
            )


def gather(algorithm: Any, frozen_at_first: Collection[str]) -> dict[str, np.ndarray]:
    accumulators = {
        f"{_OPTIMIZER}{optimizer}:{name}:{kind}": array
        for optimizer, by_parameter in algorithm.engine.get_state().items()
        for name, own in by_parameter.items()
        for kind, array in own.items()
    }
    flags = {name: one.stop_gradient for name, one in algorithm.model.named_parameters()}
    changed = {
        _FROZEN + name: np.array(flag) for name, flag in flags.items() if flag != (name in frozen_at_first)
    }
    return accumulators | changed | attributes(algorithm)


def restore(algorithm: Any, state: Mapping[str, np.ndarray]) -> None:
    set_attributes(algorithm, state)
    for name, parameter in algorithm.model.named_parameters():
        parameter.stop_gradient = bool(state.get(_FROZEN + name, parameter.stop_gradient))
    states: dict[str, Any] = _from_flat(algorithm, state)
    for key, array in under(state, _OPTIMIZER).items():
        optimizer, rest = key.split(":", 1)
        name, kind = rest.rsplit(":", 1)
        states.setdefault(optimizer, {}).setdefault(name, {})[kind] = array
    if _are_equal(states, algorithm.engine.get_state(make=False)):
        return  # The graphs that have been recorded stay.
    algorithm.engine.set_state({})
    stored, needed = (_kinds(one) for one in (states, algorithm.engine.get_state()))
    if stored and stored != needed:
        warnings.warn("The stored state is that of another optimizer, so this one begins anew.", stacklevel=1)
    algorithm.engine.set_state(states if stored == needed else {})


def _from_flat(algorithm: Any, state: Mapping[str, np.ndarray]) -> dict[str, State]:
    """Checkpoint formats 1 and 2 have each accumulator flat, as `[OPTIMIZER/]GROUP/KIND`, and no names."""
    states: dict[str, State] = {}
    for optimizer, (members, _) in grouped(algorithm).items():
        flat: dict[str, list[np.ndarray]] = {}
        for group in (f"{optimizer}/0/", "0/", "1/"):
            for kind, array in under(state, group).items():
                flat.setdefault(kind, []).append(array)
        if not flat:
            continue
        joined = {
            kind: parts[0] if kind.endswith("pow_acc") else np.concatenate(parts)
            for kind, parts in flat.items()
        }
        size = max(array.size for kind, array in joined.items() if not kind.endswith("pow_acc"))
        learned = {name: one for name, one in members.items() if not one.stop_gradient}
        if fitting := [
            one for one in (learned, members) if sum(math.prod(p.shape) for p in one.values()) == size
        ]:
            states[optimizer] = unflattened(joined, fitting[0])
        else:
            warnings.warn(
                "Other layers are frozen than when the run was stored, so the optimizer begins anew.",
                stacklevel=1,
            )
    return states


def _are_equal(states: Mapping[str, State], others: Mapping[str, State]) -> bool:
    one, other = (nests.named_leaves(each, "") for each in (states, others))
    return one.keys() == other.keys() and all(np.array_equal(one[key], other[key]) for key in one)


def _kinds(states: Mapping[str, State]) -> set[str]:
    return {kind for state in states.values() for accumulators in state.values() for kind in accumulators}


def under(state: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {key[len(prefix) :]: array for key, array in state.items() if key.startswith(prefix)}
