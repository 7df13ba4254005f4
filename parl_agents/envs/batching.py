"""From what environments give, one at a time, to checked batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from parl_agents import _nests as nests
from parl_agents.errors import InputError, TrainingError
from parl_agents.preprocessors.actions import flat_mask


def copied(space_nest: nests.Nest, obs: nests.Nest) -> nests.Nest:
    """An environment may write its next observation into the same array."""

    def copy(space: Any, part: Any) -> np.ndarray:
        array = np.array(part, space.dtype)
        if array.shape != space.shape:
            raise TrainingError(f"The environment gave an observation of shape {array.shape} for {space}.")
        return array

    try:
        return nests.map_leaves(copy, space_nest, obs)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise TrainingError(
            f"The environment gave an observation that is not like {space_nest}: {error!r}"
        ) from None


def observations(each: Sequence[nests.Nest], name: str = "obs") -> nests.Nest:
    batch = nests.stack(each)
    for path, part in nests.named_leaves(batch, name).items():
        if part.dtype.kind == "f" and not _is_finite(part):
            raise TrainingError(f"The environment gave an observation that is not finite, in {path}.")
    return batch


def masks(action_space: Any, each: Sequence[Any], expected: bool) -> np.ndarray | None:
    if expected:
        return np.array([flat_mask(action_space, mask) for mask in each])
    if any(mask is not None for mask in each):
        raise InputError(
            "The environment gives an action_mask in the info of step, so reset must give one too."
        )
    return None


def number(reward: Any) -> Any:
    return reward if isinstance(reward, (float, int)) else np.asarray(reward).item()


def check_rewards(rewards: np.ndarray) -> None:
    if not _is_finite(rewards):
        raise TrainingError("The environment gave a reward that is not finite.")


def _is_finite(array: np.ndarray) -> bool:
    """As float32, in which a model gets it."""
    return float(np.abs(array).max(initial=0)) < 3.4e38
