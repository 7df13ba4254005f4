"""What a callback adds, assigns or calls takes effect, and survives a resume."""

import numpy as np
import pytest
from run_files import episode_rows, metrics
from toys import Counter, Shop

import parl_agents as pa

ONE_UPDATE = {"steps": 16, "num_envs": 2, "rollout_steps": 8}
TINY = {"num_envs": 2, "rollout_steps": 6}
ONE_ENV = {"num_envs": 1, "rollout_steps": 4, "hidden_sizes": [8]}


@pytest.mark.slow
def test_an_array_in_a_call_is_kept_and_what_cannot_be_kept_is_refused(train):
    goal, seen = np.float32([[1, 2], [3, 4]]).T, []
    run = train(
        "a2c",
        Counter,
        callback=lambda update: update.call("set_wrapper_attr", "ending", (goal, 1), force=True) and None,
        **ONE_UPDATE | {"rollout_steps": 1, "steps": 2},
    ).dir
    pa.resume(run, 4, callback=lambda update: seen.extend(update.call("ending")), quiet=True)
    assert seen[0][0].dtype == goal.dtype and (seen[0][0] == goal).all() and type(seen[0]) is tuple
    with pytest.raises(pa.InputError, match="cannot keep the arguments"):
        train("a2c", Counter, callback=lambda update: update.call("reset", options=object()), **ONE_UPDATE)


def test_a_setting_that_a_callback_assigns_is_honoured_or_refused(train):
    def assign(update):
        update.agent.alg.entropy_coeff = 0.9
        with pytest.raises(pa.InputError, match=r"alg\.tau would have no effect"):
            update.agent.alg.tau = 0.5

    run = train("sac", "Pendulum-v1", callback=assign, learning_starts=16, **ONE_UPDATE)
    assert run.agent.alg.alpha.item() == pytest.approx(0.9)


def test_what_a_callback_draws_is_not_drawn_again_after_a_resume(train, tmp_path):
    def draw(update):
        drawn.append(np.random.random())
        return update.steps == 24

    drawn = []
    pa.resume(train("a2c", Counter, steps=36, callback=draw, **TINY).dir, callback=draw, quiet=True)
    assert len(set(drawn)) == 3


@pytest.mark.slow
def test_a_number_that_a_callback_adds_is_never_dropped(train):
    def add(update):
        if update.steps % 12 == 0:
            update.metrics["mine"] = update.steps

    run = train("a2c", Shop, steps=40, log_seconds=1e6, callback=add, **ONE_ENV)
    assert [(line["steps"], line.get("mine")) for line in metrics(run.dir)] == [
        (4, None),
        (12, 12),
        (24, 24),
        (36, 36),
        (40, None),
    ]
    assert len(metrics(train("a2c", Shop, steps=40, log_seconds=0, **ONE_ENV).dir)) == 10


@pytest.mark.parametrize("actors", [0, 1])
@pytest.mark.usefixtures("inline_workers")
def test_a_curriculum_reaches_the_environments_and_survives_a_resume(train, actors):
    def raise_once(update):
        if update.steps == 8:
            assert update.call("set_price", price=5.0) == [5.0, 5.0]

    run = train(
        "a2c",
        Shop,
        steps=16,
        callback=raise_once,
        eval_every=16,
        **ONE_ENV | {"num_envs": 2, "actors": actors},
    )
    assert metrics(run.dir)[-1]["eval_return"] == 2
    pa.resume(run.dir, 24, quiet=True, actors=0)
    assert [float(row["return"]) for row in episode_rows(run.dir)] == [2] * 4 + [10] * 8


def test_a_resume_repeats_the_call_for_each_attribute(train):
    def change(update):
        update.call("set_wrapper_attr", "price", 5.0)
        return update.call("set_wrapper_attr", "number", 100)

    run = train("a2c", Shop, steps=8, callback=change, log_info=["cost"], **ONE_ENV)
    assert run.summary["status"] == "finished"
    pa.resume(run.dir, 12, quiet=True)
    assert (
        float(episode_rows(run.dir)[-1]["return"]) == 10
        and float(episode_rows(run.dir)[-1]["info/cost"]) > 100
    )


@pytest.mark.slow
def test_a_call_with_an_array_is_repeated_on_resume(train):
    run = train(
        "a2c", Shop, steps=4, callback=lambda update: not update.call("set_price", np.full(1, 3)), **ONE_ENV
    )
    pa.resume(run.dir, 12, quiet=True)
    assert float(episode_rows(run.dir)[-1]["return"]) == 6
