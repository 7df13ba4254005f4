"""The metrics and the messages that show why a run does not learn."""

import json
import re

import gymnasium
import numpy as np
import paddle
import pytest
from paddle import nn
from teams import Shifts

import parl_agents as pa
from parl_agents.models.dormancy import dormant_share

SHORT = {"steps": 256, "num_envs": 4, "rollout_steps": 16, "log_seconds": 0, "normalize_observations": False}


class Paying(gymnasium.Env):
    """Episodes of two steps, in which each action pays its entry of `pay`."""

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (3,)), gymnasium.spaces.Discrete(2)

    def __init__(self, pay):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.uniform(-1, 1, 3), {}

    def step(self, action):
        self.steps += 1
        return self.np_random.uniform(-1, 1, 3), self.pay[action], self.steps == 2, False, {}


def lines(run):
    return list(map(json.loads, (run.dir / "metrics.jsonl").read_text().splitlines()))


def test_dormant_units_are_those_of_the_papers_definition():
    conv, first, second = nn.Conv2D(1, 4, 2), nn.Linear(16, 10), nn.Linear(10, 6)
    model = nn.Sequential(conv, nn.ReLU(), nn.Flatten(), first, nn.ReLU(), second, nn.ReLU(), nn.Linear(6, 2))
    for layer, dead in ((conv, 1), (first, 3), (second, 2)):
        layer.bias.set_value(np.where(np.arange(layer.bias.shape[0]) < dead, -99, 9).astype("float32"))
    x, dormant = paddle.rand([32, 1, 3, 3]), []
    for end in (2, 5, 7):
        h = np.abs(model[:end](x).numpy())
        score = np.moveaxis(h, 1, 0).reshape(h.shape[1], -1).mean(1)
        dormant += list(score / score.mean() <= 0.025)
    assert sum(dormant) >= 6
    assert dormant_share(model, lambda: model(x)) == pytest.approx(np.mean(dormant))
    assert dormant_share(first, lambda: first(paddle.rand([2, 16]))) is None


@pytest.mark.slow
def test_the_clip_fraction_counts_the_ratios_outside_the_range(train):
    def fractions(**settings):
        return [line["clip_fraction"] for line in lines(train("ppo", "CartPole-v1", **SHORT | settings))]

    assert fractions(epochs=1) == [0.0] * 4  # The only step is taken at a ratio of 1.
    assert fractions(epochs=4, clip_range=1e-6)[0] == pytest.approx(3 / 4, abs=0.03)


def test_v_trace_reports_clipped_weights_only_where_the_policy_has_moved(train):
    once, twice = (
        lines(train("impala", "CartPole-v1", **SHORT, epochs=n, learning_rate=0.01)) for n in (1, 2)
    )
    assert [line["clipped_rho"] for line in once] == [0.0] * 4
    assert 0.1 < twice[0]["clipped_rho"] < 0.5
    assert all(line["grad_norm"] > 0 and line["dormant_units"] == 0 for line in once)


@pytest.mark.parametrize("policies", ["shared", "separate"])
def test_dormant_units_have_the_prefix_of_the_other_learner_metrics(train, policies):
    line = lines(train("a2c", Shifts, steps=1, policies=policies, compile=False))[-1]
    dormant, others = (
        {key.removesuffix(name) for key in line if key.endswith(name)}
        for name in ("dormant_units", "pi_loss")
    )
    assert dormant == others == ({""} if policies == "shared" else {"early/", "late/", "guest/"})


def test_reinforce_without_a_baseline_has_no_value_loss(train):
    [line] = lines(train("reinforce", "CartPole-v1", steps=1, entropy_coeff=0.5, compile=False))
    assert not line.keys() & {"vf_loss", "explained_variance"}
    assert line["total_loss"] == pytest.approx(line["pi_loss"] - 0.5 * line["entropy"], abs=1e-5)


def test_a_run_reports_the_units_that_have_died(train):
    def kill(update):
        bias = update.agent.alg.model.network.head.layers[1].bias
        bias.set_value(np.array([-99] * 4 + [9] * 4, "float32"))

    run = train("dqn", "CartPole-v1", **SHORT, learning_starts=256, hidden_sizes=[8, 8], callback=kill)
    assert lines(run)[-1]["dormant_units"] == 4 / 16


@pytest.mark.parametrize(
    ("algorithm", "pay", "message"),
    [
        ("a2c", (0, 0), "never saw a reward.*entropy_coeff"),
        ("dqn", (0, 0), "never saw a reward.*intrinsic_reward=true.*correlated_noise=1"),
        ("a2c", (-1, -1), "128 episodes had the return -2"),
    ],
)
def test_a_run_without_a_signal_says_so(train, caplog, algorithm, pay, message):
    train(algorithm, lambda: Paying(pay), **SHORT, **{"learning_starts": 256} if algorithm == "dqn" else {})
    assert re.search(message, caplog.text)


@pytest.mark.parametrize("share", [0.75, 1.0])
def test_a_run_is_told_to_add_only_the_exploration_that_it_lacks(train, caplog, share):
    train("ppo", lambda: Paying((0, 0)), **SHORT, intrinsic_reward="episodic", correlated_noise=share)
    assert "never saw a reward" in caplog.text and "intrinsic_reward" not in caplog.text
    assert ("correlated_noise=1" in caplog.text) == (share < 1)


@pytest.mark.parametrize(("action", "has_collapsed"), [(0, True), (1, False)])
def test_a_policy_has_collapsed_only_if_it_has_also_not_gained(train, caplog, action, has_collapsed):
    def insist(update):
        *_, bias = update.agent.alg.model.actor.head.parameters()
        bias.set_value(20 * np.eye(2, dtype="float32")[action])

    run = train("a2c", lambda: Paying((0, 1)), **SHORT, callback=insist)
    assert lines(run)[-1]["entropy"] < 0.01
    assert ("collapsed" in caplog.text and "learning_rate=0.0003" in caplog.text) == has_collapsed
    assert bool(caplog.text) == has_collapsed


def test_a_run_that_is_stopped_before_any_episode_has_ended_gets_no_warning(train, caplog):
    run = train("a2c", lambda: Paying((0, 0)), **SHORT | {"rollout_steps": 1, "minutes": 1e-9})
    assert run.summary["status"] == "out_of_time" and not run.summary["episodes"]
    assert "never saw" not in caplog.text


def test_rewards_before_a_resume_count(train, caplog):
    run = train("a2c", lambda: Paying((0, 1)), **SHORT)
    pa.resume(run.dir, 320, env=lambda: Paying((0, 0)), quiet=True)
    assert "never saw" not in caplog.text


def test_each_task_is_judged_by_itself(train, caplog):
    train("impala", [lambda: Paying((0, 1)), lambda: Paying((0, 0)), lambda: Paying((-1, -1))], steps=400)
    unpaid, constant = (record.message for record in caplog.records)
    assert "never saw a reward" in unpaid and "had the return -2" in constant
    assert unpaid.partition(":")[0] != constant.partition(":")[0]


def test_a_policy_that_was_already_perfect_has_not_collapsed(train, caplog):
    def insist(update):
        *_, bias = update.agent.alg.model.actor.head.parameters()
        bias.set_value(np.array([0, 20], "float32"))

    source = train("a2c", lambda: Paying((-2, -1)), **SHORT, callback=insist)
    assert train("a2c", lambda: Paying((-2, -1)), **SHORT, init_from=source.dir).summary["mean_return"] == -2
    assert not caplog.text
