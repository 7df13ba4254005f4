"""The complete config of a run, from a recipe and from what the user set."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from parl_agents._references import NOT_IMPORTABLE, name_of, reference_to, resolve
from parl_agents.envs.environment import Environment
from parl_agents.errors import InputError, unknown
from parl_agents.settings.algorithms import AlgorithmSettings
from parl_agents.settings.base import Settings
from parl_agents.settings.groups import (
    ActorSettings,
    AgentSettings,
    EnvSettings,
    RunSettings,
    TeamSettings,
)
from parl_agents.settings.models import NetworkSettings
from parl_agents.settings.off_policy import OffPolicySettings
from parl_agents.training import recipes, roles
from parl_agents.training.tally import Tally

_NAMES = ("algorithm", "env", "model")


@dataclass(frozen=True)
class Config:
    algorithm: str
    env: str
    model: str | None
    """None for the built-in model."""
    run: RunSettings
    actors: ActorSettings
    learner: AlgorithmSettings
    network: NetworkSettings
    agent: AgentSettings
    environment: EnvSettings
    team: TeamSettings | None
    """None with one agent."""

    @staticmethod
    def parse(flat: Mapping[str, Any]) -> Config:
        """Validate names and settings that all stand at one level, as in `config.yaml`."""
        if missing := [name for name in ("algorithm", "env") if not isinstance(flat.get(name), str)]:
            raise InputError(f"The config names no {missing[0]}.")
        groups = _groups(flat["algorithm"])
        _check_names(flat, flat["algorithm"])
        parsed: dict[str, Any] = {name: group.parse(_part(flat, group)) for name, group in groups.items()}
        parsed["team"] = parsed["team"] if _part(flat, TeamSettings) else None
        return Config(flat["algorithm"], flat["env"], flat.get("model"), **parsed)

    @property
    def replay(self) -> OffPolicySettings | None:
        """The learner's settings, if it has a replay buffer."""
        return self.learner if isinstance(self.learner, OffPolicySettings) else None

    def flat(self) -> dict[str, Any]:
        """What `parse` takes. A user's model has no model settings."""
        flat = {name: getattr(self, name) for name in _NAMES}
        for name in _groups(self.algorithm):
            if getattr(self, name) and (name != "network" or self.model is None):
                flat |= getattr(self, name).model_dump(mode="json")
        return flat

    def find_env(self, given: Any = None) -> Environment:
        """The run's environment, or `given` in its place, with the run's settings."""
        return Environment(self._stored("env", given), **self.environment.model_dump())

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
        if given is None and getattr(self, name) == NOT_IMPORTABLE:
            raise InputError(
                f"This run's {name} cannot be imported by name, as with a lambda. "
                f"In Python, pass it again as {name}=."
            )
        return getattr(self, name) if given is None else given


def plan(algorithm: str, env: Any, model: Any, settings: Mapping[str, Any]) -> tuple[Config, Environment]:
    """The config of a new run: the user's `settings` over the recipe for this kind of environment."""
    recipe = recipes.of(str(algorithm))
    # Every algorithm and every model can do without a memory.
    settings = {key: value for key, value in settings.items() if key != "memory" or value != "none"}
    _check_names(settings, algorithm)
    settings = {key: value for key, value in settings.items() if key not in _NAMES}
    if isinstance(settings.get("wrappers"), (list, tuple)):
        settings["wrappers"] = list(map(_named_wrapper, settings["wrappers"]))
    if "fixed_agents" in settings:
        settings["fixed_agents"] = roles.named(settings["fixed_agents"])
    if isinstance(settings.get("init_from"), os.PathLike):
        settings["init_from"] = os.fspath(settings["init_from"])
    if model is not None and (unused := _part(settings, recipe.settings_class.model_settings)):
        raise InputError(f"{', '.join(unused)}: that is for the built-in model, and this run has its own.")
    if NOT_IMPORTABLE in (env, model):
        raise InputError(f"This config's env or model is {NOT_IMPORTABLE}, as a lambda is. Name it anew.")

    probe = Environment(env, **_part(settings, EnvSettings))
    if not probe.agents and (unused := _part(settings, TeamSettings)):
        raise InputError(f"{', '.join(unused)}: that is for several agents, and this environment has one.")
    _check_fit(algorithm, probe)
    chosen = recipe.settings_for(recipes.layer_names(probe.kinds, settings.get("memory"), model is not None))
    chosen |= TeamSettings().model_dump() if probe.agents else {}
    flat = chosen | settings | {"algorithm": algorithm, "env": name_of(env), "model": name_of(model)}
    _fit_actors_and_envs(flat, settings)
    config = Config.parse(flat)
    environment = config.find_env(env)
    return dataclasses.replace(config, environment=environment.settings), environment


def replan(config: Config, tally: Tally, changes: Mapping[str, Any]) -> Config:
    """The config with which a run goes on. An early stop that has been reached is lifted."""
    _check_names(changes, config.algorithm)
    changeable = (RunSettings.model_fields.keys() | ActorSettings.model_fields.keys()) - {"seed", "init_from"}
    if fixed := sorted(changes.keys() - changeable):
        raise InputError(
            f"{fixed[0]} cannot change within a run. Begin a new one with init_from set to this one."
        )
    flat, s = config.flat(), config.run
    if s.minutes is not None and tally.seconds >= 60 * s.minutes:
        flat["minutes"] = None
    if s.until_return is not None and tally.reaches(s.until_return):
        flat["until_return"] = None
    if changes.get("actors") in (0, "0"):
        flat["cluster"] = None
    flat |= changes
    _fit_actors_and_envs(flat, changes)
    new = Config.parse(flat)
    if new.run.steps < min(s.steps, tally.steps):
        raise InputError(f"steps is the new total, and the run has {tally.steps:,} already.")
    if "minutes" in changes and new.run.minutes is not None:  # From now.
        return Config.parse(flat | {"minutes": new.run.minutes + tally.seconds / 60})
    return new


def _groups(algorithm: str) -> dict[str, type[Settings]]:
    learner = recipes.of(algorithm).settings_class
    return {
        "run": RunSettings,
        "actors": ActorSettings,
        "learner": learner,
        "network": learner.model_settings,
        "agent": AgentSettings,
        "environment": EnvSettings,
        "team": TeamSettings,
    }


def _part(flat: Mapping[str, Any], group: type[Settings]) -> dict[str, Any]:
    return {key: value for key, value in flat.items() if key in group.model_fields}


def _names(algorithm: str) -> list[str]:
    return [key for group in _groups(algorithm).values() for key in group.model_fields]


def _check_fit(algorithm: str, environment: Environment) -> None:
    """Refuse an environment that this algorithm cannot learn, and name those that can."""
    space = environment.action_space
    each = list(space.values()) if environment.agents else [space]

    def objection(name: str) -> str | None:
        settings = recipes.of(name).settings_class
        if odd := [one for one in each if not settings.takes(one)]:
            return f"{name} needs {settings.action_kind}, not {odd[0]}"
        if environment.settings.central_critic and "critic_only" not in _names(name):
            return f"{name} has no separate critic, so it cannot have a central one"
        return None

    if reason := objection(algorithm):
        able = [name for name in recipes.algorithms() if not objection(name)]
        raise InputError(f"{reason}. These would work: {', '.join(able)}.")


def _check_names(flat: Mapping[str, Any], algorithm: str) -> None:
    known = _names(algorithm)
    for key in flat:
        if key in known or key in _NAMES:
            continue
        if owners := [other for other in recipes.algorithms() if key in _names(other)]:
            raise InputError(f"{algorithm} has no setting {key!r}. These have it: {', '.join(owners)}.")
        raise unknown("setting", key, known)


def _fit_actors_and_envs(flat: dict[str, Any], given: Mapping[str, Any]) -> None:
    """Where the user set one of `actors` and `num_envs`, the recipe's value for the other gives way."""
    if flat.get("cluster") and "actors" not in given:
        flat["actors"] = flat.get("actors") or 1
    num_envs = ActorSettings.parse(_part(flat, ActorSettings) | {"actors": 0, "cluster": None}).num_envs
    actors = ActorSettings.parse({"actors": flat.get("actors", 0), "num_envs": 10**9}).actors
    if "num_envs" not in given:
        flat["num_envs"] = max(num_envs, actors)
    elif "actors" not in given:
        flat["actors"] = min(num_envs, actors)


def _named_wrapper(wrapper: Any) -> Any:
    if not callable(wrapper):
        return wrapper
    if name := reference_to(wrapper):
        return name
    raise InputError(
        f"The wrapper {wrapper} cannot be imported by name. "
        "Apply it in a callable that makes the environment."
    )
