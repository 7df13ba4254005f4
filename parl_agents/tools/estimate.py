"""Estimates a policy's value from logs, without a simulator."""

from __future__ import annotations

import dataclasses
import json as json_format
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._runtime import seed_everything, streams_preserved
from parl_agents.backend.process import tune_process
from parl_agents.config import config_file
from parl_agents.config.config import Config
from parl_agents.data import policy_value
from parl_agents.data.columns import MASKS, Columns
from parl_agents.data.dataset import Dataset
from parl_agents.data.policy_value import Estimate, Policy
from parl_agents.data.rollout import PolicyInput
from parl_agents.envs.spec import EnvironmentSpec
from parl_agents.envs.vector import SOLO
from parl_agents.errors import InputError, unknown
from parl_agents.families import datasets
from parl_agents.settings.base import Count, Fraction, Natural, Settings
from parl_agents.storage import dataset_files
from parl_agents.storage.stored_run import StoredRun
from parl_agents.training import trained
from parl_agents.training.evaluation import StandIn


class _Arguments(Settings):
    gamma: Fraction
    horizon: Count | None
    seed: Natural


def estimate(
    policy: Any,
    dataset: Any = None,
    *,
    columns: Mapping[str, Any] | None = None,
    gamma: float | None = None,
    horizon: int | None = None,
    observation_space: Any = None,
    action_space: Any = None,
    stochastic: bool = False,
    seed: int = 0,
    trust: bool = False,
    **loading: Any,
) -> Estimate:
    """Estimate a policy's discounted return from a dataset, by fitted Q evaluation.

    Args:
        policy: A run or its folder, an agent, `"random"`, or a function from one observation to one action,
            or its `module:name`. It acts for one agent, and has no recurrent state.
        dataset: The logs, with rewards and in the order in which they happened. By default, the run's own.
        columns: For a table, which columns hold what. By default, the run's own.
        gamma: The discount, which may be 1. By default it is the run's, or else 0.99.
        horizon: Count only this many steps. Otherwise the value goes on past time limits.
        observation_space: For a function or `"random"`, the space if the data do not show it.
        action_space: The same for the actions.
        stochastic: Let a run sample its actions. By default it is greedy.
        seed: The seed of the sample of steps, of the fit and of the policy.
        trust: As in `load`.
        **loading: Other keywords of `load`, such as `best`.

    Returns:
        The value with its interval, the logged policy's return, and how well the data cover the policy.

    Example:
        ```py
        found = pa.estimate("runs/plant", gamma=1, horizon=24)
        print(found.value, found.interval, found.logged_return)
        ```
    """
    policy = trained.resolve_policy(policy)
    is_stored = isinstance(policy, (str, os.PathLike)) and not trained.is_rule(policy)
    if odd := sorted(loading.keys() - {*trained.LOAD_KEYWORDS}):
        raise unknown("keyword of estimate:", odd[0], trained.LOAD_KEYWORDS)
    if not is_stored and (odd := [key for key, value in loading.items() if value]):
        raise InputError(f"{odd[0]} is for a run's folder, and this policy is not one. Leave it out.")
    config = StoredRun(policy).config(loading.get("algorithm"), trust) if is_stored else None
    config = config or (None if trained.is_rule(policy) else getattr(policy, "config", None))
    if gamma is None:
        gamma = config.learner.gamma if config else 0.99
    s = _Arguments.parse({"gamma": gamma, "horizon": horizon, "seed": seed})
    given = {"columns": columns, "observation_space": observation_space, "action_space": action_space}
    logs = _read(dataset, given, config, trust)

    from parl_agents.backend.tensors import device_kept  # It loads Paddle.

    tune_process()  # The threads of BLAS would make the fit many times slower when a core is busy.
    with streams_preserved(), device_kept():
        policy = trained.load(policy, trust=trust, **loading) if is_stored else policy
        seed_everything(s.seed)
        is_rule = trained.is_rule(policy)
        act, observed, acted = (
            _rule(policy, logs, stochastic, s.seed) if is_rule else _agent(policy, logs, stochastic)
        )
        logs = logs if spaces.options(acted) else logs.without(MASKS)
        steps = Dataset(logs, observed, acted, needs_next=True, needs_next_masks=True)
        if not steps.is_ordered:
            raise logs.error(
                "its rows do not follow one another, so it does not show where episodes start. Sort the "
                "rows, or name the episode and the time in columns"
            )
        return policy_value.estimate(steps, act, s.gamma, s.horizon, s.seed)


def command(
    policy: str, dataset: Any, dataset_flag: Any, config: str | None, set: list[str], json: bool, **flags: Any
) -> None:
    """Run `parl-agents estimate`. The arguments are its flags."""
    keys = ("dataset", "gamma", *dataset_files.DESCRIPTION)
    from_file = config_file.read(config) if config else {}
    given = config_file.with_assignments({key: from_file[key] for key in keys if key in from_file}, set)
    if odd := sorted(given.keys() - {*keys, "horizon"}):
        raise unknown("setting of an estimate:", odd[0], keys)
    if dataset and dataset_flag:
        raise InputError("Give the dataset once, as DATASET or as --dataset.")
    flags["dataset"] = dataset or dataset_flag
    found = estimate(policy, **given | {key: value for key, value in flags.items() if value is not None})
    print(json_format.dumps(dataclasses.asdict(found)) if json else found)


def _read(source: Any, given: dict[str, Any], config: Config | None, trust: bool) -> Columns:
    """Read the logs. A run's `columns` apply to its own dataset, and to any other table."""
    is_own = source is None
    if is_own:
        if not (config and config.run.dataset):
            raise InputError("estimate needs the logs. Give their path, or their data frame, as dataset.")
        if trust is not True:
            config.trust.check("dataset")
        source = config.run.dataset
    if config and given["columns"] is None and (is_own or dataset_files.holds_table(source)):
        given = given | {"columns": config.run.columns}
    elif config and config.run.columns and given["columns"]:
        _check_order(config.run.columns, given["columns"])
    logs = datasets.read(dataset_files.described(source, given), needs_rewards=True)
    logs.check_ends(None)
    return logs


def _check_order(trained: Mapping[str, Any], given: Any) -> None:
    """Refuse the run's own columns in another order, which would reach the policy swapped."""
    for role in ("observations", "actions") if isinstance(given, Mapping) else ():
        old, new = trained.get(role), given.get(role)
        are_lists = isinstance(old, (list, tuple)) and isinstance(new, (list, tuple))
        if are_lists and set(map(str, old)) == set(map(str, new)) and list(old) != list(new):  # type: ignore
            raise InputError(
                f"The run was trained on the {role} {old}, in that order. Give columns the same."
            )


def _rule(rule: Any, logs: Columns, stochastic: bool, seed: int) -> tuple[Policy, Any, Any]:
    """Return a function's or random play's actions, and the two spaces."""
    if stochastic and callable(rule):
        raise InputError("stochastic is for a run's policy. A function has to add its own noise.")
    if hasattr(rule, "reset"):
        raise InputError(
            "This function has reset(), so it keeps a state, and estimate needs a policy that depends on the "
            "observation alone. Play this one with evaluate."
        )
    observed, acted = logs.own_spaces()
    if callable(rule) and isinstance(acted, Box) and logs.declared[1] is None and not logs.spaces:
        acted = Box(-np.inf, np.inf, acted.shape)  # The logged range is no bound on another policy.
    spec: Any = EnvironmentSpec.of_spaces(observed, acted, trained="here")
    [player] = (
        StandIn.of_function(spec, rule) if callable(rule) else StandIn.random(spec, seed)
    ).fixed.values()

    def act(obs: Any, mask: Any) -> Any:
        first = np.ones(len(nests.leaves(obs)[0]), bool)
        return player.act(PolicyInput(obs, first, (), mask), greedy=True).action

    return act, observed, acted


def _agent(agent: Any, logs: Columns, stochastic: bool) -> tuple[Policy, Any, Any]:
    """Return an agent's actions, and its two spaces."""
    if not hasattr(agent, "policies"):
        raise InputError(
            f"estimate takes a run, an agent, a function or 'random', not a {type(agent).__name__}."
        )
    if list(agent.policy_of) != [SOLO]:
        raise InputError(
            "A dataset holds the steps of one agent, and this run has several. Play it with evaluate."
        )
    if agent.has_memory:
        raise InputError("This policy has a memory, and estimate needs one without. Play it with evaluate.")
    both = agent.observation_space, agent.action_space
    for key, declared, own in zip(dataset_files.DESCRIPTION[1:], logs.declared, both, strict=True):
        if declared is not None and spaces.layout(declared) != spaces.layout(own):
            raise InputError(f"{key} is {declared}, and the run's is {own}. Leave it out.")
    if agent.expects_mask and MASKS[0] not in logs.arrays:
        raise logs.error("it has no action_masks, and the policy was trained with them. Add them")

    def act(obs: Any, mask: Any) -> Any:
        policy = agent.policies[SOLO]
        step = policy.step_function(greedy=not stochastic, value=False)
        return step(policy.policy_input(obs, action_mask=mask)).action

    return act, *both
