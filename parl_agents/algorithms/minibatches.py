"""What a loss is computed on, and how to cut it into minibatches."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.core.rollout import Rollout
from parl_agents.core.tensors import to_tensor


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

    def map_steps(self, function: Callable[[Tensor], Tensor], state: Nest = ()) -> Batch:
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
        # One gather for the whole epoch; each minibatch is then a view.
        groups = _groups(steps * columns, size)
        pick, start = _picker(paddle.concat(groups), 0), 0
        flat = batch.map_steps(lambda x: pick(x.flatten(0, 1)))
        for group in groups:
            yield flat.map_steps(operator.itemgetter(np.s_[None, start : start + len(group)]))
            start += len(group)


def sequences(rollout: Rollout, size: int | None) -> Iterator[Rollout]:
    """Rollouts of about `size` steps, which hold each column once."""
    steps, columns = rollout.reward.shape
    if size is None or size >= steps * columns:
        yield rollout
        return
    final_rows = np.full((steps, columns), -1)
    truncated = rollout.truncated.numpy()
    final_rows[truncated] = np.arange(truncated.sum())
    for chosen in _groups(columns, size // steps):
        rows = final_rows[:, chosen.numpy()]
        finals = _picker(to_tensor(rows[rows >= 0]), 0) if rows.max() >= 0 else None
        yield rollout.select(_picker(chosen, 1), _picker(chosen, 0), finals)


def _groups(count: int, size: int) -> list[Tensor]:
    """A random order of `count` items, in groups that differ by at most one item."""
    order = paddle.randperm(count).numpy()
    return [to_tensor(group) for group in np.array_split(order, -(-count // max(1, size)))]


def _picker(chosen: Tensor, axis: int) -> Callable[[Any], Tensor]:
    # index_select has no kernel for booleans.
    return lambda x: (
        paddle.gather(x, chosen, axis) if x.dtype == paddle.bool else paddle.index_select(x, chosen, axis)
    )
