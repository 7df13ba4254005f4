"""Values that change as training goes on."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from parl_agents._references import NOT_IMPORTABLE, resolve
from parl_agents.errors import InputError

__all__ = ["LinearDecayScheduler", "PiecewiseScheduler"]

Schedule = str | list[tuple[float, float]] | Callable[[float], float]


def factor(schedule: Schedule, progress: float) -> float:
    """Return what a setting is multiplied by once the fraction `progress` of a run is done."""
    if schedule == "constant":
        return 1.0
    if schedule == "linear":
        return max(0.0, 1.0 - progress)
    if schedule == "cosine":
        return 0.5 * (1 + math.cos(math.pi * min(1.0, progress)))
    if isinstance(schedule, list):
        return _piece_at([(0.0, 1.0), *schedule], progress)
    function = function_of("A schedule", schedule)
    try:
        value = function(progress)
    except TypeError as error:
        raise InputError(
            "A schedule must be a function from the progress (0 to 1) to a factor, but calling it failed: "
            f"{error}."
        ) from error
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise InputError(
            f"A schedule gave {value!r} at progress {progress:g}; expected a factor of 0 or more."
        )
    return float(value)


def discount(first: float, last: float, progress: float) -> float:
    """Return γ on its way from `first` to `last`, on which the horizon 1 / (1 − γ) changes geometrically."""
    done = min(1.0, progress)
    return 1 - (1 - first) ** (1 - done) * (1 - last) ** done


def function_of(what: str, given: str | Callable[..., Any]) -> Callable[..., Any]:
    """Return the function that a setting is, or names as `module:name`. Errors call the setting `what`."""
    if given == NOT_IMPORTABLE:
        raise InputError(
            f"{what} of this run cannot be imported by name. In Python, pass that setting again."
        )
    if not callable(function := resolve(given) if isinstance(given, str) else given):
        raise InputError(f"{what} must be a function, and {given} is not one.")
    return function


def check_pieces(pieces: Sequence[tuple[float, float]]) -> None:
    """Raise unless there are (start, value) pairs, in the order of their starts."""
    if not pieces or any(one[0] >= other[0] for one, other in itertools.pairwise(pieces)):
        raise InputError("A piecewise schedule needs (start, value) pairs with rising starts.")


def _piece_at(pieces: Sequence[tuple[float, float]], position: float) -> float:
    return next((value for start, value in reversed(pieces) if start <= position), pieces[0][1])


class PiecewiseScheduler:
    """A piecewise constant schedule, which holds each value from its step until the next.

    Args:
        scheduler_list: Pairs `(step, value)` with rising steps, such as `[(0, 1e-3), (20_000, 5e-4)]`.
    """

    def __init__(self, scheduler_list: Sequence[tuple[int, float]]) -> None:
        check_pieces(scheduler_list)
        self._pieces = list(scheduler_list)
        self._steps = 0

    def step(self, step_num: int = 1) -> float:
        """Advance by `step_num` steps, and return the current value."""
        self._steps += step_num
        return _piece_at(self._pieces, self._steps)


class LinearDecayScheduler:
    """A schedule that falls linearly from `start_value` to zero over `max_steps` steps, and stays there."""

    def __init__(self, start_value: float, max_steps: int) -> None:
        if max_steps <= 0:
            raise InputError(f"max_steps must be positive, not {max_steps}.")
        self._start_value, self._max_steps = start_value, max_steps
        self._steps = 0

    def step(self, step_num: int = 1) -> float:
        """Advance by `step_num` steps, and return the current value."""
        self._steps += step_num
        return self._start_value * factor("linear", self._steps / self._max_steps)
