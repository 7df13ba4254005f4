"""From what a user wrote for an environment to something that makes one, in any process."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import ale_py
import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, parse_env_id

from parl_agents._references import import_module, resolve
from parl_agents.envs import native, zoo
from parl_agents.envs.copies import SAME
from parl_agents.envs.instances import Instance, is_environment
from parl_agents.envs.results import OLD_API
from parl_agents.errors import InputError, unknown

gymnasium.register_envs(ale_py)

Maker = EnvSpec | Callable[..., Any]

_ROBOTICS = "gymnasium_robotics"
_PACKAGES = {
    ("MiniGrid-", "BabyAI-"): "minigrid",
    ("MinAtar/",): "minatar.gym:register_envs",
    ("Foraging-",): "lbforaging",
    ("PointMaze_", "AntMaze_", "Fetch", "Hand", "Adroit", "FrankaKitchen"): _ROBOTICS,
}
"""By the beginnings of well-known ids, the module or the function that registers them."""


def find(env: object) -> Maker:
    """The registry's entry for an id or `module:Id`, or the callable that is given or named."""
    if not isinstance(env, str):
        if is_environment(env):
            return Instance(env)
        if not callable(env):
            raise InputError(
                OLD_API
                if hasattr(env, "step")
                else "Give an environment, its id, or a callable that makes a new one each time."
            )
        return env
    module, _, name = env.rpartition(":")
    imported = import_module(module) if module else None
    if spec := _registered(name):
        return spec
    if imported is not None and hasattr(imported, name.partition(".")[0]):
        return find(resolve(env))
    if name in (teams := zoo.registered()):
        return teams[name]
    if _register_package(name) and (spec := _registered(name)):
        return spec
    raise unknown("environment", name, [*gymnasium.registry, *teams, *(dir(imported) if imported else ())])


def has_vector(maker: Maker) -> bool:
    return isinstance(maker, EnvSpec) and maker.vector_entry_point is not None


def offers_vector(maker: Maker) -> bool:
    """Whether a user's id has both forms. The recipes for Gymnasium's own and ALE's are for single copies."""
    return has_vector(maker) and _package(maker) not in (None, "gymnasium", "ale_py")


def _package(maker: Maker) -> str | None:
    """The one that holds an id's entry point."""
    if (entry := getattr(maker, "entry_point", None)) is None:
        return None
    return re.split("[.:]", entry if isinstance(entry, str) else getattr(entry, "__module__", ""))[0]


def size_parameter(maker: Maker) -> inspect.Parameter | None:
    """A callable's `num_envs`."""
    try:
        return inspect.signature(maker).parameters.get("num_envs") if callable(maker) else None
    except ValueError:  # It has no signature, as with some compiled classes.
        return None


def make(maker: Maker, kwargs: dict[str, Any], wrappers: list[Any], vectorize: bool = False) -> Any:
    """One environment or vector environment, with the user's wrappers around it."""
    if isinstance(maker, Instance):
        if kwargs.keys() - {"render_mode"}:
            raise InputError(f"The environment is made already, so it cannot take env_kwargs {list(kwargs)}.")
        env = maker(**kwargs)
    else:
        with _quiet_mujoco(maker), native.own_metadata() as metadata:
            env = _constructed(maker, kwargs, vectorize)
            if isinstance(env, gymnasium.vector.VectorEnv) and env.unwrapped.metadata is metadata:
                env.unwrapped.metadata = metadata
    env = zoo.as_parallel(env)
    if not is_environment(env):
        raise InputError(
            OLD_API
            if hasattr(env, "step")
            else "The callable must return one gymnasium.Env, VectorEnv or PettingZoo environment, "
            f"not a {type(env).__name__}."
        )
    if isinstance(env, gymnasium.vector.VectorEnv) and env.closed:
        raise InputError(f"The vector environment is closed. {SAME}")
    with contextlib.ExitStack() as opened:
        opened.callback(env.close)
        for wrapper in wrappers:
            for name, arguments in ({wrapper: {}} if isinstance(wrapper, str) else wrapper).items():
                env = _wrapped(env, name, arguments)
        opened.pop_all()
    return env


def _constructed(maker: Maker, kwargs: dict[str, Any], vectorize: bool) -> Any:
    """Errors show only the keys of `kwargs`, as the values may be secrets."""
    try:
        if not isinstance(maker, EnvSpec):
            return maker(**kwargs)
        if has_vector(maker) and (vectorize or maker.entry_point is None):
            return gymnasium.make_vec(dataclasses.replace(maker, kwargs=maker.kwargs | kwargs))
        return gymnasium.make(maker, disable_env_checker=True, **kwargs)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise InputError(f"The environment needs a package that is missing: {error}") from error
    except TypeError as raised:
        # Gymnasium raises the constructor's error anew, with all its arguments.
        cause = raised.__cause__ if "was raised from the environment creator" in str(raised) else raised
        assert cause is not None
        if "gymnasium.Env" in str(cause):
            raise InputError(OLD_API) from None
        if "argument" not in str(cause):
            raise cause from None
        raise InputError(f"The environment cannot be made with env_kwargs {list(kwargs)}: {cause}") from None
    except (AssertionError, AttributeError) as error:
        if _package(maker) != _ROBOTICS or (kwargs and str(error)):
            raise
        raise InputError(
            f"The package {_ROBOTICS} does not fit this MuJoCo, {importlib.metadata.version('mujoco')}: it "
            f"fails with {error!r}. Upgrade gymnasium-robotics, or install a mujoco as old as that package."
        ) from error


def _wrapped(env: Any, name: str, arguments: dict[str, Any]) -> Any:
    wrapper = resolve(name)
    is_for_one = isinstance(wrapper, type) and issubclass(wrapper, gymnasium.Wrapper)
    if is_for_one and isinstance(env, gymnasium.vector.VectorEnv):
        raise InputError(
            f"The wrapper {name} is for one copy, and this is a vector environment. "
            "Take one from gymnasium.wrappers.vector."
        )
    try:
        wrapped = zoo.wrapped(env, wrapper, arguments)
    except (AssertionError, TypeError) as error:
        raise InputError(f"The wrapper {name} cannot be applied with {list(arguments)}: {error}") from error
    if not hasattr(wrapped, "step"):
        raise InputError(f"The wrapper {name} must return an environment, not a {type(wrapped).__name__}.")
    return wrapped


@contextlib.contextmanager
def _quiet_mujoco(maker: Maker) -> Iterator[None]:
    """MuJoCo warns of deprecations in Gymnasium's models, on standard error and in a new log file."""
    if "mujoco" not in sys.modules and "mujoco" not in str(getattr(maker, "entry_point", "")):
        yield
        return
    mujoco = import_module("mujoco")
    earlier = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(
        lambda text: "deprecated" in text or print(f"MuJoCo: {text}", file=sys.stderr)
    )
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(earlier)


def _register_package(name: str) -> bool:
    """Whether the id begins as those of a well-known package do."""
    for beginnings, reference in _PACKAGES.items():
        if not name.startswith(beginnings):
            continue
        if not importlib.util.find_spec(package := reference.partition(".")[0]):
            raise InputError(f"Unknown environment {name!r}. If it is one of {package}'s, install that.")
        import_module(reference.partition(":")[0])
        if ":" in reference and not any(known.startswith(beginnings) for known in gymnasium.registry):
            resolve(reference)()
        return True
    return False


def _registered(name: str) -> EnvSpec | None:
    # ALE no longer registers its Deterministic ids, which differed only in their frame skip.
    for spelling in (name, name.replace("Deterministic-", "NoFrameskip-"), f"ALE/{name}"):
        try:
            namespace, base, version = parse_env_id(spelling)
        except gymnasium.error.Error:
            return None
        if version is None and spelling not in gymnasium.registry:
            spelling = f"{spelling}-v{find_highest_version(namespace, base)}"
        if spelling in gymnasium.registry:
            return gymnasium.registry[spelling]
    return None
