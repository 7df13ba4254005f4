"""Settings as text: config files, and `KEY=VALUE` on the command line."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from parl_agents.errors import InputError
from parl_agents.settings.base import AMBIGUOUS_WHOLE

_MOST_BYTES, _MOST_VALUES, _DEEPEST = 100_000, 10_000, 16


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a YAML or JSON file, in UTF-8 or UTF-16. An empty file has none."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        if len(data) > _MOST_BYTES:
            raise InputError(f"a config may have at most {_MOST_BYTES:,} bytes.")
        text = data.decode(json.detect_encoding(data))
        is_json = Path(path).suffix.lower() == ".json" and text.strip()
        settings = json.loads(text, object_pairs_hook=_without_repeats) if is_json else _parse_yaml(text)
        _check_size(settings)
        if settings is not None and not isinstance(settings, dict):
            raise InputError("expected lines of `setting: value`.")
        return normalized(settings or {})
    except RecursionError:
        raise InputError(f"{path}: a config may nest {_DEEPEST} levels deep at most.") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def dumps(settings: Mapping[str, Any]) -> str:
    """`settings` as YAML, in their order."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(dict(settings), text)
    return text.getvalue()


def with_assignments(settings: Mapping[str, Any], assignments: Iterable[str]) -> dict[str, Any]:
    """`settings` after each `KEY=VALUE`. A value is YAML, and `env_kwargs.size=5` sets one entry."""
    result = dict(settings)
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, not {assignment!r}.")
        try:
            value = _parse_yaml(text, is_setting=True) if "." not in path else _parse_yaml(f"- {text}")[0]
            _check_size(value)
        except (InputError, RecursionError) as error:
            raise InputError(f"Cannot read the value of {path}: {error}") from None
        key, dot, entry = path.strip().partition(".")
        key = _normal_key(key)
        earlier = result.get(key)
        result[key] = {**(earlier if isinstance(earlier, dict) else {}), entry: value} if dot else value
    return result


def normalized(settings: Mapping[Any, Any]) -> dict[str, Any]:
    """`settings` with keys in lower case and with underscores."""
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


def _parse_yaml(text: str, is_setting: bool = False) -> Any:
    """A whole config, or the value of one setting."""
    try:
        document, root = YAML(typ="safe", pure=True).load(text), YAML(typ="safe", pure=True).compose(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(f"line {mark.line + 1}: {vars(error)['problem']}." if mark else str(error)) from None

    def as_written(node: Any, value: Any) -> Any:
        """Whether `500.000` will do depends on the setting, which therefore gets the text."""
        return node.value if isinstance(node.value, str) and AMBIGUOUS_WHOLE.fullmatch(node.value) else value

    if not isinstance(document, dict):
        return document if root is None or not is_setting else as_written(root, document)
    if is_setting:
        return document
    nodes = {key.value: node for key, node in root.value if isinstance(key.value, str)}
    return {key: as_written(nodes[key], value) if key in nodes else value for key, value in document.items()}


def _check_size(document: Any) -> None:
    """Counts each use of an alias, so a small file cannot unfold into a huge one."""
    level, count = [document], 0
    for _ in range(_DEEPEST + 1):
        containers = [value for value in level if isinstance(value, (dict, list))]
        if (count := count + sum(map(len, containers))) > _MOST_VALUES:
            raise InputError(f"a config may hold {_MOST_VALUES:,} values at most.")
        level = [
            item for value in containers for item in (value.values() if isinstance(value, dict) else value)
        ]
    if level:
        raise InputError(f"a config may nest {_DEEPEST} levels deep at most.")
