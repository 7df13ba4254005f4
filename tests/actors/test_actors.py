"""Actors in this process and in workers: lag, calls, failures and restarts."""

import functools
import json
import os
import signal
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from toys import (
    Counter,
    Faulty,
    ValueIsObservation,
    gone,
    same_weights,
    start_cli,
    wire,
)

import parl_agents as pa
from parl_agents.algorithms import A2C, A3C
from parl_agents.models import DefaultModel

TINY = {"num_envs": 2, "rollout_steps": 6}


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = psutil.Process().children()
    yield
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.slow
def test_a_seed_repeats_a_run_in_process(train):
    first, again, other = (
        train("ppo", "CartPole-v1", steps=600, seed=seed).agent.get_weights() for seed in (0, 0, 1)
    )
    assert same_weights(first, again) and not same_weights(first, other)


@pytest.mark.slow
def test_overlap_costs_one_update_of_lag_and_serves_an_id_registered_here(train):
    gymnasium.register("LocalCounter-v0", lambda: Counter(4))
    run = train("ppo", "LocalCounter-v0", steps=64, num_envs=2, rollout_steps=8, actors=1, overlap=True)
    lines = [json.loads(line) for line in (run.dir / "metrics.jsonl").read_text().splitlines()]
    assert (lines[0]["policy_lag"], lines[-1]["policy_lag"], run.summary["policy_lag"]) == (0, 1, 0.75)
    assert (run.summary["steps"], run.summary["episodes"], run.summary["mean_return"]) == (64, 16, 4)


@pytest.mark.slow
@pytest.mark.usefixtures("inline_workers")
def test_a3c_workers_send_gradients_that_are_applied_as_they_come():
    algorithm = functools.partial(A3C, learning_rate=1e-4, critic_learning_rate=1e-2)
    agent, actors = wire(algorithm, DefaultModel, "CartPole-v1", num_envs=2, rollout_steps=5, actors=2)
    before, lags = agent.get_weights(), []
    with actors:
        for update in range(30):
            experience = actors.next()
            assert (experience.steps, len(experience.batches), experience.rollouts) == (5, 1, [])
            agent.update(experience)
            actors.publish(agent.get_weights())
            lags.append(experience.lag)
            if update == 0:  # RMSProp's first step is its rate over the root of 1 - 0.99.
                moved = {
                    name: np.abs(array - before[name]).max() for name, array in agent.get_weights().items()
                }
                assert moved["actor.head.parts.0.logits.weight"] == pytest.approx(1e-3, rel=0.01)
                assert moved["critic.head.weight"] == pytest.approx(1e-1, rel=0.01)
    assert lags[0] == 0 and max(lags) >= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"), [("exception", r"(?s)toys.py.*the gearbox broke"), ("exit", "status 9")]
)
def test_a_workers_failure_is_told(train, fault, message):
    with pytest.raises(pa.TrainingError, match=message):
        train("a2c", lambda: Faulty(fault), model=ValueIsObservation, num_envs=1, actors=1, max_restarts=0)


class Levels(Counter):
    def set_level(self, level):
        if level < 0:
            raise ValueError("no such level")
        self.reward = level
        return os.getpid()


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 1])
def test_a_call_reaches_every_environment_and_those_of_a_successor(count):
    _, actors = wire(A2C, DefaultModel, Levels, num_envs=2, rollout_steps=4, actors=count, overlap=True)

    def rewards():
        return set(actors.next().rollouts[0].reward.flat)

    with actors:
        assert rewards() == {1}
        first, second = actors.call("set_level", level=5)
        with pytest.raises(pa.TrainingError if count else ValueError, match="no such level"):
            actors.call("set_level", -1)
        assert first == second and [rewards(), rewards()] == [{1 if count else 5}, {5}]
        if count:
            os.kill(first, signal.SIGKILL)
            assert [rewards(), rewards()] == [{5}, {5}] and actors.metrics()["actor_restarts"] == 1


@pytest.mark.slow
def test_ctrl_c_saves_a_checkpoint_and_ends_the_workers(tmp_path):
    arguments = ["train", "impala", "CartPole-v1", "--steps", "100M", "--actors", 1, "--out", tmp_path]
    learner = start_cli(*arguments, start_new_session=True)
    try:
        assert learner.stdout.readline().startswith("impala on CartPole-v1")
        assert "steps/s" in learner.stdout.readline()
        workers = learner.children(recursive=True)
    finally:
        os.killpg(learner.pid, signal.SIGINT)
    output, errors = learner.communicate(timeout=60)
    assert (learner.returncode, errors) == (-signal.SIGINT, "") and "Interrupted" in output
    assert workers and gone(workers)
    steps = json.loads((tmp_path / "summary.json").read_text())["steps"]
    assert (tmp_path / "checkpoints" / f"step-{steps:012d}").is_dir()
    assert pa.load(tmp_path).predict(np.zeros((1, 4))).shape == (1,)


class OnceFaulty(Faulty):
    """Only the first process that makes this file goes wrong."""

    def __init__(self, fault, marker):
        super().__init__(fault)
        self.marker = Path(marker)

    def step(self, action):
        if self.steps == 39:
            self.fault = None if self.marker.exists() else self.fault
            self.marker.touch()
        return super().step(action)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["exit", "hang"])
def test_a_worker_that_dies_or_hangs_is_replaced(train, tmp_path, caplog, fault):
    kwargs = {"fault": fault, "marker": os.fspath(tmp_path / "marker")}
    run = train("a2c", OnceFaulty, env_kwargs=kwargs, steps=120, actors=1, actor_timeout=3, **TINY)
    last = json.loads((run.dir / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["steps"], last["actor_restarts"]) == (120, 1) and "Actor 0 is gone" in caplog.text
