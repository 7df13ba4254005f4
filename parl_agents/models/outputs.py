"""Reads what a user's model returns, and names what is wrong with it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from gymnasium.spaces import Box, Discrete, MultiBinary
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.errors import InputError
from parl_agents.models import distributions
from parl_agents.models.distributions import Distribution
from parl_agents.models.distributions.base import combine
from parl_agents.models.heads import from_logits, middle_and_radius


def read_policy(model: nn.Layer, kind: str, output: Any, space: Any, batch: int) -> Distribution:
    """The distribution that `policy(obs)` means. Without a `space`, a tensor is one choice's logits."""
    if isinstance(output, Distribution):
        return output
    if space is None and paddle.is_tensor(output):
        space = Discrete(output.shape[-1])
    return combine(_read_part(model, kind, output, spaces.as_nest(space), batch, "action"))


def read_unrolled(output: Any) -> Distribution:
    """The distribution that `unroll` means: there, a bare tensor is the action itself."""

    def read(part: Any) -> Distribution:
        if not (isinstance(part, Distribution) or paddle.is_tensor(part)):
            raise InputError(
                "unroll must give a distribution from parl_agents.models.distributions, not a "
                f"{type(part).__name__}."
            )
        return part if isinstance(part, Distribution) else distributions.Deterministic(part, batch_axes=2)

    return combine(nests.map_leaves(read, output))


def read_values(values: Any, batch: list[int], shape: list[int]) -> Tensor:
    """One value for each observation of `batch`, with or without a last axis of 1, in `shape`."""
    check_shape("values", values, batch, [*batch, 1])
    return values.reshape(shape)


def check_shape(what: str, output: Any, *allowed: list[int]) -> None:
    """Refuse an output of the model that has none of these shapes."""
    found = list(output.shape) if paddle.is_tensor(output) else f"a {type(output).__name__}"
    if found not in allowed:
        raise InputError(f"Expected the model's {what} in shape {allowed[0]}; got {found}.")


def read_losses(losses: Any, batch: list[int]) -> dict[str, Tensor]:
    """What `auxiliary_losses` gave: for each name a number, or one for each step."""
    if not isinstance(losses, Mapping) or not all(map(paddle.is_tensor, losses.values())):
        raise InputError("auxiliary_losses must give a dict of tensors.")
    for name, loss in losses.items():
        if list(loss.shape) not in ([], batch):
            raise InputError(
                f"The auxiliary loss {name} has shape {list(loss.shape)}; expected {batch} or []."
            )
    return dict(losses)


def check_state(state: Any, expected: Any, batch: int, source: str) -> None:
    """Refuse a state that is not `batch` rows in the form of the `expected` one."""
    found, wanted = (
        {path: list(getattr(leaf, "shape", ())) for path, leaf in nests.named_leaves(nest, "state").items()}
        for nest in (state, expected)
    )
    wanted = {path: [batch, *shape[1:]] for path, shape in wanted.items()}
    if found != wanted:
        raise InputError(
            f"{source} has shape {found or 'empty'}; expected {wanted or 'none'} for {batch} rows."
        )


def check_fits(distribution: Distribution, space: Any, batch: list[int]) -> None:
    """Refuse a distribution whose actions are not those of `space`."""
    expected = nests.map_leaves(
        lambda part: np.empty(batch if isinstance(part, Discrete) else [*batch, spaces.size(part)]),
        spaces.as_nest(space),
    )
    wanted, found = (
        {path: list(leaf.shape) for path, leaf in nests.named_leaves(nest, "action").items()}
        for nest in (expected, distribution.sample())
    )
    if wanted != found:
        raise InputError(f"The model's actions have shape {found}; {space} needs {wanted}.")
    if distribution.options not in (0, options := spaces.options(space)):
        raise InputError(
            f"The model's logits have shape {[*batch, distribution.options]}; "
            f"{space} needs {[*batch, options]}."
        )


def _read_part(model: nn.Layer, kind: str, output: Any, space: Any, batch: int, path: str) -> nests.Nest:
    if isinstance(output, Distribution):
        return output
    if isinstance(space, dict) and isinstance(output, Mapping) and space.keys() == output.keys():
        return {
            key: _read_part(model, kind, output[key], part, batch, f"{path}_{key}")
            for key, part in space.items()
        }
    is_sequence = isinstance(output, (tuple, list))
    if isinstance(space, tuple) and is_sequence and len(space) == len(output):
        return tuple(
            _read_part(model, kind, output[i], part, batch, f"{path}_{i}") for i, part in enumerate(space)
        )
    if (
        isinstance(space, Box) and is_sequence and len(output) == 2
    ):  # As in PARL's PPO: the mean and the scale.
        return distributions.Gaussian(_flat(output[0], space, batch, path), output[1])
    if isinstance(space, (dict, tuple)) or not paddle.is_tensor(output):
        raise InputError(
            f"The model's policy gives a {type(output).__name__} for {path}; "
            f"expected tensors or distributions nested like {space}."
        )
    flat = _flat(output, space, batch, path)
    if isinstance(space, Box):
        return distributions.Gaussian(flat, _free_log_scale(model, space, path).exp())
    return from_logits(space, _as_logits(kind, flat, space))


def _flat(output: Tensor, space: Any, batch: int, path: str) -> Tensor:
    expected = [batch, spaces.width(space)]
    if list(output.shape) == expected:
        return output
    if not spaces.choices(space) and list(output.shape) == [batch, *space.shape]:
        return output.reshape(expected)
    raise InputError(
        f"The model's policy has shape {list(output.shape)} for {batch} observations; "
        f"the {path} space {space} needs {expected}."
    )


def _as_logits(kind: str, output: Tensor, space: Any) -> Tensor:
    if kind == "logits":
        return output
    if kind != "probabilities":
        raise InputError(f"policy_output must be 'logits' or 'probabilities', not {kind!r}.")
    return paddle.logit(output, eps=1e-6) if isinstance(space, MultiBinary) else output.clip(min=1e-20).log()


def _free_log_scale(model: nn.Layer, space: Box, path: str) -> Tensor:
    """The scale that goes with a bare mean. It joins the model, so that it is learned and saved."""
    name = "log_scale_of_" + path.replace(".", "_")
    if not hasattr(model, name):
        start = nn.initializer.Assign(np.log(middle_and_radius(space)[1]) - 0.5)
        setattr(model, name, model.create_parameter([spaces.size(space)], default_initializer=start))
    return getattr(model, name)
