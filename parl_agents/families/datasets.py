"""Opens a run's dataset, for the families that learn from one."""

from __future__ import annotations

from typing import Any

from parl_agents import _spaces as spaces
from parl_agents.config.config import Config
from parl_agents.data.columns import KEYS, MASKS, Columns
from parl_agents.data.dataset import Dataset
from parl_agents.envs.spec import NO_ENV, EnvironmentSpec
from parl_agents.envs.vector import SOLO
from parl_agents.errors import InputError
from parl_agents.storage import dataset_files
from parl_agents.storage.checkpoints import Checkpoint


def read(source: Any, needs_rewards: bool) -> Columns:
    """Read a dataset from its path or its arrays, unless it has been read already."""
    columns = source if isinstance(source, Columns) else dataset_files.read(source)
    columns.check_form(KEYS[: 4 if needs_rewards else 2])
    return columns


def fitted(
    columns: Columns,
    config: Config,
    environment: EnvironmentSpec,
    checkpoint: Checkpoint | None,
    needs_next_masks: bool,
    needs_rewards: bool = True,
    held_out: float = 0.0,
) -> Dataset:
    """Check the data against the environment and a resumed run's `checkpoint`, and return them."""
    if environment.agents:
        raise InputError(
            "A dataset holds the steps of one agent, and this environment has several. Leave one of them out."
        )
    if checkpoint and not checkpoint.state.get("dataset"):
        raise InputError("This run began without a dataset. Begin a new one on it, with init_from.")
    own = environment.source_space, environment.action_space
    for key, declared, space in zip(dataset_files.DESCRIPTION[1:], columns.declared, own, strict=True):
        is_derived = key == "observation_space" and config.env == NO_ENV  # Keys or frames may be left out.
        if declared is not None and declared != space and not is_derived:
            raise InputError(f"{key} is {declared}, and the run's is {space}. Leave it out.")
    has_masks = MASKS[0] in columns.arrays
    if config.env == NO_ENV and has_masks and spaces.options(environment.action_space):
        environment.masked_agents = checkpoint.state["masked_agents"] if checkpoint else [SOLO]
    if needs_rewards and not checkpoint:
        columns.check_ends(environment.time_limit)
        if needs_next_masks and environment.masked_agents and not has_masks:
            raise columns.error(
                f"it has no action masks, and the environment has, so {config.algorithm} would learn from "
                "the values of forbidden actions. Record it again, add action_masks with a row for each "
                "observation, or use iql"
            )

    def without(keys: tuple[str, ...]) -> Dataset:
        used = columns.without(keys if environment.masked_agents else keys + MASKS)
        both = environment.observation_space, environment.action_space
        clip, limit = config.environment.clip_rewards, environment.time_limit
        return Dataset(used, *both, needs_rewards, held_out, clip, limit, needs_next_masks)

    dataset = without(())
    if checkpoint and checkpoint.state["dataset"] != dataset.checksum:
        # The run may be from a release that did not read optional arrays under their other names.
        dataset = without(tuple(key for key in columns.renamed if key not in KEYS[:2]))
        if checkpoint.state["dataset"] != dataset.checksum:
            raise columns.error(
                "these are not the data that the run has learned from so far. Pass those as dataset, "
                "or begin a new run on these with init_from"
            )
    return dataset
