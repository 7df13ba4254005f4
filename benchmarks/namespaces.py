"""Several hosts on one machine: network namespaces on a bridge, with no way out. It needs root."""

import array
import contextlib
import functools
import ipaddress
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from textwrap import wrap
from typing import Any

import psutil

CLI = [sys.executable, "-m", "parl_agents"]
XPARL = [Path(sys.executable).with_name("xparl")]
_FOLDERS = [str(Path(__file__).absolute().parents[1] / name) for name in ("tests", "benchmarks")]
OWN_MODULES = {
    "env": {"PYTHONPATH": os.pathsep.join([*_FOLDERS, *filter(None, [os.environ.get("PYTHONPATH")])])}
}
"""The options of `Host.start` for a command that imports the environments of the tests or the benchmarks."""


def why_impossible() -> str | None:
    """Return why this process cannot make network namespaces, or None if it can."""
    try:
        result = subprocess.run(
            ["unshare", "--net", "--uts", "ip", "link", "add", "probe", "type", "bridge"], capture_output=True
        )
    except OSError as error:
        return str(error)
    return result.stderr.decode().strip() if result.returncode else None


def wait_for(condition: Callable[[], Any], seconds: float = 300) -> float:
    """Wait until the condition holds, and return how many seconds that took."""
    started = time.monotonic()
    while not condition():
        if time.monotonic() - started > seconds:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(0.1)
    return time.monotonic() - started


class Host:
    """A network namespace with an address and a home folder."""

    def __init__(self, address: str, home: Path) -> None:
        self.address, self.home = address, home
        home.mkdir(parents=True, exist_ok=True)
        self.env = {"HOME": str(home), "XDG_STATE_HOME": str(home), "TMPDIR": str(home), "no_proxy": "*"}
        self.env["XDG_CONFIG_HOME"] = str(home / ".config")
        self.key = home / ".config" / "parl-agents" / "cluster.key"
        self._keeper = subprocess.Popen(
            ["unshare", "--net", "--uts", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._keeper.stdout.readline()
        self.pid = self._keeper.pid
        self.run("hostname", address)  # xparl takes its address from the host's name.
        self.run("ip", "link", "set", "lo", "up")

    def start(self, *command: Any, env: dict[str, str] | None = None, **options: Any) -> psutil.Popen:
        """Start a command on this host, in the background."""
        return psutil.Popen(
            ["nsenter", "--target", str(self.pid), "--net", "--uts", *map(str, command)],
            env=os.environ | self.env | (env or {}),
            **{"cwd": self.home, "text": True} | options,
        )

    def run(self, *command: Any, status: int = 0, **options: Any) -> str:
        """Run a command, check its status, and return both its outputs.

        They go through a file, because a daemon that the command leaves would hold a pipe open.
        """
        path = self.home / f"output-{time.monotonic_ns()}"
        with path.open("w") as output:
            found = self.start(*command, stdout=output, stderr=output, **options).wait(600)
        if found != status:
            raise RuntimeError(f"{command} ended with status {found}:\n{path.read_text()}")
        return path.read_text()

    def processes(self, script: str = "") -> list[psutil.Process]:
        """Return the processes of this host, or those of them that run `script`."""
        ours, found = os.readlink(f"/proc/{self.pid}/ns/net"), []
        for pid in set(psutil.pids()) - {self.pid}:
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{pid}/ns/net") == ours:
                    process = psutil.Process(pid)
                    found += [process] if script in " ".join(process.cmdline()) else []
        return found

    def actors(self) -> list[psutil.Process]:
        """Return the jobs that are at work. Each has moved into the folder of the files that it was sent."""
        found = []
        for process in self.processes("job.py"):
            with contextlib.suppress(psutil.Error):
                if Path(process.cwd()).parent == self.home:
                    found.append(process)
        return found

    def take_key(self, other: "Host") -> None:
        """Copy another host's cluster key, as `scp -p` would."""
        self.key.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(other.key, self.key)

    def listening(self) -> list[tuple[str, int]]:
        """Return the address and the number of each TCP port on which this host listens."""
        tables = (Path(f"/proc/{self.pid}/net/{name}") for name in ("tcp", "tcp6"))
        rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()]
        found = []
        for words, port in (row[1].split(":") for row in rows if row[3] == "0A"):
            address = ipaddress.ip_address(
                array.array("I", (int(one, 16) for one in wrap(words, 8))).tobytes()
            )
            found.append((str(getattr(address, "ipv4_mapped", None) or address), int(port, 16)))
        return found

    def ports(self) -> list[int]:
        """Return the numbers of those ports."""
        return [port for _, port in self.listening()]

    def crash(self) -> None:
        """Kill all processes of this host."""
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def close(self) -> None:
        """Remove the host."""
        self.crash()
        self._keeper.communicate()


class Network:
    """Hosts on one bridge. Their homes lie in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._switch = folder, Host("switch", folder / "switch")
        self._hosts: list[Host] = []
        self._switch.run("ip", "link", "add", "bridge", "up", "type", "bridge")

    def add_host(self) -> Host:
        """Make a host with the next address, and plug it in."""
        number = len(self._hosts) + 1
        self._hosts.append(host := Host(f"10.77.0.{number}", self._folder / f"host{number}"))
        self._switch.run(*f"ip link add port{host.pid} up type veth peer name eth0 netns {host.pid}".split())
        host.run("ip", "address", "add", f"{host.address}/24", "dev", "eth0")
        host.run("ip", "link", "set", "eth0", "up")
        self.plug(host)
        return host

    def plug(self, host: Host) -> None:
        """Connect a host to the bridge."""
        self._switch.run("ip", "link", "set", f"port{host.pid}", "master", "bridge")

    def cut(self, host: Host) -> None:
        """Disconnect a host, so that its packets vanish without an error."""
        self._switch.run("ip", "link", "set", f"port{host.pid}", "nomaster")

    def close(self) -> None:
        """Remove all hosts."""
        for host in [*self._hosts, self._switch]:
            host.close()


@contextlib.contextmanager
def network(folder: Path) -> Iterator[Network]:
    """Make a network, and remove it with all its processes afterwards."""
    with contextlib.closing(Network(folder)) as made:
        yield made


def on_new_network(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate a subcommand, so that it gets a temporary network as its first argument."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        if reason := why_impossible():
            raise SystemExit(f"Network namespaces cannot be made here ({reason}). Run this as root.")
        with tempfile.TemporaryDirectory() as folder, network(Path(folder)) as net:
            command(net, **arguments)

    return run


class Cluster:
    """A master on the learner's host, and a worker host for each count of `cpus`, with the default key."""

    def __init__(self, net: Network, *cpus: int) -> None:
        self.learner = net.add_host()
        self.master, self.key = f"{self.learner.address}:8010", self.learner.key
        self.flags = ("--cluster", self.master)
        self.learner.run(*CLI, "cluster", "start", "--cpus", 0)
        self.workers = [self.join(net.add_host(), count) for count in cpus]

    def join(self, host: Host, cpus: int) -> Host:
        """Give a host the key, and start a worker on it."""
        host.take_key(self.learner)
        host.run(*CLI, "cluster", "join", self.master, "--cpus", cpus)
        return host

    def train(self, *arguments: Any, local: bool = False) -> "Training":
        """Start a run on the learner's host. A `local` one does not use the cluster."""
        out = Path(tempfile.mkdtemp(dir=self.learner.home))
        return Training(self.learner, out, *arguments, *(() if local else self.flags), **OWN_MODULES)

    def wait_until_free(self) -> float:
        """Wait until no job is at work, and return how many seconds that took."""
        return wait_for(lambda: not any(worker.actors() for worker in self.workers))


class Training:
    """A run of `parl-agents train` in the background on a host. `errors` collects its stderr."""

    def __init__(self, host: Host, out: Path, *arguments: Any, **options: Any) -> None:
        self.out, self.errors = out, ""
        self.process = host.start(
            *CLI,
            "train",
            *arguments,
            "--out",
            out,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            **options,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def metrics(self) -> list[dict[str, Any]]:
        """Return the complete lines of metrics so far."""
        path = self.out / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def wait_until(self, actors: int | None = None, actor_restarts: int = 0, seconds: float = 300) -> float:
        """Wait for a new line of metrics with so many actors, and at least so many restarts.

        Return the seconds that it took, which are up to 3 too many.
        """
        known = len(self.metrics())

        def is_reached() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(f"The run ended:\n{self.errors}")
            return any(
                actors in (None, line["actors"]) and line["actor_restarts"] >= actor_restarts
                for line in self.metrics()[known:]
            )

        return wait_for(is_reached, seconds)

    def end(self, seconds: float = 600) -> int:
        """Wait for the run to end, and return its status."""
        status = self.process.wait(seconds)
        self._reader.join(5)
        return status

    def finish(self) -> dict[str, Any]:
        """Wait for the run to end well, and return its last line of metrics."""
        if self.end(3600):
            raise SystemExit(self.errors)
        return self.metrics()[-1]

    def summary(self) -> dict[str, Any]:
        """Return the summary of a run that has ended."""
        return json.loads((self.out / "summary.json").read_text())

    def _read(self) -> None:
        for line in self.process.stderr:
            self.errors += line
