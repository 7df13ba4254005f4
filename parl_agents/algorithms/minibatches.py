"""What a loss is computed on, and how to cut it into minibatches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.backend import trees
from parl_agents.backend.tensors import split, to_tensor
from parl_agents.data.rollout import Rollout, final_rows

_LARGE = 1_000_000


@dataclass
class Batch:
    """Steps [T, B] whose advantages and value targets are known."""

    obs: Nest
    first: Tensor
    action: Nest
    valid: Tensor
    advantages: Tensor
    targets: Tensor
    action_mask: Tensor | None = None
    old: dict[str, Tensor] = field(default_factory=dict)
    """What the model said of these steps before the update."""
    state: Nest = ()
    reward: Tensor | None = None

    def map_steps(self, function: Callable[[Any], Any], state: Nest = ()) -> Batch:
        """Apply `function` to each [T, B, ...] tensor, and take `state` with the result."""
        steps = {
            name: nests.map_leaves(function, part) for name, part in vars(self).items() if name != "state"
        }
        return Batch(**steps, state=state)


def shuffled(batch: Batch, size: int | None) -> Iterator[Batch]:
    """Minibatches of about `size` steps, which hold each step once. With memory, whole sequences."""
    steps, columns = batch.valid.shape
    if size is None or size >= steps * columns:
        yield batch
    elif nests.leaves(batch.state):
        for chosen in _groups(columns, size // steps):
            yield batch.map_steps(_picker(chosen, 1), nests.map_leaves(_picker(chosen, 0), batch.state))
    else:
        groups = _groups(steps * columns, size)
        leaves: list[Tensor] = []
        build = trees.builder(batch, Tensor, leaves)
        yield from map(build, zip(*(_pieces(x.flatten(0, 1), groups) for x in leaves), strict=True))


def sequences(rollout: Rollout, size: int | None) -> Iterator[Rollout]:
    """Rollouts of about `size` steps, which hold each column once."""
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
    """A random order of `count` items, in groups that differ by at most one item."""
    return np.array_split(paddle.randperm(count).numpy(), -(-count // max(1, size)))


def _pieces(x: Tensor, groups: list[np.ndarray]) -> Iterator[Tensor]:
    """Groups of rows as [1, N, ...]: in the fewest operations if `x` is small, else in the fewest copies."""
    if x.size > _LARGE:
        return (_picker(group, 0)(x).unsqueeze(0) for group in groups)
    ordered = _picker(np.concatenate(groups), 0)(x).unsqueeze(0)
    return iter(split(ordered, list(map(len, groups)), 1))


def _picker(chosen: np.ndarray, axis: int) -> Callable[[Any], Tensor]:
    index = to_tensor(chosen)
    # Along the first axis gather is the faster, and index_select has no kernel for booleans.
    return lambda x: (paddle.index_select if axis and x.dtype != paddle.bool else paddle.gather)(
        x, index, axis
    )
