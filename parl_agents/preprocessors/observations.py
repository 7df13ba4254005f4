"""Raw observations as a model's inputs."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.errors import InputError
from parl_agents.preprocessors.moments import CLIP, ObservationMoments, winsorized
from parl_agents.settings.groups import AgentSettings

FLOAT64 = "preprocessing/float64"
"""Among an agent's weights only if it has learned from a number that float32 would not resolve."""
_FLOAT32, _FLOAT64 = np.finfo(np.float32), np.finfo(np.float64)
_SHARE_TO_DIVIDE = 0.7
"""This share scales a rare jump to about 3. Divided by its tiny spread, it would drown out other inputs."""
_SHARE_TO_WINSORIZE = 0.35
"""This lets a rare jump into the statistics whole. With more, outliers would widen their own limit."""
_FRAME_SPREADS = 4.0
"""Centred frames are divided by this many standard deviations, as what moves is rare and bright."""


class Normalizer(NamedTuple):
    """The map from x to (x - shift) · scale, clipped to ± limit if there is one."""

    shift: Any
    scale: Any
    limit: float | None


class ObservationPreprocessor:
    """Casts each field of an observation, discrete ones to int64 and the rest to float32.

    It also normalises them. Statistics change only through `set_moments` and `fit_frames`, so acting and
    evaluation leave them be. The paths in `raw` are never standardised. `sets` has the path of each set of
    entities, [entities, features], with that of its mask or None. All its entities share the statistics of
    those that are present. `upload` brings uint8 images to the device on which they are converted.
    """

    def __init__(
        self,
        space: Any,
        settings: AgentSettings,
        raw: Collection[str] = (),
        sets: Mapping[str, str | None] | None = None,
        upload: Callable[[np.ndarray], Any] = np.asarray,
    ) -> None:
        self._nest, self._sets, self._upload = spaces.as_nest(space), sets or {}, upload
        self._spaces = nests.named_leaves(self._nest, "obs")
        self._scale = settings.observation_scale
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
            path: ObservationMoments.empty(self._spaces[path].shape) for path in self._running + self._frames
        }
        self.set_moments({})

    @property
    def is_standardizing(self) -> bool:
        """Whether any field is standardised by running statistics."""
        return bool(self._running)

    @property
    def needs_frames(self) -> bool:
        """Whether a mean frame has yet to be fitted."""
        return any(not self.moments[path].samples for path in self._frames)

    @property
    def needs_float64(self) -> bool:
        """Whether a number is in use that varies too little for float32 at its size, as a timestamp does."""
        return any((self._spread(path) > self._spread(path, in_float32=True)).any() for path in self._running)

    def __call__(self, obs: nests.Nest) -> nests.Nest:
        """Convert observations, which may have any leading axes."""
        paths = iter(self._spaces)
        return nests.map_leaves(lambda space, part: self._convert(next(paths), space, part), self._nest, obs)

    def measure(self, obs: nests.Nest, valid: np.ndarray) -> dict[str, ObservationMoments]:
        """Return the moments of the winsorised observations [T or more, B] of the `valid` [T, B] steps."""
        parts, measured = nests.named_leaves(obs, "obs"), {}
        for path in self._running:
            samples = parts[path][: len(valid)][valid]
            mean, spread = self.moments[path].mean, self._widened(path, _SHARE_TO_WINSORIZE)
            if path in self._sets:
                mask = self._sets[path]
                is_present = (
                    parts[mask][: len(valid)][valid] != 0 if mask else np.ones(samples.shape[:2], bool)
                )
                samples, mean, spread = samples[is_present], mean[0], spread[0]
            found = ObservationMoments.of(
                winsorized(samples, mean if self.moments[path].samples else None, spread)
            )
            measured[path] = ObservationMoments(
                found.samples, *(np.resize(x, self._spaces[path].shape) for x in found[1:])
            )
        return measured

    def fit_frames(self, obs: nests.Nest) -> None:
        """Take a batch of observations into the mean frame."""
        parts = nests.named_leaves(obs, "obs")
        self.set_moments(
            {path: self.moments[path].merge(ObservationMoments.of(parts[path])) for path in self._frames}
        )

    def set_moments(self, moments: Mapping[str, ObservationMoments], in_float32: bool = False) -> None:
        """Take new statistics. `in_float32` leaves out the numbers whose variation float32 cannot resolve."""
        self.moments.update(moments)
        self._in_float32 = in_float32
        self.normalizers = dict.fromkeys(self._scaled, Normalizer(np.float32(0), np.float32(1 / 255), None))
        for path in self._running:
            mean, scale = self.moments[path].mean, self._scale * self._standardizing(path)
            # An export computes in float32, so it gets the same shift wherever that will do.
            shift = np.where(self._spread(path, in_float32=True) > 0, mean.astype(np.float32), mean)
            if path in self._sets and (shift == shift[0]).all() and (scale == scale[0]).all():
                shift, scale = shift[0], scale[0]  # So they fit any number of entities.
            self.normalizers[path] = Normalizer(shift, np.float32(scale), CLIP)
        for path in self._frames:
            samples, mean, variance, _ = self.moments[path]
            # An image that never changed under random play gives no scale.
            spread = max(_FRAME_SPREADS * np.sqrt(variance.mean()), 16.0) if samples else 255
            self.normalizers[path] = Normalizer(mean.astype(np.float32), np.float32(1 / spread), None)

    def _standardizing(self, path: str) -> np.ndarray:
        """Return the factor that standardises each number. It is 0 for one that has not varied."""
        spread = self._widened(path, _SHARE_TO_DIVIDE)
        return 1 / np.where(spread > 0, spread, np.inf)

    def _spread(self, path: str, in_float32: bool = False) -> np.ndarray:
        """Return the standard deviation, or 0 where it is no more than rounding."""
        samples, mean, variance, _ = self.moments[path]
        is_fine = _is_wide(self._spaces[path]) and not (in_float32 or self._in_float32)
        resolution = 1e3 * _FLOAT64.eps if is_fine else _FLOAT32.eps
        spread = np.sqrt(variance) * bool(samples)
        return np.where(spread > _FLOAT32.tiny + resolution * np.abs(mean), spread, 0.0)

    def _widened(self, path: str, share: float) -> np.ndarray:
        """Return the standard deviation, or this share of the size E[d²] / E[|d|] if that is larger.

        d is the deviation from the mean. The size is 1.25 standard deviations for a Gaussian. For a number
        that is mostly idle, such as a contact force, it is half of a jump, however rare the jumps are.
        """
        spread = self._spread(path)
        size = spread**2 / np.where(spread > 0, self.moments[path].deviation, 1)
        return np.maximum(spread, share * size)

    def _convert(self, path: str, space: Any, part: np.ndarray) -> Any:
        if path not in self.normalizers:
            return part.astype(spaces.input_dtype(space), order="C")
        shift, scale, limit = self.normalizers[path]
        if path in self._sets and shift.ndim == 2 and part.shape[-2:] != shift.shape:
            raise InputError(
                f"This run, from an earlier release, has statistics for each of the {len(shift)} places in "
                f"{path}, so it cannot take {part.shape[-2]} entities. Train it again."
            )
        if limit is not None:  # In float64, a large offset costs no digits, and no wild value overflows.
            return np.asarray(((part - shift) * scale).clip(-limit, limit), np.float32, order="C")
        part, shift, scale = map(
            self._upload, (np.ascontiguousarray(part), np.asarray(shift), np.asarray(scale))
        )
        x = part.astype("float32")
        if path not in self._scaled:
            x -= shift
        x *= scale
        return x


def with_deviations(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Complete an agent's weights from before 0.5.0, in which no number counted as mostly idle."""
    variances = filter(re.compile(".*preprocessing/obs.*/variance").fullmatch, weights)
    added = {name.removesuffix("variance") + "deviation": np.sqrt(weights[name]) for name in variances}
    return {name: np.asarray(deviation) for name, deviation in added.items()} | dict(weights)


def _is_wide(space: Any) -> bool:
    """Return whether its numbers have more digits than float32 has."""
    return not np.can_cast(space.dtype, np.float32)


def checked(space: Any, obs: nests.Nest) -> nests.Nest:
    """Return a user's batch of observations as a nest of arrays, or say what was expected."""
    nest = spaces.as_nest(space)
    parts = nests.named_leaves(nest, "obs")
    try:
        obs = nests.map_leaves(lambda _, part: np.asarray(part), nest, obs)
    except (KeyError, IndexError, TypeError, ValueError):
        raise InputError(f"Expected a batch of observations of {space}; got {reprlib.repr(obs)}.") from None
    for (path, one), part in zip(parts.items(), nests.leaves(obs), strict=True):
        if part.ndim == 0 or part.shape[1:] != one.shape or not len(part):
            hint = " For one observation, add a batch axis, as in obs[None]." * (part.shape == one.shape)
            raise InputError(
                f"Expected a batch, with {path} of shape {('batch', *one.shape)}; got {part.shape}.{hint}"
            )
        if part.dtype.kind == "f" and not np.isfinite(part).all():
            raise InputError(f"{path} has NaN or infinity. Replace it by a number, as in training.")
    return obs
