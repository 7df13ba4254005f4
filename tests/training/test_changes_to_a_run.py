"""What is changed on the way, or passed anew, is honoured or refused."""

import functools
import shutil

import gymnasium
import numpy as np
import pytest
from toys import Counter, ValueIsObservation

import parl_agents as pa

TINY = {"steps": 16, "num_envs": 2, "rollout_steps": 8}
PAYING = TINY | {"env_kwargs": {"reward": 100.0}}


def test_a_lambdas_default_wins_and_what_is_passed_on_is_named(train):
    run = train("a2c", Counter, **PAYING).dir
    assert pa.evaluate(run, 1, env=lambda reward=2.0: Counter(reward=reward)).returns == [6]
    with pytest.warns(UserWarning, match=r"also gets the run's \['reward'\]"):
        assert pa.evaluate(run, 1, env=lambda **given: Counter(**given)).returns == [300]


def test_a_resumed_run_has_the_task_that_it_began_with(train):
    env = functools.partial(Counter, reward=1.0)
    with pytest.warns(UserWarning, match="override what the env has set"):
        run = train("a2c", env, **PAYING).dir
    with pytest.warns(UserWarning, match="override what the env has set"):
        assert pa.resume(run, 96, env=env, quiet=True).summary["mean_return"] == 300


def test_another_environment_at_a_resume_becomes_the_runs(train):
    run = train("a2c", "CartPole-v1", **TINY).dir
    pa.resume(run, 32, env="CartPole-v0", quiet=True)
    assert pa.make_env(run).spec.id == "CartPole-v0"


def test_an_environment_that_would_not_get_the_runs_arguments_is_refused(train):
    run = train("a2c", Counter, eval_env_kwargs={"reward": 2.0}, eval_every=16, eval_episodes=1, **PAYING).dir
    for env in (lambda: Counter(reward=100.0), functools.partial(Counter, reward=100.0)):
        with pytest.raises(pa.InputError, match="sets or lacks reward, so the run's eval_env_kwargs"):
            pa.evaluate(run, 1, env=env)
    assert pa.evaluate(run, 1, env=lambda reward: Counter(reward=reward)).returns == [6]
    assert pa.evaluate(run, 1, env=lambda: Counter(), eval_env_kwargs={}).returns == [3]
    with pytest.raises(pa.InputError, match="sets or lacks reward, so the run's env_kwargs"):
        pa.resume(run, 32, env=lambda: Counter())


def test_an_edit_that_the_checkpoint_does_not_fit_is_refused(train):
    run = train("sac", "Pendulum-v1", env_kwargs={"g": 9.0}, learning_starts=16, hidden_sizes=[4], **TINY).dir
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


class Choice(Counter):
    """Pays `reward` for action 1."""

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward * action, *rest


def preferring(action):
    def callback(update):
        update.agent.alg.model.logits.set_value(30 * np.eye(2, dtype=np.float32)[action])

    return callback


@pytest.mark.parametrize(
    ("before", "after", "reward"),
    [
        ({"eval_every": 16}, {"eval_episodes": 1}, 1.0),
        ({"eval_every": 32}, {"eval_every": None}, 1.0),
        ({}, {"eval_every": 16}, 1.0),
        ({}, {}, 0.5),
    ],
)
def test_the_old_best_is_scored_again_when_the_measure_changes(train, before, after, reward):
    settings = TINY | {"steps": 96, "env_kwargs": {"reward": 1.0}, "eval_episodes": 2} | before
    run = train("a2c", Choice, model=ValueIsObservation, callback=preferring(1), **settings).dir
    pa.resume(run, 112, callback=preferring(0), quiet=True)
    [best] = run.glob("checkpoints/best-*")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("reward: 1.0", f"reward: {reward}"))
    pa.resume(run, 208, quiet=True, **after)
    assert pa.evaluate(run, 1).returns == [0] and pa.evaluate(run, 1, best=True).returns == [3 * reward]
    assert best.exists() and best.with_name(f"former-{best.name}").exists()


def test_an_array_in_a_call_is_kept_and_what_cannot_be_kept_is_refused(train):
    goal, seen = np.float32([[1, 2], [3, 4]]).T, []
    run = train(
        "a2c",
        Counter,
        callback=lambda update: update.call("set_wrapper_attr", "ending", (goal, 1), force=True) and None,
        **TINY | {"rollout_steps": 1, "steps": 2},
    ).dir
    pa.resume(run, 4, callback=lambda update: seen.extend(update.call("ending")), quiet=True)
    assert seen[0][0].dtype == goal.dtype and (seen[0][0] == goal).all() and type(seen[0]) is tuple
    with pytest.raises(pa.InputError, match="cannot keep the arguments"):
        train("a2c", Counter, callback=lambda update: update.call("reset", options=object()), **TINY)


def test_a_setting_that_a_callback_assigns_is_honoured_or_refused(train):
    def assign(update):
        update.agent.alg.entropy_coeff = 0.9
        with pytest.raises(pa.InputError, match=r"alg\.tau would have no effect"):
            update.agent.alg.tau = 0.5

    run = train("sac", "Pendulum-v1", callback=assign, learning_starts=16, **TINY)
    assert run.agent.alg.alpha.item() == pytest.approx(0.9)


def test_a_script_that_chooses_a_fraction_is_refused(train):
    with pytest.raises(pa.InputError, match=r"chose 1\.7"):
        train("a2c", "mpe2.simple_spread_v4:parallel_env", fixed_agents={"agent_0": lambda obs: 1.7}, **TINY)


def test_an_exit_while_closing_is_an_error(train):
    class Exiting(gymnasium.Wrapper):
        has_stepped = False

        def step(self, action):
            self.has_stepped = True
            return super().step(action)

        def close(self):
            if self.has_stepped:
                raise SystemExit(0)

    with pytest.raises(pa.TrainingError, match=r"sys\.exit"):
        train("a2c", lambda: Exiting(Counter()), **TINY)


def test_a2c_with_a_memory_records_no_loss_unless_asked(train, fast_paths):
    train("a2c", "CartPole-v1", memory="gru", **TINY)
    assert fast_paths.pop("graphs") == 1 + 8  # Acting.
    train("a2c", "CartPole-v1", memory="gru", compile=True, **TINY)
    assert fast_paths["graphs"] == 1 + 8 + 2
