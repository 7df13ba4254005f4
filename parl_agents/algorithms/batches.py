"""The batch of on-policy steps, and the ways to cut one, or a rollout, into minibatches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.backend.graphs import builder
from parl_agents.backend.tensors import minibatches, to_tensor
from parl_agents.data.rollout import Rollout, final_rows

_LARGE = 1_000_000
"""A tensor with more elements than this is cut into minibatches one at a time."""


@dataclass
class Batch:
    """Holds steps [T, B] whose advantages and value targets are known."""

    obs: Nest
    """The preprocessed observations that were acted on."""
    first: Tensor
    """Whether each observation opens an episode."""
    action: Nest
    """The actions as sampled: flat, counted from zero, and not clipped."""
    valid: Tensor
    """Whether each step counts. It is false for padding, and for an agent that is absent."""
    advantages: Tensor
    targets: Tensor
    """The targets of the value loss."""
    action_mask: Tensor | None = None
    """The allowed actions as [T, B, action values], if the environment has masks."""
    old: dict[str, Tensor] = field(default_factory=dict)
    """What the model said of these steps before the update."""
    state: Nest = ()
    """The recurrent state [B, ...] before the first step."""
    reward: Tensor | None = None
    """The rewards, for a model's auxiliary losses. They are None in a batch that the user collected."""
    task: Tensor | None = None
    """The number of each step's task, if there are several."""

    def map_steps(self, function: Callable[[Any], Any], state: Nest = ()) -> Batch:
        """Apply `function` to each [T, B, ...] tensor, and take `state` with the result."""
        steps = {
            name: nests.map_leaves(function, part) for name, part in vars(self).items() if name != "state"
        }
        return Batch(**steps, state=state)


def shuffled(batch: Batch, size: int | None) -> Iterator[Batch]:
    """Yield minibatches of about `size` steps, which hold each step once.

    With a recurrent state, each sequence stays whole.
    """
    steps, columns = batch.valid.shape
    if size is None or size >= steps * columns:
        yield batch
    elif nests.leaves(batch.state):
        for chosen in _groups(columns, size // steps):
            yield batch.map_steps(_picker(chosen, 1), nests.map_leaves(_picker(chosen, 0), batch.state))
    else:
        groups = _groups(steps * columns, size)
        leaves: list[Tensor] = []
        build = builder(batch, Tensor, leaves)
        places = to_tensor(np.stack(np.divmod(np.concatenate(groups), columns), -1)[None])
        sizes = list(map(len, groups))
        pieces = [
            _one_by_one(x, groups) if math.prod(x.shape) > _LARGE else minibatches(x, places, sizes)
            for x in leaves
        ]
        yield from map(build, zip(*pieces, strict=True))


def sequences(rollout: Rollout, size: int | None) -> Iterator[Rollout]:
    """Yield rollouts of about `size` steps, which hold each column once."""
    steps, columns = rollout.reward.shape
    if size is None or size >= steps * columns:
        yield rollout
        return
    places = final_rows(rollout.truncated.numpy())
    for chosen in _groups(columns, size // steps):
        rows = places[:, chosen]
        finals = _picker(rows[rows >= 0], 0) if rows.max() >= 0 else None
        yield rollout.select(_picker(chosen, 1), _picker(chosen, 0), finals)


def _groups(count: int, size: int) -> list[np.ndarray]:
    """Shuffle `count` indices, and cut them into groups whose sizes differ by at most one."""
    return np.array_split(paddle.randperm(count).numpy(), -(-count // max(1, size)))


def _one_by_one(x: Tensor, groups: list[np.ndarray]) -> Iterator[Tensor]:
    """Yield the groups of steps as [1, N, ...], without a copy of the whole of `x`."""
    return (_picker(group, 0)(x.flatten(0, 1)).unsqueeze(0) for group in groups)


def _picker(chosen: np.ndarray, axis: int) -> Callable[[Any], Tensor]:
    index = to_tensor(chosen)
    return lambda x: paddle.gather(x, index, axis)
