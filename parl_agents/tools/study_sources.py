"""Digests of the user's code that a `module:name` stands for, by which a study notices an edit.

A digest covers the definition and the statements that it uses, in its module and in the user's other modules.
It ignores comments, docstrings, layout and installed packages. The source is read, and never imported.
"""

from __future__ import annotations

import ast
import importlib.util
from collections.abc import Iterable, Iterator
from pathlib import Path

from parl_agents import _scripts
from parl_agents._references import REFERENCE
from parl_agents.cluster.shipping import installed_folders

_WHOLE_MODULE = "*"
_Name = tuple[str, str]
"""A module, and a name in it."""


def digests(references: Iterable[str]) -> dict[str, str]:
    """Return a digest for each of the `references` that leads to source of the user's own."""
    installed = installed_folders()
    texts = {reference: _texts(reference, installed) for reference in references}
    return {reference: _scripts.digest("\n".join(own)) for reference, own in texts.items() if own}


def _texts(reference: str, installed: list[Path]) -> list[str]:
    """Return the statements that `reference` depends on, each in a standard form."""
    texts, names = list[str](), [_split(reference)]
    for module, name in names:  # The list grows.
        if path := _source_file(module, installed):
            package = module if path.stem == "__init__" else module.rpartition(".")[0]
            try:
                for node in _needed(path, name):
                    names += [one for one in _named_by(node, package) if one not in names]
                    texts.append(ast.unparse(_WithoutDocstrings().visit(node)))
            except (OSError, SyntaxError, ValueError, ImportError):
                texts.append(f"{module} cannot be read")
    return texts


def _split(reference: str) -> _Name:
    module, _, name = reference.partition(":")
    return module, name


def _source_file(module: str, installed: list[Path]) -> Path | None:
    """Return the file of a module, unless it is installed or there is none."""
    top, *inner = module.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    paths = [Path(spec.origin)] if spec and spec.origin and not inner else []
    for folder in (spec and inner and spec.submodule_search_locations) or ():
        paths += [Path(folder, *inner, "__init__.py"), Path(folder, *inner).with_suffix(".py")]
    path = next((one.resolve() for one in paths if one.suffix == ".py" and one.is_file()), None)
    return path if path and not any(map(path.is_relative_to, installed)) else None


def _needed(path: Path, name: str) -> Iterator[ast.stmt]:
    """Yield the statements of a file that `name` depends on. It may also be an id that the file registers."""
    body = [node for node in ast.parse(path.read_bytes()).body if not _scripts.is_guard(node)]
    statements = list(map(_scripts.Statement, body))
    outermost, roots = name.partition(".")[0], statements
    if any(outermost in one.binds for one in statements):
        roots = []
    elif name != _WHOLE_MODULE:
        registering = [one for one in statements if repr(name) in one.text]
        roots = registering if registering or outermost.isidentifier() else statements
    used = {outermost, *(name for one in roots for name in one.uses)}
    needed = _scripts.needed_by(statements, used)
    used |= {name for one in needed if not isinstance(one.node, _scripts.IMPORTS) for name in one.uses}
    for one in statements:
        if isinstance(node := one.node, _scripts.IMPORTS):  # An import counts name by name.
            for alias in list(node.names):
                if alias.name == _WHOLE_MODULE or (alias.asname or alias.name.partition(".")[0]) in used:
                    node.names = [alias]
                    yield node
        elif (one in needed or one in roots) and not _is_docstring(node):
            yield node


def _named_by(statement: ast.stmt, package: str) -> Iterator[_Name]:
    """Yield what a statement imports, and what it names as text, as in an environment's `entry_point`."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            yield from ((alias.name, _WHOLE_MODULE) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield from [(module, alias.name), (f"{module}.{alias.name}", _WHOLE_MODULE)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from [_split(node.value)] if REFERENCE.fullmatch(node.value) else []


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if _is_docstring(node) else node
