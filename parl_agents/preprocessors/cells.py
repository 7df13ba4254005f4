"""Maps observations to cells, so that visits can be counted. Similar observations share a cell."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.spaces import Box

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.preprocessors.moments import Moments, winsorized

_BLOCKS, _LEVELS = 10, 8
"""An image is reduced to about this many blocks a side, each with one of so many grey levels."""
_AXES, _CELLS, _MOST_BINS = 4, 2000, 64
"""Quantities are binned along at most 4 axes, into about 2,000 cells within two standard deviations."""
_ODD = np.uint64(0x9E3779B97F4A7C15)


def mixed(x: np.ndarray) -> np.ndarray:
    """Scramble whole numbers into 64-bit hashes."""
    x = (x.astype(np.uint64) + _ODD) * _ODD
    x = (x ^ (x >> np.uint64(32))) * _ODD
    return x ^ (x >> np.uint64(29))


class Cells:
    """Hashes each observation's cell, as in count-based exploration (Tang et al., 2017).

    Discrete values and grids count exactly. An image is made small and coarse, as in Go-Explore (Ecoffet et
    al., 2021). Quantities are binned in units of their running standard deviations, after a random projection
    if there are many. `moments` holds those statistics.
    """

    def __init__(self, space: Any) -> None:
        self._spaces = nests.leaves(spaces.as_nest(space))
        size = sum(spaces.size(one) for one in self._spaces if _is_quantity(one))
        self.moments = Moments.empty((size,))
        random = np.random.default_rng(0).standard_normal((size, _AXES))
        self._projection = np.eye(size) if size <= _AXES else np.linalg.qr(random)[0]

    def __call__(self, obs: Nest) -> np.ndarray:
        """Return the hashes of a flat batch, after taking it into the statistics."""
        numbers, quantities = [], []
        for space, x in zip(self._spaces, nests.leaves(obs), strict=True):
            if _is_quantity(space):
                quantities.append(x.reshape(len(x), -1))
            else:
                numbers.append(_coarse(space, x) if _is_image(space) else x.reshape(len(x), -1))
        if quantities:
            numbers.append(self._bins(np.concatenate(quantities, 1, dtype=float)))
        columns = np.concatenate([x.astype(np.int64) for x in numbers], 1).view(np.uint64)
        return mixed(columns @ (mixed(np.arange(1, columns.shape[1] + 1)) | np.uint64(1)))

    def _bins(self, x: np.ndarray) -> np.ndarray:
        samples, mean, variance = self.moments
        self.moments = self.moments.merge(
            Moments.of(winsorized(x, mean if samples else None, np.sqrt(variance) * bool(samples)))
        )
        spread = np.sqrt(self.moments.variance)
        unit = 2 ** np.round(np.log2(np.where(spread > 0, spread, 1)))  # Rounded, so that cells seldom move.
        bins = min(_MOST_BINS, _CELLS ** (1 / self._projection.shape[1]))
        return np.floor(((x / unit) @ self._projection * (bins / 4)).clip(-1e15, 1e15))


def _is_image(space: Any) -> bool:
    return bool(spaces.image_shape(space)) and not spaces.is_grid(space)


def _is_quantity(space: Any) -> bool:
    return isinstance(space, Box) and space.dtype.kind == "f" and not _is_image(space)


def _coarse(space: Any, images: np.ndarray) -> np.ndarray:
    """Return the grey level of each block of these images."""
    if images.ndim == 4:
        images = images.mean(3 if spaces.channels_last(space.shape) else 1, dtype=np.float32)
    for axis in (1, 2):
        starts = np.arange(0, images.shape[axis], step := max(1, images.shape[axis] // _BLOCKS))
        images = np.add.reduceat(images, starts, axis, dtype=np.float32) / step
    extent = float(space.high.max()) - float(space.low.min())
    return np.floor(images * _LEVELS / (extent if 0 < extent < np.inf else 1)).reshape(len(images), -1)
