"""Actors outside the learner's process: who collects when, and with which weights."""

from __future__ import annotations

import dataclasses
import queue
from collections.abc import Sequence
from typing import Any

import cloudpickle

from parl_agents.actors.base import Actors
from parl_agents.actors.collector import Assignment
from parl_agents.actors.messages import Failure, Lost, Request
from parl_agents.actors.process import WorkerProcess
from parl_agents.core.rollout import Experience
from parl_agents.errors import InputError, TrainingError


class ActorPool(Actors):
    """Each actor has at most one rollout under way or waiting, which bounds memory and lag.

    `next` gives `parts` answers as one. With `overlap`, an actor goes on as soon as its answer is
    taken; without, it waits for the weights that were learned from it.
    """

    def __init__(self, assignments: Sequence[Assignment], parts: int, overlap: bool) -> None:
        super().__init__()
        self._parts, self._overlap = parts, overlap
        self._inbox: queue.SimpleQueue[tuple[WorkerProcess, Any]] = queue.SimpleQueue()
        try:
            pickled = [cloudpickle.dumps(assignment) for assignment in assignments]
        except Exception as error:
            raise InputError(
                f"The environment or the model cannot be sent to worker processes: {error}. Set actors=0."
            ) from error
        self._workers = [WorkerProcess(one, lambda *delivery: self._inbox.put(delivery)) for one in pickled]
        self._idle = list(self._workers)
        self._versions: dict[WorkerProcess, int] = {}
        try:
            for _ in self._workers:
                self._receive()
        except BaseException:
            self.close()
            raise

    def next(self) -> Experience:
        if self._weights is None:
            raise InputError("Publish weights before asking for experience.")
        while self._idle:
            self._ask(self._idle.pop())
        answers = [self._take() for _ in range(self._parts)]
        # In the actors' order, not that of arrival, so that a synchronous run is repeatable.
        return Experience.join(
            [experience for _, experience in sorted(answers, key=lambda answer: answer[0])]
        )

    def close(self) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.stop()
        for worker in workers:
            worker.join()

    def _ask(self, worker: WorkerProcess) -> None:
        is_current = self._versions.get(worker) == self._version
        self._versions[worker] = self._version
        worker.request(Request(None if is_current else self._weights, self._version, self._progress))

    def _receive(self) -> tuple[WorkerProcess, Any]:
        worker, answer = self._inbox.get()
        number = self._workers.index(worker)
        if isinstance(answer, Lost):
            raise TrainingError(f"Actor {number} is gone: {answer.reason}.")
        if isinstance(answer, Failure):
            raise (
                InputError(answer.description)
                if answer.is_bad_input
                else TrainingError(f"Actor {number} failed:\n{answer.description}")
            )
        return worker, answer

    def _take(self) -> tuple[int, Experience]:
        worker, answer = self._receive()
        lag = self._version - self._versions[worker]
        if self._overlap:
            self._ask(worker)
        else:
            self._idle.append(worker)
        return self._workers.index(worker), dataclasses.replace(answer, lag=lag)
