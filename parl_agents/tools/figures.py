"""What the figures of `plot` and `report` share: the page, a curve with its band, and safe text."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from parl_agents.tools import open_output, require
from parl_agents.tools.aggregates import Estimate

_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.3,
}


@contextlib.contextmanager
def figure(paths: Sequence[Path], width: float, height: float, dpi: int = 110) -> Iterator[Any]:
    """Yield a Matplotlib figure in which users' text stays text, and then write it to each of `paths`."""
    require("plot")
    import matplotlib
    from matplotlib.figure import Figure

    logging.getLogger("fontTools").setLevel(logging.WARNING)  # Paddle turns on the root logger's INFO lines.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        page = Figure((width, height), dpi=dpi, layout="constrained")
        yield page
        for path in paths:
            with open_output(path) as file:
                page.savefig(file, format=path.suffix[1:].lower())
            page.set_layout_engine("none")  # The layout is slow, and holds for the next format too.


def draw_band(axes: Any, x: np.ndarray, y: Estimate, **style: Any) -> Any:
    """Draw a curve within its interval, and return the line."""
    [line] = axes.plot(x, y.value, marker="o" if x[0] == x[-1] else "", **style)
    axes.fill_between(x, y.low, y.high, color=line.get_color(), alpha=0.2, linewidth=0)
    return line


def tidy(axes: Any) -> None:
    """Give a panel its grid, and write its steps or seconds as 500k or 2M."""
    from matplotlib.ticker import EngFormatter

    axes.grid()
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def number(value: Any) -> str:
    """Format a number with three significant digits, and at least one decimal."""
    return f"{value:,.1f}" if abs(value) >= 10 else str(float(f"{value:.3g}"))


def printable(text: object) -> str:
    """Spell out control characters, which would break an SVG file or steer a terminal."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in str(text))
