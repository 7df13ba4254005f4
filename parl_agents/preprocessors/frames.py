"""Turns images from any source into stacks of uint8 frames, channels first."""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np
from gymnasium.spaces import Box

from parl_agents._spaces import channels_last, image_shape
from parl_agents.errors import InputError
from parl_agents.settings.groups import EnvSettings

cv2.setNumThreads(1)


class FramePreprocessor:
    """Greys, pools, resizes and stacks images, in the same order as ALE's vector environment.

    Images are uint8, as [H, W], [H, W, C] or [C, H, W]; colour is RGB.

    Args:
        size: The side of a frame. None keeps the size of the images.
        stack: The number of frames in a stack.
        grayscale: Whether colour is turned to grey.
    """

    def __init__(self, size: int | None = 84, stack: int = 4, grayscale: bool = True) -> None:
        self._size, self._stack, self._grayscale = size, stack, grayscale
        self._frames: np.ndarray | None = None

    def reset(self, image: np.ndarray) -> np.ndarray:
        """Open a new stack [stack * C, H, W], with zeros before `image`."""
        self._frames = None
        return self.step(image)

    def step(self, image: np.ndarray, previous: np.ndarray | None = None) -> np.ndarray:
        """Add `image`, or its maximum with the `previous` one, which undoes flicker."""
        frame = self._planes(image)
        if previous is not None:
            frame = np.maximum(frame, self._planes(previous))
        if self._size is not None:
            frame = np.stack(
                [cv2.resize(plane, (self._size, self._size), interpolation=cv2.INTER_AREA) for plane in frame]
            )
        if self._frames is None:
            self._frames = np.zeros((self._stack * len(frame), *frame.shape[1:]), np.uint8)
        self._frames = np.concatenate([self._frames[len(frame) :], frame])
        return self._frames

    def _planes(self, image: np.ndarray) -> np.ndarray:
        image = np.asarray(image)
        if image.dtype != np.uint8 or image.ndim not in (2, 3):
            raise InputError(f"A frame must be a uint8 image, not {image.dtype} of shape {image.shape}.")
        if image.ndim == 2:
            return image[None]
        planes = image.transpose(2, 0, 1) if channels_last(image.shape) else image
        if not self._grayscale or len(planes) == 1:
            return planes
        if len(planes) not in (3, 4):
            raise InputError(f"grayscale needs RGB images; these have {len(planes)} channels.")
        return cv2.cvtColor(np.ascontiguousarray(planes[:3].transpose(1, 2, 0)), cv2.COLOR_RGB2GRAY)[None]


def changes_images(settings: EnvSettings) -> bool:
    """Tell whether the settings resize, stack or grey the images."""
    return bool(settings.frame_size or settings.grayscale or (settings.frame_stack or 1) > 1)


def preprocessor(settings: EnvSettings) -> FramePreprocessor:
    """Make the preprocessor that the settings describe."""
    return FramePreprocessor(settings.frame_size, settings.frame_stack or 1, settings.grayscale)


def preprocessed_space(space: Any, settings: EnvSettings) -> Any:
    """Return the observation space that the frame settings make of `space`."""
    if not changes_images(settings):
        return space
    if not image_shape(space) or space.dtype != np.uint8:
        raise InputError(
            f"frame_size, frame_stack and grayscale are for uint8 images, not {space}. "
            "To stack other observations, add gymnasium.wrappers:FrameStackObservation to wrappers."
        )
    return Box(0, 255, preprocessor(settings).reset(space.low).shape, np.uint8)
