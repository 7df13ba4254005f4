"""`module:name`, the form in which a config names a function or a class."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
from types import ModuleType
from typing import Any

from parl_agents import _scripts
from parl_agents.errors import InputError, unknown

NOT_IMPORTABLE = "<not importable>"
"""Stands in a config for a lambda, or for anything else that has no `module:name`."""
REFERENCE = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\S*")
"""Matches a `module:name`, whose name may also be the id of an environment."""


def import_module(name: str) -> ModuleType:
    """Import a module that the user named."""
    is_file = name.endswith(".py") and os.path.isfile(name)
    if is_file or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(
            f"{name!r} is not the name of a module. Write a dotted name such as my_package.envs, without a "
            "path or .py."
        )
    if _scripts.MODULE.fullmatch(name):
        return _scripts.import_copy(name)
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f"Cannot import the module {name!r}: {error}.") from error


def resolve(reference: str) -> Any:
    """Return the object that `reference` names."""
    module_name, _, name = reference.partition(":")
    if not name:
        raise InputError(f"{reference!r} should have the form module:name, such as my_module:MyClass.")
    module = _scripts.import_copy(module_name, name) if script_in(reference) else import_module(module_name)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise unknown(f"name in {module_name}:", name, dir(module)) from None


def resolved(target: Any) -> Any:
    """Return `target`, or the object that it names if it is a `module:name`."""
    return resolve(target) if isinstance(target, str) else target


def reference_to(target: object) -> str | None:
    """Return the `module:name` by which another process can import `target`.

    A lambda and a closure have none. A definition in a script has one if importing the script is safe.
    """
    module, name = getattr(target, "__module__", None), getattr(target, "__qualname__", "<none>")
    if module not in sys.modules or "<" in name:
        return None
    if _scripts.is_script(home := sys.modules[module]):
        found: Any = home
        for part in name.split("."):
            found = getattr(found, part, None)
        if found != target:
            return None
        return (module := _scripts.module_of(home, name)) and f"{module}:{name}"
    reference = f"{module}:{name}"
    try:
        return reference if resolve(reference) == target else None
    except InputError:
        return None


def name_of(target: Any) -> str | None:
    """Return what stands for `target` in a config."""
    return target if target is None or isinstance(target, str) else reference_to(target) or NOT_IMPORTABLE


def script_in(value: Any) -> str | None:
    """Return the module that `value` names, if it is a reference to a definition in a script."""
    module, colon, _ = value.partition(":") if isinstance(value, str) else ("", "", "")
    return module if colon and _scripts.MODULE.fullmatch(module) else None


def comparable(value: Any) -> Any:
    """Return a setting in the form in which it is compared with one that the user passes again.

    That may come from an edited script, or from a notebook, so the name of a script's definition is ignored.
    """
    return NOT_IMPORTABLE if script_in(value) else value
