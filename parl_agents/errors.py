"""The two ways in which a call fails: bad input, or a run that broke."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """An error in what the user gave, such as a setting, a path or an environment. Commands exit with 2."""


class TrainingError(RuntimeError):
    """An error during a run, such as a failed actor or a full disk. Commands exit with status 1."""


def unknown(kind: str, name: str, known: Iterable[str], most_listed: int = 10) -> InputError:
    """Return the error for a name that is not among `known`, with the nearest match, and a short list."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    containing = sorted((key for key in by_lower if name and name.lower() in key), key=len)
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1) or containing
    hint = f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
    if len(by_lower) <= most_listed:
        hint += f" Choose from: {', '.join(by_lower.values())}."
    return InputError(f"Unknown {kind} {name!r}.{hint}")
