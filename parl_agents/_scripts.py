"""Names the classes and functions of the running script, and finds them again in a copy of its source.

A definition is named as if it stood in a module of its own, as in `train_py_3fa9c1d2:Model`. The digits are
a hash of the statements that it depends on. So an edit to those gives another name, and any other edit does
not. A run keeps the script's source under that module's name.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import importlib.util
import inspect
import json
import linecache
import re
import symtable
import sys
import types
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from parl_agents.errors import InputError

MODULE = re.compile(r"\w+_py_[0-9a-f]{8}")
sources: dict[str, str] = {}
"""The source of each such module that may run. It is the user's own, or that of a trusted run."""

_ORIGIN = "\n# This is a copy of "
_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")
IMPORTS = ast.Import, ast.ImportFrom
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, *IMPORTS
_CHANGES_A_CONTAINER = {"append", "extend", "insert", "setdefault", "update"}
_SET_UP = {"add_argument", "basicConfig", "filterwarnings", "print", "register", "register_envs", "use"}
"""Calls of these may stand outside the guard, since repeating them does no harm."""
_READS_FLAGS = {"argv", "parse_args", "parse_known_args"}
_imported: dict[str, types.ModuleType] = {}
"""The module that each source has made."""


class Statement:
    """A statement at the top of a script, with the globals that it uses, binds, and changes in place."""

    def __init__(self, node: ast.stmt) -> None:
        self.node, self.text = node, ast.unparse(node)
        tables = [top := symtable.symtable(self.text, "<script>", "exec")]
        for table in tables:
            tables += table.get_children()
        symbols = [one for table in tables for one in table.get_symbols() if table is top or one.is_global()]
        self.uses = {one.get_name() for one in symbols}
        self.binds = {one.get_name() for one in top.get_symbols() if one.is_assigned() or one.is_imported()}
        self.changes = self.uses & {name for part in ast.walk(node) for name in _changed_by(part)}
        self.is_action = not isinstance(node, _DEFINITIONS)


def is_guard(node: ast.stmt) -> bool:
    """Tell whether a statement is `if __name__ == "__main__"`."""
    return isinstance(node, ast.If) and ast.unparse(node.test) in _GUARDS


def needed_by(statements: list[Statement], names: Iterable[str]) -> list[Statement]:
    """Return the statements that make these globals, and all that those use."""
    names = set(names)
    while True:
        needed = [one for one in statements if names & one.binds or (one.is_action and names & one.changes)]
        if names >= (used := {name for one in needed for name in one.uses}):
            return needed
        names |= used


class _Script:
    """The source of a module, and the names that its definitions have been given."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.names: dict[str, str | None] = {}
        self.has_trained_unguarded = False

    @functools.cached_property
    def statements(self) -> list[Statement]:
        return list(map(Statement, ast.parse(self.source).body))

    def guards(self, line: int) -> bool:
        """Tell whether `line` lies under a guard that ends the script."""
        last = ast.parse(self.source).body[-1]
        return is_guard(last) and line >= last.lineno

    def new_name(self, stem: str, qualname: str) -> str | None:
        """Return the name of the module for a definition, or warn why an import could not make it again."""
        needed = needed_by(self.statements[:-1], {outermost := qualname.partition(".")[0]})
        if reason := self._acts_on_import() or self._set_too_late(outermost, needed):
            warnings.warn(
                f"The run cannot store a copy of the script's {qualname}, because {reason}. Until that is "
                "changed, the run can be opened only from Python, where you must pass that object again.",
                stacklevel=2,
            )
            return None
        text = "\n".join([qualname, *(one.text for one in needed)])
        return f"{re.sub(r'[^A-Za-z0-9]|^(?=[0-9])', '_', stem)}_py_{digest(text)[:8]}"

    def _acts_on_import(self) -> str | None:
        actions = [one for one in self.statements[:-1] if one.is_action]
        for one in actions:
            calls = {_last_name(called) for called in map(_called_by, ast.walk(one.node)) if called}
            if isinstance(one.node, ast.With) or calls - _SET_UP - _CHANGES_A_CONTAINER:
                return f'line {one.node.lineno} is not under `if __name__ == "__main__"`'
        called = needed_by(self.statements[:-1], {name for one in actions for name in one.uses})
        for one in actions + called:
            if _READS_FLAGS & set(map(_last_name, ast.walk(one.node))):
                return f"line {one.node.lineno} reads the command line even when the script is imported"
        return None

    def _set_too_late(self, defined: str, needed: list[Statement]) -> str | None:
        guard = self.statements[-1]
        # What the guard imports again is the same as before.
        imported = {name for one in needed if isinstance(one.node, IMPORTS) for name in one.binds}
        late = (guard.binds - imported).union(*(one.changes for one in self.statements if one not in needed))
        used = {defined, *(name for one in needed for name in one.uses)}
        if found := sorted(late & used):
            return f"{found[0]} is set only when the script runs as a program"
        return None


def module_of(module: types.ModuleType, qualname: str) -> str | None:
    """Return the name under which another process can import this definition of a script, if it can."""
    script = running() if module.__name__ == "__main__" else vars(module)["__script__"]
    if script is None:
        return None
    if module.__package__ and module.__spec__:  # It was run with -m, and is a part of its package.
        return module.__spec__.name
    if qualname not in script.names:
        script.names[qualname] = script.new_name(Path(str(module.__file__)).stem, qualname)
    if name := script.names[qualname]:
        sources[name], _imported[script.source] = script.source, module
    return name


def is_script(module: types.ModuleType) -> bool:
    """Tell whether `module` is the running program, or was made from a run's copy of one."""
    return module.__name__ == "__main__" or "__script__" in vars(module)


def running() -> _Script | None:
    """Return the running script, provided that this call and all earlier ones came from under its guard."""
    main, frame = vars(sys.modules["__main__"]), inspect.currentframe()
    while frame and not (frame.f_globals is main and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    if frame is None:
        return None
    if "__script__" not in main:
        main["__script__"] = _read(frame.f_code)
    if script := main["__script__"]:
        script.has_trained_unguarded |= not script.guards(frame.f_lineno)
    return None if not script or script.has_trained_unguarded else script


def _read(code: types.CodeType) -> _Script | None:
    """Read the file of `code`, unless there is none, as in a notebook, or it was edited since it began."""
    path = Path(code.co_filename)
    try:
        source = importlib.util.decode_source(path.read_bytes())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            is_the_same = compile(source, code.co_filename, "exec", dont_inherit=True) == code
    except (OSError, SyntaxError, ValueError):
        return None
    return _Script(f"{source}{_ORIGIN}{json.dumps(str(path.resolve()))}\n") if is_the_same else None


def import_copy(name: str, qualname: str | None = None) -> types.ModuleType:
    """Return the module of a script's copy. It runs once, without what stands under its guard."""
    if name not in sources:
        raise InputError(
            f"{name} is defined in a script, which a run keeps as scripts/{name}.py. That copy is missing "
            "here. Use the config.yaml in the run's folder, or run the script itself."
        )
    if (source := sources[name]) not in _imported:
        _imported[source] = _execute(source)
    if qualname:
        vars(_imported[source])["__script__"].names.setdefault(qualname, name)
    return _imported[source]


def _execute(source: str) -> types.ModuleType:
    """Run the source where the original stood, so that it finds the modules and the files beside that."""
    module = types.ModuleType(f"script_{digest(source)[:16]}")
    origin = re.search(f'{_ORIGIN}(".*")', source[source.rfind(_ORIGIN) :])
    path = Path(json.loads(origin[1]) if origin else f"{module.__name__}.py").absolute()
    vars(module).update(__file__=str(path), __script__=_Script(source))
    shown = f"{path} (the run's copy)"
    linecache.cache[shown] = len(source), None, source.splitlines(keepends=True), shown
    sys.modules[module.__name__] = module
    sys.path.insert(0, folder := str(path.parent))
    try:
        exec(compile(source, shown, "exec", dont_inherit=True), vars(module))
    except ImportError as error:
        raise InputError(
            f"The run's copy of {path} cannot import what it needs: {error}. Put that module beside the "
            "script again, or in the current folder."
        ) from error
    finally:
        sys.path.remove(folder)
        sys.path += [folder] * (folder not in sys.path)
    cloudpickle.register_pickle_by_value(module)  # Workers get its classes as they get those of a script.
    return module


class WithSources:
    """Wraps a value for a worker. Unpickling gives the value, and lets the worker import `sources` too."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (sources, self._value)


def _adopt(given: Mapping[str, str], value: object) -> object:
    sources.update(given)
    return value


def digest(text: str) -> str:
    """Return the SHA-256 of `text`, in hexadecimal digits."""
    return hashlib.sha256(text.encode()).hexdigest()


def _changed_by(node: ast.AST) -> list[str]:
    """Return the variables that `node` declares global, or whose item, attribute or content it sets."""
    if isinstance(node, ast.Global):
        return node.names
    if (called := _called_by(node)) and _last_name(called) in _CHANGES_A_CONTAINER:
        node = called
    elif not (isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store)):
        return []
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return [node.id] if isinstance(node, ast.Name) else []


def _called_by(node: ast.AST) -> ast.expr | None:
    """Return the function of a statement that only calls it, and drops the result."""
    return node.value.func if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else None


def _last_name(node: ast.AST) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)
