"""The settings of evolution strategies."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field, field_validator

from parl_agents.settings.algorithms import AlgorithmSettings
from parl_agents.settings.base import Fraction, Integer, Positive
from parl_agents.settings.models import ModelSettings


class ESSettings(AlgorithmSettings):
    """Evolution strategies"""

    whole_episodes = True
    keeps_envs_per_actor = True
    model_settings = ModelSettings

    gamma: Fraction = 1.0
    """Discount factor γ of the returns that are ranked."""
    population: Annotated[Integer, Field(ge=2)] = 32
    """Perturbed policies in an update, in mirrored pairs. Each plays once in its actor's environments."""
    noise_scale: Positive = 0.05
    """σ: the standard deviation of the noise on each weight."""

    @field_validator("population")
    @classmethod
    def _is_even(cls, population: int) -> int:
        if population % 2:
            raise ValueError("Input should be even, as the noise is mirrored")
        return population
