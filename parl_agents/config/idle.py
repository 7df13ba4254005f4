"""Refuses the settings that a user gave, and that the rest of the run leaves without effect."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.config import recipes
from parl_agents.config.config import Config
from parl_agents.envs.environment import Environment
from parl_agents.envs.spec import NO_ENV
from parl_agents.errors import InputError
from parl_agents.preprocessors.observations import ObservationPreprocessor
from parl_agents.settings.algorithms import OPTIMIZERS
from parl_agents.settings.evolution import ESSettings
from parl_agents.settings.joint import MADDPGSettings
from parl_agents.settings.oac import OACSettings
from parl_agents.settings.offline import CQLSettings, OfflineSettings


def check(config: Config, environment: Environment, given: Mapping[str, Any]) -> None:
    """A value that is the class's or the recipe's own passes, as a config that a run wrote has them all."""
    groups = config.run, config.actors, config.learner, config.network, config.agent, config.environment
    fields = {key: field for group in groups for key, field in type(group).model_fields.items()}
    values = {key: value for group in groups for key, value in group}
    memory = None if values.get("memory") == "none" else values.get("memory")
    names = recipes.layer_names(environment.kinds, memory, config.has_own_model)
    layers = [config.recipe.layers.get(name, {}) for name in names]

    def is_own(key: str) -> bool:
        default = fields[key].get_default(call_default_factory=True)
        return values[key] not in (default, *(layer[key] for layer in layers if key in layer))

    for keys, reason in _idle(config, environment):
        if odd := [key for key in keys.split() if key in given and key in fields and is_own(key)]:
            raise InputError(f"{', '.join(odd)}: that has no effect {reason}. Leave it out.")
    if config.replay and not config.run.dataset and config.run.steps < config.replay.learning_starts:
        warnings.warn(
            f"The run ends before learning_starts={config.replay.learning_starts:,}, so it only fills its "
            "replay buffer. Resume it with more steps to learn.",
            stacklevel=4,
        )


def _idle(config: Config, environment: Environment) -> Iterator[tuple[str, str]]:
    """The names of settings, and why."""
    s, network = config.learner, dict(config.network)
    acted = nests.leaves(spaces.as_nest(environment.action_space))
    observed = nests.leaves(spaces.as_nest(environment.observation_space))
    is_box = [isinstance(part, Box) for part in acted]

    if isinstance(s, (OfflineSettings, ESSettings)):
        yield "correlated_noise noise_steps", f"in {config.algorithm}, which samples no actions to learn from"
    elif not s.correlated_noise:
        yield "noise_steps", "without correlated_noise"
    elif network.get("distribution") == "beta" and all(is_box):
        yield "correlated_noise noise_steps", "on a Beta distribution"
    if s.optimizer not in OPTIMIZERS:
        yield "optimizer_epsilon", "on an optimizer factory, which sets its own"

    if not config.agent.normalize_observations:
        yield "observation_scale", "without normalize_observations"
    elif not ObservationPreprocessor(environment.observation_space, config.agent).is_standardizing:
        yield "observation_scale", "on images and discrete observations"
    if not any(spaces.image_shape(part) and part.dtype == np.uint8 for part in observed):
        yield "frame_normalization", "without uint8 images"

    if not any(is_box):
        yield "distribution state_dependent_scale initial_log_scale min_log_scale", "on discrete actions"
        if isinstance(s, (CQLSettings, MADDPGSettings)):
            yield "action_samples entropy_coeff exploration_noise", "on discrete actions"
    if network.get("distribution") == "beta":
        yield "state_dependent_scale initial_log_scale min_log_scale", "on a Beta distribution"
    if not config.has_own_model:
        memory = network.get("memory", "none")
        if memory == "none":
            yield "memory_size sequence_length burn_in", "without a memory"
        if memory != "transformer":
            yield "memory_window", "without memory=transformer"
        if memory != "latent":
            yield "latent_size latent_loss_coeff latent_kl_coeff", "without memory=latent"

    if config.replay and not config.replay.hindsight:
        yield "hindsight_fraction", "without hindsight=true"
    if config.replay and not config.replay.prioritized:
        yield "priority_exponent importance_exponent", "without prioritized=true"
    if getattr(s, "mixer", None) == "vdn":
        yield "mixer_size", "with mixer=vdn"
    if getattr(s, "baseline", None) is False:
        yield "vf_loss_coeff", "without baseline=true"
    if getattr(s, "learn_temperature", None) is False:
        yield "target_entropy", "without learn_temperature=true"
    if getattr(s, "target_noise", None) == 0:
        yield "target_noise_clip", "without target_noise"
    if isinstance(s, OACSettings) and network.get("critics") == 1:
        yield "beta", "with one critic"
    if isinstance(s, OfflineSettings) and not s.needs_rewards:
        yield "gamma scale_rewards clip_rewards", f"in {config.algorithm}, which reads no rewards"
    if config.env == NO_ENV:
        yield "num_envs eval_episodes log_info frame_skip", "without an environment"
