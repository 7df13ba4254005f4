"""The learner's end of the actors on a cluster: a thread for each, which finds a CPU and calls it."""

from __future__ import annotations

import pickle
import queue
import threading
import time
from typing import Any

import parl_agents
from parl_agents.actors.cluster import shipping, xparl
from parl_agents.actors.cluster.sockets import Unreachable
from parl_agents.actors.cluster.wire import Wire
from parl_agents.actors.links import Deliver, Failure, Host, Link, Lost, Placed, Request, Traffic, Waiting

_SECONDS_BETWEEN_TRIES = 1.0


class ClusterHost(Host):
    is_elastic = True
    traffic: Traffic

    def __init__(self, address: str, key_file: str | None, frame_stack: int = 1) -> None:
        self.master = xparl.check_master(address, key_file)
        xparl.warn_if_open(self.master)
        xparl.load()
        self.frame_stack, self.traffic = frame_stack, Traffic()
        self._client = xparl.Client(self.master, shipping.own_files())
        self._lock = threading.Lock()
        self._next_try, self._why_not = 0.0, ""

    def start(self, pickled_spec: bytes, deliver: Deliver) -> Link:
        return _ClusterLink(self, pickled_spec, deliver)

    def close(self) -> None:
        self._client.close()

    def take_job(self) -> xparl.Job | Waiting:
        """However many actors wait, the master is asked once a second."""
        with self._lock:
            if time.monotonic() >= self._next_try:
                try:
                    if job := self._client.take_job():
                        return job
                    self._why_not = f"the cluster at {self.master.address} has 0 free CPUs"
                except Unreachable as error:
                    self._why_not = str(error)
                self._next_try = time.monotonic() + _SECONDS_BETWEEN_TRIES
            return Waiting(self._why_not)


class _ClusterLink(Link):
    def __init__(self, host: ClusterHost, pickled_spec: bytes, deliver: Deliver) -> None:
        self._host, self._deliver = host, deliver
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._stopped = threading.Event()
        self._job: xparl.Job | None = None
        self._thread = threading.Thread(target=self._run, args=(pickled_spec,), daemon=True)
        self._thread.start()

    def request(self, request: Request) -> None:
        self._requests.put(request)

    def stop(self) -> None:
        self._stopped.set()
        self._requests.put(None)
        if self._job:
            self._job.abandon()

    def join(self, deadline: float) -> None:
        self._thread.join(max(0.0, deadline - time.monotonic()))

    def _run(self, pickled_spec: bytes) -> None:
        if not (job := self._wait_for_job()):
            return
        self._job = job
        try:
            if not self._stopped.is_set():
                self._deliver(self, Placed(job.host))
                self._serve(job.create(_actor_class()), pickled_spec)
        except Exception as error:
            self._deliver(self, Lost(str(error)))
        finally:
            job.close()

    def _wait_for_job(self) -> xparl.Job | None:
        told = None
        while not self._stopped.is_set():
            if isinstance(found := self._host.take_job(), xparl.Job):
                try:
                    found.greet()
                    return found
                except OSError:  # No loss of ours, so it does not count as a restart.
                    threading.Thread(target=found.close, daemon=True).start()
                    found = Waiting(f"a job on {found.host} does not answer")
            if found != told:
                self._deliver(self, told := found)
            self._stopped.wait(_SECONDS_BETWEEN_TRIES)
        return None

    def _serve(self, actor: Any, pickled_spec: bytes) -> None:
        if problem := actor.check(parl_agents.__version__):
            self._deliver(self, Failure(problem, is_bad_input=True))
            return
        wire = Wire(self._host.frame_stack)
        self._deliver(self, pickle.loads(actor.start(pickled_spec, self._host.frame_stack)))
        while request := self._requests.get():
            data = actor.answer(sent := pickle.dumps(request, protocol=5))
            self._host.traffic.add(sent=len(sent), received=len(data))
            self._deliver(self, wire.decode(data))


def _actor_class() -> type:
    """It travels by value and names no global, so it runs even where parl-agents is missing."""

    class Actor:
        def check(self, version: str) -> str | None:
            try:
                import parl_agents

                if parl_agents.__version__ != version:
                    return f"parl-agents has version {parl_agents.__version__} there, and {version} here."
                import parl_agents.actors.remote
            except ImportError as error:
                return f"parl-agents does not import there ({error}). Install version {version}."
            return None

        def start(self, pickled_spec: bytes, frame_stack: int) -> bytes:
            from parl_agents.actors.cluster.wire import Wire
            from parl_agents.actors.remote import Server

            self._actor, self._wire = Server(), Wire(frame_stack)
            return self._wire.encode(self._actor.start(pickled_spec))

        def answer(self, request: bytes) -> bytes:
            import pickle

            return self._wire.encode(self._actor.answer(pickle.loads(request)))

    return Actor
