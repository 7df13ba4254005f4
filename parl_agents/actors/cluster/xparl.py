"""The learner's side of xparl. Like `programs`, it depends on the insides of one version of PARL.

PARL's client is left out. It starts its heartbeat server in a fork, where a current gRPC falls
silent; it waits for minutes on a full cluster or a dead job; and it never finds a lost master again.
`Client` does that part. The master, the workers, the jobs and `parl.remote_class` are PARL's own.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import pickle
import sys
import threading
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from parl_agents import _install
from parl_agents._runtime import silent_logs
from parl_agents.actors.cluster import heartbeats, keys, sockets
from parl_agents.actors.cluster.keys import Key, KeyChoice
from parl_agents.actors.cluster.sockets import Connection, HungUp, Unreachable
from parl_agents.errors import InputError

PARL_VERSION = "2.2.1"
_PARL = _install.pip("install", "--no-deps", f"parl=={PARL_VERSION}")
_INSTALL = f"Run: {_install.command('cluster')} && {_PARL}"
_SECONDS_TO_ANSWER = 20.0
"""A CPU that is given while nobody waits for the answer is never free again."""
KEYED_HEARTBEATS = b"[KEYED_HEARTBEATS]"
"""Our master adds this to its versions. Those of earlier releases send heartbeats without the key."""
_local = threading.local()


def load(with_paddle: bool = True) -> Any:
    """PARL. Without Paddle it loads in a fifth of the time, but has no Model, Algorithm or Agent."""
    is_lean = not with_paddle and "paddle" not in sys.modules
    if is_lean:
        os.environ["XPARL_igonre_core"] = "true"  # noqa: SIM112 (PARL's spelling)
        sys.modules["paddle"] = None  # type: ignore[assignment]
    try:
        with silent_logs():
            import parl.remote
    except Exception as error:
        raise InputError(f"A cluster needs PARL, which does not import ({error}). {_INSTALL}") from error
    finally:
        if is_lean:
            del sys.modules["paddle"]
    if parl.__version__ != PARL_VERSION:
        raise InputError(f"A cluster needs PARL {PARL_VERSION}, not {parl.__version__}. {_INSTALL}")
    return parl


def own_address() -> str | None:
    """The address under which xparl would announce this host."""
    from parl.utils import get_ip_address

    with silent_logs():
        return get_ip_address()


def ask(
    address: str, key: Key | None, *frames: bytes, seconds: float, must_listen: bool = True
) -> list[bytes]:
    """One request on a socket of its own, so that a lost answer spoils no later one."""
    with contextlib.closing(Connection(address, key, must_listen)) as connection:
        return connection.ask(frames, seconds)


class Master(NamedTuple):
    address: str
    key: Key | None

    def ask(self, *frames: bytes, seconds: float = _SECONDS_TO_ANSWER) -> list[bytes]:
        return ask(self.address, self.key, *frames, seconds=seconds, must_listen=False)

    def answers(self, seconds: float) -> bool:
        try:
            return self.ask(b"[NORMAL]", seconds=seconds) == [b"[NORMAL]"]
        except Unreachable:
            return False

    def hosts(self) -> list[tuple[str, int, int]]:
        """Each worker's address, and its free and used CPUs as of its last report."""
        workers = pickle.loads(self.ask(b"[MONITOR]")[1])["workers"]
        return sorted((address, one["vacant_cpus"], one["used_cpus"]) for address, one in workers.items())


def check_installed() -> None:
    if not (importlib.util.find_spec("parl") and importlib.util.find_spec("zmq")):
        load(with_paddle=False)  # It fails, and says what to install.


def read_key(choice: KeyChoice) -> Key | None:
    """The key that `cluster_key` stands for. Only False gives None."""
    check_installed()
    return Key(path) if (path := keys.file_of(choice)) else None


def check_master(address: str, choice: KeyChoice = None) -> Master:
    """Refuse an address with no master, with another key, or with one whose pickles we could not read."""
    key = read_key(choice)
    master = Master(sockets.located(address), key)
    try:
        versions = master.ask(b"[CHECK_VERSION]", seconds=7)
    except HungUp:
        cause = (
            f"another key than that in {key.path}, or none. Copy the key file of the master's host there, or "
            f"name it with --key. {keys.NO_KEY}"
            if key
            else "a key. Leave out --no-key, and copy the key file of the master's host to this one."
        )
        raise InputError(f"The master at {address} hung up. Most likely its cluster has {cause}") from None
    except Unreachable:
        raise InputError(
            f"No xparl master answers at {address}. Check the address, the firewall and the key, or start "
            "one with `parl-agents cluster start`."
        ) from None
    if key and KEYED_HEARTBEATS not in versions:
        raise InputError(
            f"The master at {address} was begun by an earlier version of parl-agents. Install this one on "
            "every host, run `parl-agents cluster stop` there, and start the cluster anew."
        )
    theirs = [frame.decode() for frame in versions[1:4]]
    ours = [PARL_VERSION, *map(str, sys.version_info[:2])]
    if theirs != ours:
        form = "PARL {} on Python {}.{}"
        raise InputError(f"The master at {address} has {form.format(*theirs)}; we have {form.format(*ours)}.")
    return master


class Client:
    """Takes CPUs from a master. A job ends by itself once this no longer answers its heartbeats."""

    def __init__(self, master: Master, files: Mapping[str, bytes]) -> None:
        from parl.remote import remote_wrapper

        self.master, self.jobs = master, set[str]()
        self.files = pickle.dumps({"python_files": {}, "other_files": files, "empty_subfolders": set()})
        self._name = f"parl-agents-{uuid.uuid4().hex}".encode()
        self._servers: dict[str, str] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()
        stock = load().remote.client.get_global_client
        remote_wrapper.get_global_client = lambda: getattr(_local, "job", None) or stock()

    def take_job(self) -> Job | None:
        """A job on a free CPU, or None if there is none."""
        # First, as a frozen master would give the CPU away later, to nobody.
        if not self.master.answers(seconds=3):
            raise Unreachable(f"the master at {self.master.address} does not answer")
        tag, *rest = self.master.ask(b"[CLIENT_SUBMIT]", self._name, self._name, b"1", b"0")
        if tag == b"[REJECT_CPU_JOB]":
            raise Unreachable(f"the master at {self.master.address} has GPUs only")
        return Job(self, pickle.loads(rest[0])) if tag == b"[NORMAL]" else None

    def close(self) -> None:
        self.jobs.clear()
        self._closed.set()

    def heartbeat_address(self, host: str) -> str:
        """Where the jobs of `host` send their heartbeats: a port on our address that faces it."""
        site = sockets.Site(sockets.address_towards(host), self.master.key)
        with self._lock:
            if site.address not in self._servers:
                self._servers[site.address] = heartbeats.serve(site, self.jobs.__contains__, self._closed)
            return self._servers[site.address]


class Job:
    """One CPU of the cluster, used by one thread. PARL's proxy takes it for its client and its socket."""

    connected_to_master = True

    def __init__(self, client: Client, info: Any) -> None:
        self._client, self._info, self._name = client, info, uuid.uuid4().hex
        self.host = info.job_address.rpartition(":")[0]
        self.pyfiles, self.ctx = client.files, self
        self._key = client.master.key
        self._connection: Connection | None = None
        client.jobs.add(self._name)

    def greet(self) -> None:
        """Tell it where its heartbeats go. For a while the master still gives out those of a dead host."""
        ours = self._client.heartbeat_address(self.host)
        greeting = (b"[HEARTBEAT]", ours.encode(), b"None", b"", self._name.encode())
        with contextlib.suppress(
            HungUp
        ):  # The job closes that socket without waiting for its answer to leave.
            ask(self._info.ping_heartbeat_address, self._key, *greeting, seconds=_SECONDS_TO_ANSWER)

    def create(self, cls: type) -> Any:
        """A `parl.remote_class` object of `cls`, whose calls raise `Unreachable` rather than hang."""
        cls.__module__ = "<by value>"  # Otherwise the job would look for a file at our path.
        _local.job = self
        try:
            return load().remote_class(cls)()
        finally:
            _local.job = None

    def abandon(self) -> None:
        """From any thread: make a call under way raise, and have the job end at its next heartbeat."""
        self._client.jobs.discard(self._name)

    def close(self) -> None:
        """Give the CPU back. A job that is still in a call ends after it, or at its next heartbeat."""
        self.abandon()
        if self._connection:
            self._connection.close()
        with contextlib.suppress(Unreachable):
            ask(self._info.job_address, self._key, b"[KILLJOB]", seconds=_SECONDS_TO_ANSWER)

    # What PARL's proxy calls.

    def submit_job(self, *_: Any) -> Any:
        return self._info

    def socket(self, kind: int) -> Job:
        return self

    def connect(self, address: str) -> None:
        self._connection = Connection(address.removeprefix("tcp://"), self._key)

    def setsockopt(self, *_: Any) -> None:
        """PARL sets only its own deadlines."""

    def send_multipart(self, frames: Sequence[bytes]) -> None:
        assert self._connection
        self._connection.send(frames)

    def recv_multipart(self) -> list[bytes]:
        assert self._connection
        try:
            return self._connection.receive(lambda: self._name in self._client.jobs)
        except Unreachable:
            raise Unreachable("its job was killed, is frozen, or is cut off") from None
