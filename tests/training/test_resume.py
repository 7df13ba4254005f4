"""Stopping a run in every way, and going on with it."""

import csv
import errno
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import gymnasium
import numpy as np
import paddle
import pytest
from toys import ALGORITHMS, Counter, Faulty, ValueIsObservation, gone, same_weights, start_cli, wait_for

import parl_agents as pa
from parl_agents.cli import main
from parl_agents.storage import logs

TINY = {"num_envs": 2, "rollout_steps": 6}
DATA = Path(__file__).parents[1] / "stored"


class Interrupting(gymnasium.Wrapper):
    """Presses Ctrl-C in the middle of a rollout, once `countdown` steps have been taken."""

    countdown = None

    def step(self, action):
        if Interrupting.countdown is not None:
            Interrupting.countdown -= 1
            if Interrupting.countdown < 0:
                Interrupting.countdown = None
                signal.raise_signal(signal.SIGINT)
        return super().step(action)


def episodes(folder):
    with (folder / "episodes.csv").open() as file:
        return [(row["steps"], row["return"], row["length"]) for row in csv.DictReader(file)]


def metric_steps(folder):
    return [json.loads(line)["steps"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


REPLAY = {"learning_starts": 100, "buffer_size": 250, "hidden_sizes": [16]}


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        *((algorithm, "CartPole-v1", {}) for algorithm in ALGORITHMS),
        ("ppo", "Hopper-v5", {"minibatch_size": 16, "epochs": 2}),
        ("impala", "Pendulum-v1", {"memory": "latent", "env_kwargs": {"max_episode_steps": 70}}),
        ("a2c", "Taxi", {"memory": "transformer"}),
        ("sac", "Hopper-v5", REPLAY | {"n_step": 3, "normalize_observations": True}),
        ("td3", "Pendulum-v1", REPLAY | {"updates_per_step": 0.3}),
        ("dqn", "Taxi", REPLAY | {"prioritized": True, "target_update_every": 7}),
    ],
)
def test_an_interrupted_run_ends_with_exactly_the_weights_of_an_unbroken_one(
    train, tmp_path, caplog, algorithm, env, settings
):
    settings = {"steps": 600, "num_envs": 3, "rollout_steps": 16, "wrappers": [Interrupting]} | settings
    unbroken = train(algorithm, env, **settings)
    Interrupting.countdown = 20
    with pytest.raises(KeyboardInterrupt):  # Before the first update.
        train(algorithm, env, out=tmp_path / "broken", **settings)
    Interrupting.countdown = 333
    with pytest.raises(KeyboardInterrupt):
        pa.resume(tmp_path / "broken", quiet=True)
    paddle.nn.Linear(3, 3)  # It moves Paddle's generated names on, and its random stream.
    resumed = pa.resume(tmp_path / "broken", quiet=True)
    assert same_weights(resumed.agent.get_weights(), unbroken.agent.get_weights())
    assert episodes(resumed.dir) == episodes(unbroken.dir) and "cannot be brought back" not in caplog.text
    assert metric_steps(resumed.dir) == sorted(set(metric_steps(resumed.dir)))


class Drifting(Counter):
    """Its observations depend on something that no seed governs."""

    def step(self, action):
        obs, *rest = super().step(action)
        return obs + time.perf_counter() % 1, *rest


@pytest.mark.parametrize("env", [Drifting, "PongNoFrameskip-v4"])
def test_episodes_that_cannot_be_brought_back_begin_anew_and_the_run_says_so(train, caplog, env):
    frames = {} if env is Drifting else {"frame_normalization": "scale"}
    run = train("a2c", env, steps=8, num_envs=2, rollout_steps=4, **frames)
    assert pa.resume(run.dir, steps=16, quiet=True).summary["steps"] == 16
    assert "cannot be brought back" in caplog.text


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


@pytest.mark.parametrize("limit", [{"minutes": 1e-9}, {"until_return": 3}])
def test_an_early_stop_that_was_reached_is_lifted(train, limit):
    run = train("a2c", Counter, steps=120, **TINY | limit)
    assert run.summary["steps"] < 120 == pa.resume(run.dir, quiet=True).summary["steps"]


@pytest.mark.parametrize("damage", [(b'"episodes": 16', b'"episodes": 17'), (b"sha256", b"")])
def test_a_damaged_checkpoint_and_what_was_logged_after_the_one_before_are_done_again(train, damage):
    run = train("a2c", Counter, steps=48, checkpoint_seconds=0, **TINY)
    before, index = episodes(run.dir), run.dir / "checkpoints/step-000000000048/checkpoint.json"
    index.write_bytes(index.read_bytes().replace(*damage))
    for name, half in (("metrics.jsonl", '{"steps": 1'), ("episodes.csv", "1")):
        with (run.dir / name).open("a") as file:
            file.write(half)
    with pytest.warns(UserWarning, match="damaged checkpoint"):
        pa.resume(run.dir, quiet=True)
    assert same_weights(pa.load(run.dir).get_weights(), run.agent.get_weights())
    assert episodes(run.dir) == before and metric_steps(run.dir) == [12, 48]
    assert (run.dir / "checkpoints/damaged-step-000000000048").is_dir()


def test_a_lambda_is_asked_for_again(train):
    run = train("a2c", lambda: Counter(), model=lambda *_: ValueIsObservation(), steps=12, **TINY)
    with pytest.raises(pa.InputError, match="pass it again as env="):
        pa.resume(run.dir, 24)
    assert pa.resume(run.dir, 24, env=Counter, model=ValueIsObservation, quiet=True).summary["steps"] == 24


def test_a_new_run_starts_from_anothers_weights(train):
    first = train("a2c", Counter, steps=24, **TINY).agent.get_weights()
    source = train("a2c", Counter, steps=24, **TINY).dir
    second = train("a3c", Counter, steps=12, seed=1, learning_rate=1e-9, init_from=source, **TINY)
    weights = second.agent.get_weights()
    np.testing.assert_allclose(weights["critic.head.weight"], first["critic.head.weight"], atol=1e-6)
    assert (second.summary["steps"], weights["preprocessing/obs/samples"]) == (12, 36)
    with pytest.raises(pa.InputError, match=r"init_from.*has shape"):
        train("a2c", Counter, init_from=source, hidden_sizes=[3, 3])


@pytest.mark.parametrize(
    "stored",
    sorted(filter(Path.is_dir, DATA.glob("format-[12]/*"))),
    ids=lambda path: f"{path.parent.name}-{path.name}",
)
def test_a_stored_run_goes_on(stored, tmp_path, skip_without_particle_ids):
    if stored.name == "team":
        skip_without_particle_ids()
    run = shutil.copytree(stored, tmp_path / "run")
    before = json.loads((run / "summary.json").read_text())
    summary = pa.resume(run, steps=before["steps"] + 1, quiet=True).summary
    assert summary["updates"] == before["updates"] + 1
    assert (run / "episodes.csv").read_text().startswith((stored / "episodes.csv").read_text())


@pytest.mark.parametrize(
    ("name", "returns"), json.loads((DATA / "format-2" / "expected.json").read_text()).items()
)
def test_stored_runs_of_format_2_play_as_they_did(name, returns, skip_without_particle_ids):
    if name == "team":
        skip_without_particle_ids()
    assert pa.evaluate(DATA / "format-2" / name, 2).returns == pytest.approx(returns, rel=1e-3)


def test_a_stored_run_takes_up_its_episodes(tmp_path, caplog):
    pa.resume(shutil.copytree(DATA / "format-2" / "latent", tmp_path / "run"), 100, quiet=True)
    assert "cannot be brought back" not in caplog.text


@pytest.mark.parametrize(("name", "updates"), [("sac", 46), ("dqn", 11)])
def test_a_stored_buffer_is_taken_up(tmp_path, caplog, name, updates):
    run = pa.resume(shutil.copytree(DATA / "format-2" / name, tmp_path / "run"), 192, quiet=True)
    assert run.agent.alg.updates == updates and "replay buffer" not in caplog.text


def test_a_second_process_is_refused_and_a_killed_run_goes_on(tmp_path, capsys):
    out = tmp_path / "rün 1"
    settings = ["--set", "checkpoint_seconds=0", "--set", "num_envs=2", "--set", "rollout_steps=6"]
    learner = start_cli(
        "train", "a2c", "toys:Counter", "--steps", "9M", "--actors", 1, "--out", out, *settings
    )
    try:
        wait_for(lambda: len(list(out.glob("checkpoints/step-*"))) > 2)
        assert main(["resume", str(out)]) == 2 and "another process" in capsys.readouterr().err
        workers = learner.children(recursive=True)
    finally:
        learner.kill()
    learner.communicate()
    wait_for(lambda: gone(workers), seconds=10)

    learner = start_cli("resume", out, "--actors", 0, stderr=subprocess.DEVNULL)
    try:
        assert ", from step " in learner.stdout.readline() and "steps/s" in learner.stdout.readline()
    finally:
        learner.terminate()
    assert learner.communicate(timeout=30)[0].endswith(f"To go on: parl-agents resume '{out}'\n")
    summary = json.loads((out / "summary.json").read_text())
    assert [int(row[0]) for row in episodes(out)] == np.repeat(
        range(12, summary["steps"] + 1, 12), 4
    ).tolist()


def test_a_full_disk_under_the_logs_is_reported_and_the_run_goes_on_later(train, tmp_path, monkeypatch):
    run = train("a2c", Counter, steps=24, **TINY)

    def fill_up(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(logs.os, "fsync", fill_up)
        with pytest.raises(pa.TrainingError, match="No space left"):
            pa.resume(run.dir, 48, quiet=True)
    assert pa.resume(run.dir, 48, quiet=True).summary["episodes"] == len(episodes(run.dir)) == 16


class OnceFaulty(Faulty):
    """Only the first process that makes this file goes wrong."""

    def __init__(self, fault, marker):
        super().__init__(fault)
        self.marker = Path(marker)

    def step(self, action):
        if self.steps == 39:
            self.fault = None if self.marker.exists() else self.fault
            self.marker.touch()
        return super().step(action)


@pytest.mark.parametrize("fault", ["exit", "hang"])
def test_a_worker_that_dies_or_hangs_is_replaced(train, tmp_path, caplog, fault):
    kwargs = {"fault": fault, "marker": os.fspath(tmp_path / "marker")}
    run = train("a2c", OnceFaulty, env_kwargs=kwargs, steps=120, actors=1, actor_timeout=5, **TINY)
    last = json.loads((run.dir / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["steps"], last["actor_restarts"]) == (120, 1) and "Actor 0 is gone" in caplog.text


def test_a_loss_that_is_not_finite_is_named_and_never_saved(train, tmp_path):
    class Model(ValueIsObservation):
        calls = 0

        def auxiliary_losses(self, steps, info):
            self.calls += 1
            return {"odd": paddle.to_tensor(np.inf if self.calls == 3 else 0.0)}

    with pytest.raises(pa.TrainingError, match="loss is not finite, in odd_loss"):
        train("a2c", Counter, model=Model, out=tmp_path, **TINY)
    assert json.loads((tmp_path / "summary.json").read_text())["updates"] == 2
    assert np.isfinite(pa.load(tmp_path, model=Model).get_weights()["logits"]).all()


def test_a_reward_too_large_for_float32_is_not_finite(train):
    with pytest.raises(pa.TrainingError, match="reward that is not finite"):
        train("a2c", lambda: Counter(reward=1e300))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *(
            (f"steps: {number}", "for steps: that number is ambiguous")
            for number in ("500.000", "1,500", "010", "5m")
        ),
        ("num_envs: 2\nactors: 3", "for actors: each actor needs an environment"),
        ("cluster: a:1\nactors: 0", "for cluster: a cluster hosts actors"),
        ("num_envs: 1M\nrollout_steps: 1M", "at least 72,002.1 GB, most of it for rollouts"),
        ("hidden_sizes: [1M, 1M]", "GB, most of it for the network"),
    ],
)
def test_a_bad_config_is_named_with_its_file_key_and_cause(tmp_path, capsys, text, message):
    (path := tmp_path / "my settings.yaml").write_text(text)
    assert main(["train", "ppo", "CartPole-v1", "--config", str(path), "--out", str(tmp_path / "run")]) == 2
    error = capsys.readouterr().err
    assert error.startswith(f"error: {path}: ") and message in error and not (tmp_path / "run").exists()


def test_three_decimals_are_ambiguous_only_in_a_count(tmp_path):
    (path := tmp_path / "c.yaml").write_text("max_grad_norm: 1.500\nsteps: 1\nenv_kwargs: {g: 9.810}")
    flags = ["--config", str(path), "--set", "env_kwargs.max_episode_steps=010", "--out", str(tmp_path)]
    assert main(["train", "a2c", "Pendulum-v1", *flags]) == 0
    text = (tmp_path / "config.yaml").read_text()
    assert "max_grad_norm: 1.5\n" in text and "g: 9.81\n" in text and "max_episode_steps: 10\n" in text
