"""The best checkpoint keeps the limits and goes by `best_by`, and a run with limits ends within them."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from run_files import metrics
from toys import same_weights

import parl_agents as pa
from parl_agents.storage.run_folder import RunFolder

FOUR_UPDATES = {"steps": 16, "num_envs": 1, "rollout_steps": 4, "hidden_sizes": [4], "compile": False}
EVALUATED = FOUR_UPDATES | {"eval_every": 4, "eval_episodes": 1, "log_info": ["fuel"]}


class Scripted(gymnasium.Env):
    """After each update, its episodes have the next return and cost of the script."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)
    result = 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), Scripted.result[0], True, False, {"fuel": Scripted.result[1]}


def following(*script):
    Scripted.result = script[0]
    return lambda update: setattr(Scripted, "result", script[min(update.steps // 4, len(script) - 1)])


def best_steps(run):
    return RunFolder(run.dir).checkpoints.best().state["tally"]["steps"]


@pytest.mark.parametrize(
    ("script", "steps", "is_last"),
    [
        ([(9, 7), (2, 5), (3, 4), (8, 6)], 12, False),
        ([(9, 9), (2, 6), (3, 7), (8, 8)], 8, False),
        ([(9, 7), (4, 5), (3, 4), (1, 1)], 8, True),
    ],
)
def test_the_best_is_the_best_within_the_limits_or_else_the_nearest(train, caplog, script, steps, is_last):
    run = train("ppo", Scripted, cost_limits={"fuel": 5}, epochs=1, callback=following(*script), **EVALUATED)
    assert best_steps(run) == steps and run.summary.get("policy_steps") == (None if is_last else steps)
    final, best = (pa.load(run.dir, best=best).get_weights() for best in (False, True))
    assert same_weights(final, best) != is_last and same_weights(final, run.agent.get_weights())
    assert ("does not keep cost_limits" in caplog.text) == (script[steps // 4 - 1][1] > 5)


@pytest.mark.slow
def test_a_run_that_ended_with_earlier_weights_resumes_from_its_last(train):
    script = (1, 1), (2, 9), (3, 9), (4, 2)
    settings = EVALUATED | {"cost_limits": {"fuel": 5}, "epochs": 1, "learning_rate_schedule": "constant"}
    unbroken = train("ppo", Scripted, callback=following(*script), **settings)
    short = train("ppo", Scripted, callback=(callback := following(*script)), **settings | {"steps": 12})
    assert short.summary["policy_steps"] == 4
    resumed = pa.resume(short.dir, 16, callback=callback, quiet=True)
    assert same_weights(resumed.agent.get_weights(), unbroken.agent.get_weights())
    assert "policy_steps" not in resumed.summary


def test_best_by_takes_any_metric_and_a_resume_that_changes_it_keeps_the_former_best(train):
    callback = following((9, 7), (2, 3), (3, 8), (8, 6))
    run = train("a2c", Scripted, best_by="-eval_info/fuel", callback=callback, **EVALUATED)
    assert best_steps(run) == 8
    run = pa.resume(run.dir, 24, best_by="steps", quiet=True)
    assert best_steps(run) == 24 and (run.dir / "checkpoints/former-best-000000000008").is_dir()

    run = train("a2c", Scripted, best_by="vf_loss", log_seconds=0, **FOUR_UPDATES)
    assert best_steps(run) == max(metrics(run.dir), key=lambda line: line["vf_loss"])["steps"]

    def add(update):
        update.metrics["mine"] = abs(update.steps - 12)

    assert best_steps(train("a2c", Scripted, best_by="-mine", callback=add, **FOUR_UPDATES)) == 12


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mean_retrun", "Did you mean 'mean_return'"),
        ("eval_return", "Set eval_every"),
        ("info/a", "log_info"),
    ],
)
def test_an_unknown_metric_is_refused_before_there_is_a_folder(train, tmp_path, name, message):
    with pytest.raises(pa.InputError, match=message):
        train("a2c", Scripted, best_by=name, **FOUR_UPDATES)
    assert not list(tmp_path.iterdir())


def test_a_metric_that_the_algorithm_does_not_log_ends_the_run_early(train, tmp_path):
    with pytest.raises(pa.InputError, match=r"has not logged\. It has: .*vf_loss"):
        train("a2c", Scripted, best_by="q_loss", out=tmp_path / "a", **FOUR_UPDATES | {"steps": 4000})
    assert metrics(tmp_path / "a")[-1]["steps"] == 40
