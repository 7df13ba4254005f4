"""A resume is exact, and the best checkpoint stays the best when the measure changes."""

import time

import numpy as np
import paddle
import pytest
from run_files import episodes, metrics
from toys import (
    ALGORITHMS,
    Counter,
    Interrupting,
    Shop,
    ValueIsObservation,
    same_weights,
)

import parl_agents as pa
from parl_agents.storage.checkpoints import Checkpoints
from parl_agents.storage.run_folder import RunFolder

ONE_UPDATE = {"steps": 16, "num_envs": 2, "rollout_steps": 8}
TINY = {"num_envs": 2, "rollout_steps": 6}
ONE_ENV = {"num_envs": 1, "rollout_steps": 4, "hidden_sizes": [8]}


def metric_steps(folder):
    return [line["steps"] for line in metrics(folder)]


REPLAY = {"learning_starts": 60, "buffer_size": 130, "minibatch_size": 32}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        *((algorithm, "CartPole-v1", {}) for algorithm in ALGORITHMS),
        ("ppo", "Hopper-v5", {"minibatch_size": 16, "epochs": 2}),
        ("impala", "Pendulum-v1", {"memory": "latent", "env_kwargs": {"max_episode_steps": 35}}),
        ("a2c", "Taxi", {"memory": "transformer"}),
        ("sac", "Hopper-v5", REPLAY | {"n_step": 3, "normalize_observations": True}),
        ("td3", "Pendulum-v1", REPLAY | {"updates_per_step": 0.3}),
        ("dqn", "Taxi", REPLAY | {"prioritized": True, "target_update_every": 7}),
    ],
)
def test_an_interrupted_run_ends_with_exactly_the_weights_of_an_unbroken_one(
    train, tmp_path, caplog, algorithm, env, settings
):
    settings = {"steps": 288, "num_envs": 3, "rollout_steps": 16, "hidden_sizes": [16]} | settings
    settings["wrappers"] = [Interrupting]
    unbroken = train(algorithm, env, **settings)
    Interrupting.countdown = 20
    with pytest.raises(KeyboardInterrupt):  # Before the first update.
        train(algorithm, env, out=tmp_path / "broken", **settings)
    Interrupting.countdown = 166
    with pytest.raises(KeyboardInterrupt):
        pa.resume(tmp_path / "broken", quiet=True)
    paddle.nn.Linear(3, 3)  # It moves Paddle's generated names on, and its random stream.
    resumed = pa.resume(tmp_path / "broken", quiet=True)
    assert same_weights(resumed.agent.get_weights(), unbroken.agent.get_weights())
    assert episodes(resumed.dir) == episodes(unbroken.dir) and "cannot be restored" not in caplog.text
    assert metric_steps(resumed.dir) == sorted(set(metric_steps(resumed.dir)))


class Drifting(Counter):
    """Its observations depend on something that no seed governs."""

    def step(self, action):
        obs, *rest = super().step(action)
        return obs + time.perf_counter() % 1, *rest


@pytest.mark.slow
@pytest.mark.parametrize("env", [Drifting, "PongNoFrameskip-v4"])
def test_episodes_that_cannot_be_brought_back_begin_anew_and_the_run_says_so(train, caplog, env):
    frames = {} if env is Drifting else {"frame_normalization": "scale"}
    run = train("a2c", env, steps=8, num_envs=2, rollout_steps=4, **frames)
    assert pa.resume(run.dir, steps=16, quiet=True).summary["steps"] == 16
    assert "cannot be restored" in caplog.text


class Choice(Counter):
    """Pays `reward` for action 1."""

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward * action, *rest


def preferring(action):
    def callback(update):
        update.agent.alg.model.logits.set_value(30 * np.eye(2, dtype=np.float32)[action])

    return callback


@pytest.mark.slow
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
    settings = ONE_UPDATE | {"steps": 96, "env_kwargs": {"reward": 1.0}, "eval_episodes": 2} | before
    run = train("a2c", Choice, model=ValueIsObservation, callback=preferring(1), **settings).dir
    pa.resume(run, 112, callback=preferring(0), quiet=True)
    [best] = run.glob("checkpoints/best-*")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("reward: 1.0", f"reward: {reward}"))
    pa.resume(run, 208, quiet=True, **after)
    assert pa.evaluate(run, 1).returns == [0] and pa.evaluate(run, 1, best=True).returns == [3 * reward]
    assert best.exists() and best.with_name(f"former-{best.name}").exists()


@pytest.mark.slow
def test_a_best_of_format_2_is_scored_again_and_then_outdone(train):
    def best():
        return int(next(folder.glob("checkpoints/best-*")).name.partition("-")[2])

    folder = train("a2c", lambda: Counter(reward=9.0), steps=72, **TINY).dir
    checkpoints = Checkpoints(folder / "checkpoints")
    del (old := checkpoints.read(best=True)).state["best_by"]
    checkpoints.write("best", 60, old, keep=1)
    pa.resume(folder, 96, env=lambda: Counter(reward=5.0), eval_every=12, eval_episodes=1, quiet=True)
    assert best() == 60  # It scores 15 now, like all later ones.
    pa.resume(folder, 108, env=lambda: Counter(reward=1.0), eval_every=None, quiet=True)
    assert best() == 108 and (folder / "checkpoints" / "former-best-000000000060").exists()
    (folder / "checkpoints" / "best-000000000108" / "weights.safetensors").write_bytes(b"")
    with pytest.raises(pa.InputError, match=r"best checkpoint .* is damaged"):
        pa.load(folder, best=True)


@pytest.mark.slow
def test_the_best_checkpoint_is_scored_again_on_other_held_out_data(train):
    run = train("a2c", Shop, steps=4, eval_every=4, eval_env_kwargs={"price": 3}, **ONE_ENV)
    pa.resume(run.dir, 8, quiet=True)
    assert [path.name for path in run.dir.glob("checkpoints/best-*")] == [f"best-{4:012}"]
    pa.resume(run.dir, 12, eval_env_kwargs={"price": 2}, quiet=True)
    assert [path.name for path in run.dir.glob("checkpoints/best-*")] == [f"best-{4:012}"]
    assert RunFolder(run.dir).checkpoints.read().state["tally"]["best_return"] == 4
