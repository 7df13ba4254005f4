"""Real xparl clusters, in network namespaces.

Each interpreter that loads Paddle costs seconds, so the tests share two clusters, and one program on each.
"""

import json
import os
import re
import shutil
import signal
import site
import sys
import time
from pathlib import Path

import pytest
from namespaces import CLI, OWN_MODULES, XPARL, Cluster, Training, network, wait_for, why_impossible
from toys import ROOT, same_weights

import parl_agents as pa

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    if reason := why_impossible():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"No network namespaces: {reason}")
    with network(tmp_path_factory.mktemp("net")) as net:
        yield net


@pytest.fixture(scope="module")
def stock(net):
    """A learner, the address of a master begun with xparl's own commands, and its worker."""
    learner, master, worker = (net.add_host() for _ in range(3))
    address = f"{master.address}:8010"
    master.run(*XPARL, "start", "--port", 8010, "--cpu_num", 0)
    wait_for(lambda: 8010 in master.ports())

    def has_joined():
        """xparl's worker gives up if the master takes half a second to answer."""
        if not worker.processes("start.py"):
            worker.crash()
            worker.run("env", "-u", "PARL_BACKEND", *XPARL, "connect", "--address", address, "--cpu_num", 2)
        return "1 worker, 2 CPUs free" in learner.run(*CLI, "cluster", "status", address, "--no-key")

    wait_for(has_joined)
    yield learner, address, worker
    master.crash()
    worker.crash()


@pytest.fixture(scope="module")
def keyed(net):
    """A cluster with a key, and two workers with a CPU each."""
    return Cluster(net, 1, 1)


def last_metrics(run):
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def sections(output):
    """What a program has printed under each of its lines `== NAME`."""
    parts = re.split(r"^== (.*)\n", output, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


ON_STOCK = """
import os, signal, sys
import parl_agents as pa
from mine.learning import Mine, Network
from mine.worlds.corridor import make
from parl_agents.cli import main

common = dict(steps=256, num_envs=4, rollout_steps=16, actors=2, compile=False, quiet=True)
pa.train("ppo", make, out="local", **common)
common |= dict(cluster=sys.argv[1], cluster_key=False, cluster_files=["mine/worlds/limit"])
pa.train("ppo", make, out="remote", **common)
common |= dict(actors=1)
pa.train(Mine, make, model=Network, out="own", **common)

flags = ["--cluster", sys.argv[1], "--no-key", "--actors=1", "--set=compile=false"]
for name, arguments in {
    "resume": ["resume", "remote", "--steps=512"],
    "exception": ["train", "a2c", "toys:Faulty", "--set=env_kwargs.fault=exception", *flags],
    "module": ["train", "a2c", "rare:Rare", "--steps=8", "--out=rare", *flags],
}.items():
    print("==", name, flush=True)
    print("status", main(arguments), flush=True)

pa.train("a2c", make, callback=lambda update: os.kill(os.getpid(), signal.SIGKILL), **common)
"""
LEARNING = """
import paddle
import parl_agents
import parl

from parl_agents.algorithms import A2C

class Mine(A2C):
    def scheduled(self):
        return super().scheduled() | {"mine": 7.0}

class Network(parl.Model):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.actor, self.critic = paddle.nn.Linear(4, 2), paddle.nn.Linear(4, 1)

    def policy(self, obs):
        return self.actor(obs)

    def value(self, obs):
        return self.critic(obs).squeeze(1)
"""
CORRIDOR = """
from pathlib import Path
import gymnasium

def make():
    from mine.worlds import later
    limit = int(Path(later.__file__).with_name("limit").read_text())
    return gymnasium.make("CartPole-v1", max_episode_steps=limit)
"""


@pytest.fixture(scope="module")
def on_stock(stock, tmp_path_factory):
    """The folder and the output of a program that has trained on the stock cluster until it was killed."""
    (learner, address, _), folder = stock, tmp_path_factory.mktemp("on_stock")
    write(folder / "mine", {"__init__.py": "", "learning.py": LEARNING})
    write(folder / "mine" / "worlds", {"corridor.py": CORRIDOR, "later.py": "", "limit": "7"})
    write(folder, {"program.py": ON_STOCK})
    installed = Path(site.getusersitepackages().replace(site.getuserbase(), str(folder / "user")))
    write(installed, {"rare.py": "import toys\nclass Rare(toys.Counter): pass"})
    path = os.pathsep.join([str(installed), OWN_MODULES["env"]["PYTHONPATH"]])
    env = {"PYTHONUSERBASE": str(folder / "user"), "PYTHONPATH": path}
    output = learner.run(sys.executable, "program.py", address, cwd=folder, env=env, status=-signal.SIGKILL)
    return folder, sections(output)


def test_a_users_package_reaches_a_stock_cluster_which_learns_what_local_actors_do(on_stock):
    folder, printed = on_stock
    assert re.search("(?s)--no-key.*status 2", printed["resume"])
    assert same_weights(*(pa.load(folder / name).get_weights() for name in ("local", "remote")))
    assert (folder / "remote" / "episodes.csv").read_text().splitlines()[-1].endswith(",7.0,7")
    # The user's own algorithm, with a `parl.Model`, which a stock job's PARL lacks as it starts.
    last = last_metrics(folder / "own")
    assert (last["steps"], last["mine"]) == (256, 7) and last["bytes_received"] > 0


def test_an_environments_exception_arrives_with_its_traceback(stock, on_stock):
    worker, (_, printed) = stock[2], on_stock
    expected = rf"(?s)Actor 0 on {worker.address} failed.*toys.py.*the gearbox broke.*status 1"
    assert re.search(expected, printed["exception"])


def test_a_module_that_is_installed_only_here_is_named_with_the_host(stock, on_stock):
    worker, (folder, printed) = stock[2], on_stock
    assert re.search(f"On {worker.address}: .*'rare'. Install it on every host", printed["module"])
    assert "status 2" in printed["module"] and not (folder / "rare").exists()


def test_a_killed_learner_frees_its_cpus(stock, on_stock):
    wait_for(lambda: not stock[2].actors())


WORKER = """
import time
import parl_agents.compat as parl

@parl.remote_class(wait=False, max_memory=100)
class Worker:
    def read(self, name):
        return open(name).read()

    def work(self, seconds):
        time.sleep(seconds)
        return seconds

    def grow(self):
        self.ballast = bytearray(b"x") * 200_000_000
        time.sleep(60)
"""
PARL_PROGRAM = """
import os, sys, time
import gymnasium
import parl_agents.compat as parl
from parl.remote.exceptions import FutureFunctionError, RemoteError
from worker import Worker

gymnasium.register("Short-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=3)
parl.connect(sys.argv[1], distributed_files=["*.txt"], recursive_watch=True, cluster_key=False)

@parl.remote_class
class Player:
    def __init__(self):
        super(Player, self).__init__()
        self.limit = gymnasium.make("Short-v0").spec.max_episode_steps

    def files(self):
        return {os.path.join(folder, name) for folder, _, names in os.walk(".") for name in names}

    def read(self, name):
        return open(name).read()

worker, player = Worker(), Player()
assert worker.read("map.txt").get() == "walls"
assert player.files() >= {"./map.txt", "./worker.py", "./later/unused.py"}
assert "./credentials.json" not in player.files()

print("made", flush=True)

# With PARL's own client, an object falls silent within the first minute.
began, busy = time.monotonic(), worker.work(35)
while busy.empty():
    assert player.limit == 3
    time.sleep(1)
assert busy.get() == 35
time.sleep(max(0, 65 - (time.monotonic() - began)))
assert worker.work(0).get() == 0 and player.limit == 3

try:
    worker.grow().get()
except FutureFunctionError as error:
    print(error)
try:
    player.read("credentials.json")
except RemoteError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def parl_program(stock, tmp_path_factory):
    """A program of PARL's kind and the file of its output. It mostly waits, while later tests go on.

    It runs without a key, as the heartbeats then pass over gRPC, which is where PARL's client falls silent.
    """
    (learner, address, _), folder = stock, tmp_path_factory.mktemp("parl_program")
    write(folder, {"program.py": PARL_PROGRAM, "worker.py": WORKER, "later/unused.py": ""})
    write(folder, {"map.txt": "walls", "credentials.json": "{}"})
    with (output := folder / "output").open("w") as file:
        return learner.start(
            sys.executable, "program.py", address, cwd=folder, stdout=file, stderr=file
        ), output


def test_remote_objects_get_the_source_and_the_named_files(parl_program):
    process, output = parl_program
    wait_for(lambda: "made" in output.read_text() or process.poll() is not None)
    assert "made" in output.read_text()


def test_bad_addresses_are_named(net):
    host = net.add_host()
    arguments = ["a2c", "CartPole-v1", "--cluster", f"{host.address}:9", "--no-key"]
    output = host.run(*CLI, "train", *arguments, status=2)
    assert output.startswith(f"error: No xparl master answers at {host.address}:9")
    assert "HOST:PORT" in host.run(*CLI, "cluster", "join", "somewhere", status=2)
    host.run("hostname", "127.0.0.1")
    for flags in ([], ["--address", "0.0.0.0"], ["--address", "10.77.0.250"]):
        assert re.search("--address|for address", host.run(*CLI, "cluster", "start", *flags, status=2))
    assert not host.processes()


def test_a_run_outlives_its_actors_and_hosts_but_not_its_master(net, tmp_path):
    learner, first, second, stale = (net.add_host() for _ in range(4))
    address = f"{learner.address}:8010"
    assert f"scp -p {learner.key} HOST:.config/" in learner.run(*CLI, "cluster", "start", "--cpus", 0)
    for host in (first, second, stale):
        host.take_key(learner)
    arguments = ["a2c", "waiting:Waiting", "--cluster", address, "--actors", 2, "--set", "num_envs=2"]
    arguments += ["--set", "compile=false"]

    shutil.copytree(ROOT / "parl_agents", stale.home / "old" / "parl_agents")
    init = stale.home / "old" / "parl_agents" / "__init__.py"
    init.write_text(init.read_text() + "OTHER_COMMIT = True\n")
    stale.run(*CLI, "cluster", "join", address, "--cpus", 1, env={"PYTHONPATH": str(stale.home / "old")})
    output = learner.run(*CLI, "train", *arguments, status=2, **OWN_MODULES)
    assert f"On {stale.address}: parl-agents on that host differs" in output
    bystander = stale.start("sleep", 600)
    stale.run(*CLI, "cluster", "stop")
    assert [process.pid for process in stale.processes()] == [bystander.pid]
    assert not list(stale.home.glob("parl-agents-job-*"))

    assert "with 1 CPU." in first.run(*CLI, "cluster", "join", address, "--cpus", 1)
    run = Training(learner, tmp_path, *arguments, "--set", "cluster_timeout=20", **OWN_MODULES)
    run.wait_until(actors=1)
    began = time.monotonic()
    wait_for(lambda: re.search("1 of 2 actors are missing.*0 free CPUs", run.errors))
    second.run(*CLI, "cluster", "join", address, "--cpus", 1)
    run.wait_until(actors=2)

    [steady], restarts = first.actors(), run.metrics()[-1]["actor_restarts"]
    [sent] = second.home.glob("parl-agents-job-*")
    second.actors()[0].kill()
    run.wait_until(actors=2, actor_restarts=restarts + 1)
    wait_for(lambda: not sent.exists())
    net.cut(second)
    run.wait_until(actors=1, actor_restarts=restarts + 2)
    net.plug(second)
    run.wait_until(actors=2)
    # With PARL's own client, an actor falls silent within the first minute.
    time.sleep(max(0.0, 65 - (time.monotonic() - began)))
    run.wait_until(actors=2)
    run.wait_until(actors=2)  # The first such line may be from before the newcomer's first rollout.
    last = run.metrics()[-1]
    assert first.actors() == [steady]
    assert min(last[name] for name in ("bytes_sent", "bytes_received", "actor_1/steps_per_second")) > 0

    learner.run(*CLI, "cluster", "stop")
    assert run.end() == 1 and f"the master at {address} does not answer" in run.errors
    assert (tmp_path / "checkpoints" / f"step-{run.summary()['steps']:012d}").is_dir()


def test_in_the_foreground_a_host_waits_for_its_master_and_all_ends_with_the_command(net):
    """Without a key, so that our programs' heartbeats over gRPC run too."""
    first, second = net.add_host(), net.add_host()
    first.run("ip", "address", "add", "10.77.0.201/24", "dev", "eth0")
    flags = ["--foreground", "--no-key"]
    worker = second.start(*CLI, "cluster", "join", "10.77.0.201:8010", "--cpus", 1, "--wait", 300, *flags)
    master = first.start(*CLI, "cluster", "start", "--cpus", 0, "--address", "10.77.0.201", *flags)
    wait_for(lambda: len(second.ports()) == 9)  # The spare job comes once the master has taken the worker.
    assert first.listening() == [("10.77.0.201", 8010)]
    assert {address for address, _ in second.listening()} == {second.address}
    assert "1 worker," in first.run(*CLI, "cluster", "status", "localhost:8010", "--no-key")
    master.send_signal(signal.SIGTERM)
    assert master.wait(60) == 0 and not first.processes()
    worker.kill()
    wait_for(lambda: not second.processes())


def test_a_missing_or_wrong_key_is_named(net, keyed, tmp_path):
    (wrong := tmp_path / "wrong").touch(0o600)
    wrong.write_text("another secret, of a good length")
    stranger = net.add_host()
    for command, cause in [
        (["cluster", "join", keyed.master], f"Cannot read the key file {stranger.key}"),
        (["cluster", "status", keyed.master, "--no-key"], "has a key"),
        (
            ["cluster", "join", keyed.master, "--key", wrong, "--wait", 900],
            f"another key than the one in {wrong}",
        ),
        (["train", "a2c", "CartPole-v1", "--cluster", keyed.master, "--key", wrong], "another key"),
    ]:
        assert cause in stranger.run(*CLI, *command, status=2)
    assert "2 workers" in keyed.learner.run(*CLI, "cluster", "status")


GREETINGS = """
import socket, sys

for port in sys.argv[2:]:
    with socket.create_connection((sys.argv[1], int(port)), 60) as one:
        one.sendall(one.recv(10, socket.MSG_WAITALL) + bytes([3, 1]))  # ZeroMQ then names its mechanism.
        print(one.recv(22, socket.MSG_WAITALL)[2:].strip(bytes(1)).decode())
"""


def test_each_port_of_a_run_is_on_the_announced_address_and_needs_the_key(keyed):
    run = keyed.train("impala", "waiting:Waiting", "--actors", 1, "--set", "compile=false")
    run.wait_until(actors=1)
    [busy] = [worker for worker in keyed.workers if worker.actors()]
    # The master and the learner have one each. A worker has three, its spare job three, and one at work two.
    for host, count in [(keyed.learner, 2), (busy, 8)]:
        wait_for(lambda: len(host.ports()) == count)  # noqa: B023 (it is called at once)
        assert {address for address, _ in host.listening()} == {host.address}
        assert (
            host.run(sys.executable, "-c", GREETINGS, host.address, *host.ports()).split()
            == ["CURVE"] * count
        )
    run.process.kill()
    keyed.wait_until_free()


ON_KEYED = """
import runpy, sys
import parl_agents as pa
from parl_agents import compat
from parl_agents.cli import main
from parl_agents.algorithms import DQN
from teams import Shifts, Signs
from toys import ROOT, Target

class Mine(DQN):
    def scheduled(self):
        return super().scheduled() | {"mine": 7.0}

def levels(update):
    update.metrics["copies"] = len(update.call("state"))

master = sys.argv[1]
common = dict(cluster=master, actors=1, num_envs=2, steps=200, quiet=True)
off_policy = dict(learning_starts=50, minibatch_size=16, hidden_sizes=[8], compile=False)
members = dict(data_parallel=True, actors=2, compile=False, rollout_steps=25)
pa.train("ppo", "CartPole-v1", out="members", **common | members)
pa.train("ppo", Signs, memory="gru", rollout_steps=4, compile=False, out="ppo", **common)
pa.train("es", Target, population=50, out="es", **common)
pa.train("td3", Target, out="td3", **common, **off_policy)
pa.train(Mine, Shifts, out="dqn", callback=levels, **common, **off_policy)

print("== tune", flush=True)
search = "tune ppo toys:Target --steps 64 --trials 2 --set compile=false --out search"
assert main([*search.split(), "--cluster", master]) == 0

for script in ("atari/impala.py", "mujoco/a3c.py", "mujoco/sac.py"):
    print("==", script, flush=True)
    sys.argv = [str(ROOT / script), "--steps", "1000", "--actors", "1", "--cluster", master]
    sys.path[0] = str((ROOT / script).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")

print("== remote class", flush=True)
compat.connect("localhost:8010")

@compat.remote_class
class Importer:
    def load(self):
        import rare_module

try:
    Importer().load()
except compat.remote.RemoteError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def on_keyed(keyed, tmp_path_factory):
    """The folder and the output of a program that has trained on the cluster with a key."""
    write(folder := tmp_path_factory.mktemp("on_keyed"), {"program.py": ON_KEYED})
    output = keyed.learner.run(sys.executable, "program.py", keyed.master, cwd=folder, **OWN_MODULES)
    return folder, sections(output)


def test_data_parallel_learning_es_memory_teams_td3_and_a_users_dqn_run_there(keyed, on_keyed):
    folder, _ = on_keyed
    ppo, td3, dqn = (last_metrics(folder / name) for name in ("ppo", "td3", "dqn"))
    assert min(one["steps"] for one in (ppo, td3, dqn)) >= 200 and td3["gradient_updates"] > 0
    assert "mean_return/mover" in ppo and (dqn["mine"], dqn["copies"]) == (7, 2)
    members = last_metrics(folder / "members")
    assert (members["actors"], members["updates"], members["dropped_rollouts"]) == (2, 4, 0)
    assert last_metrics(folder / "es")["updates"] == 2
    stored = b"".join(path.read_bytes() for path in (folder / "td3").rglob("*") if path.is_file())
    assert keyed.key.read_bytes().strip() not in stored


def test_trials_run_there_and_their_folders_arrive(on_keyed):
    search, printed = on_keyed[0] / "search", on_keyed[1]
    assert re.search(r"Best: trial [01], return -", printed["tune"])
    assert "cluster" not in (search / "best.yaml").read_text()
    assert all(pa.load(search / f"trial-{n}" / f"seed-{1000 + n}") for n in range(2))


@pytest.mark.parametrize("script", ["atari/impala.py", "mujoco/a3c.py", "mujoco/sac.py"])
def test_a_script_trains_on_a_default_cluster(on_keyed, script):
    assert re.search(r"^Finished after .*: 1,024 steps", on_keyed[1][script], re.MULTILINE)


def test_a_remote_method_that_lacks_a_module_names_the_cure_and_its_line(on_keyed):
    expected = r"(?s)lacks the module 'rare_module'.*distributed_files.*program.py\", line \d+, in load"
    assert re.search(expected, on_keyed[1]["remote class"])


def test_seeds_run_side_by_side_and_a_lost_one_goes_on_from_its_checkpoint(keyed, monkeypatch):
    settings = ["num_envs=1", "rollout_steps=4", "checkpoint_seconds=0", "compile=false", "steps=1M"]
    run = keyed.train("a2c", "waiting:Waiting", "--seeds", "0,1", *(f"--set={one}" for one in settings))

    def saved():
        """The steps of each seed's newest checkpoint."""
        found = (run.out.glob(f"seed-{seed}/checkpoints/step-*/weights.safetensors") for seed in (0, 1))
        return [max((int(path.parent.name[5:]) for path in paths), default=0) for paths in found]

    wait_for(lambda: all(saved()) or run.process.poll() is not None)
    keyed.workers[0].actors()[0].kill()
    wait_for(lambda: "It continues from its last checkpoint" in run.errors)
    before = saved()
    wait_for(lambda: all(now > then for now, then in zip(saved(), before, strict=True)))
    run.process.terminate()
    assert run.end() == 130 and "new ones begin" not in run.errors
    monkeypatch.setenv("HOME", str(run.out.parent))  # That of the host on which the user began them.
    for seed, steps in enumerate(saved()):
        folder = run.out / f"seed-{seed}"
        assert json.loads((folder / "summary.json").read_text())["status"] == "interrupted"
        assert len(list(folder.glob("checkpoints/step-*"))) == 3 and last_metrics(folder)["steps"] == steps
    assert sorted(path.name for path in run.out.iterdir()) == ["seed-0", "seed-1"]
    assert pa.resume(folder, steps + 4, quiet=True).summary["updates"] == steps // 4 + 1


def test_a_study_runs_there_with_the_modules_of_every_cell(keyed, tmp_path):
    study = "algorithms: a2c\nenvs: [CartPole-v1, 'mine:Mine']\nsettings: {steps: 64, compile: false}"
    write(tmp_path, {"study.yaml": study, "mine.py": "from toys import Counter\nclass Mine(Counter): pass"})
    command = [*CLI, "study", "study.yaml", "--out", "out"]
    output = keyed.learner.run(*command, "--cluster", keyed.master, cwd=tmp_path, **OWN_MODULES)
    assert re.search(r"mine-Mine/seed-0 on [\d.]+: finished", output)
    assert "Ended: 2. To train: 0." in keyed.learner.run(*command, cwd=tmp_path, **OWN_MODULES)


def test_remote_objects_outlast_a_minute_and_end_with_their_causes(stock, parl_program):
    process, output = parl_program
    assert process.wait(600) == 0, output.read_text()
    assert "max_memory=100" in output.read_text()
    assert "distributed_files=['credentials.json']" in output.read_text()
    wait_for(lambda: not stock[2].actors())
