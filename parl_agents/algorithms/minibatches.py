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
from parl_agents.core.rollout import Rollout, final_rows
from parl_agents.core.tensors import to_tensor

_LARGE = 1_000_000


@dataclass(frozen=True)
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
        pieces = batch.map_steps(lambda x: _pieces(x.reshape([1, -1, *x.shape[2:]]), groups))
        for _ in groups:
            yield pieces.map_steps(next)


def sequences(rollout: Rollout, size: int | None) -> Iterator[Rollout]:
    """Rollouts of about `size` steps, which hold each column once."""
    steps, columns = rollout.reward.shape
    if size is None or size >= steps * columns:
        yield rollout
        return
    places = final_rows(rollout.truncated.numpy())
    for chosen in _groups(columns, size // steps):
        rows = places[:, chosen.numpy()]
        finals = _picker(to_tensor(rows[rows >= 0]), 0) if rows.max() >= 0 else None
        yield rollout.select(_picker(chosen, 1), _picker(chosen, 0), finals)


def _groups(count: int, size: int) -> list[Tensor]:
    """A random order of `count` items, in groups that differ by at most one item."""
    order = paddle.randperm(count).numpy()
    return [to_tensor(group) for group in np.array_split(order, -(-count // max(1, size)))]


def _pieces(x: Tensor, groups: list[Tensor]) -> Iterator[Tensor]:
    """The groups of `x` [1, N, ...]: in the fewest operations if it is small, else in the fewest copies."""
    if x.size > _LARGE:
        return (_picker(group, 1)(x) for group in groups)
    return iter(_picker(paddle.concat(groups), 1)(x).split([len(group) for group in groups], 1))


def _picker(chosen: Tensor, axis: int) -> Callable[[Any], Tensor]:
    # index_select has no kernel for booleans.
    return lambda x: (
        paddle.gather(x, chosen, axis) if x.dtype == paddle.bool else paddle.index_select(x, chosen, axis)
    )
