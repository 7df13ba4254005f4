"""What is changed on the way, or passed anew, is honoured or named."""

import functools
import re

import gymnasium
import pytest
from toys import Counter

import parl_agents as pa

TINY = {"steps": 16, "num_envs": 2, "rollout_steps": 8}
PAYING = TINY | {"env_kwargs": {"reward": 100.0}}


def test_a_lambdas_default_wins_and_what_is_passed_on_is_named(train):
    run = train("a2c", Counter, **PAYING).dir
    assert pa.evaluate(run, 1, env=lambda reward=2.0: Counter(reward=reward)).returns == [6]
    with pytest.warns(UserWarning, match="also gets the run's {'reward': 100.0}"):
        assert pa.evaluate(run, 1, env=lambda **given: Counter(**given)).returns == [300]


def test_a_resumed_run_has_the_task_that_it_began_with(train):
    env = functools.partial(Counter, reward=1.0)
    with pytest.warns(UserWarning, match="override what the env has set"):
        run = train("a2c", env, **PAYING).dir
    with pytest.warns(UserWarning, match="override what the env has set"):
        assert pa.resume(run, 96, env=env, quiet=True).summary["mean_return"] == 300


def test_another_environment_at_a_resume_is_named(train):
    with pytest.warns(UserWarning, match="remain those of CartPole-v1"):
        pa.resume(train("a2c", "CartPole-v1", **TINY).dir, 32, env="CartPole-v0", quiet=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("activation: relu", "activation: tanh", "activation was edited.*learned with the old value"),
        ("g: 9.0", "g: 3.0", "env_kwargs was edited.*old task"),
        ("entropy_coeff: 0.01", "entropy_coeff: 0.1", "only the initial temperature"),
        ("tau: 0.01", "tau: 0.03", None),
    ],
)
def test_an_edit_that_the_checkpoint_does_not_fit_is_named(train, warned, old, new, message):
    config = (
        train("sac", "Pendulum-v1", env_kwargs={"g": 9.0}, learning_starts=16, **TINY).dir / "config.yaml"
    )
    assert old in config.read_text()
    config.write_text(config.read_text().replace(old, new))
    pa.resume(config.parent, 32, quiet=True)
    assert re.search(message or "^$", warned())


def test_other_evaluation_episodes_choose_the_best_anew(train):
    run = train("a2c", Counter, eval_every=16, eval_episodes=2, **TINY).dir
    pa.resume(run, 32, quiet=True)
    assert [path.name for path in run.glob("checkpoints/best-*")] == ["best-000000000016"]
    pa.resume(run, 48, eval_episodes=1, quiet=True)
    assert [path.name for path in run.glob("checkpoints/best-*")] == ["best-000000000048"]


def test_a_setting_that_a_callback_assigns_is_honoured_or_named(train):
    def assign(update):
        update.agent.alg.entropy_coeff, update.agent.alg.tau = 0.9, 0.5

    with pytest.warns(UserWarning, match="alg.tau has no effect"):
        assert train("sac", "Pendulum-v1", callback=assign, **TINY).agent.alg.alpha.item() == pytest.approx(
            0.9
        )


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
