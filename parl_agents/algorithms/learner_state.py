"""An algorithm's optimisers: the parameters that each moves, and the state that a checkpoint has of them."""

from __future__ import annotations

import dis
import functools
import inspect
import math
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import schedules
from parl_agents.algorithms.attributes import under
from parl_agents.backend.optimizer import Rule, State, unflattened
from parl_agents.backend.python_state import names_in, texts_in
from parl_agents.backend.tensors import Parameter
from parl_agents.errors import InputError
from parl_agents.settings.algorithms import OPTIMIZERS

_OPTIMIZER, _FROZEN = "optimizer:", "stop_gradient:"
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
    algorithm_class: Any = type(algorithm)
    for key, groups in by_optimizer.items():
        optimizer = _optimizer_of(key, algorithm_class)
        members, rules = found.setdefault(optimizer, ({}, {}))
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


@functools.lru_cache
def _optimizer_of(group: str, kind: type) -> str:
    """A group that no step of the algorithm names joins `model`, whose loss then moves it."""
    steps = [
        method.__code__
        for name, method in methods_of(kind.__mro__)
        if name == "objectives"
        or (name != "minimize" and {"minimize", "gradients"} & names_in(method.__code__))
    ]
    named = set().union(*map(texts_in, steps))
    # Keywords that are passed as a dict may have any name, unless that dict is the one of `objectives`.
    others = [code for code in steps if "objectives" not in code.co_names]
    is_open = any(step.opname == "DICT_MERGE" for code in others for step in dis.get_instructions(code))
    if group in named or is_open or not steps:
        return group
    if "model" in named:
        return "model"
    raise InputError(
        f"No loss of {kind.__name__} moves the group {group!r} of parameter_groups. Add its parameters to "
        f"another group, or call minimize(batch, {group}=LOSS) in train_step."
    )


def methods_of(kinds: Iterable[type]) -> list[tuple[str, Any]]:
    """The Python functions that these classes define, by name."""
    found = [
        (name, inspect.unwrap(one))
        for kind in kinds
        for name, one in vars(kind).items()
        if inspect.isfunction(one)
    ]
    return [(name, one) for name, one in found if inspect.isfunction(one)]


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
    return accumulators | changed


def restore(algorithm: Any, state: Mapping[str, np.ndarray]) -> None:
    for name, parameter in algorithm.model.named_parameters():
        parameter.stop_gradient = bool(state.get(_FROZEN + name, parameter.stop_gradient))
    states: dict[str, Any] = _from_flat(algorithm, state)
    for key, array in under(state, _OPTIMIZER).items():
        optimizer, rest = key.split(":", 1)
        name, kind = rest.rsplit(":", 1)
        states.setdefault(optimizer, {}).setdefault(name, {})[kind] = array
    if _are_equal(states, current := algorithm.engine.get_state(make=False)):
        return  # The graphs that have been recorded stay.
    if states and _kinds(states) != _kinds(current):
        algorithm.engine.set_state({})
        if _kinds(states) != _kinds(algorithm.engine.get_state()):
            warnings.warn(
                "The stored state is that of another optimizer, so this one begins anew.", stacklevel=1
            )
            states = {}
    algorithm.engine.set_state(states)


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
