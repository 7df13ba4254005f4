"""Whether a trained policy can act in an environment."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from gymnasium.spaces import Box, MultiBinary

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.errors import InputError


def check_spaces(trained: Any, environment: Any) -> None:
    """Refuse an environment whose spaces are not those that a run was trained on."""
    for name in ("observation_space", "action_space"):
        ours, found = getattr(trained, name), getattr(environment, name)
        compare(name, ours, found, f"The run's {name} is {ours}, but this environment's is {found}.")


def compare(name: str, trained: Any, found: Any, both: str) -> None:
    """`both` is a sentence that names the two spaces. The bounds of observations may differ."""
    if spaces.layout(trained) != spaces.layout(found):
        raise InputError(both)
    ours, theirs = (nests.named_leaves(spaces.as_nest(space), "") for space in (trained, found))
    for path, part in ours.items():
        if not np.array_equal(getattr(part, "start", 0), getattr(theirs[path], "start", 0)):
            raise InputError(both)
        if name == "action_space":
            _compare_actions(part, theirs[path], both)
        elif spaces.image_shape(part) and (part.dtype == np.uint8) != (theirs[path].dtype == np.uint8):
            _compare_images(part, theirs[path], both)


def _compare_images(trained: Any, found: Any, both: str) -> None:
    if not (isinstance(found, Box) and np.all((trained.low == found.low) & (trained.high == found.high))):
        raise InputError(
            f"{both} Only one has uint8 images, and their ranges differ. Convert the images in a wrapper to "
            "the dtype and range that the policy was trained on."
        )


def _compare_actions(trained: Any, found: Any, both: str) -> None:
    if not (isinstance(trained, Box) or isinstance(found, Box)):
        return
    (low, high), (least, most) = (
        (0, 1) if isinstance(part, MultiBinary) else (part.low, part.high) for part in (trained, found)
    )
    # Equal bounds may have been rounded to different precisions.
    same_low, same_high = np.isclose(low, least, 1e-6, 0), np.isclose(high, most, 1e-6, 0)
    is_inside = np.all((same_low | (low > least)) & (same_high | (high < most)))
    if not is_inside or (trained.dtype.kind == "f" and found.dtype.kind != "f"):
        raise InputError(f"{both} The policy's actions would fall outside it.")
    if not np.all(same_low & same_high):
        warnings.warn(f"{both} The policy keeps to the bounds that it was trained with.", stacklevel=2)
