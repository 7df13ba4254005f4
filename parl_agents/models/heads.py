"""Heads turn features into the distribution that suits an action space."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.backend.tensors import constant
from parl_agents.errors import InputError
from parl_agents.models import distributions
from parl_agents.models.distributions import Distribution, combine
from parl_agents.models.layers import POLICY_GAIN, as_vectors, linear
from parl_agents.settings.models import ModelSettings


class PolicyHead(nn.Layer):
    """The policy's last layer, with one head for each field of the action space."""

    def __init__(self, inputs: int, space: Any, settings: ModelSettings) -> None:
        super().__init__()
        self._nest = spaces.as_nest(space)
        self.parts = nn.LayerList([_head(inputs, part, settings) for part in nests.leaves(self._nest)])

    def forward(self, features: Tensor) -> Distribution:
        return combine(nests.refill(self._nest, [head(features) for head in self.parts]))


def from_logits(space: Any, logits: Tensor) -> Distribution:
    """Make the distribution over a Discrete, MultiDiscrete or MultiBinary space."""
    if isinstance(space, Discrete):
        return distributions.Categorical(logits)
    if isinstance(space, MultiDiscrete):
        return distributions.MultiCategorical(logits, spaces.choices(space))
    return distributions.Bernoulli(logits)


def middle_and_radius(space: Box) -> tuple[np.ndarray, np.ndarray]:
    """Return each dimension's middle and half range, or 0 and 1 where it lacks a bound."""
    low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
    bounded = spaces.bounded(space)
    low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
    return ((high + low) / 2).astype(np.float32), np.maximum((high - low) / 2, 1e-6).astype(np.float32)


def is_unit(space: Box) -> bool:
    """Tell whether actions between -1 and 1 need no stretching."""
    middle, radius = middle_and_radius(space)
    return not middle.any() and bool((radius == 1).all())


def action_vectors(action_spaces: Sequence[Any], action: nests.Nest) -> list[Tensor]:
    """Turn each field of sampled actions into a network's input: one-hot, or between -1 and 1."""
    vectors = []
    for space, x in zip(action_spaces, nests.leaves(action), strict=True):
        if isinstance(space, Box) and not is_unit(space):
            middle, radius = map(constant, middle_and_radius(space))
            x = (x - middle) / radius
        vectors.append(as_vectors(space, x, from_zero=True))
    return vectors


def require_bounds(space: Any, user: str, remedy: str) -> None:
    """Raise unless `space` is a bounded Box. The message names what needs it, `user`, and the `remedy`."""
    if not isinstance(space, Box) or not spaces.bounded(space).all():
        raise InputError(f"{user} needs a Box of actions with finite bounds, not {space}. {remedy}")


def _head(inputs: int, space: Any, settings: ModelSettings) -> nn.Layer:
    if not isinstance(space, Box):
        return _LogitsHead(inputs, space)
    if settings.distribution != "gaussian":
        require_bounds(
            space, f"distribution={settings.distribution}", "Set distribution=gaussian, or bound the space."
        )
    if settings.distribution == "beta":
        return _BetaHead(inputs, space)
    return _GaussianHead(inputs, space, settings)


class _LogitsHead(nn.Layer):
    def __init__(self, inputs: int, space: Any) -> None:
        super().__init__()
        self.logits = linear(inputs, spaces.width(space), POLICY_GAIN)
        self._space = space

    def forward(self, features: Tensor) -> Distribution:
        return from_logits(self._space, self.logits(features))


class _BoxHead(nn.Layer):
    def __init__(self, space: Box) -> None:
        super().__init__()
        middle, radius = middle_and_radius(space)
        self._is_unit = is_unit(space)
        bounds = {"middle": middle, "radius": radius, "low": middle - radius, "high": middle + radius}
        for name, array in bounds.items():
            self.register_buffer(name, paddle.to_tensor(array), persistable=False)


class _GaussianHead(_BoxHead):
    """The network works in halves of the action range, so one recipe fits all bounds."""

    def __init__(self, inputs: int, space: Box, settings: ModelSettings) -> None:
        super().__init__(space)
        size = spaces.size(space)
        self.loc = linear(inputs, size, POLICY_GAIN)
        self.log_scale = self.create_parameter(
            [size], default_initializer=nn.initializer.Constant(settings.initial_log_scale)
        )
        self.scale_shift = linear(inputs, size, POLICY_GAIN) if settings.state_dependent_scale else None
        self._squashed = settings.distribution == "squashed"

    def forward(self, features: Tensor) -> Distribution:
        loc, log_scale = self.loc(features), self.log_scale
        if self.scale_shift is not None:
            log_scale = (log_scale + self.scale_shift(features)).clip(-20.0, 2.0)
        if self._squashed:
            return distributions.SquashedGaussian(loc, log_scale.exp(), self.low, self.high)
        if self._is_unit:
            return distributions.Gaussian(loc, log_scale.exp())
        return distributions.Gaussian(self.middle + self.radius * loc, self.radius * log_scale.exp())


class _BetaHead(_BoxHead):
    """Both shape parameters stay above 1, so the density has one peak (Chou et al., 2017)."""

    def __init__(self, inputs: int, space: Box) -> None:
        super().__init__(space)
        self.shapes = linear(inputs, 2 * spaces.size(space), POLICY_GAIN)

    def forward(self, features: Tensor) -> Distribution:
        alpha, beta = (F.softplus(self.shapes(features)) + 1).chunk(2, -1)
        return distributions.Beta(alpha, beta, self.low, self.high)
