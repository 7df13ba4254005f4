"""A Matplotlib figure on its way to a file, in which users' text stays text."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parl_agents.tools import extras, output

ENDINGS = (".png", ".svg")
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.3,
}


@contextlib.contextmanager
def figure(path: Path, width: float, height: float) -> Iterator[Any]:
    extras.require("plot")
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(), output.replacing(path) as partial:
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield (made := Figure((width, height), dpi=110, layout="constrained"))
        made.savefig(partial)


def printable(text: object) -> str:
    """With control characters spelt out, which would break an SVG file or steer a terminal."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in str(text))
