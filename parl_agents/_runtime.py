"""The process: how Paddle and PARL load, its cores, and its random streams."""

from __future__ import annotations

import contextlib
import gc
import logging
import math
import multiprocessing
import os
import random
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

from parl_agents import _cgroups

_most_cores = math.inf


def prepare_imports() -> None:
    """Set what Paddle, PARL and ONNX Runtime read once, as they load."""
    # PARL looks for `paddle.fluid`, which Paddle 3 lacks, and so finds no framework by itself.
    os.environ.setdefault("PARL_BACKEND", "paddle")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    warnings.filterwarnings("ignore", message="No ccache found")
    warnings.filterwarnings("ignore", message="pkg_resources is deprecated", module="parl")


def onnx_runtime() -> Any:
    """Import ONNX Runtime without its telemetry, which would otherwise report to its makers."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # It may have loaded before `prepare_imports` ran.
    return onnxruntime


@contextlib.contextmanager
def silent_logs() -> Iterator[None]:
    """Silence the logs, to which PARL writes the command line and its backend as it loads."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        if earlier != logging.WARNING:  # Or else another thread is in here too, and restores it.
            logging.disable(earlier)


@contextlib.contextmanager
def forking() -> Iterator[None]:
    """Fork the two processes that PARL starts as it loads.

    Spawned, each would run the user's script again.
    """
    earlier = multiprocessing.get_start_method(allow_none=True)
    if "fork" in multiprocessing.get_all_start_methods():  # On Windows, PARL starts none.
        multiprocessing.set_start_method("fork", force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(earlier, force=True)


@contextlib.contextmanager
def without_scipy_signal() -> Iterator[None]:
    """Put off the import of `scipy.signal`, which takes two thirds of PARL's time to load."""
    stand_in = types.ModuleType(name := "scipy.signal")
    sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        if sys.modules[name] is stand_in:
            del sys.modules[name]


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    """Pause Python's garbage collector, which would take a fifth of the time in which Paddle loads."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # The new objects go to the oldest generation, without being searched.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def cores() -> int:
    """Return how many cores this process may use, by its affinity and by its cgroup's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, _cgroups.cpu_quota(), _most_cores))


def limit_cores(count: int) -> None:
    """Let this process use at most `count` cores, as it shares its host with others like it."""
    global _most_cores
    _most_cores = count


def seed_everything(*keys: int) -> None:
    """Seed Paddle's, NumPy's and Python's global streams from any natural numbers."""
    import numpy as np
    import paddle

    seed = int(np.random.SeedSequence(keys).generate_state(1)[0] >> 1) + 1
    paddle.seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextlib.contextmanager
def streams_preserved() -> Iterator[None]:
    """Let the random streams go on after this block as if nothing had been drawn or seeded in it."""
    import numpy as np

    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        if paddle := sys.modules.get("paddle"):
            for device in {"cpu", paddle.get_device()}:
                undo.callback(paddle.set_rng_state, paddle.get_rng_state(device), device)
        yield
