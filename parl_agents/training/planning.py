"""Makes a run's complete config: from a recipe and what the user set, or from a stored one and changes."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._references import NOT_IMPORTABLE, comparable, name_of, reference_to
from parl_agents.config import env_counts, policy_mapping, presets, recipes
from parl_agents.config.config import NAMES, Config, check_names, overridden_arguments, part_of
from parl_agents.config.recipes import Recipe
from parl_agents.config.trust import named
from parl_agents.envs import lookup
from parl_agents.envs.calls import WarnOnce
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.envs.lookup import lent
from parl_agents.envs.spec import NO_ENV, EnvironmentSpec
from parl_agents.errors import InputError
from parl_agents.settings.base import RunContext
from parl_agents.settings.groups import (
    CLUSTER_SETTINGS,
    ActorSettings,
    EnvSettings,
    RunSettings,
    TeamSettings,
)
from parl_agents.settings.models import ModelSettings

_CHANGEABLE = {
    *RunSettings.model_fields,
    *ActorSettings.model_fields,
    *("compile", "log_info", "cost_limits", "autoreset_mode"),
    *("eval_env_kwargs", "eval_opponent", "opponent_pool", "pool_share"),
} - {"seed", "init_from", "preset"}
"""The settings that a resume may change."""


def plan(
    algorithm: Any,
    env: Any,
    model: Any,
    settings: Mapping[str, Any],
    data_spaces: tuple[Any, Any] | None = None,
) -> tuple[Config, Any]:
    """Return the config and the environment of a new run, from the user's `settings` and the defaults.

    A run without an environment gives the `data_spaces` of its dataset, and gets an `EnvironmentSpec`.
    """
    recipe = recipes.of(algorithm)
    given = _as_given(settings, recipe)
    presets.check(presets.names(given), recipe)
    has_own_model = model is not None or recipe.model_settings is None
    if has_own_model and (unused := part_of(given, recipe.groups["network"])):
        raise InputError(
            f"{', '.join(unused)} can be used only with the built-in model, and this run has its own. Leave "
            "it out."
        )
    if NOT_IMPORTABLE in (env, model):
        raise InputError(
            f"This config's env or model is {NOT_IMPORTABLE}, as happens with a lambda. Give it again, as "
            "ENV or --model."
        )

    env = lent(env, env_seeds(RunSettings.parse(part_of(given, RunSettings)).seed, Stream.TRAINING, 1))
    hidden = ModelSettings.parse({"critic_only": given.get("critic_only", [])}).critic_only
    if data_spaces:
        probe = EnvironmentSpec.of_spaces(*data_spaces, hidden, **part_of(given, EnvSettings))
    else:
        probe = _probe(env, hidden, given)
    _check_fit(recipe, probe, given)

    tuned = _defaults(recipe, env, probe, given, has_own_model)
    if "env_kwargs" in tuned and "env_kwargs" in given:
        given["env_kwargs"] = tuned["env_kwargs"] | probe.settings.env_kwargs
    tuned |= TeamSettings().model_dump() if probe.agents else {}
    names = {"algorithm": recipe.name, "env": name_of(env), "model": name_of(model)}
    flat = env_counts.fitted(tuned | given | names, {*given, *(["num_envs"] if probe.own_copies else [])})
    env_counts.check(flat, probe)
    config = Config.parse(flat, recipe)
    config.learner.check_intent(given)
    _check_cluster(config, given)

    keywords: dict[str, Any] = config.environment.model_dump() | {"critic_only": config.critic_only}
    if data_spaces:
        environment = EnvironmentSpec.of_spaces(*data_spaces, **keywords)
    else:
        overridden_arguments(env, config.environment.env_kwargs)
        environment = Environment(env, **keywords)
    env_counts.check_sharing(environment, config.actors.actors, config.run.eval_every)
    return dataclasses.replace(config, environment=environment.settings), environment


def replan(
    config: Config, changes: Mapping[str, Any], steps: int, seconds: float, mean_return: float | None
) -> Config:
    """Return the config with which a run goes on from where it stands. A limit that was reached is lifted."""
    check_names(changes, config.recipe)
    flat, s = config.flat(), config.run
    changeable = _CHANGEABLE | {key for key, value in flat.items() if comparable(value) == NOT_IMPORTABLE}
    # A setting that names code may be given as it stands, which is how the user names it again.
    again = changes.keys() & {key.partition(".")[0] for key in named(flat)}
    changeable |= {key for key in again if _as_stored(key, changes[key]) == flat[key]}
    if fixed := sorted(changes.keys() - changeable):
        raise InputError(
            f"{fixed[0]} cannot change within a run. Start a new run with init_from set to this one."
        )
    if s.minutes is not None and seconds >= 60 * s.minutes:
        flat["minutes"] = None
    if s.until_return is not None and mean_return is not None and mean_return >= s.until_return:
        flat["until_return"] = None
    if changes.get("actors") in (0, "0") or not changes.get("cluster", flat["cluster"]):
        flat = {key: value for key, value in flat.items() if key not in CLUSTER_SETTINGS}
    elif flat["cluster_key"] is False:  # Only the user, and no stored run, decides to do without a key.
        flat["cluster_key"] = None
    flat |= changes
    if "wrappers" in changes:
        flat["wrappers"] = _as_stored("wrappers", changes["wrappers"])
    flat = config.recipe.family.resumed(config, changes, flat)
    new = Config.parse(flat, config.recipe)
    if new.run.steps < min(s.steps, steps):
        raise InputError(f"steps is the new total, and the run has {steps:,} already. Give a larger number.")
    if "minutes" in changes and new.run.minutes is not None:  # They count from now.
        new = Config.parse(flat | {"minutes": new.run.minutes + seconds / 60}, config.recipe)
    _check_cluster(new, changes)
    unused: tuple[str, ...] = () if new.actors.cluster else CLUSTER_SETTINGS
    if new.actors.cluster_key is None:
        unused += ("cluster_key",)
    return dataclasses.replace(new, trust=config.trust.without(*changes, *unused))


def check_effects(config: Config, environment: EnvironmentSpec, given: Mapping[str, Any]) -> None:
    """Refuse the settings that the user has `given`, and that the rest of the run leaves without effect.

    A value that is the class's default or a recipe's or preset's passes, since a run's config has them all.
    """
    parts = config.run, config.actors, config.learner, config.network, config.agent, config.environment
    fields = {key: one for part in parts for key, one in type(part).model_fields.items()}
    values = {key: value for part in parts for key, value in part}
    names = config.recipe.section_names(environment.kinds, values, config.has_own_model)
    sections = [config.recipe.sections.get(name, {}) for name in names]
    chosen = presets.names(values)
    sections.append(presets.settings_for(chosen, config.recipe, environment.kinds, config.has_own_model))

    def is_own(key: str) -> bool:
        default = fields[key].get_default(call_default_factory=True)
        return values[key] not in (default, *(section[key] for section in sections if key in section))

    context = RunContext(
        values | {"algorithm": config.algorithm},
        nests.leaves(spaces.as_nest(environment.observation_space)),
        [isinstance(one, Box) for one in nests.leaves(spaces.as_nest(environment.action_space))],
        config.has_own_model,
    )
    found = [pair for part in parts for pair in part.without_effect(context)]
    if config.env == NO_ENV:
        found.append(("num_envs eval_episodes log_info frame_skip", "without an environment"))
    for keys, reason in found:
        if odd := [key for key in keys.split() if key in given and key in fields and is_own(key)]:
            raise InputError(f"{', '.join(odd)} has no effect {reason}. Leave it out.")


def _defaults(
    recipe: Recipe, env: Any, environment: EnvironmentSpec, given: Mapping[str, Any], has_own_model: bool
) -> dict[str, Any]:
    """Return the presets' settings over the recipe's, adapted to the environment and to what is `given`."""
    chosen = presets.names(given)
    published = presets.settings_for(chosen, recipe, environment.kinds, has_own_model)
    if "repeat_action_probability" in environment.settings.env_kwargs:  # It is ALE's name for the same.
        published.pop("sticky_actions", None)
    if "env_kwargs" in published and not _are_ids(env):
        del published["env_kwargs"]
        _check_all_actions(environment)
    sections = recipe.section_names(environment.kinds, {**published, **given}, has_own_model)
    tuned = {} if presets.replaces_recipe(chosen) else recipe.settings_for(sections)
    tuned = {key: one for key, one in tuned.items() if key in recipe.setting_names}
    adapted = recipe.family.defaults(recipe, tuned | published, given, environment)
    if "data_parallel" in given:  # It enlarges a recipe's run, but a published one keeps its size.
        alone = recipe.family.defaults(
            recipe, tuned | published, {**given, "data_parallel": False}, environment
        )
        adapted |= {key: alone[key] for key in ("steps", "num_envs") if key in published}
    return adapted


def _are_ids(env: Any) -> bool:
    """Tell whether `env`, or each task of it, is a registered id, which takes keyword arguments."""
    return all(isinstance(maker, EnvSpec) for maker in lookup.makers(env))


def _check_all_actions(game: EnvironmentSpec) -> None:
    """Refuse a game that a preset cannot give the full action set, unless it has it or the user chose."""
    if (
        0 < (count := spaces.options(game.action_space)) < 18
        and "full_action_space" not in game.settings.env_kwargs
    ):
        raise InputError(
            f"The preset plays with all 18 actions, and this game has {count}. "
            "Make it with full_action_space=True, or name it by its id."
        )


def _as_given(settings: Mapping[str, Any], recipe: Recipe) -> dict[str, Any]:
    """Check the names of the user's settings, and return them in the form in which a config keeps them."""
    # Every algorithm and every model can do without a memory.
    given = {key: value for key, value in settings.items() if key != "memory" or value != "none"}
    check_names(given, recipe)
    given = {key: value for key, value in given.items() if key not in NAMES}
    if "wrappers" in given:
        given["wrappers"] = _as_stored("wrappers", given["wrappers"])
    if "fixed_agents" in given:
        given["fixed_agents"] = policy_mapping.named(given["fixed_agents"])
    if isinstance(given.get("init_from"), os.PathLike):
        given["init_from"] = os.fspath(given["init_from"])
    return given


def _as_stored(key: str, value: Any) -> Any:
    if key == "wrappers" and isinstance(value, (list, tuple)):
        return list(map(_named_wrapper, value))
    return name_of(value) if callable(value) else value


def _named_wrapper(wrapper: Any) -> Any:
    if isinstance(wrapper, dict):
        return {_named_wrapper(key): arguments for key, arguments in wrapper.items()}
    if not callable(wrapper):
        return wrapper
    if name := reference_to(wrapper):
        return name
    raise InputError(
        f"The wrapper {wrapper} cannot be imported by name. "
        "Apply it in a callable that makes the environment."
    )


def _probe(env: Any, critic_only: list[str], given: dict[str, Any]) -> EnvironmentSpec:
    """Look at the environment. Add `vectorize` to `given` if a user's id has a usable vector form."""
    settings = part_of(given, EnvSettings)
    needs_single = settings.get("wrappers") or settings.get("stagger_episodes")
    if "vectorize" not in settings and not needs_single and lookup.offers_vector(lookup.find(env)):
        try:
            probe = Environment(env, WarnOnce(silent=True), critic_only, **settings, vectorize=True)
            given["vectorize"] = True
            return probe
        except InputError as error:
            warnings.warn(f"The vector_entry_point of {env} is not used. {error}", stacklevel=5)
    return Environment(env, WarnOnce(silent=True), critic_only, **settings)


def _check_fit(recipe: Recipe, environment: EnvironmentSpec, given: Mapping[str, Any]) -> None:
    """Refuse an environment that this algorithm cannot learn, and name the algorithms that can."""
    if not environment.agents and (unused := part_of(given, TeamSettings)):
        raise InputError(
            f"{', '.join(unused)} can be used only with several agents, and this environment has one. Leave "
            "it out."
        )
    if environment.settings.stagger_episodes and "atari" in environment.kinds:
        raise InputError(
            "stagger_episodes is for on-policy algorithms, and not for Atari games. Leave it out."
        )
    if reason := recipe.family.objection(recipe, environment):
        others = [recipes.of(name) for name in recipes.algorithms()]
        alike = [one for one in others if one.family.needs_environment == recipe.family.needs_environment]
        able = [one.name for one in alike if not one.family.objection(one, environment)]
        raise InputError(f"{reason}." + f" These algorithms would work: {', '.join(able)}." * bool(able))


def _check_cluster(config: Config, given: Mapping[str, Any]) -> None:
    for name in CLUSTER_SETTINGS[1:]:
        if given.get(name) not in (None, []) and not config.actors.cluster:
            raise InputError(f"{name} has no effect without cluster. Give --cluster too, or leave it out.")
