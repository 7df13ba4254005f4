"""The figures in an episode's last `info` that a run logs."""

from __future__ import annotations

import math
import reprlib
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents.envs.warn_once import WarnOnce
from parl_agents.errors import InputError

SUCCESS = "is_success"


class Figures:
    """Reads `keys`, the setting `log_info`, and `is_success`. `a/b` names a key in a nested dict."""

    def __init__(self, keys: Sequence[str] = (), warn: WarnOnce | None = None) -> None:
        self._asked, self._warn = keys, warn or WarnOnce()
        self._keys, self._missed = list(dict.fromkeys([*keys, SUCCESS])), set[str]()

    def __call__(self, *infos: Mapping[Any, Any]) -> dict[str, float]:
        """From one last info; or from one for each agent, as the mean over those that have the key."""
        figures = {}
        for key in self._keys:
            if values := [value for info in infos if (value := self._number(info, key)) is not None]:
                figures[key] = statistics.fmean(values)
            elif key in self._asked and key not in self._missed:
                self._missed.add(key)
                there = {path[1:] for info in infos for path in nests.named_leaves(info, "")}
                self._warn(
                    f"log_info names {key!r}, for which an episode's last info has no finite value, so such "
                    f"episodes are left out of it. That info has: {', '.join(sorted(there)) or 'nothing'}."
                )
        return figures

    def check(self, info: Mapping[Any, Any]) -> None:
        """Refuse a value that is no number before any episode has ended."""
        for key in self._asked:
            self._number(info, key)

    def _number(self, info: Mapping[Any, Any], key: str) -> float | None:
        if (value := _find(info, key)) is None:
            return None
        try:
            number = np.asarray(value).item()
        except (TypeError, ValueError):
            number = None
        if not isinstance(number, (str, bytes)) and hasattr(number, "__float__"):
            return float(number) if math.isfinite(number) else None
        if key not in self._asked:
            self._warn(f"The environment's info[{key!r}] is not one number, so it gives no success rate.")
            return None
        inner = next(iter(value), None) if isinstance(value, Mapping) else None
        raise InputError(
            f"log_info names {key!r}, which is not one number in the environment's info: "
            f"{reprlib.repr(value)}.{'' if inner is None else f' Name a part of it, such as {key}/{inner}.'}"
        )


def _find(info: Any, key: str) -> Any:
    if key in info:
        return info[key]
    outer, _, rest = key.partition("/")
    return _find(info[outer], rest) if rest and isinstance(info.get(outer), Mapping) else None
