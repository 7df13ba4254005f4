"""Heads: from features to the distribution that suits an action space."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.errors import InputError
from parl_agents.models import distributions
from parl_agents.models.distributions import Distribution
from parl_agents.models.distributions.base import combine
from parl_agents.models.layers import linear
from parl_agents.settings.models import ModelSettings

_POLICY_GAIN = 0.01
"""A new policy is close to uniform, or to the middle of its range, whatever it sees."""


class PolicyHead(nn.Layer):
    """One head for each part of the action space."""

    def __init__(self, inputs: int, space: Any, settings: ModelSettings) -> None:
        super().__init__()
        self._nest = spaces.as_nest(space)
        self.parts = nn.LayerList([_head(inputs, part, settings) for part in nests.leaves(self._nest)])

    def forward(self, features: Tensor) -> Distribution:
        heads = iter(self.parts)
        return combine(nests.map_leaves(lambda _: next(heads)(features), self._nest))


def from_logits(space: Any, logits: Tensor) -> Distribution:
    """The distribution over a Discrete, MultiDiscrete or MultiBinary space."""
    if isinstance(space, Discrete):
        return distributions.Categorical(logits)
    if isinstance(space, MultiDiscrete):
        return distributions.MultiCategorical(logits, spaces.choices(space))
    return distributions.Bernoulli(logits)


def middle_and_radius(space: Box) -> tuple[np.ndarray, np.ndarray]:
    """Each dimension's middle and half range; 0 and 1 where it lacks a bound."""
    low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
    bounded = spaces.bounded(space)
    low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
    return ((high + low) / 2).astype(np.float32), np.maximum((high - low) / 2, 1e-6).astype(np.float32)


def is_unit(space: Box) -> bool:
    """Whether actions between -1 and 1 need no stretching."""
    middle, radius = middle_and_radius(space)
    return not middle.any() and bool((radius == 1).all())


def require_bounds(space: Any, user: str, remedy: str) -> None:
    """Refuse an action space that `user` cannot map onto."""
    if not isinstance(space, Box) or not spaces.bounded(space).all():
        raise InputError(f"{user} needs a Box of actions with finite bounds, not {space}. {remedy}")


def _head(inputs: int, space: Any, settings: ModelSettings) -> nn.Layer:
    if not isinstance(space, Box):
        return _LogitsHead(inputs, space)
    if settings.distribution != "gaussian":
        require_bounds(
            space, f"distribution={settings.distribution}", "Set distribution=gaussian, or bound the space."
        )
    return (
        _BetaHead(inputs, space)
        if settings.distribution == "beta"
        else _GaussianHead(inputs, space, settings)
    )


class _LogitsHead(nn.Layer):
    def __init__(self, inputs: int, space: Any) -> None:
        super().__init__()
        self.logits = linear(inputs, spaces.width(space), _POLICY_GAIN)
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
        self.loc = linear(inputs, size, _POLICY_GAIN)
        self.log_scale = self.create_parameter(
            [size], default_initializer=nn.initializer.Constant(settings.initial_log_scale)
        )
        self.scale_shift = linear(inputs, size, _POLICY_GAIN) if settings.state_dependent_scale else None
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
        self.shapes = linear(inputs, 2 * spaces.size(space), _POLICY_GAIN)

    def forward(self, features: Tensor) -> Distribution:
        alpha, beta = (F.softplus(self.shapes(features)) + 1).chunk(2, -1)
        return distributions.Beta(alpha, beta, self.low, self.high)
