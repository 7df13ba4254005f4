"""Checkpoints: which are kept, and what happens when one is damaged or cannot be written."""

import errno

import numpy as np
import pytest
from run_files import episodes, metrics
from toys import (
    Counter,
    same_weights,
)

import parl_agents as pa
from parl_agents.storage import checkpoints
from parl_agents.storage.checkpoints import Checkpoint, Checkpoints

TINY = {"num_envs": 2, "rollout_steps": 6}


def names(run):
    return sorted(path.name for path in (run.dir / "checkpoints").iterdir())


class Tiring(Counter):
    def step(self, action):
        self.reward -= 0.01
        return super().step(action)


@pytest.mark.slow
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


def metric_steps(folder):
    return [line["steps"] for line in metrics(folder)]


@pytest.mark.slow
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


def test_arrays_with_any_strides_are_saved_as_they_read(tmp_path):
    grid = np.arange(12.0).reshape(3, 4)
    arrays = {"transposed": grid.T, "sliced": grid[::-1, ::2], "scalar": np.array(3.0)}
    Checkpoints(tmp_path).write("step", 1, Checkpoint({"weights": arrays}, {}), keep=1)
    assert same_weights(Checkpoints(tmp_path).read().arrays["weights"], arrays)
