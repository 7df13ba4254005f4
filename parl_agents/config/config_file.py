"""Settings as text: config files, and `KEY=VALUE` on the command line."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from parl_agents.config import yaml_text
from parl_agents.errors import InputError
from parl_agents.settings.base import AMBIGUOUS_WHOLE, PRIVATE

_MOST_BYTES, _MOST_VALUES, _DEEPEST = 100_000, 10_000, 16
_WRITTEN_BESIDE = {"config.yaml": "checkpoints", "best.yaml": "study.db"}
"""The configs that this package writes, and what it leaves next to them."""


def read(
    path: str | os.PathLike[str],
    stored: bool = False,
    nested: Mapping[str, int] | None = None,
    has_names: bool = False,
) -> dict[str, Any]:
    """Read the settings in a YAML or JSON file, in UTF-8 or UTF-16. An empty file has none.

    One that a run or a search `stored` may be of any size. The keys in `nested` hold settings in their turn,
    below so many levels of names. If the file `has_names` in place of settings, they keep their spelling.
    """
    file = Path(path)
    stored |= file.name in _WRITTEN_BESIDE and file.with_name(_WRITTEN_BESIDE[file.name]).exists()
    try:
        with file.open("rb") as stream:
            data = stream.read(-1 if stored else _MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        if len(data) > _MOST_BYTES and not stored:
            raise InputError(f"a config may have at most {_MOST_BYTES:,} bytes.")
        text = data.decode(json.detect_encoding(data))
        if file.suffix.lower() == ".json" and text.strip():
            settings, root = json.loads(text, object_pairs_hook=_without_repeats), None
        else:
            # Only aliases can make more values, or more levels, than there are characters.
            limits = (_MOST_VALUES + len(text), len(text)) if stored else (_MOST_VALUES, _DEEPEST)
            settings, root = yaml_text.parse(text, *limits)
        if settings is not None and not isinstance(settings, dict):
            raise InputError("expected lines of `setting: value`.")
        if has_names:
            return {str(name): value for name, value in (settings or {}).items()}
        return _settings(settings or {}, root, path if stored else None, nested or {})
    except RecursionError:
        raise InputError(f"{path}: a config may nest {_DEEPEST} levels deep at most.") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def dumps(settings: Mapping[str, Any]) -> str:
    """Format `settings` as YAML, in their order."""
    return yaml_text.dumps(dict(settings))


def with_assignments(settings: Mapping[str, Any], assignments: Iterable[str]) -> dict[str, Any]:
    """Return `settings` after each `KEY=VALUE`. A value is YAML, and `env_kwargs.size=5` sets one entry."""
    result = dict(settings)
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}.")
        key, dot, entry = path.strip().partition(".")
        key = _normal_key(key)
        try:
            value, node = yaml_text.parse(text, _MOST_VALUES, _DEEPEST)
            if node and key in PRIVATE and (ambiguity := next(yaml_text.ambiguities(node), None)):
                raise InputError(ambiguity)
        except (InputError, RecursionError) as error:
            raise InputError(f"Cannot read the value of {path}: {error}") from None
        earlier = result[key] if isinstance(result.get(key), dict) else {}
        result[key] = {**earlier, entry: value} if dot else _as_written(node, value)
    return result


def normalized(settings: Mapping[Any, Any]) -> dict[str, Any]:
    """Return `settings` with keys in lower case and with underscores."""
    return _without_repeats([(_normal_key(key), value) for key, value in settings.items()])


def _normal_key(key: Any) -> str:
    return str(key).strip().lower().replace("-", "_")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in pairs:
        if key in settings:
            raise InputError(f"the key {key!r} appears twice.")
        settings[key] = value
    return settings


def _settings(
    document: dict[Any, Any], root: Any, stored: str | os.PathLike[str] | None, nested: Mapping[str, int]
) -> dict[str, Any]:
    """Read settings by how they were written, which the YAML node `root` tells. `stored` is a run's file."""
    nodes = {_normal_key(key.value): node for key, node in root.value} if root else {}
    for key, node in nodes.items():
        # These values go to the user's code, so no type says what a word means.
        if key in PRIVATE and (ambiguity := next(yaml_text.ambiguities(node), None)):
            # Every release that has log_seconds quotes such a word, so there it comes from an edit.
            if not stored or "log_seconds" in nodes:
                raise InputError(f"{key}: {ambiguity}")
            warnings.warn(f"{stored}: {key}: {ambiguity}", stacklevel=2)
    return {
        key: _below(value, nodes.get(key), nested[key])
        if key in nested
        else _as_written(nodes.get(key), value)
        for key, value in normalized(document).items()
    }


def _below(value: Any, node: Any, levels: int) -> Any:
    """Read the settings below `levels` of names. A name stays as it was written, even if it is `1e-3`."""
    if isinstance(value, list):
        items = node.value if node else [None] * len(value)
        return [_below(one, item, levels) for one, item in zip(value, items, strict=True)]
    if not isinstance(value, dict):
        return value
    if not levels:
        return _settings(value, node, None, {})
    written = {key.value: item for key, item in node.value} if node else dict.fromkeys(value)
    pairs = zip(written.items(), value.values(), strict=True)
    return {name: _below(one, item, levels - 1) for (name, item), one in pairs}


def _as_written(node: Any, value: Any) -> Any:
    """Keep a number such as `500.000` as text, since only its setting can tell whether it is ambiguous."""
    is_ambiguous = node and isinstance(node.value, str) and AMBIGUOUS_WHOLE.fullmatch(node.value)
    return node.value if is_ambiguous else value
