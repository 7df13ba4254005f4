"""An algorithm's state beside its model's weights: its own attributes, and its optimisers' accumulators."""

from __future__ import annotations

import collections
import math
import numbers
import random
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from parl_agents import schedules
from parl_agents.backend.optimizer import Rule, State, unflattened
from parl_agents.backend.tensors import Parameter
from parl_agents.core.model import get_weights, set_weights
from parl_agents.errors import InputError
from parl_agents.settings.algorithms import OPTIMIZERS

_OPTIMIZER, _TENSOR = "optimizer:", "tensor:"
_ELSEWHERE = ("model", "progress", "steps")
_CANNOT_SAVE = (
    list,
    dict,
    set,
    collections.deque,
    np.random.Generator,
    np.random.RandomState,
    random.Random,
    paddle.optimizer.Optimizer,
)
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
    for optimizer, groups in algorithm.parameter_groups().items():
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


def gather(algorithm: Any, warn: bool) -> dict[str, np.ndarray]:
    state = {
        f"{_OPTIMIZER}{optimizer}:{name}:{kind}": array
        for optimizer, by_parameter in algorithm.engine.get_state().items()
        for name, accumulators in by_parameter.items()
        for kind, array in accumulators.items()
    }
    for name, value in vars(algorithm).items():
        if name in _ELSEWHERE:
            continue
        if isinstance(value, nn.Layer):
            state |= {f"{name}/{key}": array for key, array in get_weights(value).items()}
        elif isinstance(value, Tensor):
            state[name if isinstance(value, Parameter) else _TENSOR + name] = value.detach().clone().numpy()
        elif isinstance(value, (numbers.Real, np.ndarray, np.bool_)):
            state[name] = np.array(value, order="C")
        elif warn and isinstance(value, _CANNOT_SAVE):
            warnings.warn(
                f"{type(algorithm).__name__}.{name} is not saved, so a resumed run begins it anew. "
                "Make it a number, an array, a tensor or a layer, or extend get_state and set_state.",
                stacklevel=1,
            )
    return state


def restore(algorithm: Any, state: Mapping[str, np.ndarray]) -> None:
    for name, value in list(vars(algorithm).items()):
        if isinstance(value, nn.Layer) and (own := _under(state, f"{name}/")) and name != "model":
            set_weights(value, own)
    for key, array in state.items():
        if (name := key.removeprefix(_TENSOR)).isidentifier() and name not in _ELSEWHERE:
            if isinstance(present := vars(algorithm).get(name), Parameter):
                present.set_value(array)
            elif name != key:
                vars(algorithm)[name] = paddle.to_tensor(array)
            else:
                vars(algorithm)[name] = array.item() if not array.ndim else array.copy()

    states: dict[str, Any] = _from_flat(algorithm, state)
    for key, array in _under(state, _OPTIMIZER).items():
        optimizer, rest = key.split(":", 1)
        name, kind = rest.rsplit(":", 1)
        states.setdefault(optimizer, {}).setdefault(name, {})[kind] = array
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
            for kind, array in _under(state, group).items():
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


def _kinds(states: Mapping[str, State]) -> set[str]:
    return {kind for state in states.values() for accumulators in state.values() for kind in accumulators}


def _under(state: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {key[len(prefix) :]: array for key, array in state.items() if key.startswith(prefix)}
