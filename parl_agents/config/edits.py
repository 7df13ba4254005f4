"""Notices edits to a stored config that change what its checkpoint means."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

from parl_agents._references import comparable
from parl_agents.config import config_file, seals
from parl_agents.config.config import Config
from parl_agents.errors import InputError
from parl_agents.settings.base import PRIVATE

OF_THE_TASK = (
    "env",
    "env_kwargs",
    "wrappers",
    "frame_skip",
    "clip_rewards",
    "terminal_on_life_loss",
    "sticky_actions",
)
_OF_THE_INPUTS = ("observation_scale", "frame_normalization")
_OF_LEARNING_ALONE = ("precision", "latent_loss_coeff", "latent_kl_coeff")
_CRCS: dict[tuple[str, str], int] = {}


def checksums(config: Config) -> dict[str, int | str]:
    """Return the checksums that a checkpoint keeps of its settings.

    One that may hold a secret gets a signature, which reveals nothing.
    """
    watched = (*_of_the_policy(config), *OF_THE_TASK, "entropy_coeff")
    return {
        key: _signature(key, value) if key in PRIVATE and value else _crc(key, value)
        for key, value in config.flat().items()
        if key in watched
    }


def of_the_task(config: Config, state: Mapping[str, Any]) -> list[str]:
    """Return the settings of the task that have changed since the checkpoint with this `state`."""
    return [key for key in edited(config, state) if key in OF_THE_TASK]


def check_policy(config: Config, state: Mapping[str, Any]) -> None:
    """Refuse an edit with which the checkpoint's weights would be another policy."""
    if changed := [key for key in edited(config, state) if key in _of_the_policy(config)]:
        raise InputError(
            f"{changed[0]} was edited in config.yaml, but the weights were learned with the old value. "
            f"Restore that value. To change it, start a new run with the new {changed[0]}, and with "
            "init_from set to this run."
        )


def _of_the_policy(config: Config) -> set[str]:
    return {*type(config.network).model_fields, *_OF_THE_INPUTS} - {*_OF_LEARNING_ALONE}


def edited(config: Config, state: Mapping[str, Any]) -> list[str]:
    """Return the watched settings that have changed since the checkpoint with this `state`."""
    flat = config.flat()

    def differs(key: str, earlier: int | str) -> bool:
        if isinstance(earlier, int):
            return earlier != _crc(key, flat[key])
        now = _signature(key, flat[key])
        # A signature by another user's key cannot be compared.
        return earlier != now and earlier.partition(":")[0] == now.partition(":")[0]

    return [
        key for key, earlier in state.get("settings", {}).items() if key in flat and differs(key, earlier)
    ]


def _crc(key: str, value: Any) -> int:
    if (known := (key, repr(value))) not in _CRCS:  # Writing YAML takes a millisecond for each setting.
        _CRCS[known] = zlib.crc32(config_file.dumps({key: comparable(value)}).encode())
    return _CRCS[known]


def _signature(key: str, value: Any) -> str:
    """Sign a setting. The first part of the result tells whose key was used."""
    return f"{seals.sign('')[:8]}:{seals.sign(config_file.dumps({key: value}))}"
