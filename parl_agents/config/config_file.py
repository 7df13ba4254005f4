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


def read(path: str | os.PathLike[str], stored: bool = False) -> dict[str, Any]:
    """Read the settings in a YAML or JSON file, in UTF-8 or UTF-16. An empty file has none.

    One that a run or a search `stored` may be of any size.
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
            settings = json.loads(text, object_pairs_hook=_without_repeats)
        else:
            settings = _parse_config(text, path, stored)
        if settings is not None and not isinstance(settings, dict):
            raise InputError("expected lines of `setting: value`.")
        return normalized(settings or {})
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
            raise InputError(f"the key {key!r} stands twice.")
        settings[key] = value
    return settings


def _parse_config(text: str, path: str | os.PathLike[str], stored: bool) -> Any:
    # Only aliases can make more values, or more levels, than there are characters.
    limits = (_MOST_VALUES + len(text), len(text)) if stored else (_MOST_VALUES, _DEEPEST)
    document, root = yaml_text.parse(text, *limits)
    if root is None or not isinstance(document, dict):
        return document
    nodes = {key.value: node for key, node in root.value if isinstance(key.value, str)}
    for key, node in nodes.items():
        # These values go to the user's code, so no type says what a word means.
        if _normal_key(key) in PRIVATE and (ambiguity := next(yaml_text.ambiguities(node), None)):
            # Every release that has log_seconds quotes such a word, so there it comes from an edit.
            if not stored or "log_seconds" in nodes:
                raise InputError(f"{key}: {ambiguity}")
            warnings.warn(f"{path}: {key}: {ambiguity}", stacklevel=2)
    return {key: _as_written(nodes.get(key), value) for key, value in document.items()}


def _as_written(node: Any, value: Any) -> Any:
    """Keep a number such as `500.000` as text, since only its setting can tell whether it is ambiguous."""
    is_ambiguous = node and isinstance(node.value, str) and AMBIGUOUS_WHOLE.fullmatch(node.value)
    return node.value if is_ambiguous else value
