"""Raw observations as a model's inputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.errors import InputError
from parl_agents.preprocessors.moments import Moments
from parl_agents.settings.groups import AgentSettings

_CLIP = 10.0
_FLOAT32 = np.finfo(np.float32)
_FRAME_SPREADS = 4.0
"""Centred frames are divided by this many standard deviations, as what moves is rare and bright."""


class Normalizer(NamedTuple):
    shift: np.ndarray
    scale: np.ndarray
    limit: float | None


class ObservationPreprocessor:
    """Casts each part of an observation, choices to int64 and the rest to float32, and normalises it.

    Statistics change only through `absorb` and `fit_frames`, so acting and evaluation leave them be.
    """

    def __init__(self, space: Any, settings: AgentSettings, raw: Collection[str] = ()) -> None:
        self._nest = spaces.as_nest(space)
        self._spaces = nests.named_leaves(self._nest, "obs")
        self._is_invariant, self._scale = settings.unit_invariant, settings.observation_scale
        self._running: list[str] = []
        self._frames: list[str] = []
        self._scaled: list[str] = []
        for path, part in self._spaces.items():
            if spaces.image_shape(part):
                if part.dtype == np.uint8 and settings.frame_normalization != "none":
                    (self._frames if settings.frame_normalization == "mean" else self._scaled).append(path)
            elif (
                isinstance(part, Box)
                and settings.normalize_observations
                and path not in (f"obs/{spaces.MASK_KEY}", *raw)
            ):
                self._running.append(path)
        self.moments = {
            path: Moments.empty(self._spaces[path].shape) for path in self._running + self._frames
        }
        self._refresh()

    @property
    def is_standardizing(self) -> bool:
        return bool(self._running)

    @property
    def needs_frames(self) -> bool:
        """Whether a mean frame has yet to be fitted."""
        return any(not self.moments[path].samples for path in self._frames)

    def __call__(self, obs: nests.Nest) -> nests.Nest:
        """`obs` may have any leading axes."""
        paths = iter(self._spaces)
        return nests.map_leaves(lambda space, part: self._convert(next(paths), space, part), self._nest, obs)

    def measure(self, obs: nests.Nest, valid: np.ndarray) -> dict[str, Moments]:
        """The moments of the observations [T or more, B] of the `valid` [T, B] steps."""
        parts = nests.named_leaves(obs, "obs")
        return {path: Moments.of(parts[path][: len(valid)][valid]) for path in self._running}

    def absorb(self, measured: Mapping[str, Moments]) -> None:
        self.set_moments({path: self.moments[path].merge(measured[path]) for path in self._running})

    def fit_frames(self, obs: nests.Nest) -> None:
        """Take a batch of observations into the mean frame."""
        parts = nests.named_leaves(obs, "obs")
        self.set_moments({path: self.moments[path].merge(Moments.of(parts[path])) for path in self._frames})

    def set_moments(self, moments: Mapping[str, Moments]) -> None:
        self.moments.update(moments)
        self._refresh()

    def _refresh(self) -> None:
        affine: dict[str, tuple[Any, Any]] = dict.fromkeys(self._scaled, (0.0, 1 / 255))
        for path in self._running:
            affine[path] = self.moments[path].mean, self._scale * self._standardizing(self.moments[path])
        for path in self._frames:
            samples, mean, variance = self.moments[path]
            # An image that never changed under random play gives no scale.
            affine[path] = (
                mean,
                1 / max(_FRAME_SPREADS * np.sqrt(variance.mean()), 16.0) if samples else 1 / 255,
            )
        self.normalizers = {
            path: Normalizer(
                np.asarray(shift, np.float32),
                np.asarray(scale, np.float32),
                _CLIP if path in self._running else None,
            )
            for path, (shift, scale) in affine.items()
        }

    def _standardizing(self, moments: Moments) -> np.ndarray:
        """The factor. If it is to be invariant, 0 for a number that has not varied, as float32 sees it."""
        if not self._is_invariant:
            return 1 / np.sqrt(moments.variance + 1e-8)
        spread = np.sqrt(moments.variance) * bool(moments.samples)
        return 1 / np.where(spread > _FLOAT32.tiny + _FLOAT32.eps * np.abs(moments.mean), spread, np.inf)

    def _convert(self, path: str, space: Any, part: np.ndarray) -> np.ndarray:
        x: np.ndarray = part.astype(spaces.input_dtype(space), order="C")
        if path not in self.normalizers:
            return x
        shift, scale, limit = self.normalizers[path]
        if path not in self._scaled:
            x -= shift
        x *= scale
        return x if limit is None else x.clip(-limit, limit)


def checked(space: Any, obs: nests.Nest) -> nests.Nest:
    """A user's batch of observations as a nest of arrays, or an error that says what is expected."""
    nest = spaces.as_nest(space)
    parts = nests.named_leaves(nest, "obs")
    try:
        obs = nests.map_leaves(lambda _, part: np.asarray(part), nest, obs)
    except (KeyError, IndexError, TypeError, ValueError):
        raise InputError(f"Expected a batch of observations with the parts {', '.join(parts)}.") from None
    for (path, one), part in zip(parts.items(), nests.leaves(obs), strict=True):
        if part.ndim == 0 or part.shape[1:] != one.shape or not len(part):
            raise InputError(
                f"Expected a batch, with {path} of shape {('batch', *one.shape)}; got {part.shape}."
            )
    return obs
