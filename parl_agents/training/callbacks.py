"""What a user's callback is told after each update, and its way to the environments."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from parl_agents.actors import Actors
from parl_agents.config import yaml_text
from parl_agents.data.rollout import Episode
from parl_agents.envs.copies import call_key
from parl_agents.settings.base import plain_argument

if TYPE_CHECKING:
    from parl_agents.agents.interface import LearningAgent


@dataclass(frozen=True)
class Update:
    steps: int
    metrics: dict[str, Any]
    """The counters and this update's metrics. Numbers that a callback adds are logged with them."""
    episodes: list[Episode]
    """Those that ended in this update's rollouts, each with `score`, `length` and the figures in `info`."""
    agent: LearningAgent
    call: Callable[..., list[Any]]
    """`call(name, *args, **kwargs)` calls a method of every training environment, and gives the results."""


Callback = Callable[[Update], Any]
"""Returning True stops the run."""


class EnvCalls:
    """Passes a callback's calls to the environments. A resumed run repeats the latest of each kind."""

    def __init__(self, actors: Actors) -> None:
        self._actors = actors
        self._latest: dict[tuple[str, ...], list[Any]] = {}
        self.results: list[Any] = []
        """Of the last call."""

    def __call__(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        self.results = self._actors.call(name, *args, **kwargs)
        self._latest.pop(key := call_key(name, args, kwargs), None)  # They are repeated in their order.
        try:
            self._latest[key] = plain_argument([name, list(args), kwargs])
        except ValueError:
            self._latest[key] = [name, None, None]
        return self.results

    def stored(self) -> str:
        return yaml_text.dumps({"calls": list(self._latest.values())}) if self._latest else ""

    def repeat(self, stored: str) -> None:
        for name, args, kwargs in (
            yaml_text.parse(stored, len(stored), len(stored))[0]["calls"] if stored else ()
        ):
            if args is not None:
                self(name, *args, **kwargs)
                continue
            warnings.warn(
                f"A callback called the environments' {name} with more than numbers, text, lists and "
                "dicts, so that call is not repeated for the new ones.",
                stacklevel=2,
            )
