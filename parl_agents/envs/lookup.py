"""From what a user wrote for an environment to something that makes one, in any process."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import ale_py
import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, parse_env_id

from parl_agents._references import import_module, resolve
from parl_agents.envs import zoo
from parl_agents.envs.results import OLD_API
from parl_agents.errors import InputError, unknown

gymnasium.register_envs(ale_py)

Maker = EnvSpec | Callable[..., Any]


def find(env: object) -> Maker:
    """The registry's entry for an id or `module:Id`, or the callable that is given or named."""
    if not isinstance(env, str):
        if not callable(env):
            raise InputError("Give the environment's id, or a callable that makes a new one each time.")
        return env
    module, _, name = env.rpartition(":")
    imported = import_module(module) if module else None
    if spec := _registered(name):
        return spec
    if imported is not None and hasattr(imported, name.partition(".")[0]):
        return find(resolve(env))
    if name in (teams := zoo.registered()):
        return teams[name]
    raise unknown("environment", name, [*gymnasium.registry, *teams, *(dir(imported) if imported else ())])


def make(maker: Maker, kwargs: dict[str, Any], wrappers: list[Any]) -> Any:
    """One environment, with the user's wrappers around it."""
    try:
        with _quiet_mujoco(maker):
            if isinstance(maker, EnvSpec):
                env = gymnasium.make(maker, disable_env_checker=True, **kwargs)
            else:
                env = maker(**kwargs)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise InputError(f"The environment needs a package that is missing: {error}") from error
    except TypeError as error:
        if "gymnasium.Env" in str(error):
            raise InputError(OLD_API) from error
        if "argument" not in str(error):
            raise
        raise InputError(f"The environment cannot be made with env_kwargs={kwargs}: {error}") from error
    env = zoo.as_parallel(env)
    if not (isinstance(env, gymnasium.Env) or zoo.is_parallel(env) or zoo.is_turn_based(env)):
        is_old = hasattr(env, "step") and not isinstance(env, gymnasium.vector.VectorEnv)
        raise InputError(
            OLD_API
            if is_old
            else f"The callable must return one gymnasium.Env or ParallelEnv, not a {type(env).__name__}."
        )
    with contextlib.ExitStack() as opened:
        opened.callback(env.close)
        for wrapper in wrappers:
            for name, arguments in ({wrapper: {}} if isinstance(wrapper, str) else wrapper).items():
                env = _wrapped(env, name, arguments)
        opened.pop_all()
    return env


def _wrapped(env: Any, name: str, arguments: dict[str, Any]) -> Any:
    try:
        wrapped = resolve(name)(env, **arguments)
    except TypeError as error:
        raise InputError(f"The wrapper {name} cannot be applied with {arguments}: {error}") from error
    if not hasattr(wrapped, "step"):
        raise InputError(f"The wrapper {name} must return an environment, not {wrapped!r}.")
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
