"""YAML with tuples, bounded in size, and strict about words that YAML 1.1 and Python read differently."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.representer import SafeRepresenter

from parl_agents.errors import InputError

_TUPLE, _STR = "!tuple", "tag:yaml.org,2002:str"
_MEANT = {
    r"(?i:yes|on)": "true",
    r"(?i:no|off)": "false",
    r"None": "null",
    r"\+?(?i:inf|infinity)": ".inf",
    r"-(?i:inf|infinity)": "-.inf",
    r"\([-+.\d\s,]+\)?": "a tuple as !tuple [1, 2]",
}
"""Text in YAML 1.2, and how to write what was probably meant."""


class _Constructor(SafeConstructor):
    def construct_tuple(self, node: Node) -> tuple[Any, ...]:
        return tuple(self.construct_sequence(node, deep=True))


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_tuple(self, items: tuple[Any, ...]) -> Node:
        return self.represent_sequence(_TUPLE, items, flow_style=True)

    def represent_text(self, text: str) -> Node:
        return self.represent_scalar(_STR, text, '"' if _meant(text) or not text.isprintable() else None)


_Constructor.add_constructor(_TUPLE, _Constructor.construct_tuple)
_Constructor.add_constructor("tag:yaml.org,2002:python/tuple", _Constructor.construct_tuple)
# Validation would turn bytes into text after the check of what a run names.
_Constructor.add_constructor("tag:yaml.org,2002:binary", _Constructor.construct_undefined)
_Representer.add_representer(tuple, _Representer.represent_tuple)
_Representer.add_representer(str, _Representer.represent_text)


def dumps(document: Any) -> str:
    """Format a document in block style, with mappings in their order."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.default_flow_style = _Representer, False
    yaml.width = 2**31  # The emitter can add a space where it folds a quoted string.
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(document, text)
    return text.getvalue()


def parse(text: str, most_values: int, most_levels: int) -> tuple[Any, Node | None]:
    """Return the document, and its syntax tree, which tells how each value was written."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        if (root := yaml.compose(text)) is None:
            return None, None
        _check_size(root, most_values, most_levels)
        return yaml.constructor.construct_document(root), root
    except YAMLError as error:
        if not (mark := getattr(error, "problem_mark", None)):
            raise InputError(str(error)) from None
        problem = str(vars(error)["problem"]).partition(" with value ")[0]  # A value may be secret.
        raise InputError(f"line {mark.line + 1}: {problem}.") from None
    except (TypeError, KeyError, ValueError) as error:  # A value that does not fit its tag.
        raise InputError(f"a value cannot be read: {error}.") from None


def ambiguities(node: Node) -> Iterator[str]:
    """Yield a sentence for each unquoted value under `node` that is text, but looks like something else."""
    if not isinstance(node, ScalarNode):
        for child in _children(node):
            yield from ambiguities(child)
    elif not node.style and (meant := _meant(node.value)):
        yield f"{node.value} is ambiguous, as YAML reads it as text. Write {meant}, or quote it."


def _meant(text: str) -> str | None:
    return next((meant for pattern, meant in _MEANT.items() if re.fullmatch(pattern, text)), None)


def _children(node: Node, keys: bool = False) -> list[Node]:
    if isinstance(node, MappingNode):
        return [part for pair in node.value for part in (pair if keys else pair[1:])]
    return [] if isinstance(node, ScalarNode) else node.value


def _check_size(root: Node, most_values: int, most_levels: int) -> None:
    """Check the size on the syntax tree, counting each use of an alias.

    Constructing nested `<<` merges would take exponential time.
    """
    level, count = [root], 0
    for _ in range(most_levels + 1):
        containers = [node for node in level if not isinstance(node, ScalarNode)]
        if (count := count + sum(len(node.value) for node in containers)) > most_values:
            raise InputError(f"a config may hold {most_values:,} values at most.")
        if not (level := [child for node in containers for child in _children(node, keys=True)]):
            return
    raise InputError(f"a config may nest {most_levels} levels deep at most.")
