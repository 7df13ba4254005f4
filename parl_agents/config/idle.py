"""Names the settings that a user gave, and that the rest of the run leaves without effect."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from gymnasium.spaces import Box

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.config.config import Config
from parl_agents.envs.absent import NO_ENV
from parl_agents.envs.environment import Environment
from parl_agents.preprocessors.observations import ObservationPreprocessor
from parl_agents.settings.evolution import ESSettings
from parl_agents.settings.joint import MADDPGSettings
from parl_agents.settings.oac import OACSettings
from parl_agents.settings.offline import CQLSettings, OfflineSettings


def warn(config: Config, environment: Environment, given: Mapping[str, Any]) -> None:
    """Not of a value that is the class's or the recipe's own, as in a config that a run wrote."""
    groups = config.run, config.actors, config.learner, config.network, config.agent, config.environment
    fields = {key: field for group in groups for key, field in type(group).model_fields.items()}
    values = {key: value for group in groups for key, value in group}
    layers = config.recipe.layers.values()

    def is_own(key: str) -> bool:
        default = fields[key].get_default(call_default_factory=True)
        return values[key] not in (default, *(layer[key] for layer in layers if key in layer))

    for keys, reason in _idle(config, environment):
        if odd := [key for key in keys.split() if key in given and key in fields and is_own(key)]:
            warnings.warn(f"{', '.join(odd)}: that has no effect {reason}.", stacklevel=4)
    if config.replay and not config.run.dataset and config.run.steps < config.replay.learning_starts:
        warnings.warn(
            f"The run ends before learning_starts={config.replay.learning_starts:,}, so it learns nothing.",
            stacklevel=4,
        )


def _idle(config: Config, environment: Environment) -> Iterator[tuple[str, str]]:
    """The names of settings, and why."""
    s, network = config.learner, dict(config.network)
    acted = nests.leaves(spaces.as_nest(environment.action_space))
    if isinstance(s, (OfflineSettings, ESSettings)):
        yield "correlated_noise noise_steps", f"in {config.algorithm}, which samples no actions to learn from"
    elif not s.correlated_noise:
        yield "noise_steps", "without correlated_noise"
    elif network.get("distribution") == "beta" and all(isinstance(part, Box) for part in acted):
        yield "correlated_noise noise_steps", "on a Beta distribution"
    if not (config.agent.normalize_observations or config.agent.scale_rewards):
        yield "unit_invariant", "without normalize_observations or scale_rewards"
    if not config.agent.normalize_observations:
        yield "observation_scale", "without normalize_observations"
    elif not ObservationPreprocessor(environment.observation_space, config.agent).is_standardizing:
        yield "observation_scale", "on images and discrete observations"
    if network.get("memory") == "none":
        yield "memory_size memory_window", "without a memory"
    if isinstance(s, (CQLSettings, MADDPGSettings)) and not any(isinstance(part, Box) for part in acted):
        yield "action_samples entropy_coeff exploration_noise", "on discrete actions"
    if config.replay and not config.replay.hindsight:
        yield "hindsight_fraction", "without hindsight=true"
    if config.replay and not config.replay.prioritized:
        yield "priority_exponent importance_exponent", "without prioritized=true"
    if getattr(s, "mixer", None) == "vdn":
        yield "mixer_size", "with mixer=vdn"
    if isinstance(s, OACSettings) and network.get("critics") == 1:
        yield "beta", "with one critic"
    if isinstance(s, OfflineSettings) and not s.needs_rewards:
        yield "gamma scale_rewards clip_rewards", f"in {config.algorithm}, which reads no rewards"
    if config.env == NO_ENV:
        yield "num_envs eval_episodes log_info frame_skip", "without an environment"
