"""Tunes the process for Paddle on a CPU, and shares work among its cores. It loads no Paddle."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from parl_agents._runtime import cores

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # The constants of glibc's malloc.h.
_LARGEST_REUSED = 256 * 2**20
"""A freed block of up to this many bytes is used again. The heap keeps twice that many free."""


def choose_kernels() -> None:
    """Tell MKL which kernels to use. Call this before Paddle loads."""
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and (kernels := mkl_kernels(cpuinfo.read_text())):
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", kernels)


def mkl_kernels(cpuinfo: str) -> str | None:
    """Return the best kernels that an AMD CPU can run. Paddle's MKL would pick its slowest there."""
    words = set(cpuinfo.partition("\n\n")[0].split())
    if "AuthenticAMD" not in words:
        return None
    if {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"} <= words:
        return "7"
    return "5" if {"avx2", "fma"} <= words else None


def tune_process() -> None:
    """Keep each BLAS on the calling thread, and reuse freed memory. Call this once Paddle has loaded."""
    _limit_blas()
    limit_openmp()
    _reuse_memory()


def limit_openmp() -> None:
    """Keep MKL and oneDNN from starting a team of threads from this one, whatever `OMP_NUM_THREADS` says.

    Our own threads and processes already use the cores. OpenMP keeps this limit for each thread.
    """
    _openmp().limit(limits=1)


@functools.cache
def _openmp() -> Any:
    """Return the OpenMP runtime that Paddle ships. A simulator's own is left alone."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(prefix="libiomp")


@functools.cache
def _limit_blas() -> None:
    import numpy  # noqa: F401 (its BLAS has to be loaded before it can be limited)
    from threadpoolctl import threadpool_limits

    if "OPENBLAS_NUM_THREADS" not in os.environ:
        threadpool_limits(1, user_api="blas")


@functools.cache
def _reuse_memory() -> None:
    """Keep glibc from giving a batch's memory back to the system, only to fault each page in again."""
    is_tuned = {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"} & os.environ.keys()
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        # An old glibc refuses the first. The second alone would keep its threshold from adapting.
        if mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED):
            mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_REUSED)


_Outcomes = queue.SimpleQueue[BaseException | None]


def share(work: Callable[[Any], None], items: Sequence[Any]) -> None:
    """Call `work`, which should release the GIL, on each item, on as many threads as there are cores.

    This thread works too, so it never waits for one that has not got a core. An executor's futures would cost
    a tenth of a millisecond, which is a third of some items.
    """
    waiting, outcomes = iter(items), _Outcomes()

    def drain() -> None:
        for item in waiting:
            try:
                work(item)
            except BaseException as error:
                outcomes.put(error)
            else:
                outcomes.put(None)

    for _ in range(min(len(items), cores()) - 1):
        _jobs(os.getpid()).put(drain)
    drain()
    for error in [outcomes.get() for _ in items]:
        if error:
            raise error


@functools.cache
def _jobs(process: int) -> queue.SimpleQueue[Callable[[], None]]:
    """Return this process's queue of jobs. Threads do not survive a fork, so each process has its own."""
    jobs = queue.SimpleQueue[Callable[[], None]]()

    def serve() -> None:
        limit_openmp()
        while True:
            jobs.get()()

    for _ in range(cores() - 1):
        threading.Thread(target=serve, name=f"parl-agents-{process}", daemon=True).start()
    return jobs
