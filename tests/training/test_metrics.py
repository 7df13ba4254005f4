"""Figures from `info`, callbacks, and evaluation on other data."""

import csv
import functools
import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import parl_agents as pa
from parl_agents.agents import PolicyAgent
from parl_agents.algorithms import A2C
from parl_agents.cli import main
from parl_agents.models import DefaultModel
from parl_agents.storage.run_folder import RunFolder

TINY = {"num_envs": 1, "rollout_steps": 4, "hidden_sizes": [8]}


class Shop(gymnasium.Env):
    """Episodes of two steps that pay `price` at each. Episode n costs n, and every fourth is a success."""

    observation_space, action_space = spaces.Box(0, 2, (1,)), spaces.Discrete(2)

    def __init__(self, price=1.0):
        self.price, self.number = price, 0

    def set_price(self, price):
        self.price = price
        return price

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.day += 1
        self.number += self.day == 2
        info = {"cost": self.number, "price": self.price} | ({} if self.number % 4 else {"is_success": True})
        return np.full(1, self.day, np.float32), self.price, self.day == 2, False, info


def metrics(run):
    return [json.loads(line) for line in (run.dir / "metrics.jsonl").read_text().splitlines()]


def episodes(run):
    with (run.dir / "episodes.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_figures_reach_every_log(train, tmp_path, capsys):
    seen = []
    run = train(
        "a2c",
        Shop,
        steps=60,
        log_info=["cost"],
        quiet=False,
        callback=lambda update: seen.extend(update.episodes),
        **TINY,
    )
    assert (
        [float(row["info/cost"]) for row in episodes(run)]
        == [one.info["cost"] for one in seen]
        == [*range(1, 31)]
    )
    assert [row["info/is_success"] for row in episodes(run)[:5]] == ["", "", "", "1.0", ""]
    for found in (run.summary, metrics(run)[-1]):
        assert (found["info/cost"], found["success_rate"], found["mean_length"]) == (20.5, 0.25, 2)
    assert EventAccumulator(str(run.dir)).Reload().Scalars("info/cost")[-1].value == 20.5
    assert "length 2  success 25%" in capsys.readouterr().out

    assert main(["plot", str(run.dir), "--out", str(tmp_path / "all.svg")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[-2] for line in lines[1:6:2]] == ["2.0", "20.5", "0.25"]
    assert main(["plot", str(run.dir), "--out", str(tmp_path / "one.svg"), "--y", "info/cots"]) == 2
    assert "Did you mean 'info/cost'" in capsys.readouterr().err


def test_episodes_before_the_first_success_count_as_failures(train):
    assert train("a2c", Shop, steps=8, **TINY).summary["success_rate"] == 0.25


def test_a_resumed_run_can_log_more(train):
    run = train("a2c", Shop, steps=4, **TINY)
    pa.resume(run.dir, 8, log_info=["price"], quiet=True)
    assert [(row["return"], row["info/price"]) for row in episodes(run)] == [("2.0", "")] * 2 + [
        ("2.0", "1.0")
    ] * 2


def test_a_number_that_a_callback_adds_is_never_dropped(train):
    def add(update):
        if update.steps % 12 == 0:
            update.metrics["mine"] = update.steps

    run = train("a2c", Shop, steps=40, log_seconds=1e6, callback=add, **TINY)
    assert [(line["steps"], line.get("mine")) for line in metrics(run)] == [
        (4, None),
        (12, 12),
        (24, 24),
        (36, 36),
        (40, None),
    ]
    assert len(metrics(train("a2c", Shop, steps=40, log_seconds=0, **TINY))) == 10


@pytest.mark.parametrize("actors", [0, 1])
def test_a_curriculum_reaches_the_environments_and_survives_a_resume(train, actors):
    def raise_once(update):
        if update.steps == 8:
            assert update.call("set_price", price=5.0) == [5.0, 5.0]

    run = train(
        "a2c", Shop, steps=16, callback=raise_once, eval_every=16, **TINY | {"num_envs": 2, "actors": actors}
    )
    assert metrics(run)[-1]["eval_return"] == 2
    pa.resume(run.dir, 24, quiet=True, actors=0)
    assert [float(row["return"]) for row in episodes(run)] == [2] * 4 + [10] * 8


def test_a_resume_repeats_the_call_for_each_attribute(train):
    def change(update):
        update.call("set_wrapper_attr", "price", 5.0)
        return update.call("set_wrapper_attr", "number", 100)

    run = train("a2c", Shop, steps=8, callback=change, log_info=["cost"], **TINY)
    assert run.summary["status"] == "finished"
    pa.resume(run.dir, 12, quiet=True)
    assert float(episodes(run)[-1]["return"]) == 10 and float(episodes(run)[-1]["info/cost"]) > 100


def test_a_call_with_an_array_is_repeated_on_resume(train):
    run = train(
        "a2c", Shop, steps=4, callback=lambda update: not update.call("set_price", np.full(1, 3)), **TINY
    )
    pa.resume(run.dir, 12, quiet=True)
    assert float(episodes(run)[-1]["return"]) == 6


@pytest.mark.parametrize("env", [Shop, functools.partial(Shop, price=1.0)])
def test_evaluation_during_training_is_on_the_held_out_data(train, env):
    run = train("a2c", env, steps=8, eval_every=4, eval_env_kwargs={"price": 3}, log_info=["price"], **TINY)
    last = metrics(run)[-1]
    assert (last["mean_return"], last["info/price"]) == (2, 1)
    assert (last["eval_return"], last["eval_info/price"]) == (6, 3)
    assert pa.evaluate(run.agent, 1).returns == [6]


def test_evaluate_and_eval_take_the_held_out_data_unless_told_otherwise(train, capsys):
    run = train("a2c", Shop, steps=4, eval_every=4, eval_env_kwargs={"price": 3}, **TINY)
    for subject in (run, run.dir, run.agent, pa.load(run.dir)):
        assert pa.evaluate(subject, 2).returns == [6, 6]
    result = pa.evaluate(run.agent, 2, env_kwargs={"price": 4}, log_info=["price"])
    assert (result.returns, result.info, result.success_rate) == ([8, 8], {"price": [4, 4]}, None)
    with pytest.raises(pa.InputError, match="eval_env_kwargs would not apply"):
        pa.evaluate(run.dir, 1, env=functools.partial(Shop, price=7))
    assert pa.evaluate(run.dir, 1, env=functools.partial(Shop, price=7), eval_env_kwargs={}).returns == [14]

    flags = ["--set", "env_kwargs.price=5", "--set", "log_info=[price]", "--episodes", "1", "--json"]
    assert main(["eval", str(run.dir), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["info"] == {"price": [5]}
    assert main(["eval", str(run.dir), "--set", "gamma=0.5"]) == 2
    assert "'gamma'" in capsys.readouterr().err


def test_the_best_checkpoint_is_scored_again_on_other_held_out_data(train):
    run = train("a2c", Shop, steps=4, eval_every=4, eval_env_kwargs={"price": 3}, **TINY)
    pa.resume(run.dir, 8, quiet=True)
    assert [path.name for path in run.dir.glob("checkpoints/best-*")] == [f"best-{4:012}"]
    pa.resume(run.dir, 12, eval_env_kwargs={"price": 2}, quiet=True)
    assert [path.name for path in run.dir.glob("checkpoints/best-*")] == [f"best-{4:012}"]
    assert RunFolder(run.dir).checkpoints.read().state["tally"]["best_return"] == 4


def test_an_agent_made_by_hand_is_evaluated_on_the_environment_that_is_passed():
    both = Shop.observation_space, Shop.action_space
    agent = PolicyAgent(A2C(DefaultModel(*both)), *both)
    assert pa.evaluate(agent, 2, env=Shop, env_kwargs={"price": 2}).returns == [4, 4]
    with pytest.raises(pa.InputError, match="pass its environment"):
        pa.evaluate(agent)
    with pytest.raises(pa.InputError, match="best: that is for a run's folder"):
        pa.evaluate(agent, env=Shop, best=True)


def test_held_out_data_that_does_not_fit_is_refused_before_training(train, tmp_path):
    with pytest.raises(pa.InputError, match="prize"):
        train("a2c", Shop, eval_every=4, eval_env_kwargs={"prize": 3})
    assert not list(tmp_path.iterdir())
