"""Process-wide settings that make Paddle fast and quiet on a CPU. A user's own value always wins."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import math
import multiprocessing
import os
import platform
import random
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from parl_agents import _cgroups

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def prepare_imports() -> None:
    """Set what Paddle and PARL read once, as they load."""
    # PARL looks for `paddle.fluid`, which Paddle 3 lacks, and so finds no framework by itself.
    os.environ.setdefault("PARL_BACKEND", "paddle")
    warnings.filterwarnings("ignore", message="No ccache found")
    warnings.filterwarnings("ignore", message="pkg_resources is deprecated", module="parl")
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and (kernels := mkl_kernels(cpuinfo.read_text())):
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", kernels)


def mkl_kernels(cpuinfo: str) -> str | None:
    """The best kernels that an AMD CPU can run: Paddle's MKL would pick its slowest there."""
    words = set(cpuinfo.partition("\n\n")[0].split())
    if "AuthenticAMD" not in words:
        return None
    if {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"} <= words:
        return "7"
    return "5" if {"avx2", "fma"} <= words else None


@functools.cache
def tune_process() -> None:
    """Keep freed memory for the next batch, and keep NumPy's products on the calling thread."""
    import numpy  # noqa: F401 (its BLAS has to be loaded before it can be limited)
    from threadpoolctl import threadpool_limits

    if "OPENBLAS_NUM_THREADS" not in os.environ:
        threadpool_limits(1, user_api="blas")
    if platform.libc_ver()[0] == "glibc":
        # By default glibc returns each large tensor to the kernel, and faults it in again.
        for name, option in (("MMAP", _M_MMAP_THRESHOLD), ("TRIM", _M_TRIM_THRESHOLD)):
            if f"MALLOC_{name}_THRESHOLD_" not in os.environ:
                raise_threshold(ctypes.CDLL(None).mallopt, option)


def raise_threshold(mallopt: Callable[[int, int], int], option: int) -> None:
    """To 1 GiB, or the largest power of two that is taken: many versions of glibc refuse more than 32 MiB."""
    for power in range(30, 16, -1):
        if mallopt(option, 1 << power):
            return


@contextlib.contextmanager
def silent_logs() -> Iterator[None]:
    """PARL logs the command line and its backend as it loads."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(earlier)


@contextlib.contextmanager
def forking() -> Iterator[None]:
    """PARL starts two processes as it loads. Spawned, each would run the user's script again."""
    earlier = multiprocessing.get_start_method(allow_none=True)
    if "fork" in multiprocessing.get_all_start_methods():  # On Windows, PARL starts none.
        multiprocessing.set_start_method("fork", force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(earlier, force=True)


def cores() -> int:
    """How many cores this process may use, by its affinity and by its cgroup's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, _cgroups.cpu_quota()))


def seed_everything(*keys: int) -> None:
    """Seed Paddle's, NumPy's and Python's global streams from any natural numbers."""
    import numpy as np
    import paddle

    seed = int(np.random.SeedSequence(keys).generate_state(1)[0] >> 1) + 1
    paddle.seed(seed)
    np.random.seed(seed)
    random.seed(seed)
