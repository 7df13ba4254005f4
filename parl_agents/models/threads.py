"""Shares NumPy work, which releases the GIL, among the cores."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from parl_agents._runtime import cores

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_LEAST_COST = 50e6
"""Less work than this is over before a thread has woken."""


def share(work: Callable[[_Item], _Result], items: Sequence[_Item], cost: float) -> list[_Result]:
    """`work` on each item, in order, on all cores if it is as long as enough multiplications, `cost`."""
    if cost < _LEAST_COST or cores() == 1:
        return list(map(work, items))
    waiting, results = enumerate(items), {}

    def drain() -> None:
        for i, item in waiting:
            results[i] = work(item)

    # This thread works too, rather than wait for a sleeping one to take its core.
    helpers = [_pool(os.getpid()).submit(drain) for _ in range(min(len(items), cores()) - 1)]
    drain()
    for helper in helpers:
        helper.result()
    return [results[i] for i in range(len(items))]


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process: threads do not survive a fork."""
    return ThreadPoolExecutor(cores(), thread_name_prefix=f"parl-agents-{process}")
