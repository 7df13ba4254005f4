"""The complete config of a run, and the environment and the model that it names."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gymnasium.envs.registration import EnvSpec, load_env_creator

from parl_agents._references import NOT_IMPORTABLE, comparable, name_of, resolve
from parl_agents.config import recipes
from parl_agents.config.recipes import Recipe
from parl_agents.config.trust import ENV_ARGUMENTS, Trust, names_code
from parl_agents.envs import lookup
from parl_agents.envs.adapters.tasks import FULL_ACTIONS, are_games
from parl_agents.envs.environment import Environment
from parl_agents.envs.spec import NO_ENV
from parl_agents.errors import InputError
from parl_agents.settings.base import Settings
from parl_agents.settings.groups import (
    ActorSettings,
    AgentSettings,
    EnvSettings,
    RunSettings,
    TeamSettings,
)
from parl_agents.settings.models import NetworkSettings
from parl_agents.settings.other_names import unknown_setting

NAMES = ("algorithm", "env", "model")


@dataclass(frozen=True)
class Config:
    """All settings of a run, validated and in their groups."""

    recipe: Recipe
    env: str
    model: str | None
    """None for the algorithm's own."""
    run: RunSettings
    actors: ActorSettings
    learner: Any
    """An instance of the algorithm's `settings_class`, whose fields its family knows."""
    network: NetworkSettings
    agent: AgentSettings
    environment: EnvSettings
    team: TeamSettings | None
    """None with one agent."""
    trust: Trust = dataclasses.field(default_factory=Trust, compare=False)
    """Whatever imports, calls or contacts what a setting names has to ask this first."""
    tasks: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    """The names of several tasks. They are no setting, and are filled in where an agent is to be made."""

    @staticmethod
    def parse(flat: Mapping[str, Any], recipe: Recipe | None = None) -> Config:
        """Validate names and settings that all stand at one level, as in `config.yaml`."""
        if missing := [name for name in ("algorithm", "env") if not isinstance(flat.get(name), str)]:
            raise InputError(
                f"No {missing[0]} was given. A run needs an algorithm and an env, such as ppo and "
                "CartPole-v1."
            )
        recipe = recipe or recipes.of(flat["algorithm"])
        check_names(flat, recipe)
        parsed: dict[str, Any] = {name: one.parse(part_of(flat, one)) for name, one in recipe.groups.items()}
        parsed["team"] = parsed["team"] if part_of(flat, TeamSettings) else None
        return Config(recipe, flat["env"], flat.get("model"), **parsed)

    @property
    def algorithm(self) -> str:
        """The algorithm's name, or its `module:Class`."""
        return self.recipe.name

    @property
    def has_own_model(self) -> bool:
        """Whether the model is the user's, so that the settings of the network do not apply."""
        return self.model is not None or self.recipe.model_settings is None

    @property
    def critic_only(self) -> list[str]:
        """The keys of a Dict observation that the actor does not see."""
        return getattr(self.network, "critic_only", [])

    def flat(self) -> dict[str, Any]:
        """Return the settings as `parse` takes them.

        With a user's model, those of the network are left out.
        """
        flat = {name: getattr(self, name) for name in NAMES}
        for name in self.recipe.groups:
            if getattr(self, name) and not (name == "network" and self.has_own_model):
                # The environment's arguments may hold tuples and infinities, which JSON lacks.
                flat |= getattr(self, name).model_dump(mode="python" if name == "environment" else "json")
        return flat

    def find_env(self, given: Any = None, env_kwargs: Mapping[str, Any] | None = None) -> Environment:
        """Make the run's environment, or `given` in its place, with the run's settings.

        The `env_kwargs` that are passed win.
        """
        kwargs, own = self.environment.env_kwargs, comparable(self.env)
        given = lookup.joined(given)
        is_other = given is not None and comparable(name_of(given)) not in (own, *lookup.split(own))
        passed = EnvSettings.parse({"env_kwargs": {} if env_kwargs is None else env_kwargs}).env_kwargs
        if is_other:
            kwargs = _arguments_for_another(given, kwargs, passed)
        elif given is not None and own == NOT_IMPORTABLE:
            kwargs = _open_arguments(given, kwargs)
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
        """Return the factory of the user's model, or `given` in its place, or None for the built-in one."""
        factory = self._stored("model", given)
        factory = resolve(factory) if isinstance(factory, str) else factory
        if factory is not None and (
            not callable(factory) or (hasattr(factory, "state_dict") and not isinstance(factory, type))
        ):
            raise InputError(
                "model must be a factory: (observation_space, action_space) -> Model. Pass the class or a "
                "function rather than an instance, because each actor makes its own model."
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


def part_of(flat: Mapping[str, Any], group: type[Settings]) -> dict[str, Any]:
    """Return those of the settings that belong to `group`."""
    return {key: value for key, value in flat.items() if key in group.model_fields}


def check_names(flat: Mapping[str, Any], recipe: Recipe) -> None:
    """Refuse a name that is no setting of this recipe's algorithm."""
    known = [*NAMES, *recipe.setting_names]
    if twice := [key for key in recipe.settings_class.model_fields if known.count(key) > 1]:
        raise InputError(
            f"{recipe.name} defines a setting {twice[0]}, which every run has already. Rename it."
        )
    for key in flat:
        if key in known:
            continue
        if owners := [other for other in recipes.algorithms() if key in recipes.of(other).setting_names]:
            raise InputError(
                f"{recipe.name} has no setting {key!r}. These algorithms have it: {', '.join(owners)}."
            )
        raise unknown_setting(key, recipe.setting_names)


def _open_arguments(env: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that `env` takes, and has not set itself as a partial or an id does."""
    maker = lookup.find(env)
    if isinstance(maker, lookup.Tasks):
        return functools.reduce(lambda kept, task: _open_arguments(task, kept), maker, dict(stored))
    if not isinstance(maker, EnvSpec):
        return {key: value for key, value in stored.items() if _is_open(maker, key)}
    entry: Any = (
        load_env_creator(maker.entry_point) if isinstance(maker.entry_point, str) else maker.entry_point
    )
    bound = functools.partial(entry, **maker.kwargs)
    # `gymnasium.make` takes the time limit itself, and a policy needs its set of actions in every game.
    always = "max_episode_steps", *[FULL_ACTIONS] * are_games(env)
    return {key: value for key, value in stored.items() if key in always or _is_open(bound, key)}


def overridden_arguments(env: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the run's `env_kwargs` that differ from what a partial has set. In training they win."""
    own = env.keywords if isinstance(env, functools.partial) else {}
    if found := {key: value for key, value in kwargs.items() if key in own and repr(own[key]) != repr(value)}:
        warnings.warn(
            f"The run's env_kwargs {list(found)} override the keywords of the functools.partial that was "
            "passed as env.",
            stacklevel=4,
        )
    return found


def _arguments_for_another(env: Any, stored: Mapping[str, Any], passed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the open arguments of an environment that is not the run's. A lambda's defaults count as set."""
    kept, inner = _open_arguments(env, stored), env.func if isinstance(env, functools.partial) else env
    if not inspect.isfunction(inner):
        return kept
    declared = inspect.signature(inner).parameters
    if inner.__name__ == "<lambda>":
        kept = {
            key: kept[key]
            for key in kept
            if key not in declared or declared[key].default is inspect.Parameter.empty
        }
    if unseen := [key for key in kept if key not in declared and key not in passed]:
        warnings.warn(
            f"The env that was passed also gets the run's {unseen}. To change that, pass env_kwargs=.",
            stacklevel=4,
        )
    return kept


def _is_open(maker: Callable[..., Any], key: str) -> bool:
    if isinstance(maker, functools.partial) and key in maker.keywords:
        return False
    try:
        inspect.signature(maker).bind_partial(**{key: None})
    except TypeError:
        return False
    except ValueError:  # It has no signature, as with some compiled classes.
        pass
    return True
