"""`module:name`, the form in which a config names a function or a class."""

from __future__ import annotations

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from parl_agents.errors import InputError, unknown

NOT_IMPORTABLE = "<not importable>"
"""Stands in a config for a lambda, or for anything else that has no `module:name`."""


def import_module(name: str) -> ModuleType:
    """Import a module that the user named."""
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{name!r} is not the name of a module.")
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f"Cannot import the module {name!r}: {error}.") from error


def resolve(reference: str) -> Any:
    """Return the object that `reference` names."""
    module_name, _, name = reference.partition(":")
    if not name:
        raise InputError(f"{reference!r} should have the form module:name.")
    module = import_module(module_name)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise unknown(f"name in {module_name}:", name, dir(module)) from None


def resolved(target: Any) -> Any:
    """Return `target`, or the object that it names if it is a `module:name`."""
    return resolve(target) if isinstance(target, str) else target


def reference_to(target: object) -> str | None:
    """Return the `module:name` by which another process can import `target`.

    A lambda, a closure and a part of a script have none.
    """
    module, name = getattr(target, "__module__", None), getattr(target, "__qualname__", "<none>")
    if module == "__main__" or module not in sys.modules or "<" in name:
        return None
    reference = f"{module}:{name}"
    try:
        return reference if resolve(reference) == target else None
    except InputError:
        return None


def name_of(target: Any) -> str | None:
    """Return what stands for `target` in a config."""
    return target if target is None or isinstance(target, str) else reference_to(target) or NOT_IMPORTABLE
