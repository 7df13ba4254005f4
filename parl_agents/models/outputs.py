"""Calls any on-policy model in one way, reads what it returns, and says what is wrong with that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle
from gymnasium.spaces import Box, Discrete, MultiBinary
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.core.bases import Hooks
from parl_agents.errors import InputError
from parl_agents.models.distributions import Deterministic, Distribution, Gaussian, OverTime, combine
from parl_agents.models.heads import from_logits, middle_and_radius
from parl_agents.models.layers import merge_time


class Unrolled(NamedTuple):
    """What a model gives for observations [T, B, ...]."""

    policy: Distribution
    values: Tensor
    """They are None where they were not asked for, and could be skipped."""
    state: Nest
    info: dict[str, Nest]
    """Further outputs [T, B, ...], which go to `step.info` and to the model's auxiliary losses."""


class Network:
    """Calls a model that has `unroll`. Observations are [T, B, ...], and `first` is [T, B]."""

    has_critic = True
    value_outputs = 1
    """With an output for each task, values are [T, B, tasks]."""

    def __init__(self, model: nn.Layer) -> None:
        self.model, self.hooks = model, Hooks(model)
        self.action_space: Any = None

    @staticmethod
    def of(model: nn.Layer) -> Network:
        """Make the kind of `Network` that suits the methods of `model`."""
        hooks = Hooks(model)
        if hooks.unroll and not hooks.skip_unroll:
            return Network(model)
        if not callable(hooks.policy):
            raise InputError(
                f"{type(model).__name__} needs policy(obs) and value(obs), or unroll(obs, first, state)."
            )
        return _FlatNetwork(model)

    def initial_state(self, batch: int) -> Nest:
        """Return the model's recurrent state before an episode, or () if it has none."""
        return self.hooks.initial_state(batch) if self.hooks.initial_state else ()

    def unroll(self, obs: Nest, first: Tensor, state: Nest) -> Unrolled:
        """Run both the actor and the critic."""
        output, values, state, *info = self.model.unroll(obs, first, state)
        return Unrolled(
            _read_unrolled(output), self._read_values(values, first.shape, first), state, dict(*info)
        )

    def policy(self, obs: Nest, first: Tensor, state: Nest, *, greedy: bool = False) -> Unrolled:
        """Run the actor. Unless the caller is `greedy`, the critic's recurrent state has to advance too."""
        if not (greedy and self._can_skip_critic()):
            return self.unroll(obs, first, state)
        output, state, *info = self.model.unroll_policy(obs, first, state)
        return Unrolled(_read_unrolled(output), None, state, dict(*info))

    def values(self, obs: Nest, first: Tensor, state: Nest) -> Tensor:
        """Return the values alone."""
        return self.unroll(obs, first, state).values

    def _can_skip_critic(self) -> bool:
        """Tell whether there is an `unroll_policy` that no subclass has outdated by overriding `unroll`."""
        nearest = next(
            vars(cls) for cls in type(self.model).__mro__ if vars(cls).keys() & {"unroll", "unroll_policy"}
        )
        return "unroll_policy" in nearest

    def _read_values(self, values: Any, batch: list[int], first: Tensor) -> Tensor:
        """Shape like `first` the values that a model gave for `batch`. A last axis of 1 is dropped."""
        each = [self.value_outputs] if self.value_outputs > 1 else []
        check_shape("values", values, [*batch, *each], [*batch, self.value_outputs])
        return values.reshape([*first.shape, *each])


class _FlatNetwork(Network):
    """Calls a PARL-style model, which has `policy(obs)` and `value(obs)` on a flat batch, and no memory."""

    def __init__(self, model: nn.Layer) -> None:
        super().__init__(model)
        self.has_critic = callable(self.hooks.value)

    def initial_state(self, batch: int) -> Nest:
        return ()

    def unroll(self, obs: Nest, first: Tensor, state: Nest) -> Unrolled:
        if not self.has_critic:
            return self.policy(obs, first, state)._replace(values=paddle.zeros(first.shape))
        flat, both = merge_time(obs), self.hooks.policy_and_value
        output, values = both(flat) if both else (self.model.policy(flat), self.model.value(flat))
        return Unrolled(
            self._read_policy(output, first), self._read_values(values, [_rows(first)], first), state, {}
        )

    def policy(self, obs: Nest, first: Tensor, state: Nest, *, greedy: bool = False) -> Unrolled:
        return Unrolled(self._read_policy(self.model.policy(merge_time(obs)), first), None, state, {})

    def values(self, obs: Nest, first: Tensor, state: Nest) -> Tensor:
        return self._read_values(self.model.value(merge_time(obs)), [_rows(first)], first)

    def _read_policy(self, output: Any, first: Tensor) -> Distribution:
        """Read what `policy(obs)` gave. Without an action space, a tensor is a Discrete action's logits."""
        if not isinstance(output, Distribution):
            space = self.action_space
            if space is None and paddle.is_tensor(output):
                space = Discrete(output.shape[-1])
            output = combine(self._read_nest(output, spaces.as_nest(space), _rows(first), "action"))
        return OverTime(output, first.shape)

    def _read_nest(self, output: Any, space: Any, rows: int, path: str) -> Nest:
        """Turn `output` into distributions nested like `space`, which lies at `path` in the action."""
        if isinstance(output, Distribution):
            return output
        if isinstance(space, dict) and isinstance(output, Mapping) and space.keys() == output.keys():
            return {key: self._read_nest(output[key], space[key], rows, f"{path}_{key}") for key in space}
        length = len(output) if isinstance(output, (tuple, list)) else None
        if isinstance(space, tuple) and length == len(space):
            return tuple(self._read_nest(output[i], one, rows, f"{path}_{i}") for i, one in enumerate(space))
        if isinstance(space, Box) and length == 2:  # As in PARL's PPO, these are the mean and the scale.
            return Gaussian(_as_matrix(output[0], space, rows, path), output[1])
        if isinstance(space, (dict, tuple)) or not paddle.is_tensor(output):
            raise InputError(
                f"The model's policy returned a {type(output).__name__} for {path}; expected tensors or "
                f"distributions nested like {space}."
            )
        output = _as_matrix(output, space, rows, path)
        if isinstance(space, Box):
            return Gaussian(output, self._free_log_scale(space, path).exp())
        return from_logits(space, self._as_logits(output, space))

    def _as_logits(self, output: Tensor, space: Any) -> Tensor:
        if (kind := self.hooks.policy_output) == "logits":
            return output
        if kind != "probabilities":
            raise InputError(f"policy_output must be 'logits' or 'probabilities', not {kind!r}.")
        if isinstance(space, MultiBinary):
            return paddle.logit(output, eps=1e-6)
        return output.clip(min=1e-20).log()

    def _free_log_scale(self, space: Box, path: str) -> Tensor:
        """Return the scale that goes with a bare mean. It is added to the model, to be learned and saved."""
        model, name = self.model, "log_scale_of_" + path.replace(".", "_")
        if not hasattr(model, name):
            start = nn.initializer.Assign(np.log(middle_and_radius(space)[1]) - 0.5)
            setattr(model, name, model.create_parameter([spaces.size(space)], default_initializer=start))
        return getattr(model, name)


def _rows(first: Tensor) -> int:
    return first.shape[0] * first.shape[1]


def _as_matrix(output: Tensor, space: Any, rows: int, path: str) -> Tensor:
    expected = [rows, spaces.width(space)]
    if list(output.shape) == expected:
        return output
    if not spaces.choices(space) and list(output.shape) == [rows, *space.shape]:
        return output.reshape(expected)
    raise InputError(
        f"The model's policy has shape {list(output.shape)} for {rows} observations; "
        f"the {path} space {space} needs {expected}."
    )


def _read_unrolled(output: Any) -> Distribution:
    """Read the policy that `unroll` gave. There, a bare tensor is the action itself."""

    def read(leaf: Any) -> Distribution:
        if isinstance(leaf, Distribution):
            return leaf
        if paddle.is_tensor(leaf):
            return Deterministic(leaf, batch_axes=2)
        raise InputError(
            "unroll must return a distribution from parl_agents.models.distributions, not a "
            f"{type(leaf).__name__}."
        )

    return combine(nests.map_leaves(read, output))


def read_losses(losses: Any, batch: list[int]) -> dict[str, Tensor]:
    """Check and return what `auxiliary_losses` gave: by name, a scalar or a loss for each step of `batch`."""
    if not isinstance(losses, Mapping) or not all(map(paddle.is_tensor, losses.values())):
        raise InputError("auxiliary_losses must return a dict of tensors.")
    for name, loss in losses.items():
        if (shape := list(loss.shape)) not in ([], batch):
            raise InputError(f"The auxiliary loss {name} has shape {shape}; expected {batch} or [].")
    return dict(losses)


def check_shape(what: str, output: Any, *allowed: list[int]) -> None:
    """Raise unless `output`, which the message calls `what`, is a tensor of one of the `allowed` shapes."""
    found = list(output.shape) if paddle.is_tensor(output) else f"a {type(output).__name__}"
    if found not in allowed:
        raise InputError(f"Expected the model's {what} in shape {allowed[0]}; got {found}.")


def check_state(state: Any, expected: Any, batch: int, source: str) -> None:
    """Raise unless `state`, which the message calls `source`, is like `expected` with `batch` rows."""
    found = _shapes(state, "state")
    wanted = {path: [batch, *shape[1:]] for path, shape in _shapes(expected, "state").items()}
    if found != wanted:
        raise InputError(
            f"{source} has shape {found or 'empty'}; expected {wanted or 'none'} for {batch} rows."
        )


def check_fits(distribution: Distribution, space: Any, batch: list[int]) -> None:
    """Raise unless the samples of `distribution` are a `batch` of actions of `space`."""
    found = _shapes(distribution.sample(), "action")
    wanted = {
        path: batch if isinstance(leaf, Discrete) else [*batch, spaces.size(leaf)]
        for path, leaf in nests.named_leaves(spaces.as_nest(space), "action").items()
    }
    if found != wanted:
        raise InputError(f"The model's actions have shape {found}; {space} needs {wanted}.")
    if distribution.options not in (0, options := spaces.options(space)):
        raise InputError(
            f"The model's logits have shape {[*batch, distribution.options]}; "
            f"{space} needs {[*batch, options]}."
        )


def _shapes(nest: Nest, name: str) -> dict[str, list[int]]:
    return {path: list(getattr(leaf, "shape", ())) for path, leaf in nests.named_leaves(nest, name).items()}
