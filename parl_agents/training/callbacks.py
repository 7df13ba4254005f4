"""The argument of a user's callback, and the calls that a callback makes to the environments."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from parl_agents.actors.base import Source
from parl_agents.config import seals, yaml_text
from parl_agents.config.trust import Trust, is_plain, texts
from parl_agents.data.rollout import Episode
from parl_agents.envs.calls import call_key
from parl_agents.errors import InputError
from parl_agents.settings.base import plain_argument
from parl_agents.storage.checkpoints import Checkpoint

if TYPE_CHECKING:
    from parl_agents.agents.base import LearningAgent


@dataclass(frozen=True)
class Update:
    """The state of the run, which a callback receives after each update.

    Example:
        ```python
        def callback(update):
            if update.episodes:
                update.metrics["best_score"] = max(episode.score for episode in update.episodes)
            return update.steps >= 10_000


        pa.train("ppo", "CartPole-v1", callback=callback)
        ```
    """

    steps: int
    """The number of environment steps so far."""
    metrics: dict[str, Any]
    """The run's counters and this update's metrics. Numbers that a callback adds here are logged too."""
    episodes: list[Episode]
    """The episodes that ended during this update's rollouts."""
    agent: LearningAgent
    """The agent that is being trained."""
    call: Callable[..., list[Any]]
    """`call(name, *args, **kwargs)` calls a method of every training environment, and returns the results.

    Calls are repeated after a resume, so set values (`set_level(3)`) rather than change them
    (`next_level()`).
    """


Callback = Callable[[Update], Any]
"""A function that is called after each update. It stops the run by returning True."""
_ARRAY = "$array"


class EnvCalls:
    """Passes a callback's calls to the environments, and keeps the latest of each kind for a resume."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._latest: dict[tuple[str, ...], list[Any]] = {}
        self.results: list[Any] = []
        """The environments' results of the last call."""

    def __call__(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        try:
            kept = _mapped(_copied, [name, list(args), kwargs])
            plain_argument(_mapped(np.shape, kept))
        except ValueError:
            raise InputError(
                f"A checkpoint cannot keep the arguments of the callback's call of {name}, which a resumed "
                "run has to repeat. Pass only numbers, arrays of them, text, None, lists, tuples and dicts."
            ) from None
        self.results = self._source.call(name, *args, **kwargs)
        self._latest.pop(key := call_key(name, args, kwargs), None)  # They are repeated in their order.
        self._latest[key] = kept
        return self.results

    def store(self, checkpoint: Checkpoint) -> None:
        """Add the calls as YAML, with their arrays in a file of their own."""

        def named(array: np.ndarray) -> dict[str, str]:
            arrays = checkpoint.arrays.setdefault("calls", {})
            arrays[name := str(len(arrays))] = array
            return {_ARRAY: name}

        if calls := plain_argument(_mapped(named, list(self._latest.values()))):
            checkpoint.state["env_calls"] = text = yaml_text.dumps({"calls": calls})
            checkpoint.state["env_calls_seal"] = seals.sign(text)


def stored_calls(checkpoint: Checkpoint, trust: Trust, has_callback: bool) -> list[list[Any]]:
    """Return the name, the arguments and the keywords of each call that a resumed run has to repeat."""
    if not (text := checkpoint.state.get("env_calls")):
        return []
    written = yaml_text.parse(text, len(text), len(text))[0]["calls"]
    calls = _mapped(lambda named: checkpoint.arrays["calls"][named[_ARRAY]], written)
    if not trust.is_given and checkpoint.state.get("env_calls_seal") != seals.sign(text):
        doubted = [call[0] for call in calls if not _is_harmless(call)]
        doubts = {"calls of the environment's methods, in checkpoint.json": repr(doubted)} if doubted else {}
        dataclasses.replace(trust, doubts=doubts).check_all()
    # Earlier releases stored only the name of a call with other arguments.
    if not has_callback and (lost := [name for name, args, _ in calls if args is None]):
        raise InputError(
            f"A callback called the environments' {lost[0]}, and the checkpoint lacks its arguments. "
            "Resume in Python, with a callback that makes that call again."
        )
    return [call for call in calls if call[1] is not None]


def _is_harmless(call: list[Any]) -> bool:
    """Return whether a call uses only public names, and passes no path or other name of code."""
    return is_plain(call) and not any(text.startswith("_") for text in texts(call))


def _copied(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise ValueError("A checkpoint keeps only arrays of numbers.")
    return array.copy()


def _mapped(convert: Callable[[Any], Any], value: Any) -> Any:
    """Copy nested lists, tuples and dicts, and convert each array or name of one in them."""
    if isinstance(value, np.ndarray) or (isinstance(value, dict) and _ARRAY in value):
        return convert(value)
    if isinstance(value, dict):
        return {key: _mapped(convert, part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(_mapped(convert, part) for part in value)
    return value
