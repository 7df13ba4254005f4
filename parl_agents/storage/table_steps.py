"""Turns a table into a dataset: finds each role's columns, and puts each episode's rows together."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents.data.columns import MASKS, Columns, Origin, meanings
from parl_agents.errors import InputError
from parl_agents.settings.datasets import EPISODE
from parl_agents.storage import tables
from parl_agents.storage.tables import Field, Table, folded

_KINDS = dict.fromkeys(("terminals", "timeouts", "dones", *MASKS), "flag") | {"episode": "id", "time": "time"}
_NESTED = ("observations", "next_observations", "actions", *MASKS)
_MOST_SHOWN = 40


def read(source: Any, name: str, roles: Mapping[str, Any]) -> Columns:
    """Read a file or a frame. `roles` is the setting `columns`."""
    named = {role: names for role, names in roles.items() if role != "ends"}
    with tables.opened(source, name, functools.partial(_fit, named)) as table:
        found = {role: _fields(table, role, names) for role, names in _completed(table, named).items()}
        try:
            columns = _steps(table, found)
        except tables.DecimalCommas:
            columns = _steps(table, found)
    return columns._replace(ends=roles.get("ends"))


def _fit(roles: Mapping[str, Any], header: list[str]) -> int:
    """Count the names in a row that are those of wanted columns."""
    wanted = {folded(part) for name in nests.leaves(dict(roles)) for part in (name, *name.split(","))}
    return sum(folded(cell) in wanted or bool(meanings([cell], "")) for cell in set(header))


def _completed(table: Table, given: Mapping[str, Any]) -> dict[str, Any]:
    """Add the roles that were not given, and that a column has by its usual name."""
    taken = set(map(folded, nests.leaves(dict(given))))
    roles = dict(given)
    for name in table.header:
        role = meanings([name], "").get(name, [None])[0]
        role = "episode" if re.fullmatch(EPISODE, folded(name)) else role
        if role is None or role in given or folded(name) in taken:
            continue
        if role == "next_observations" and "observations" in given:
            own = given["observations"]  # Beside other observations, a next state is something else.
            if not (isinstance(own, str) and meanings([own], "")):
                continue
        if role in roles:
            raise InputError(
                f"{table.name}: {roles[role]!r} and {name!r} may both be {role}. Name one in columns."
            )
        roles[role] = name
    if missing := [role for role in ("observations", "actions") if not roles.get(role)]:
        raise InputError(
            f"{table.name}: name the columns of the {missing[0]}, with --set columns.{missing[0]}=x,y or as "
            "in columns={'observations': ['x', 'y'], 'actions': 'u', 'rewards': 'r', 'episode': 'day'}. "
            + _has(table)
        )
    return {role: names for role, names in roles.items() if names is not None}


def _has(table: Table) -> str:
    shown = ", ".join(repr(name[:60]) for name in table.header[:_MOST_SHOWN])
    return f"It has: {shown or 'nothing'}{', ...' * (len(table.header) > _MOST_SHOWN)}."


class _Part:
    """The columns of one array. A single name gives one number in each row, and a list gives a vector."""

    def __init__(self, fields: list[Field], is_vector: bool) -> None:
        self.fields, self.is_vector = fields, is_vector or bool(fields[0].width)
        self.columns = [field.column for field in fields for _ in range(field.width or 1)]


def _fields(table: Table, role: str, names: Any) -> Any:
    """Return a `_Part` for each array of a role."""
    if isinstance(names, dict):
        if role not in _NESTED:
            raise InputError(f"In columns, {role} takes the name of a column, not a mapping.")
        return {key: _fields(table, role, part) for key, part in names.items()}
    if isinstance(names, str) and "," in names and folded(names) not in map(folded, table.header):
        names = names.split(",")
    fields = []
    for name in [names] if isinstance(names, str) else names:
        found = [i for i, one in enumerate(table.header) if one == name]
        found = found or [i for i, one in enumerate(table.header) if folded(one) == folded(name)]
        if len(found) != 1:
            count = "several columns" if found else "no column"
            raise InputError(f"{table.name} has {count} {name!r}, which is to hold {role}. {_has(table)}")
        fields.append(table.field(found[0], _KINDS.get(role, "number")))
    return _Part(fields, not isinstance(names, str))


def _steps(table: Table, found: Mapping[str, Any]) -> Columns:
    """Write each cell straight to its place, so that no array is ever copied."""
    if (size := table.count()) <= 0:
        raise InputError(f"{table.name}: it has no rows, and needs one for each step.")
    keys: list[list[Field]] = [found[role].fields if role in found else [] for role in ("episode", "time")]
    for field in keys[0]:
        table.check_spelling(field)
    places, last = _order(table, size, *keys)
    parts = {role: part for role, part in found.items() if role not in ("episode", "time")}
    arrays = {
        role: nests.map_leaves(
            lambda one, role=role: np.empty((size, len(one.columns)), bool if role in _KINDS else np.float32),
            part,
        )
        for role, part in parts.items()
    }
    for rows, cells in table.batches([field for part in nests.leaves(parts) for field in part.fields]):
        for part, array in zip(nests.leaves(parts), nests.leaves(arrays), strict=True):
            array[rows if places is None else places[rows]] = np.hstack([cells.pop(0) for _ in part.fields])
    names = {
        path[1:]: [table.header[column] for column in part.columns]
        for path, part in nests.named_leaves(parts, "").items()
    }

    def place(row: int) -> str:
        return table.place(row if places is None else int((places == row).argmax()))

    origin = Origin(names, place, is_sorted="time" in found)
    arrays = nests.map_leaves(lambda part, array: array if part.is_vector else array[:, 0], parts, arrays)
    return Columns(table.name, arrays, tuple(table.header), last=last, origin=origin)


def _order(table: Table, size: int, ids: list[Field], times: list[Field]) -> tuple[Any, Any]:
    """Return the place of each row among the steps, and which steps are the last of their id."""
    if not ids + times:
        return None, None
    keys = [np.empty(size, np.int64 if field.kind == "id" else float) for field in ids + times]
    for rows, cells in table.batches(ids + times):
        for key, x in zip(keys, cells, strict=True):
            key[rows] = x[:, 0]
    order = np.lexsort(keys[::-1]).astype(np.min_scalar_type(size))  # It is stable.
    differs, last = np.arange(size) == size - 1, None
    for number in range(len(keys)):
        key = keys.pop(0)[order]
        differs[:-1] |= key[1:] != key[:-1]
        last = differs.copy() if number < len(ids) else last
    if times and not differs.all():
        first, second = (table.place(int(row)) for row in order[differs.argmin() :][:2])
        raise InputError(
            f"{table.name}: {first} and {second} have the same {table.header[times[0].column]!r} in one "
            "episode. Remove one, or name as episode all columns that tell the episodes apart."
        )
    places = np.empty_like(order)
    places[order] = np.arange(size, dtype=order.dtype)
    return places, last
