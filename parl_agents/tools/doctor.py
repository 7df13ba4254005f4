"""`parl-agents doctor`: what works here, and the cure for what does not."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import platform
import time
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import parl_agents
from parl_agents import _install
from parl_agents import _nests as nests
from parl_agents._runtime import cores
from parl_agents.cluster import xparl
from parl_agents.cluster.commands import own_address
from parl_agents.envs.adapters.turn_based import TurnBasedVector
from parl_agents.envs.environment import Environment
from parl_agents.envs.vector import SOLO, MultiAgentVectorEnv, Observed
from parl_agents.errors import InputError, TrainingError
from parl_agents.preprocessors import actions
from parl_agents.tools import extras, rendering

_PACKAGES = (
    "paddlepaddle",
    "paddlepaddle-gpu",
    "numpy",
    "gymnasium",
    "ale-py",
    "mujoco",
    "pettingzoo",
    "parl",
)
_KERNELS = {"7": "AVX-512", "5": "AVX2"}
_SIDE, _STEPS = 512, 300


def doctor(env: str | None) -> None:
    """Fails only for what training needs: Paddle, and the environment if one is named."""
    environment = Environment(env) if env else None
    print(
        f"parl-agents {parl_agents.__version__}, Python {platform.python_version()}, {platform.platform()}, "
        f"{cores()} cores"
    )
    print(", ".join(filter(None, map(_version, _PACKAGES))))
    needed: dict[str, Callable[[], str]] = {"Paddle": _paddle}
    if environment:
        needed[str(env)] = functools.partial(_environment, environment)
    optional: dict[str, Callable[[], str]] = {"Paddle's build": _build}
    optional |= {"CPU kernels": _kernels, "fast layers": _fast_layers}
    optional |= {"PARL": _parl, "xparl": _xparl, "MuJoCo rendering": rendering.prepare_mujoco}
    optional |= {f"the {extra} extra": functools.partial(_extra, extra) for extra in extras.MODULES}
    failed = [name for name, check in (needed | optional).items() if not _report(name, check)]
    if essential := [name for name in failed if name in needed]:
        raise TrainingError(f"{essential[0]} does not work.")


def _report(name: str, check: Callable[[], str]) -> bool:
    try:
        print(f"ok       {name}: {check()}", flush=True)
    except Exception as error:
        print(f"PROBLEM  {name}: {error if isinstance(error, (InputError, TrainingError)) else repr(error)}")
        return False
    return True


def _version(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return f"{package} {importlib.metadata.version(package)}"
    return None


def _paddle() -> str:
    import paddle

    from parl_agents.core import bases  # noqa: F401 (it tunes the process, as training would)

    return f"computes on {paddle.ones([1]).place}"


def _build() -> str:
    """The two distributions install the same files, so the later one spoils the earlier."""
    if _version("paddlepaddle") and _version("paddlepaddle-gpu"):
        raise InputError(
            "paddlepaddle and paddlepaddle-gpu are both installed, and overwrite each other. Run "
            f"`{_install.pip('uninstall', 'paddlepaddle', 'paddlepaddle-gpu')}`, and install one again."
        )
    import paddle

    if not paddle.device.is_compiled_with_cuda():
        return "for the CPU; a GPU needs paddlepaddle-gpu in its place"
    if not (count := paddle.device.cuda.device_count()):
        raise InputError("for CUDA, but it sees no GPU. Check the driver and CUDA_VISIBLE_DEVICES.")
    return f"for CUDA, with {count} GPUs in sight"


def _kernels() -> str:
    import paddle

    def speed(matrix: Any) -> float:
        return 2 * _SIDE**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=20)) / 1e9

    array = np.ones((_SIDE, _SIDE), np.float32)
    ours, reference = speed(paddle.to_tensor(array, place="cpu")), speed(array)
    chosen = os.environ.get("MKL_DEBUG_CPU_TYPE")
    kernels = (
        f"{_KERNELS.get(chosen, 'other')} (MKL_DEBUG_CPU_TYPE={chosen})" if chosen else "Paddle's own choice"
    )
    found = f"{kernels}, {ours:.0f} GFLOP/s on one core; NumPy has {reference:.0f}"
    if ours < reference / 2:
        raise InputError(f"{found}. Unset MKL_DEBUG_CPU_TYPE, and import parl_agents before Paddle.")
    return found


def _fast_layers() -> str:
    from parl_agents.backend import dnnl

    if dnnl.library() is None:
        raise InputError("This build of Paddle has no oneDNN 3, so its slower stock layers run.")
    return f"oneDNN; precision=mixed {'uses bfloat16' if dnnl.has_bfloat16() else 'is float32 on this CPU'}"


def _parl() -> str:
    try:
        xparl.load()
    except InputError as error:
        raise InputError(f"{error} All but clusters works without it.") from None
    return "imports, so Model, Algorithm and Agent are its subclasses"


def _xparl() -> str:
    return f"this host can join a cluster, as {own_address()}"


def _extra(extra: str) -> str:
    extras.require(extra)
    return "installed"


class _RandomOpponents(NamedTuple):
    spaces: Any
    random: np.random.Generator

    def begin(self, game: int) -> None:
        pass

    def act(self, player: str, games: np.ndarray, observed: Observed, first: np.ndarray) -> nests.Nest:
        space = self.spaces[player]
        return actions.at_random(
            space, actions.allowed(space, observed.obs, observed.action_mask), self.random
        )


def _vector(environment: Environment, random: np.random.Generator) -> MultiAgentVectorEnv:
    if not environment.is_turn_based:
        return environment.make_vector([0])
    sides, opponents = (
        {name: name for name in environment.agents},
        _RandomOpponents(environment.action_space, random),
    )
    return TurnBasedVector(environment, environment.make, [0], sides, opponents)


def _environment(environment: Environment) -> str:
    """Random steps, twice from one seed, through the checks that training makes."""
    spaces = environment.action_space.spaces if environment.agents else {SOLO: environment.action_space}
    sums, started = [], time.perf_counter()
    for _ in range(2):
        random = np.random.default_rng(0)
        for space in spaces.values():
            space.seed(0)
        with contextlib.closing(_vector(environment, random)) as envs:
            observed, total, episodes = envs.reset_all(), 0.0, 0
            for _ in range(_STEPS):
                masks = {
                    name: actions.allowed(spaces[name], one.obs, one.action_mask)
                    for name, one in observed.items()
                }
                steps = envs.step_all(
                    {name: actions.at_random(spaces[name], masks[name], random) for name in spaces}
                )
                observed = {name: step.observed for name, step in steps.items()}
                total += sum(
                    float(np.sum(leaf))
                    for step in steps.values()
                    for leaf in nests.leaves((step.reward, step.observed.obs))
                )
                episodes += int(next(iter(steps.values())).over[0])
        sums.append(total)
    repeats = (
        "repeats from a seed"
        if sums[0] == sums[1]
        else "does NOT repeat from a seed: draw from self.np_random"
    )
    return (
        f"{2 * _STEPS / (time.perf_counter() - started):,.0f} steps/s, {episodes} episodes in {_STEPS} "
        "random steps, "
        f"{repeats}. Observations {environment.observation_space}, actions {environment.action_space}. "
        f"Recipe layers: {', '.join(environment.kinds)}"
    )
