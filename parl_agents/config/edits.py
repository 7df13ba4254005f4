"""Notices edits to a stored config that change what its checkpoint means."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Mapping
from typing import Any

from parl_agents.config import config_file
from parl_agents.config.config import Config

_OF_THE_TASK = (
    "env",
    "env_kwargs",
    "wrappers",
    "frame_skip",
    "clip_rewards",
    "terminal_on_life_loss",
    "sticky_actions",
)


def checksums(config: Config) -> dict[str, int]:
    """For a checkpoint to keep."""
    watched = (*type(config.network).model_fields, *_OF_THE_TASK, "entropy_coeff")
    flat = {key: value for key, value in config.flat().items() if key in watched and key != "precision"}
    return {key: zlib.crc32(config_file.dumps({key: value}).encode()) for key, value in flat.items()}


def warn(config: Config, state: Mapping[str, Any], resuming: bool) -> None:
    """`state` is the checkpoint's."""
    now = checksums(config)
    for key, earlier in state.get("settings", {}).items():
        if now.get(key, earlier) == earlier:
            continue
        if key in type(config.network).model_fields:
            effect = "the weights were learned with the old value"
        elif not resuming:
            continue
        elif key in _OF_THE_TASK:
            effect = "the best checkpoint, and any replay buffer, are of the old task"
        elif config.replay:
            effect = "it is only the initial temperature, and the checkpoint's holds. A callback can set it"
        else:
            continue
        warnings.warn(f"{key} was edited in config.yaml since the checkpoint, but {effect}.", stacklevel=3)
