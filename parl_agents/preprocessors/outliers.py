"""Notices when a normaliser's statistics hide what an agent meets."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

import numpy as np

from parl_agents.preprocessors.moments import Moments
from parl_agents.preprocessors.rewards import RETURN

_WINDOW = 5_000
_RATIO = 1_000
_RESOLVED = 2 * np.finfo(np.float32).eps, 1e3 * np.finfo(np.float64).eps
"""The least change that counts, as a share of a number's size, in float32 and in float64."""


class OutlierWatch:
    """Holds the latest steps' moments against those of all steps. It warns of each part once."""

    def __init__(self) -> None:
        self._latest: dict[str, Moments] = {}
        self._warned: set[str] = set()

    def see(self, measured: Mapping[str, Moments], running: Mapping[str, Moments]) -> None:
        for path in (measured.keys() & running.keys()) - self._warned:
            earlier = self._latest.pop(path, None)
            latest = earlier.merge(measured[path]) if earlier else measured[path]
            if latest.samples < _WINDOW:
                self._latest[path] = latest
            elif fault := _fault(path, latest, running[path]):
                self._warned.add(path)
                warnings.warn(fault, stacklevel=2)


def _of_returns(latest: Moments, running: Moments) -> str | None:
    size, scale = (np.sqrt(one.mean**2 + one.variance) for one in (latest, running))
    if not 0 < _RATIO * size < scale:
        return None
    return (
        f"Rewards are scaled for earlier ones that were {scale / size:,.0f} times as large, so the present "
        "ones hardly count. Make the largest penalty or prize smaller."
    )


def _fault(path: str, latest: Moments, running: Moments) -> str | None:
    if path == RETURN:
        return _of_returns(latest, running)
    spread, scale, size = np.sqrt(latest.variance), np.sqrt(running.variance), np.abs(running.mean)
    varies = spread > _RESOLVED[1] * np.abs(latest.mean)
    if len(found := np.argwhere(np.atleast_1d(varies & (scale < _RESOLVED[0] * size)))):
        return f"{path}{found[0].tolist()} varies too little for float32 at its size. Subtract its offset."
    if len(found := np.argwhere(np.atleast_1d(varies & (_RATIO * spread < scale)))):
        return (
            f"{path}{found[0].tolist()} is normalised for earlier values that spread {_RATIO:,} times as "
            "far, so the agent hardly sees it. Clip its outliers, or set normalize_observations=false."
        )
    return None
