"""Shares work that releases the GIL among the cores."""

from __future__ import annotations

import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

from parl_agents._runtime import cores
from parl_agents.backend.process import limit_openmp

_Outcomes = queue.SimpleQueue[BaseException | None]


def share(work: Callable[[Any], None], items: Sequence[Any]) -> None:
    """`work` on each item. This thread works too, so it never waits for one that has not got a core.

    An executor's futures would cost a tenth of a millisecond, which is a third of some items.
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
    """One queue for each process: threads do not survive a fork."""
    jobs = queue.SimpleQueue[Callable[[], None]]()

    def serve() -> None:
        limit_openmp()
        while True:
            jobs.get()()

    for _ in range(cores() - 1):
        threading.Thread(target=serve, name=f"parl-agents-{process}", daemon=True).start()
    return jobs
