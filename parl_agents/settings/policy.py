"""The settings that decide what a policy's weights mean, and that `init_from` takes over with them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from parl_agents.errors import InputError
from parl_agents.settings.groups import AgentSettings
from parl_agents.settings.models import ControlModelSettings, ModelSettings, QModelSettings

SETTINGS = "settings.json"
"""In a file of `agent.save`, the name of the array that holds them as the bytes of JSON."""
OF_THE_INPUTS = [name for name in AgentSettings.model_fields if name != "scale_rewards"]
OF_THE_FRAMES = ["frame_size", "frame_stack", "grayscale"]
_OF_TRAINING = {"precision", "initial_log_scale", "latent_loss_coeff", "latent_kl_coeff"}
OF_THE_NETWORK = {
    name for kind in (ModelSettings, ControlModelSettings, QModelSettings) for name in kind.model_fields
} - _OF_TRAINING


def policy_settings(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the network, normaliser and frame settings out of those of a run. None of them names code."""
    return {key: one for key, one in flat.items() if key in (*OF_THE_INPUTS, *OF_THE_FRAMES, *OF_THE_NETWORK)}


def check_alike(stored: Mapping[str, Any], given: Mapping[str, Any], source: str) -> None:
    """Refuse settings under which every array of `source` would still fit, and be another policy."""
    for key in ("activation", "distribution", "observation_scale", "frame_normalization"):
        if key in stored and given.get(key, stored[key]) not in (stored[key], str(stored[key])):
            raise InputError(
                f"Cannot use {source}: it learned with {key}={stored[key]}, and with {key}={given[key]} the "
                f"same weights are another policy. Train with {key}={stored[key]}."
            )
