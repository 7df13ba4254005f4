"""What a user says about a dataset: which columns of a table are what, and its spaces."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

import gymnasium
import numpy as np
from pydantic import BeforeValidator

from parl_agents import _spaces as spaces
from parl_agents.errors import unknown

SPELLINGS = {
    "observations": "obs?|observations?|obs_t",
    "next_observations": "(next|new)_?(obs?|observations?)|(obs?|observations?)_?(next|tp1)|obs2",
    "actions": "acts?|actions?",
    "rewards": "rews?|rewards?",
    "terminals": "(is_)?terminals?|terminateds?|terminations?",
    "timeouts": r"timeouts?|truncations?|(timelimit\.)?truncateds?",
    "dones": "dones?",
    "action_masks": "action_?masks?",
    "next_action_masks": "next_?action_?masks?",
}
"""These patterns match the usual names of each array of a dataset."""
EPISODE = "episodes?(_?ids?)?"
_ROLES = SPELLINGS | {"episode": EPISODE, "time": "time(stamp|step)?|order|step", "ends": "ends"}
_SPACES = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")
_WORDS = {"inf": math.inf} | {name: np.dtype(name) for name in ("float32", "float64", "int64", "uint8")}


def _roles(given: Any) -> Any:
    """Return the setting `columns` with each role under its own name, and each column's name as text."""
    if not isinstance(given, Mapping):
        raise ValueError("Input should map roles to columns, as {observations: [x, y], actions: u}")
    found: dict[str, Any] = {}
    for key, names in given.items():
        role = next((role for role, usual in _ROLES.items() if re.fullmatch(usual, str(key).lower())), None)
        if role is None:
            raise ValueError(str(unknown("role", str(key), _ROLES)))
        if role in found:
            raise ValueError(f"{key} stands for {role}, which is given already")
        found[role] = None if names is None else _names(names)
    if found.get("ends") not in (None, "terminated", "truncated"):
        raise ValueError("Its ends should be terminated or truncated")
    return found


def _names(given: Any) -> Any:
    if isinstance(given, (str, int)):
        return str(given)
    if not hasattr(given, "__len__") or not len(given):
        raise ValueError(f"{given!r} names no column")
    if isinstance(given, Mapping):
        return {str(key): _names(part) for key, part in given.items()}
    if isinstance(given, (set, frozenset)):
        raise ValueError("A set has no order, so give the columns as a list")
    return [str(name) for name in given]


def _described(space: Any) -> Any:
    """Return the JSON form of a space, which may be given as Python writes it, or as a number of actions."""
    try:
        if isinstance(space, Mapping):
            space = spaces.from_json(dict(space))
        elif not isinstance(space, gymnasium.Space):
            space = _literal(ast.parse(str(space).strip(), mode="eval").body)
            space = gymnasium.spaces.Discrete(space) if type(space) is int else space
        if spaces.has_fixed_size(space):
            return spaces.to_json(space)
    except (AssertionError, AttributeError, KeyError, SyntaxError, TypeError, ValueError):
        pass
    raise ValueError("Input should be a space of fixed size, such as Discrete(3) or Box(-1, 1, (2,))")


def _literal(node: Any) -> Any:
    """Evaluate numbers, their containers and Gymnasium's spaces, and nothing else."""
    if isinstance(node, ast.Call):
        kind = _SPACES[_SPACES.index(ast.unparse(node.func).rpartition(".")[2])]
        values, keywords = (
            map(_literal, node.args),
            {str(one.arg): _literal(one.value) for one in node.keywords},
        )
        if kind == "Box":  # Its bounds have to be arrays.
            values = (np.float32(one) if isinstance(one, list) else one for one in values)  # type: ignore
            keywords |= {k: np.float32(x) for k, x in keywords.items() if isinstance(x, list)}  # type: ignore
        return getattr(gymnasium.spaces, kind)(*values, **keywords)
    if isinstance(node, (ast.List, ast.Tuple)):
        return (list if isinstance(node, ast.List) else tuple)(map(_literal, node.elts))
    if isinstance(node, ast.Dict):
        return dict(zip(map(_literal, node.keys), map(_literal, node.values), strict=True))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_literal(node.operand)
    if isinstance(node, (ast.Name, ast.Attribute)):
        return _WORDS[ast.unparse(node).rpartition(".")[2]]
    return ast.literal_eval(node)


Roles = Annotated[dict[str, Any], BeforeValidator(_roles)]
Space = Annotated[dict[str, Any], BeforeValidator(_described)]
