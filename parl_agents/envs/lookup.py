"""Finds the environment that a user names or gives, and makes it, in any process."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import inspect
import pickle
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ale_py
import cloudpickle
import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, find_highest_version, parse_env_id
from gymnasium.vector import VectorEnv

from parl_agents._references import import_module, reference_to, resolve
from parl_agents.envs.calls import OLD_API, SAME
from parl_agents.errors import InputError, unknown
from parl_agents.settings.groups import EnvSettings

gymnasium.register_envs(ale_py)

Maker = EnvSpec | Callable[..., Any]

_ROBOTICS = "gymnasium_robotics"
_PACKAGES = {
    ("MiniGrid-", "BabyAI-"): "minigrid",
    ("MinAtar/",): "minatar.gym:register_envs",
    ("Foraging-",): "lbforaging",
    ("PointMaze_", "AntMaze_", "Fetch", "Hand", "Adroit", "FrankaKitchen"): _ROBOTICS,
}
"""Maps the beginnings of well-known ids to the module or the function that registers them."""
EVALUATION = "Evaluation beside training, as with eval_every,"
_lent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""Maps the id of an instance that is in use to the wrapper in which it was lent."""


class Tasks(tuple[Any, ...]):
    """Several environments on which one policy trains, each in any form that a single one may have."""

    def __call__(self) -> Any:
        raise InputError("Several tasks cannot be made as one environment.")


def split(env: Any) -> list[Any]:
    """Return the tasks in a list or in the text `A,B`. Anything else is one task."""
    if isinstance(env, str):
        env = [name.strip() for name in env.split(",") if name.strip()] if "," in env else [env]
    elif isinstance(env, (list, tuple)):
        env = [task for one in env for task in split(one)]
    else:
        return [env]
    if not env:
        raise InputError("The list of environments is empty. Give at least one.")
    return env


def joined(env: Any) -> Any:
    """Return several tasks as the text `A,B` if all have names, or else as `Tasks`. One stays as it is."""
    if len(tasks := split(env)) == 1:
        return tasks[0]
    names = list(filter(None, map(import_name, tasks)))
    return ",".join(names) if len(names) == len(tasks) else Tasks(tasks)


def import_name(env: Any) -> str | None:
    """Return the id or the `module:name` of one environment, if it has one outside the running script."""
    if isinstance(env, str):
        return env
    return None if getattr(env, "__module__", None) == "__main__" else reference_to(env)


def makers(env: Any) -> list[Maker]:
    """Return the maker of each task in `env`."""
    return list(map(find, split(env)))


def find(env: object) -> Maker:
    """Return the registry's entry for an id or `module:Id`, or a callable that makes the environment."""
    if len(tasks := split(env)) > 1:
        return Tasks(tasks)
    [env] = tasks
    if not isinstance(env, str):
        if is_environment(env):
            return Instance(env)
        if not callable(env):
            raise InputError(
                OLD_API
                if hasattr(env, "step")
                else f"env must be an environment, its id, or a callable that makes one, not {env!r:.60}."
            )
        return env
    module, _, name = env.rpartition(":")
    imported = import_module(module) if module else None
    spec = _registered(name)
    if imported is not None and hasattr(imported, name.partition(".")[0]):
        own = resolve(env)
        # A user's class may share its name with another package's id, as `mine:Pendulum` does.
        package = str(getattr(own, "__module__", module)).partition(".")[0]
        if not spec or (callable(own) and package != _package(spec)):
            return find(own)
    if spec:
        return spec
    if name in (teams := _pettingzoo_ids()):
        return teams[name]
    if _register_package(name) and (spec := _registered(name)):
        return spec
    error = unknown("environment", name, [*gymnasium.registry, *teams, *(dir(imported) if imported else ())])
    if imported:
        raise error
    raise InputError(f"{error} Give your own as module:Class or module:function, such as my_envs:make.")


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


def _pettingzoo_ids() -> dict[str, Callable[..., Any]]:
    """Map PettingZoo's ids, with and without namespace and in both spellings, to what makes them."""
    if "pettingzoo" not in sys.modules and not importlib.util.find_spec("pettingzoo"):
        return {}
    import pettingzoo

    specs = getattr(pettingzoo, "aec_registry", {}) | getattr(pettingzoo, "parallel_registry", {})
    return {
        spelling: spec.make
        for name, spec in specs.items()
        for form in (name, name.rpartition("/")[2])
        for spelling in (form, "_v".join(form.rsplit("-v", 1)))
    }


def _register_package(name: str) -> bool:
    """Register a well-known package's ids if `name` begins as they do, and tell whether it does."""
    for beginnings, reference in _PACKAGES.items():
        if not name.startswith(beginnings):
            continue
        if not importlib.util.find_spec(package := reference.partition(".")[0]):
            raise InputError(
                f"Unknown environment {name!r}. If it belongs to {package}, install that package."
            )
        import_module(reference.partition(":")[0])
        if ":" in reference and not any(known.startswith(beginnings) for known in gymnasium.registry):
            resolve(reference)()
        return True
    return False


def has_vector(maker: Maker) -> bool:
    """Tell whether `maker` is an id with a `vector_entry_point`."""
    return isinstance(maker, EnvSpec) and maker.vector_entry_point is not None


def offers_vector(maker: Maker) -> bool:
    """Tell whether a user's id has both forms. Recipes for Gymnasium's and ALE's assume the single one."""
    return has_vector(maker) and _package(maker) not in (None, "gymnasium", "ale_py")


def _package(maker: Maker) -> str | None:
    """Return the name of the package that holds an id's entry point."""
    if (entry := getattr(maker, "entry_point", None)) is None:
        return None
    return re.split("[.:]", entry if isinstance(entry, str) else getattr(entry, "__module__", ""))[0]


def size_parameter(maker: Maker) -> inspect.Parameter | None:
    """Return a callable's parameter `num_envs`, if it has one."""
    try:
        return inspect.signature(maker).parameters.get("num_envs") if callable(maker) else None
    except ValueError:  # It has no signature, as with some compiled classes.
        return None


def needs_size(maker: Maker, settings: EnvSettings) -> bool:
    """Tell whether a callable requires a `num_envs` that `env_kwargs` do not give."""
    size = size_parameter(maker)
    return size is not None and size.default is size.empty and "num_envs" not in settings.env_kwargs


def is_environment(env: object) -> bool:
    """Tell whether `env` is an environment of Gymnasium or PettingZoo."""
    return isinstance(env, (gymnasium.Env, VectorEnv)) or _is_parallel(env) or is_turn_based(env)


def _is_parallel(env: Any) -> bool:
    return "pettingzoo" in sys.modules and isinstance(env, sys.modules["pettingzoo"].ParallelEnv)


def is_turn_based(env: Any) -> bool:
    """Tell whether `env` has PettingZoo's AEC API, without importing that package."""
    return "pettingzoo" in sys.modules and isinstance(env, sys.modules["pettingzoo"].AECEnv)


def shows_screen(env: gymnasium.Env[Any, Any]) -> bool:
    """Tell whether `env` is an ALE game whose observations are still its raw screens."""
    game = env.unwrapped
    return (
        isinstance(game, ale_py.AtariEnv)
        and env.observation_space == game.observation_space
        and len(game.observation_space.shape or ()) > 1
    )


def make(maker: Maker, settings: EnvSettings, /, **kwargs: Any) -> Any:
    """Make an environment, with the user's wrappers around it. `kwargs` join the `env_kwargs`."""
    kwargs = settings.env_kwargs | kwargs
    if isinstance(maker, Instance):
        if kwargs.keys() - {"render_mode"}:
            raise InputError(
                f"The environment is made already, so it cannot take env_kwargs {list(kwargs)}. Pass its "
                "id, or a callable that takes them."
            )
        env = maker(**kwargs)
    else:
        with _quiet_mujoco(maker), own_metadata() as metadata:
            env = _construct(maker, kwargs, settings.vectorize)
            if isinstance(env, VectorEnv) and env.unwrapped.metadata is metadata:
                env.unwrapped.metadata = metadata
    env = _as_parallel(env)
    if not is_environment(env):
        raise InputError(
            OLD_API
            if hasattr(env, "step")
            else "The callable must return one gymnasium.Env, VectorEnv or PettingZoo environment, "
            f"not a {type(env).__name__}."
        )
    if isinstance(env, VectorEnv) and env.closed:
        raise InputError(f"The vector environment is closed. {SAME}")
    with contextlib.ExitStack() as opened:
        opened.callback(env.close)
        for wrapper in settings.wrappers:
            for name, arguments in ({wrapper: {}} if isinstance(wrapper, str) else wrapper).items():
                env = _wrap(env, name, arguments)
        opened.pop_all()
    return env


def _construct(maker: Maker, kwargs: dict[str, Any], vectorize: bool) -> Any:
    """Call the constructor. Errors show only the keys of `kwargs`, as the values may be secrets."""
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
            f"The package {_ROBOTICS} does not work with this MuJoCo, "
            f"{importlib.metadata.version('mujoco')}: it fails with {error!r}. Upgrade gymnasium-robotics, "
            "or install a mujoco as old as that package."
        ) from error


def _wrap(env: Any, name: str, arguments: dict[str, Any]) -> Any:
    wrapper = resolve(name)
    is_for_one = isinstance(wrapper, type) and issubclass(wrapper, gymnasium.Wrapper)
    if is_for_one and isinstance(env, VectorEnv):
        raise InputError(
            f"The wrapper {name} is for a single environment, and this is a vector environment. "
            "Take one from gymnasium.wrappers.vector."
        )
    try:
        if _is_parallel(env) and _is_aec_wrapper(wrapper):
            from pettingzoo.utils import parallel_to_aec

            wrapped = _as_parallel(wrapper(parallel_to_aec(env), **arguments))
        else:
            wrapped = wrapper(env, **arguments)
    except (AssertionError, TypeError) as error:
        raise InputError(f"The wrapper {name} cannot be applied with {list(arguments)}: {error}") from error
    if not hasattr(wrapped, "step"):
        raise InputError(f"The wrapper {name} must return an environment, not a {type(wrapped).__name__}.")
    return wrapped


def _is_aec_wrapper(wrapper: Any) -> bool:
    from pettingzoo.utils import BaseWrapper

    return isinstance(wrapper, type) and issubclass(wrapper, BaseWrapper)


def _as_parallel(env: Any) -> Any:
    """Return an AEC environment in its parallel form, if it has one. Anything else stays as it is."""
    if not (is_turn_based(env) and getattr(env, "metadata", {}).get("is_parallelizable")):
        return env
    from pettingzoo.utils.conversions import aec_to_parallel

    return aec_to_parallel(env)


@contextlib.contextmanager
def own_metadata() -> Iterator[dict[str, Any]]:
    """Give the vector environments that are made in this block a `metadata` apart from all others'.

    Many, such as ALE's, write their autoreset mode into the one dict that they inherit from `VectorEnv`.
    """
    shared, VectorEnv.metadata = VectorEnv.metadata, {}
    try:
        yield VectorEnv.metadata
    finally:
        VectorEnv.metadata = shared


@contextlib.contextmanager
def _quiet_mujoco(maker: Maker) -> Iterator[None]:
    """Drop MuJoCo's warnings of deprecations in Gymnasium's models, which also open a log file."""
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


def lent(env: Any, seeds: Sequence[int]) -> Any:
    """Prepare each instance in `env` for one use, whose episodes will have these seeds, and join tasks."""
    return joined([Instance(one, seeds) if is_environment(one) else one for one in split(env)])


class Instance:
    """Lends an environment that the user has made to one use at a time, and never closes it.

    A device, or a simulator in another process, may await an action after each reset. With the `seeds` of
    the coming episodes known, the reset that examines the instance also opens its first episode, and the one
    that follows an episode's end opens the next.
    """

    def __init__(self, env: Any, seeds: Sequence[int] = ()) -> None:
        is_vector = isinstance(env, VectorEnv)
        if is_vector and env.closed:
            raise InputError(
                "The vector environment is closed already. Pass an open one, or a callable that makes one."
            )
        self._env, self._resets = env, _Resets(seeds[:1] if is_vector else seeds)

    def __call__(self, *, render_mode: str | None = None) -> Any:
        if render_mode not in (None, own := getattr(self._env, "render_mode", None)):
            raise InputError(f"The environment was made with render_mode={own!r}, not {render_mode!r}.")
        if isinstance(self._env, gymnasium.Env) and shows_screen(self._env):
            return _borrowed(self.duplicate("Atari's preprocessing, which changes the emulator,"), _Resets())
        if id(self._env.unwrapped) in _lent:
            return _borrowed(self.duplicate(EVALUATION), _Resets())
        _lent[id(self._env.unwrapped)] = wrapper = _borrowed(self._env, self._resets)
        return wrapper

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Instance) and other._env is self._env

    def __hash__(self) -> int:
        return id(self._env)

    def duplicate(self, user: str) -> Any:
        """Return a pickled copy. `user` says what needs it, and begins the error message."""
        try:
            return pickle.loads(cloudpickle.dumps(self))._env  # noqa: SLF001
        except Exception as error:
            raise InputError(
                f"{user} needs an environment of its own, and this instance cannot be pickled: {error!r}. "
                "Pass a callable that makes a new one each time."
            ) from None

    def __getstate__(self) -> tuple[Any, _Resets, dict[str, Any]]:
        """An `EzPickle` is made anew by its constructor, so what was changed since then travels beside it."""
        if isinstance(inner := self._env.unwrapped, gymnasium.utils.EzPickle):
            return self._env, _Resets(), _plain_state(inner)
        return self._env, self._resets, {}

    def __setstate__(self, state: tuple[Any, _Resets, dict[str, Any]]) -> None:
        self._env, self._resets, plain_state = state
        _assign(self._env.unwrapped, plain_state)


def _plain_state(holder: Any) -> dict[str, Any]:
    """Return the attributes that are numbers, text or arrays, and those of a MuJoCo model as a dict."""
    names = getattr(holder, "__dict__", None) or [name for name in dir(holder) if not name.startswith("_")]
    holds_sizes = type(holder).__name__ == "MjModel"  # Its numbers are sizes, which cannot be set.
    state: dict[str, Any] = {}
    for name in names:
        if type(value := getattr(holder, name)).__name__ in ("MjModel", "MjOption"):
            state[name] = _plain_state(value)
        elif isinstance(value, np.ndarray):
            if not value.dtype.hasobject:
                state[name] = value
        elif isinstance(value, (int, float, str, np.number)) and not holds_sizes:
            state[name] = value
    return state


def _assign(holder: Any, state: dict[str, Any]) -> None:
    """Set the attributes. Arrays change in place, as the simulator may hold them too."""
    for name, value in state.items():
        own: Any = getattr(holder, name, None)
        if isinstance(value, dict):
            _assign(own, value)
        elif not (isinstance(own, np.ndarray) and own.shape == np.shape(value)):
            setattr(holder, name, value)
        elif own.flags.writeable:
            own[...] = value


class _Resets:
    """Spares an environment a reset where the last one, with no step since, serves as well."""

    def __init__(self, seeds: Sequence[int] = ()) -> None:
        self._to_come, self._is_first = list(seeds), bool(seeds)
        self._opened: tuple[int | None, Any] | None = None

    def reset(self, env: Any, seed: int | None, options: Any) -> Any:
        if self._opened and not options:
            last_seed, result = self._opened
            if self._is_first or (seed is not None and seed == last_seed):
                return result
        if self._to_come and (seed is None or self._is_first or seed == self._to_come[0]):
            seed = self._to_come.pop(0)
        self._opened = seed, env.reset(seed=seed, options=options)
        return self._opened[1]

    def step(self, env: Any, action: Any) -> Any:
        self._opened, self._is_first = None, False
        return env.step(action)


def _borrowed(env: Any, resets: _Resets) -> Any:
    """Put `env` in a wrapper whose `close` only gives it back."""
    base: Any
    if isinstance(env, (VectorEnv, gymnasium.Env)):
        base = gymnasium.vector.VectorWrapper if isinstance(env, VectorEnv) else gymnasium.Wrapper
    else:
        from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

        base = BaseWrapper if is_turn_based(env) else BaseParallelWrapper

    class Borrowed(base):
        def reset(self, seed: int | None = None, options: Any = None) -> Any:
            return resets.reset(env, seed, options)

        def step(self, action: Any) -> Any:
            return resets.step(env, action)

        def close(self, **_: Any) -> None:
            if _lent.get(id(env.unwrapped)) is self:
                del _lent[id(env.unwrapped)]

    return Borrowed(env)
