"""The run folder, its checkpoints, and when a run stops."""

import errno
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event
from toys import Counter, same_weights

import parl_agents as pa
from parl_agents.storage import checkpoints

TINY = {"num_envs": 2, "rollout_steps": 6}


def names(run):
    return sorted(path.name for path in (run.dir / "checkpoints").iterdir())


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


def test_until_return_waits_for_twenty_episodes(train):
    summary = train("a2c", Counter, until_return=3, **TINY).summary
    assert (summary["episodes"], summary["status"]) == (20, "reached_return")


def test_minutes_stop_a_run(train):
    summary = train("a2c", Counter, minutes=1e-9, **TINY).summary
    assert (summary["steps"], summary["status"]) == (12, "out_of_time")


class Tiring(Counter):
    def step(self, action):
        self.reward -= 0.01
        return super().step(action)


def test_the_newest_checkpoints_and_the_best_are_kept(train):
    run = train("a2c", Tiring, steps=120, checkpoint_seconds=0, keep_checkpoints=2, **TINY)
    assert names(run) == ["best-000000000060", "step-000000000108", "step-000000000120"]
    assert same_weights(pa.load(run.dir).get_weights(), run.agent.get_weights())
    assert pa.load(run.dir, best=True).get_weights()["preprocessing/return/samples"] == 60


def test_reinforce_can_save_after_each_iteration(train):
    run = train("reinforce", Counter, steps=18, num_envs=2, checkpoint_seconds=0, keep_checkpoints=0)
    assert names(run) == [f"step-{steps:012d}" for steps in (6, 12, 18)]


@pytest.mark.parametrize("file", ["weights.safetensors", "checkpoint.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, file):
    run = train("a2c", Counter, steps=24, checkpoint_seconds=0, **TINY)
    path = run.dir / "checkpoints" / names(run)[-1] / file
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.warns(UserWarning, match="damaged checkpoint"):
        assert pa.load(run.dir).get_weights()["preprocessing/return/samples"] == 12


def test_a_failed_write_harms_no_earlier_checkpoint(train, tmp_path, monkeypatch):
    write, written = checkpoints.write_synced, []

    def fill_up(path, data):
        written.append(path)
        write(path, data[: 10 if len(written) > 4 else None])
        if len(written) > 4:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoints, "write_synced", fill_up)
    with pytest.raises(pa.TrainingError, match="No space left"):
        train("a2c", Counter, checkpoint_seconds=0, keep_checkpoints=1, out=tmp_path, **TINY)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000000000012"]
    assert pa.load(tmp_path).get_weights()["preprocessing/return/samples"] == 12


def test_a_run_is_never_overwritten(train):
    run = train("a2c", Counter, steps=1, **TINY)
    before = {path: path.read_bytes() for path in run.dir.rglob("*") if path.is_file()}
    with pytest.raises(pa.InputError, match="already holds a run"):
        train("ppo", "CartPole-v1", out=run.dir)
    assert before == {path: path.read_bytes() for path in run.dir.rglob("*") if path.is_file()}


STORED = Path(__file__).parents[1] / "stored" / "format-1"


def test_a_stored_run_of_format_1_opens():
    expected = json.loads((STORED / "expected.json").read_text())
    for name, case in expected.items():
        obs = np.resize(np.arange(251), case["shape"])
        step = pa.load(STORED / name).act(obs)
        np.testing.assert_allclose(step.info["value"], case["value"], atol=1e-4)
        np.testing.assert_allclose(next(iter(step.info["dist_params"].values())), case["policy"], atol=1e-5)


def test_a_newer_format_is_refused(tmp_path):
    run = shutil.copytree(STORED / "pendulum", tmp_path / "run")
    index = next(run.glob("checkpoints/step-*/checkpoint.json"))
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format_version": 99}))
    with pytest.raises(pa.InputError, match=r"version 99.*Upgrade"):
        pa.load(run)
