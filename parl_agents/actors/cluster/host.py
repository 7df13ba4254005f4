"""The learner's end of the actors on a cluster: a thread for each, which finds a CPU and calls it."""

from __future__ import annotations

import pickle
import queue
import threading
import time
from typing import Any

from parl_agents.actors.cluster import xparl
from parl_agents.actors.cluster.keys import KeyChoice
from parl_agents.actors.cluster.shipping import Shipment
from parl_agents.actors.cluster.sockets import Unreachable
from parl_agents.actors.cluster.wire import Wire
from parl_agents.actors.links import Deliver, Failure, Host, Link, Lost, Placed, Request, Traffic, Waiting

_SECONDS_BETWEEN_TRIES = 1.0


class ClusterHost(Host):
    is_elastic = True
    traffic: Traffic

    def __init__(self, address: str, key: KeyChoice, shipment: Shipment, frame_stack: int = 1) -> None:
        self.master = xparl.check_master(address, key)
        xparl.load()
        self.frame_stack, self.traffic = frame_stack, Traffic()
        self.library = _actor_class()().library()
        self._shipment, self._client = shipment, xparl.Client(self.master, shipment.files)
        self._lock = threading.Lock()
        self._next_try, self._why_not = 0.0, ""

    def start(self, pickled_spec: bytes, deliver: Deliver) -> Link:
        return _ClusterLink(self, pickled_spec, deliver)

    def close(self) -> None:
        self._client.close()

    def explained(self, message: Any) -> Any:
        """The same message from a job, unless it is a failure for want of a file that is only here."""
        if isinstance(message, Failure) and (advice := self._shipment.advice(message.description)):
            return Failure(f"{message.description.rstrip()}\n{advice}", is_bad_input=True)
        return message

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
        if problem := actor.check(self._host.library):
            self._deliver(self, Failure(problem, is_bad_input=True))
            return
        wire = Wire(self._host.frame_stack)
        started = pickle.loads(actor.start(pickled_spec, self._host.frame_stack))
        self._deliver(self, self._host.explained(started))
        while request := self._requests.get():
            data = actor.answer(sent := pickle.dumps(request, protocol=5))
            self._host.traffic.add(sent=len(sent), received=len(data))
            self._deliver(self, self._host.explained(wire.decode(data)))


def _actor_class() -> type:
    """It travels by value and names no global, so it runs even where parl-agents is missing."""

    class Actor:
        def library(self) -> dict[str, bytes]:
            """A hash of each source file and recipe of parl-agents, whatever its line endings are."""
            import hashlib
            from importlib.resources import files
            from pathlib import Path

            root = Path(str(files("parl_agents")))
            paths = {path.relative_to(root).as_posix(): path for path in root.rglob("*")}
            return {
                name: hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).digest()
                for name, path in paths.items()
                if name.endswith((".py", ".yaml")) and "/." not in f"/{name}"
            }

        def check(self, learners: dict[str, bytes]) -> str | None:
            cure = "Install the same release or commit on every host."
            try:
                if changed := sorted(dict(self.library().items() ^ learners.items())):
                    others = f" and {len(changed) - 1} more files" * (len(changed) > 1)
                    return f"parl-agents has other code there than here, in {changed[0]}{others}. {cure}"
                import parl_agents.actors.remote  # noqa: F401
            except ImportError as error:
                return f"parl-agents does not import there ({error}). {cure}"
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
