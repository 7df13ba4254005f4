"""What is changed at a resume, or passed anew, is honoured or refused."""

import functools
import json
import shutil

import pytest
from toys import (
    Counter,
    ValueIsObservation,
)

import parl_agents as pa
from parl_agents.cli import main

TINY = {"num_envs": 2, "rollout_steps": 6}
ONE_UPDATE = {"steps": 16, "num_envs": 2, "rollout_steps": 8}
PAYING = ONE_UPDATE | {"env_kwargs": {"reward": 100.0}}


@pytest.mark.slow
@pytest.mark.usefixtures("inline_workers")
def test_a_higher_total_stretches_the_schedule_and_other_actors_may_take_over(train):
    run = train("a2c", Counter, steps=24, learning_rate=0.1, **TINY)
    assert pa.resume(run.dir, quiet=True).summary["steps"] == 24
    with pytest.raises(pa.InputError, match="has 24 already"):
        pa.resume(run.dir, steps=5)
    with pytest.raises(pa.InputError, match="gamma cannot change"):
        pa.resume(run.dir, gamma=0.5)
    assert main(["resume", str(run.dir), "--steps", "48", "--actors", "1"]) == 0
    lines = {
        line["steps"]: line for line in map(json.loads, (run.dir / "metrics.jsonl").read_text().splitlines())
    }
    assert lines[36]["learning_rate"] == pytest.approx(0.05) and lines[48]["episodes"] == 16
    assert "steps: 48\n" in (run.dir / "config.yaml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"minutes": 1e-9}, {"until_return": 3}])
def test_an_early_stop_that_was_reached_is_lifted(train, limit):
    run = train("a2c", Counter, steps=120, **TINY | limit)
    assert run.summary["steps"] < 120 == pa.resume(run.dir, quiet=True).summary["steps"]


def test_a_lambda_is_asked_for_again(train):
    run = train("a2c", lambda: Counter(), model=lambda *_: ValueIsObservation(), steps=12, **TINY)
    with pytest.raises(pa.InputError, match="pass it again as env="):
        pa.resume(run.dir, 24)
    assert pa.resume(run.dir, 24, env=Counter, model=ValueIsObservation, quiet=True).summary["steps"] == 24


def test_a_lambdas_default_wins_and_what_is_passed_on_is_named(train):
    run = train("a2c", Counter, **PAYING).dir
    assert pa.evaluate(run, 1, env=lambda reward=2.0: Counter(reward=reward)).returns == [6]
    with pytest.warns(UserWarning, match=r"also gets the run's \['reward'\]"):
        assert pa.evaluate(run, 1, env=lambda **given: Counter(**given)).returns == [300]


def test_a_resumed_run_has_the_task_that_it_began_with(train):
    env = functools.partial(Counter, reward=1.0)
    with pytest.warns(UserWarning, match="override the keywords of"):
        run = train("a2c", env, **PAYING).dir
    with pytest.warns(UserWarning, match="override the keywords of"):
        assert pa.resume(run, 96, env=env, quiet=True).summary["mean_return"] == 300


def test_another_environment_at_a_resume_becomes_the_runs(train):
    run = train("a2c", "CartPole-v1", **ONE_UPDATE).dir
    pa.resume(run, 32, env="CartPole-v0", quiet=True)
    assert pa.make_env(run).spec.id == "CartPole-v0"


def test_an_environment_that_would_not_get_the_runs_arguments_is_refused(train):
    run = train("a2c", Counter, eval_env_kwargs={"reward": 2.0}, eval_every=16, eval_episodes=1, **PAYING).dir
    for env in (lambda: Counter(reward=100.0), functools.partial(Counter, reward=100.0)):
        with pytest.raises(pa.InputError, match="sets or lacks reward, so the run's eval_env_kwargs"):
            pa.evaluate(run, 1, env=env)
    assert pa.evaluate(run, 1, env=lambda reward: Counter(reward=reward)).returns == [6]
    assert pa.evaluate(run, 1, env=lambda: Counter(), eval_env_kwargs={}).returns == [3]
    with pytest.raises(pa.InputError, match="sets or does not take reward, so the run's env_kwargs"):
        pa.resume(run, 32, env=lambda: Counter())


def test_an_edit_that_the_checkpoint_does_not_fit_is_refused(train):
    run = train(
        "sac", "Pendulum-v1", env_kwargs={"g": 9.0}, learning_starts=16, hidden_sizes=[4], **ONE_UPDATE
    ).dir
    config, text = run / "config.yaml", (run / "config.yaml").read_text()
    for old, new, message in [
        ("activation: relu", "activation: tanh", "activation was edited.*learned with the old value"),
        ("entropy_coeff: 0.01", "entropy_coeff: 0.1", "only the initial temperature"),
        ("g: 9.0", "g: no", "no is ambiguous"),
        ("g: 9.0", "g: 3.0", "env_kwargs has changed.*old task"),
    ]:
        config.write_text(text.replace(old, new))
        with pytest.raises(pa.InputError, match=message):
            pa.resume(run, 32)
    shutil.rmtree(run / "replay")
    assert pa.resume(run, 32, quiet=True).summary["steps"] == 32
