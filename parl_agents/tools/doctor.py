"""`parl-agents doctor`: what works here, and the cure for what does not."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import itertools
import os
import platform
import time
import timeit
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

import parl_agents
from parl_agents import _install
from parl_agents import _nests as nests
from parl_agents._runtime import cores
from parl_agents._spaces import MASK_KEY, as_nest, options
from parl_agents.cluster import xparl
from parl_agents.cluster.commands import own_address
from parl_agents.envs.environment import Environment
from parl_agents.errors import InputError, TrainingError
from parl_agents.tools import require
from parl_agents.tools.video import prepare_mujoco
from parl_agents.training.evaluation import StandIn, play

_PADDLE_BUILDS = ("paddlepaddle", "paddlepaddle-gpu")
_PACKAGES = (*_PADDLE_BUILDS, "numpy", "gymnasium", "ale-py", "mujoco", "pettingzoo", "parl")
_EXTRAS = ("datasets", "video", "plot", "export", "tune")
_KERNELS = {"7": "AVX-512", "5": "AVX2"}
_MATRIX_SIDE, _STEPS = 512, 300


def doctor(env: str | None) -> None:
    """Print the result of each check. Raise an error only if Paddle or the environment `env` fails."""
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
    optional |= {"PARL": _parl, "xparl": _xparl, "MuJoCo rendering": prepare_mujoco}
    optional |= {f"the {extra} extra": functools.partial(_extra, extra) for extra in _EXTRAS}
    failed = [name for name, check in (needed | optional).items() if not _report(name, check, name in needed)]
    if essential := [name for name in failed if name in needed]:
        raise TrainingError(f"{essential[0]} does not work. Its line above says why.")


def _report(name: str, check: Callable[[], str], is_needed: bool) -> bool:
    try:
        print(f"ok       {name}: {check()}", flush=True)
    except Exception as error:
        is_explained = isinstance(error, (InputError, TrainingError))
        print(f"PROBLEM  {name}: {error if is_explained else repr(error)}")
        if is_needed and not is_explained:
            print(traceback.format_exc())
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
    """Check Paddle's build. Its two distributions install the same files, so they spoil each other."""
    if all(map(_version, _PADDLE_BUILDS)):
        raise InputError(
            "paddlepaddle and paddlepaddle-gpu are both installed, and overwrite each other. Run "
            f"`{_install.pip('uninstall', *_PADDLE_BUILDS)}`, and install one again."
        )
    import paddle

    if not paddle.device.is_compiled_with_cuda():
        return "for the CPU; a GPU needs paddlepaddle-gpu in its place"
    if not (count := paddle.device.cuda.device_count()):
        raise InputError("for CUDA, but it sees no GPU. Check the driver and CUDA_VISIBLE_DEVICES.")
    return f"for CUDA, and it sees {count} GPUs"


def _kernels() -> str:
    import paddle

    def speed(matrix: Any) -> float:
        return 2 * _MATRIX_SIDE**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=20)) / 1e9

    array = np.ones((_MATRIX_SIDE, _MATRIX_SIDE), np.float32)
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
        raise InputError(f"{error} Everything except clusters works without it.") from None
    return "imports, so Model, Algorithm and Agent are its subclasses"


def _xparl() -> str:
    return f"this host can join a cluster, as {own_address()}"


def _extra(extra: str) -> str:
    require(extra)
    return "installed"


def _environment(environment: Environment) -> str:
    """Play at random twice from one seed, under the checks that training makes."""
    if environment.tasks:
        return "".join(f"\n  {name}: {_environment(task)}" for name, task in environment.tasks.items())
    first_checksum, _, _ = _random_play(environment)
    checksum, episodes, seconds = _random_play(environment)
    repeats = "repeats from a seed"
    if checksum != first_checksum:
        repeats = "does NOT repeat from a seed: draw from self.np_random"
    return (
        f"{_STEPS / seconds:,.0f} steps/s, {episodes} episodes in {_STEPS} random steps, {repeats}. "
        f"Observations {environment.observation_space}, actions {environment.action_space}. "
        f"{_about_masks(environment)}Recipe sections: {', '.join(environment.kinds)}"
    )


def _about_masks(environment: Environment) -> str:
    """Say whether discrete actions are masked, since a mask under another name is just an observation."""
    if not options(environment.action_space):
        return ""
    seen = nests.named_leaves(as_nest(environment.observation_space), "obs")
    if environment.masked_agents or any(MASK_KEY in path.split("/") for path in seen):
        return "The action mask is used. "
    return f"There is no {MASK_KEY}, so every action is always allowed. "


def _random_play(environment: Environment) -> tuple[float, int, float]:
    """Return the sum of all observations and rewards, the number of episodes, and the seconds of stepping."""
    checksum, episodes = 0.0, 0
    with contextlib.closing(play(StandIn.random(environment, 0), environment, [0])) as playing:
        next(playing)
        started = time.perf_counter()
        for played in itertools.islice(playing, _STEPS):
            arrays = nests.leaves([(step.reward, step.observed.obs) for step in played.steps.values()])
            checksum += sum(float(np.sum(array)) for array in arrays)
            episodes += len(played.episodes)
        return checksum, episodes, time.perf_counter() - started
