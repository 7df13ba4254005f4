"""The complete config of a run, from a recipe and from what the user set."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parl_agents._references import NOT_IMPORTABLE, name_of, reference_to, resolve
from parl_agents.config import (
    config_file,
    copy_counts,
    data_parallel,
    env_arguments,
    policy_mapping,
    recipes,
)
from parl_agents.config.recipes import Recipe
from parl_agents.config.trust import ENV_ARGUMENTS, Trust, named, names_code
from parl_agents.envs import lookup
from parl_agents.envs.environment import Environment, Stream, env_seeds
from parl_agents.envs.instances import lent
from parl_agents.envs.spec import NO_ENV
from parl_agents.envs.warn_once import WarnOnce
from parl_agents.errors import InputError
from parl_agents.settings.algorithms import AlgorithmSettings
from parl_agents.settings.base import Settings
from parl_agents.settings.groups import (
    CLUSTER_SETTINGS,
    ActorSettings,
    AgentSettings,
    EnvSettings,
    RunSettings,
    TeamSettings,
)
from parl_agents.settings.joint import JointSettings
from parl_agents.settings.models import ModelSettings, NetworkSettings
from parl_agents.settings.off_policy import OffPolicySettings
from parl_agents.settings.offline import OfflineSettings
from parl_agents.settings.sb3_names import unknown_setting
from parl_agents.storage.run_folder import RunFolder

_NAMES = ("algorithm", "env", "model")


@dataclass(frozen=True)
class Config:
    recipe: Recipe
    env: str
    model: str | None
    """None for the algorithm's own."""
    run: RunSettings
    actors: ActorSettings
    learner: AlgorithmSettings
    network: NetworkSettings
    agent: AgentSettings
    environment: EnvSettings
    team: TeamSettings | None
    """None with one agent."""
    trust: Trust = dataclasses.field(default_factory=Trust, compare=False)
    """Whatever imports, calls or contacts what a setting names has to ask this first."""

    @staticmethod
    def parse(flat: Mapping[str, Any], recipe: Recipe | None = None) -> Config:
        """Validate names and settings that all stand at one level, as in `config.yaml`."""
        if missing := [name for name in ("algorithm", "env") if not isinstance(flat.get(name), str)]:
            raise InputError(f"No {missing[0]} was given.")
        recipe = recipe or recipes.of(flat["algorithm"])
        _check_names(flat, recipe)
        parsed: dict[str, Any] = {name: one.parse(_part(flat, one)) for name, one in _groups(recipe).items()}
        parsed["team"] = parsed["team"] if _part(flat, TeamSettings) else None
        return Config(recipe, flat["env"], flat.get("model"), **parsed)

    @staticmethod
    def stored(flat: Mapping[str, Any], folder: Path, trust: bool, algorithm: Any = None) -> Config:
        """`parse` for settings that were read in a run's `folder`, and so may be a stranger's."""
        trusted = Trust.of(flat, folder, trust)
        if algorithm is None:
            trusted.check("algorithm")
        try:
            config = Config.parse(flat, _stored_recipe(flat.get("algorithm"), algorithm))
        except InputError as error:
            raise InputError(f"{RunFolder(folder).config}: {error}") from None
        return dataclasses.replace(config, trust=trusted.without("algorithm"))

    @staticmethod
    def read(folder: RunFolder, algorithm: Any = None, trust: bool = False) -> Config:
        """That of a stored run. `algorithm` stands in for a class that cannot be imported by name."""
        if not folder.config.is_file():
            raise InputError(f"{folder.path} is not a run folder: it has no config.yaml.")
        config = Config.stored(config_file.read(folder.config, stored=True), folder.root, trust, algorithm)
        is_doubtful = config.critic_only and config.environment.central_critic and folder.checkpoints.exist()
        if is_doubtful and "critic_only" not in folder.checkpoints.read().state:
            warnings.warn(
                f"{folder.path} is from a release that ignored critic_only beside central_critic, so its "
                f"actors see {', '.join(config.critic_only)}. Train it anew to hide that.",
                stacklevel=2,
            )
            return dataclasses.replace(config, network=config.network.model_copy(update={"critic_only": []}))
        return config

    @property
    def algorithm(self) -> str:
        return self.recipe.name

    @property
    def has_own_model(self) -> bool:
        return self.model is not None or self.recipe.model_settings is None

    @property
    def critic_only(self) -> list[str]:
        return getattr(self.network, "critic_only", [])

    @property
    def replay(self) -> OffPolicySettings | None:
        """The learner's settings, if it has a replay buffer."""
        return self.learner if isinstance(self.learner, OffPolicySettings) else None

    def flat(self) -> dict[str, Any]:
        """What `parse` takes. A user's model has no model settings."""
        flat = {name: getattr(self, name) for name in _NAMES}
        for name in _groups(self.recipe):
            if getattr(self, name) and not (name == "network" and self.has_own_model):
                # The environment's arguments may hold tuples and infinities, which JSON lacks.
                flat |= getattr(self, name).model_dump(mode="python" if name == "environment" else "json")
        return flat

    def find_env(self, given: Any = None, env_kwargs: Mapping[str, Any] | None = None) -> Environment:
        """The run's environment, or `given` in its place, with the run's settings. What is passed wins."""
        kwargs, is_other = self.environment.env_kwargs, given is not None and name_of(given) != self.env
        passed = EnvSettings.parse({"env_kwargs": {} if env_kwargs is None else env_kwargs}).env_kwargs
        if is_other:
            kwargs = env_arguments.for_another(given, kwargs, passed)
        elif given is not None and self.env == NOT_IMPORTABLE:
            kwargs = env_arguments.left_open(given, kwargs)
        self.trust.check("wrappers")
        if not names_code(given):
            self.trust.check(
                *(f"{one}.{key}" for one in ENV_ARGUMENTS for key in kwargs if key not in passed)
            )
        settings: dict[str, Any] = self.environment.model_dump() | {"env_kwargs": kwargs | passed}
        if given is not None and not lookup.has_vector(lookup.find(given)):
            settings["vectorize"] = False
        if is_other or "repeat_action_probability" in passed:
            settings["sticky_actions"] = None  # As this environment says.
        settings["trained"] = "elsewhere" if is_other or passed else "here"
        return Environment(self._stored("env", given), critic_only=self.critic_only, **settings)

    def find_model(self, given: Any = None) -> Callable[..., Any] | None:
        """The factory of the user's model, or `given` in its place; None for the built-in one."""
        factory = self._stored("model", given)
        factory = resolve(factory) if isinstance(factory, str) else factory
        if factory is not None and (
            not callable(factory) or (hasattr(factory, "state_dict") and not isinstance(factory, type))
        ):
            raise InputError(
                "model must be a factory: (observation_space, action_space) -> Model. "
                "Each actor makes its own."
            )
        return factory

    def _stored(self, name: str, given: Any) -> Any:
        if given is None and name == "env" and self.env == NO_ENV:
            raise InputError("This run had a dataset and no environment. Name one: env=, or --set env=ID.")
        if given is None and getattr(self, name) == NOT_IMPORTABLE:
            raise InputError(
                f"This run's {name} cannot be imported by name, as with a lambda. "
                f"In Python, pass it again as {name}=."
            )
        if given is not None:
            return given
        self.trust.check(name)
        return getattr(self, name)


def plan(algorithm: Any, env: Any, model: Any, settings: Mapping[str, Any]) -> tuple[Config, Environment]:
    """The config of a new run: the user's `settings` over the recipe for this kind of environment."""
    recipe = recipes.of(algorithm)
    # Every algorithm and every model can do without a memory.
    settings = {key: value for key, value in settings.items() if key != "memory" or value != "none"}
    _check_names(settings, recipe)
    settings = {key: value for key, value in settings.items() if key not in _NAMES}
    if "wrappers" in settings:
        settings["wrappers"] = _as_stored("wrappers", settings["wrappers"])
    if "fixed_agents" in settings:
        settings["fixed_agents"] = policy_mapping.named(settings["fixed_agents"])
    if isinstance(settings.get("init_from"), os.PathLike):
        settings["init_from"] = os.fspath(settings["init_from"])
    has_own_model = model is not None or recipe.model_settings is None
    if has_own_model and (unused := _part(settings, _groups(recipe)["network"])):
        raise InputError(f"{', '.join(unused)}: that is for the built-in model, and this run has its own.")
    if NOT_IMPORTABLE in (env, model):
        raise InputError(f"This config's env or model is {NOT_IMPORTABLE}, as a lambda is. Name it anew.")

    env = lent(env, env_seeds(RunSettings.parse(_part(settings, RunSettings)).seed, Stream.TRAINING, 1))
    probe = _probe(env, settings)
    if not probe.agents and (unused := _part(settings, TeamSettings)):
        raise InputError(f"{', '.join(unused)}: that is for several agents, and this environment has one.")
    _check_fit(recipe, probe)
    chosen = recipe.settings_for(recipes.layer_names(probe.kinds, settings.get("memory"), has_own_model))
    chosen = recipes.fitted({key: chosen[key] for key in _names(recipe) if key in chosen}, settings)
    chosen |= TeamSettings().model_dump() if probe.agents else {}
    chosen |= copy_counts.for_whole_episodes(probe, chosen) if recipe.settings_class.whole_episodes else {}
    keeps_rollout = recipe.settings_class.whole_episodes or "memory" in settings
    chosen |= data_parallel.adapted(chosen, settings, grows=not (probe.is_vector or probe.is_instance))
    chosen |= copy_counts.from_environment(probe, chosen, settings, keeps_rollout)
    flat = chosen | settings | {"algorithm": recipe.name, "env": name_of(env), "model": name_of(model)}
    copy_counts.fit(flat, {*settings, *(["num_envs"] if probe.own_copies else [])})
    copy_counts.check(flat, probe)
    config = Config.parse(flat, recipe)
    config.learner.check_intent(settings)
    _check_cluster(config, settings)
    env_arguments.overridden(env, config.environment.env_kwargs)
    environment = Environment(env, critic_only=config.critic_only, **config.environment.model_dump())
    copy_counts.check_sharing(environment, config.actors.actors, config.run.eval_every)
    return dataclasses.replace(config, environment=environment.settings), environment


def replan(
    config: Config, changes: Mapping[str, Any], steps: int, seconds: float, mean_return: float | None
) -> Config:
    """The config with which a run goes on from where it stands. An early stop that was reached is lifted."""
    _check_names(changes, config.recipe)
    flat, s = config.flat(), config.run
    changeable = {*RunSettings.model_fields, *ActorSettings.model_fields, "compile", "log_info"}
    changeable |= {"eval_env_kwargs", "eval_opponent", "opponent_pool", "pool_share", "autoreset_mode"}
    changeable -= {"seed", "init_from"}
    changeable |= {key for key, value in flat.items() if value == NOT_IMPORTABLE}
    # A setting that names code may be given as it stands, which is how the user names it again.
    again = changes.keys() & {key.partition(".")[0] for key in named(flat)}
    changeable |= {key for key in again if _as_stored(key, changes[key]) == flat[key]}
    if fixed := sorted(changes.keys() - changeable):
        raise InputError(
            f"{fixed[0]} cannot change within a run. Begin a new one with init_from set to this one."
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
    if config.learner.keeps_envs_per_actor and "actors" in changes and "num_envs" not in changes:
        copy_counts.keep_for_each_actor(flat, config.actors.envs_per_process)
    else:
        copy_counts.fit(flat, changes)
        if "num_envs" not in changes and flat["num_envs"] != config.actors.num_envs:
            warnings.warn(f"num_envs rises to {flat['num_envs']}, so that each actor has one.", stacklevel=3)
    new = Config.parse(flat, config.recipe)
    if new.run.steps < min(s.steps, steps):
        raise InputError(f"steps is the new total, and the run has {steps:,} already.")
    if "minutes" in changes and new.run.minutes is not None:  # From now.
        new = Config.parse(flat | {"minutes": new.run.minutes + seconds / 60}, config.recipe)
    _check_cluster(new, changes)
    unused: tuple[str, ...] = () if new.actors.cluster else CLUSTER_SETTINGS
    unused += ("cluster_key",) * (new.actors.cluster_key is None)
    return dataclasses.replace(new, trust=config.trust.without(*changes, *unused))


def _as_stored(key: str, value: Any) -> Any:
    if key == "wrappers" and isinstance(value, (list, tuple)):
        return list(map(_named_wrapper, value))
    return name_of(value) if callable(value) else value


def _check_cluster(config: Config, given: Mapping[str, Any]) -> None:
    for name in CLUSTER_SETTINGS[1:]:
        if given.get(name) not in (None, []) and not config.actors.cluster:
            raise InputError(f"{name} has no effect without cluster. Give --cluster too, or leave it out.")


def _stored_recipe(name: Any, given: Any) -> Recipe:
    if ":" not in str(name):
        recipe = recipes.of(name)
        if given is not None and recipes.of(given).algorithm is not recipe.algorithm:
            raise InputError(f"this run's algorithm is {name}, and no other can take its place.")
        return recipe
    if given is not None:
        return recipes.of(given)
    try:
        return recipes.of(name)
    except InputError as error:
        raise InputError(
            f"this run's algorithm, {name}, cannot be imported. {error} In Python, pass the class as "
            "algorithm=. For the command line, put it in a module, and name that in this file."
        ) from None


def _groups(recipe: Recipe) -> dict[str, type[Settings]]:
    return {
        "run": RunSettings,
        "actors": ActorSettings,
        "learner": recipe.settings_class,
        "network": recipe.model_settings or NetworkSettings,
        "agent": AgentSettings,
        "environment": EnvSettings,
        "team": TeamSettings,
    }


def _part(flat: Mapping[str, Any], group: type[Settings]) -> dict[str, Any]:
    return {key: value for key, value in flat.items() if key in group.model_fields}


def _names(recipe: Recipe) -> list[str]:
    return [key for group in _groups(recipe).values() for key in group.model_fields]


def _check_fit(recipe: Recipe, environment: Environment) -> None:
    """Refuse an environment that this algorithm cannot learn, and name those that can."""
    space = environment.action_space
    each = list(space.values()) if environment.agents else [space]

    def objection(one: Recipe) -> str | None:
        is_team = environment.agents and not environment.is_turn_based
        if issubclass(one.settings_class, JointSettings) and not is_team:
            return f"{one.name} needs several agents that act at the same time"
        if odd := [part for part in each if not one.settings_class.takes(part)]:
            return f"{one.name} needs {one.settings_class.action_kind}, not {odd[0]}"
        if environment.settings.central_critic and one.model_settings and "critic_only" not in _names(one):
            return f"{one.name} has no separate critic, so it cannot have a central one"
        return None

    cannot_pause = "atari" in environment.kinds or issubclass(recipe.settings_class, OffPolicySettings)
    if environment.settings.stagger_episodes and cannot_pause:
        raise InputError("stagger_episodes is for on-policy algorithms, and not for Atari games.")
    if reason := objection(recipe):
        able = [name for name in recipes.algorithms() if not objection(recipes.of(name))]
        able = [name for name in able if _is_offline(recipes.of(name)) == _is_offline(recipe)]
        raise InputError(f"{reason}. These would work: {', '.join(able)}.")


def _is_offline(recipe: Recipe) -> bool:
    return issubclass(recipe.settings_class, OfflineSettings)


def _check_names(flat: Mapping[str, Any], recipe: Recipe) -> None:
    known = [*_NAMES, *_names(recipe)]
    if twice := [key for key in recipe.settings_class.model_fields if known.count(key) > 1]:
        raise InputError(f"{recipe.name} names a setting {twice[0]}, which a run has already. Rename it.")
    for key in flat:
        if key in known:
            continue
        if owners := [other for other in recipes.algorithms() if key in _names(recipes.of(other))]:
            raise InputError(f"{recipe.name} has no setting {key!r}. These have it: {', '.join(owners)}.")
        raise unknown_setting(key, _names(recipe))


def _probe(env: Any, settings: dict[str, Any]) -> Environment:
    """Also puts `vectorize` into `settings`, where a user's id has a vector form that can serve them."""
    hidden = ModelSettings.parse({"critic_only": settings.get("critic_only", [])}).critic_only
    given = _part(settings, EnvSettings)
    for_single_copies = given.get("wrappers") or given.get("stagger_episodes")
    if "vectorize" not in given and not for_single_copies and lookup.offers_vector(lookup.find(env)):
        try:
            probe = Environment(env, WarnOnce(silent=True), hidden, **given, vectorize=True)
            settings["vectorize"] = True
            return probe
        except InputError as error:
            warnings.warn(f"The vector_entry_point of {env} is not used. {error}", stacklevel=4)
    return Environment(env, WarnOnce(silent=True), hidden, **given)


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
