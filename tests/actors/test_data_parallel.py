"""Actors that learn and average their gradients."""

import json
import os
import subprocess
import sys

import pytest
from namespaces import OWN_MODULES
from toys import ROOT

import parl_agents as pa
from parl_agents.training.planning import plan


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("workers"), ROOT / "tests" / "members.py"
    subprocess.run([sys.executable, program], cwd=folder, env=os.environ | OWN_MODULES["env"], check=True)
    results = json.loads((folder / "results.json").read_text())

    def result(name):
        assert isinstance(results[name], dict), results[name]
        return results[name]

    return result


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "impala", "a2c"])
def test_workers_with_unequal_shares_learn_what_one_learner_does_on_the_joined_batch(result, algorithm):
    found = result(algorithm)
    assert found["differs"] < 2e-6 and found["moved"] > 1e-3
    for alone, together in (found["losses"], found["statistics"]):
        assert alone and together == pytest.approx(alone, rel=1e-4, abs=1e-5)


@pytest.mark.slow
def test_weights_go_to_the_workers_only_when_a_callback_has_changed_the_learner(result):
    assert result("callback")["moved"] == [True, False, True, True]
    assert result("callback")["sent"] == [True, False, True, True, False]


@pytest.mark.slow
def test_a_worker_whose_weights_have_drifted_gets_the_first_workers(result):
    assert result("drift")["sent"] == [2, 0, 0, 1, 0]


@pytest.mark.slow
def test_workers_on_one_machine_open_no_port(result):
    assert result("callback")["ports"] == [0] * 5


@pytest.mark.slow
def test_a_run_resumes_with_another_number_of_workers(result):
    assert result("callback")["updates"] == [6, 7]


@pytest.mark.slow
def test_a_worker_that_is_killed_within_an_update_costs_that_update_and_is_replaced(result):
    expected = {"status": "stopped", "actors": 2, "actor_restarts": 1, "dropped_rollouts": 2}
    assert expected.items() <= result("loss").items()


def test_the_recipe_keeps_the_minibatch_and_the_rate_and_takes_more_minibatches():
    def planned(algorithm="ppo", **settings):
        config = plan(algorithm, "CartPole-v1", None, settings)[0]
        return config.actors.num_envs, config.run.steps, config.learner

    envs, steps, learner = planned()
    assert planned(data_parallel=True) == (2 * envs, round(2**0.5 * steps), learner)
    assert planned(data_parallel="true", actors="8", steps=5000) == (2 * envs, 5000, learner)
    assert planned(data_parallel=True, actors=4 * envs) == (4 * envs, 2 * steps, learner)
    assert planned(data_parallel=True, actors=8, num_envs=24) == (24, steps, learner)
    assert planned("a2c", data_parallel=True) == planned("a2c")  # Its whole batch is its minibatch.


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [("dqn", {}, "on-policy"), ("a3c", {}, "synchronous"), ("ppo", {"overlap": True}, "overlap=false")],
)
def test_what_cannot_be_data_parallel_is_refused(train, algorithm, settings, message):
    with pytest.raises(pa.InputError, match=message):
        train(algorithm, "CartPole-v1", data_parallel=True, actors=2, **settings)
