"""Real xparl clusters, in network namespaces."""

import json
import os
import re
import shutil
import site
import sys
import time
from pathlib import Path

import pytest
from namespaces import CLI, XPARL, Training, network, wait_for, why_impossible
from toys import ROOT, same_weights

import parl_agents as pa

TOYS = {"env": {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT / "benchmarks")])}}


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
    wait_for(lambda: f":{8010:04X} " in Path(f"/proc/{master.pid}/net/tcp").read_text())
    worker.run("env", "-u", "PARL_BACKEND", *XPARL, "connect", "--address", address, "--cpu_num", 2)
    wait_for(lambda: "2 CPUs free" in learner.run(*CLI, "cluster", "status", address))
    return learner, address, worker


PROGRAM = """
import sys
import parl_agents as pa
from mine.learning import Mine, Network
from mine.worlds.corridor import make

common = dict(steps=256, num_envs=4, rollout_steps=16, actors=2, quiet=True)
pa.train("ppo", make, out="local", **common)
pa.train("ppo", make, out="remote", cluster=sys.argv[1], **common)
pa.train(Mine, make, model=Network, out="own", cluster=sys.argv[1], **common | dict(actors=1))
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


def test_a_users_package_reaches_a_stock_cluster_which_learns_what_local_actors_do(stock, tmp_path):
    learner, address, worker = stock
    files = {"__init__.py": "", "worlds/corridor.py": CORRIDOR, "worlds/later.py": "", "worlds/limit": "7"}
    for name, text in (files | {"learning.py": LEARNING}).items():
        (tmp_path / "mine" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "mine" / name).write_text(text)
    (tmp_path / "program.py").write_text(PROGRAM)
    learner.run(sys.executable, "program.py", address, cwd=tmp_path)
    wait_for(lambda: not worker.actors(), seconds=15)
    assert same_weights(*(pa.load(tmp_path / name).get_weights() for name in ("local", "remote")))
    assert (tmp_path / "remote" / "episodes.csv").read_text().splitlines()[-1].endswith(",7.0,7")
    # The user's own algorithm, with a `parl.Model`, which a stock job's PARL lacks as it starts.
    last = json.loads((tmp_path / "own" / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["steps"], last["mine"]) == (256, 7) and last["bytes_received"] > 0


@pytest.mark.parametrize("script", ["atari/impala.py", "mujoco/a3c.py", "mujoco/sac.py"])
def test_a_script_trains_on_the_cluster(stock, script):
    learner, address, _ = stock
    output = learner.run(sys.executable, ROOT / script, "--steps", 1000, "--actors", 1, "--cluster", address)
    assert re.search(r"^1024 steps", output, re.MULTILINE)


def test_an_environments_exception_arrives_with_its_traceback(stock):
    learner, address, worker = stock
    arguments = ["a2c", "toys:Faulty", "--set", "env_kwargs.fault=exception", "--cluster", address]
    output = learner.run(*CLI, "train", *arguments, status=1, **TOYS)
    assert re.search(rf"(?s)Actor 0 on {worker.address} failed.*toys.py.*the gearbox broke", output)


def test_a_module_that_is_installed_only_here_is_named_with_the_host(stock, tmp_path):
    learner, address, worker = stock
    installed = Path(site.getusersitepackages().replace(site.getuserbase(), str(tmp_path)))
    installed.mkdir(parents=True)
    shutil.copy(ROOT / "benchmarks" / "waiting.py", installed / "rare.py")
    env = {"PYTHONUSERBASE": str(tmp_path), "PYTHONPATH": str(installed)}
    arguments = ["a2c", "rare:Waiting", "--cluster", address, "--out", tmp_path / "run"]
    output = learner.run(*CLI, "train", *arguments, status=2, env=env)
    assert re.search(f"On {worker.address}: .*'rare'", output) and not (tmp_path / "run").exists()


def test_a_killed_learner_frees_its_cpus(stock, tmp_path):
    learner, address, worker = stock
    run = Training(learner, tmp_path, "impala", "waiting:Waiting", "--cluster", address, **TOYS)
    run.wait_until(actors=1)
    assert len(worker.actors()) == 1
    run.process.kill()
    wait_for(lambda: not worker.actors(), seconds=45)


def test_bad_addresses_are_named(net):
    host = net.add_host()
    output = host.run(*CLI, "train", "a2c", "CartPole-v1", "--cluster", f"{host.address}:9", status=2)
    assert output.startswith(f"error: No xparl master answers at {host.address}:9")
    assert "HOST:PORT" in host.run(*CLI, "cluster", "join", "somewhere", status=2)
    host.run("hostname", "127.0.0.1")
    assert "/etc/hosts" in host.run(*CLI, "cluster", "start", status=2)
    assert not host.processes()


def test_a_run_outlives_its_actors_and_hosts_but_not_its_master(net, tmp_path):
    learner, first, second, stale = (net.add_host() for _ in range(4))
    address = f"{learner.address}:8010"
    learner.run(*CLI, "cluster", "start", "--cpus", 0)
    arguments = ["a2c", "waiting:Waiting", "--cluster", address, "--actors", 2, "--set", "num_envs=2"]

    shutil.copytree(ROOT / "parl_agents", stale.home / "old" / "parl_agents")
    init = stale.home / "old" / "parl_agents" / "__init__.py"
    init.write_text(init.read_text().replace(pa.__version__, "0.0.7"))
    stale.run(*CLI, "cluster", "join", address, "--cpus", 1, env={"PYTHONPATH": str(stale.home / "old")})
    output = learner.run(*CLI, "train", *arguments, status=2, **TOYS)
    assert f"On {stale.address}: parl-agents has version 0.0.7 there" in output
    bystander = stale.start("sleep", 600)
    stale.run(*CLI, "cluster", "stop")
    assert [process.pid for process in stale.processes()] == [bystander.pid]

    first.run(*CLI, "cluster", "join", address, "--cpus", 1)
    run = Training(learner, tmp_path, *arguments, "--set", "cluster_timeout=20", **TOYS)
    run.wait_until(actors=1)
    began = time.monotonic()
    assert "1 of 2 actors are missing" in run.errors and "0 free CPUs" in run.errors
    second.run(*CLI, "cluster", "join", address, "--cpus", 1)
    run.wait_until(actors=2)

    [steady], restarts = first.actors(), run.metrics()[-1]["actor_restarts"]
    second.actors()[0].kill()
    run.wait_until(actors=2, actor_restarts=restarts + 1)
    net.cut(second)
    run.wait_until(actors=1, actor_restarts=restarts + 2)
    net.plug(second)
    run.wait_until(actors=2)
    # With PARL's own client, an actor falls silent within the first minute.
    time.sleep(max(0.0, 65 - (time.monotonic() - began)))
    run.wait_until(actors=2)
    last = run.metrics()[-1]
    assert first.actors() == [steady]
    assert min(last[name] for name in ("bytes_sent", "bytes_received", "actor_1/steps_per_second")) > 0

    learner.run(*CLI, "cluster", "stop")
    assert run.end(120) == 1 and f"the master at {address} does not answer" in run.errors
    assert (tmp_path / "checkpoints" / f"step-{run.summary()['steps']:012d}").is_dir()
