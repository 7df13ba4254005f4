"""Distributions over actions. They are in the environment's units, and an action's own axis is the last."""

from parl_agents.models.distributions.base import Distribution, Nested
from parl_agents.models.distributions.continuous import Beta, Deterministic, Gaussian, SquashedGaussian
from parl_agents.models.distributions.discrete import Bernoulli, Categorical, MultiCategorical

__all__ = [
    "Bernoulli",
    "Beta",
    "Categorical",
    "Deterministic",
    "Distribution",
    "Gaussian",
    "MultiCategorical",
    "Nested",
    "SquashedGaussian",
]
