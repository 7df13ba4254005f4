"""Which environment `train` and `evaluate` evaluate on."""

import functools
import json

import pytest
from run_files import metrics
from toys import Shop

import parl_agents as pa
from parl_agents.agents import PolicyAgent
from parl_agents.algorithms import A2C
from parl_agents.cli import main
from parl_agents.models import DefaultModel

ONE_ENV = {"num_envs": 1, "rollout_steps": 4, "hidden_sizes": [8]}


@pytest.mark.parametrize("env", [Shop, functools.partial(Shop, price=1.0)])
def test_evaluation_during_training_is_on_the_held_out_data(train, env):
    run = train(
        "a2c", env, steps=8, eval_every=4, eval_env_kwargs={"price": 3}, log_info=["price"], **ONE_ENV
    )
    last = metrics(run.dir)[-1]
    assert (last["mean_return"], last["info/price"]) == (2, 1)
    assert (last["eval_return"], last["eval_info/price"]) == (6, 3)
    assert pa.evaluate(run.agent, 1).returns == [6]


@pytest.mark.slow
def test_evaluate_and_eval_take_the_held_out_data_unless_told_otherwise(train, capsys):
    run = train("a2c", Shop, steps=4, eval_every=4, eval_env_kwargs={"price": 3}, **ONE_ENV)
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


def test_resume_and_make_env_take_the_run_that_train_returns(train):
    run = train("a2c", "CartPole-v1", steps=32, num_envs=2, rollout_steps=16, compile=False)
    assert pa.resume(run, 64, quiet=True).summary["steps"] == 64
    assert pa.make_env(run).observation_space.shape == (4,)


def test_an_algorithms_name_on_the_package_says_how_to_train():
    with pytest.raises(AttributeError, match=r"pa\.train"):
        pa.PPO  # noqa: B018
