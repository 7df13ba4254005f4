"""The pool's rules, on actors that the test plays itself."""

import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import parl_agents as pa
from parl_agents.actors.collector import ActorSpec
from parl_agents.actors.pool import ActorPool
from parl_agents.data.rollout import Experience
from parl_agents.settings.groups import ActorSettings
from parl_agents.workers.links import Called, Failure, Host, Link, Lost, Placed, Ready, Waiting


class Puppet(Link):
    def __init__(self, spec, deliver):
        self.seeds, self.say = pickle.loads(spec)[1].env_seeds, lambda message: deliver(self, message)
        self.requests, self.missed, self.answers = [], [], True

    def request(self, request):
        self.requests.append(SimpleNamespace(**request.arguments))
        self.missed += map(pickle.loads, request.missed_calls)
        if request.method == "call":
            self.say(Called(pickle.dumps(self.seeds)))
        elif self.answers:
            self.say(Experience(1, []))

    def stop(self):
        self.answers = False

    def join(self, deadline):
        pass


class Stage(Host):
    is_elastic = True

    def __init__(self, cpus):
        self.cpus, self.links = cpus, []

    def start(self, spec, deliver):
        self.links.append(link := Puppet(spec, deliver))
        for message in [Placed("here"), Ready()] if len(self.links) <= self.cpus else [Waiting("it is full")]:
            link.say(message)
        return link


def make_pool(cpus, parts=2, **settings):
    stage = Stage(cpus)
    specs = [ActorSpec(None, None, [seed], 1, 1) for seed in range(2)]
    pool = ActorPool(stage, specs, parts, ActorSettings.parse(settings))
    pool.publish({"w": np.zeros(1)})
    return pool, stage.links


def test_weights_go_out_only_when_they_changed():
    pool, links = make_pool(2)
    weights = {"w": np.zeros(1)}
    for value in (0, 0, 1, 1, 2):
        weights["w"][0] = value
        pool.publish(weights)
        pool.next()
    assert [one.weights and one.weights["w"].tolist() for one in links[0].requests] == [
        [0],
        None,
        [1],
        None,
        [2],
    ]


def test_a_rollout_beyond_the_lag_is_dropped_and_counted():
    pool, (_, slow) = make_pool(2, parts=1, max_lag=2)
    slow.answers = False
    for value in range(1, 4):
        pool.next()
        pool.publish({"w": np.full(1, value)})
    slow.say(Experience(100, []))
    assert [pool.next().steps for _ in range(3)] == [1, 1, 1]
    assert pool.metrics()["dropped_rollouts"] == 1 and slow.requests[-1].version == 3


def test_a_synchronous_round_goes_on_without_a_silent_actor_whose_successor_has_other_seeds(caplog):
    pool, links = make_pool(3, actor_timeout=0.2)
    links[1].answers = False
    assert pool.next().steps == 1 and "Actor 1 on here is gone: it gave no answer" in caplog.text
    links[1].say(Experience(100, []))  # Too late.
    while (steps := pool.next().steps) == 1:
        pass
    assert steps == 2 and links[2].requests[0].weights and links[2].seeds not in ([0], [1])


def test_a_late_host_that_cannot_start_does_not_end_the_run(caplog):
    pool, links = make_pool(1)
    links[1].say(Placed("newcomer"))
    links[1].say(Failure("It lacks a module.", is_bad_input=True))
    assert pool.next().steps == 1 and "newcomer is gone: it could not start. It lacks a module" in caplog.text


def test_an_actor_that_joins_later_gets_the_latest_call_of_each_method():
    pool, links = make_pool(1)
    assert pool.call("level", 1) == pool.call("wind", speed=2) == pool.call("level", 3) == [0, None]
    links[1].say(Placed("newcomer"))
    links[1].say(Ready())
    while pool.next().steps == 1:
        pass
    pool.next()
    assert links[1].missed == [("wind", (), {"speed": 2}), ("level", (3,), {})] and not links[0].missed


def test_calls_neither_lose_rollouts_nor_pile_them_up():
    pool, links = make_pool(2, parts=1, overlap=True)
    for _ in range(10):
        assert pool.next().steps == 1 and pool.call("level") == [0, 1]
    assert [sum("weights" in vars(one) for one in link.requests) for link in links] == [6, 6]


def test_with_no_actor_left_the_wait_is_bounded():
    with pytest.raises(pa.TrainingError, match="2 CPUs are wanted, and it is full"):
        make_pool(0, cluster_timeout=0.5)
    pool, links = make_pool(2, cluster_timeout=0.5)
    for link in links:
        link.say(Lost("so it goes"))
    with pytest.raises(pa.TrainingError, match="no actor"):
        pool.next()


def test_without_parl_the_install_command_is_given(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "parl", None)
    with pytest.raises(pa.InputError, match="pip install --no-deps parl=="):
        train("a2c", "CartPole-v1", cluster="127.0.0.1:9", actors=1)
