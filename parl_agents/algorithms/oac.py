"""Optimistic actor-critic (Ciosek et al., 2019): SAC, which explores toward an upper bound on Q."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import Tensor, nn

from parl_agents._nests import Nest
from parl_agents.algorithms.learner import built_in
from parl_agents.algorithms.off_policy import q_values
from parl_agents.algorithms.sac import SAC
from parl_agents.backend.engine import value_and_grad
from parl_agents.models.distributions import squash, squashed_sample
from parl_agents.settings.off_policy import OACSettings


@built_in
class OAC(SAC):
    """OAC learns as SAC does. Only the exploring policy differs."""

    settings_class: type[Any] = OACSettings
    settings: OACSettings
    compilable = True
    acts_compiled = False  # Exploring takes a gradient of its own.

    def explore(self, obs: Nest) -> Tensor:
        s, (loc, log_scale) = self.settings, self.model.policy(obs)
        gradient = upper_bound_gradient(self.model, obs, loc, s.beta, self.clips_actions)
        shifted = loc + optimistic_shift(gradient, log_scale.exp(), s.delta)
        return squashed_sample(shifted, log_scale, self.clips_actions)[0]


def upper_bound_gradient(model: nn.Layer, obs: Nest, loc: Tensor, beta: float, clips: bool = False) -> Tensor:
    """Differentiate Q_UB = μ_Q + β σ_Q at the action `squash(loc, clips)` by `loc`."""
    loc = loc.detach()
    loc.stop_gradient = False

    def upper_bound(obs: Nest) -> Tensor:
        q = paddle.stack(q_values(model, obs, squash(loc, clips)))
        return (q.mean(0) + beta * (q.max(0) - q.min(0)) / 2).sum()

    with paddle.enable_grad():
        weights = [one for one in model.parameters() if not one.stop_gradient]
        return value_and_grad(upper_bound, [loc], weights)(obs)[1].reshape(loc.shape)


def optimistic_shift(gradient: Tensor, scale: Tensor, delta: float) -> Tensor:
    """Return the move of a Gaussian's mean, by a KL of `delta`, that most follows `gradient`.

    This is proposition 1 of the paper.
    """
    natural = scale.square() * gradient
    return math.sqrt(2 * delta) * natural / ((natural * gradient).sum(-1, keepdim=True).sqrt() + 1e-5)
