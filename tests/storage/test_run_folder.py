"""A run's folder: its files, its lock, and that nothing in it is overwritten."""

import json
import os
import shutil
import struct
import subprocess
import sys
import time

import numpy as np
import pytest
from run_files import episodes, files, summary
from tensorboardX.proto.event_pb2 import Event
from toys import (
    Counter,
    gone,
    same_weights,
    start_cli,
    wait_for,
)

import parl_agents as pa
from parl_agents._files import locked
from parl_agents.cli import main
from parl_agents.storage.run_folder import RunFolder

TINY = {"num_envs": 2, "rollout_steps": 6}


def test_the_run_folder(train):
    run = train("a2c", Counter, steps=25, **TINY)
    assert json.loads((run.dir / "summary.json").read_text()) == run.summary
    assert [run.summary[key] for key in ("steps", "episodes", "mean_return")] == [36, 12, 3]
    assert run.summary["steps_per_second"] == pytest.approx(36 / run.summary["seconds"])
    lines = [json.loads(line) for line in (run.dir / "metrics.jsonl").read_text().splitlines()]
    assert (lines[0]["steps"], lines[-1]["steps"]) == (12, 36)

    data, scalars = next(run.dir.glob("events.out.tfevents.*")).read_bytes(), {}
    while data:
        [size] = struct.unpack("Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        scalars |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    assert scalars["mean_return", 36] == 3


def test_a_run_is_never_overwritten(train):
    run = train("a2c", Counter, steps=1, **TINY)
    before = {path: path.read_bytes() for path in run.dir.rglob("*") if path.is_file()}
    with pytest.raises(pa.InputError, match="already holds a run"):
        train("ppo", "CartPole-v1", out=run.dir)
    assert before == {path: path.read_bytes() for path in run.dir.rglob("*") if path.is_file()}


@pytest.mark.slow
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
    assert learner.communicate(timeout=30)[0].endswith(f"To continue: parl-agents resume '{out}'\n")
    steps = summary(out)["steps"]
    assert [int(row[0]) for row in episodes(out)] == np.repeat(range(12, steps + 1, 12), 4).tolist()


@pytest.mark.parametrize(("lost", "cure"), [("step-*", "--init-from"), ("*", "--config")])
def test_a_run_without_a_checkpoint_to_resume_is_not_overwritten(train, capsys, lost, cure):
    folder = train("a2c", Counter, steps=72, **TINY).dir
    for path in folder.glob(f"checkpoints/{lost}"):
        shutil.rmtree(path)
    before = files(folder)
    assert main(["resume", str(folder)]) == 2 and cure in capsys.readouterr().err
    assert files(folder) == before


class Wandering(Counter):
    def __init__(self, to):
        super().__init__()
        os.chdir(to)


def test_relative_paths_hold_when_the_environment_changes_directory(train, tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    settings = {"steps": 24, "env_kwargs": {"to": str(elsewhere)}} | TINY
    for given in ({"out": "first"}, {"out": None, "init_from": "first"}):
        monkeypatch.chdir(tmp_path)
        run = train("dqn", Wandering, **settings | given)
        assert same_weights(pa.load(run.dir).get_weights(), run.agent.get_weights())
    monkeypatch.chdir(tmp_path)
    assert pa.resume("first", 36, quiet=True).summary == summary(tmp_path / "first")
    monkeypatch.chdir(tmp_path)
    assert pa.evaluate("first", 1).returns == [3]
    assert run.dir.parent == tmp_path / "runs" and not list(elsewhere.iterdir())


LOCKER = """
import os, pathlib, sys
from parl_agents._files import locked
with locked(pathlib.Path(sys.argv[1])):
    pass
"""


FORKING = """
    if os.fork():
        os.kill(os.getpid(), 9)
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
def test_the_lock_holds_when_a_callback_copies_the_folder(train, tmp_path):
    def copy(_):
        shutil.copytree(tmp_path / "run0", tmp_path / "copy")
        other = subprocess.run([sys.executable, "-c", LOCKER, tmp_path / "run0"], capture_output=True)
        assert b"is in use" in other.stderr
        return True

    assert train("a2c", Counter, callback=copy, **TINY).summary["status"] == "stopped"


@pytest.mark.slow
def test_a_forked_helper_does_not_keep_the_lock_of_a_killed_run(tmp_path):
    command = [sys.executable, "-c", LOCKER + FORKING, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as learner:
        assert learner.stdout.readline() and learner.wait() == -9
        with locked(tmp_path), pytest.raises(pa.InputError, match="in use"), locked(tmp_path):
            pass


def test_runs_begun_in_the_same_second_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "strftime", lambda _: "now")
    one, other = (RunFolder.for_new_run(None, "ppo", "env") for _ in range(2))
    with one.claimed(), other.claimed():
        assert [one.root.name, other.config.parent.name] == ["ppo-env-now", "ppo-env-now-2"]
