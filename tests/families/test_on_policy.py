"""Each on-policy algorithm learns with its own recipe, and follows its schedules."""

import functools
import json

import numpy as np
import pytest
from toys import Counter, ValueIsObservation, wire

import parl_agents as pa
from parl_agents.algorithms import PPO
from parl_agents.models import DefaultModel

ONE_UPDATE = {"steps": 16, "num_envs": 2, "rollout_steps": 8}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "steps"),
    [("ppo", 15_000), ("impala", 40_000), ("a2c", 40_000), ("a3c", 40_000), ("reinforce", 40_000)],
)
def test_cartpole(train, algorithm, steps):
    run = train(algorithm, "CartPole-v1", steps=steps, until_return=250)
    assert pa.evaluate(run.dir).mean_return > 195  # Random play gives about 22.


@pytest.mark.slow
def test_ppo_balances_a_mujoco_pendulum(train):
    run = train("ppo", "InvertedPendulum-v5", steps=30_000, until_return=200)
    assert pa.evaluate(run.dir, episodes=3).mean_return > 200  # Random play gives about 5.
    assert 0 < json.loads((run.dir / "metrics.jsonl").read_text().splitlines()[-1])["mean_scale"] < 3


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "bootstraps"), [((False, True), True), ((True, False), False)])
def test_a_time_limit_is_not_taken_for_the_end(train, ending, bootstraps):
    settings = {
        "gamma": 0.8,
        "scale_rewards": False,
        "num_envs": 2,
        "rollout_steps": 4,
        "learning_rate": 0.01,
    }
    run = train("a2c", lambda: Blind(2, *ending), steps=1500, **settings)
    assert (run.agent.act([[0.0]]).info["value"] == pytest.approx([5], abs=0.2)) == bootstraps


class Blind(Counter):
    def step(self, action):
        return np.zeros(1, np.float32), *super().step(action)[1:]


def ppo_update(**settings):
    pa._runtime.seed_everything(0)
    algorithm = functools.partial(PPO, epochs=4, minibatch_size=16, learning_rate=0.01, **settings)
    agent, actors = wire(algorithm, DefaultModel, "CartPole-v1", num_envs=2, rollout_steps=32)
    with actors:
        agent.update(actors.next())
    return agent


def test_ppo_stops_at_its_kl_target():
    def steps_taken(agent):
        return (
            round(
                np.log(agent.get_state()["optimizer:model:critic.head.bias:beta1_pow_acc"].item())
                / np.log(0.9)
            )
            - 1
        )

    assert (steps_taken(ppo_update()), steps_taken(ppo_update(target_kl=1e-7))) == (16, 2)


def test_schedules_span_the_run(train):
    schedules = {
        "learning_rate": 0.1,
        "learning_rate_schedule": "linear",
        "entropy_coeff": 0.2,
        "entropy_schedule": [[0.5, 0.25]],
    }
    run = train("a2c", Counter, model=ValueIsObservation, steps=40, num_envs=1, rollout_steps=10, **schedules)
    lines = [json.loads(line) for line in (run.dir / "metrics.jsonl").read_text().splitlines()]
    assert [lines[i][key] for key in ("learning_rate", "entropy_coeff") for i in (0, -1)] == pytest.approx(
        [0.1, 0.025, 0.2, 0.05]
    )


@pytest.mark.slow
def test_a2c_with_a_memory_records_no_loss_unless_asked(train, fast_paths):
    train("a2c", "CartPole-v1", memory="gru", **ONE_UPDATE)
    assert fast_paths.pop("graphs") == 8  # Acting.
    train("a2c", "CartPole-v1", memory="gru", compile=True, **ONE_UPDATE)
    assert fast_paths["graphs"] == 8 + 1
