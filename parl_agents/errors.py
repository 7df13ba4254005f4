"""The two ways in which a call fails: bad input, or a run that broke."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Something that the user gave cannot be used. The command line exits with status 2."""


class TrainingError(RuntimeError):
    """A run failed on the way. The command line exits with status 1."""


def unknown(kind: str, name: str, known: Iterable[str], most_listed: int = 10) -> InputError:
    """Return the error for a name that is not among `known`, with the nearest match, and a short list."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    containing = sorted((key for key in by_lower if name and name.lower() in key), key=len)
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1) or containing
    hint = f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
    if len(by_lower) <= most_listed:
        hint += f" Choose from: {', '.join(by_lower.values())}."
    return InputError(f"Unknown {kind} {name!r}.{hint}")
