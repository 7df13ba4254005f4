"""The logs stay whole across a resume and a full disk."""

import errno
import shutil

import pytest
from run_files import episodes
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from toys import (
    Counter,
)

import parl_agents as pa
from parl_agents.storage import logs

TINY = {"num_envs": 2, "rollout_steps": 6}


@pytest.mark.slow
def test_a_full_disk_under_the_logs_is_reported_and_the_run_goes_on_later(train, tmp_path, monkeypatch):
    run = train("a2c", Counter, steps=24, **TINY)

    def fill_up(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(logs.os, "fsync", fill_up)
        with pytest.raises(pa.TrainingError, match="No space left"):
            pa.resume(run.dir, 48, quiet=True)
    assert pa.resume(run.dir, 48, quiet=True).summary["episodes"] == len(episodes(run.dir)) == 16


def test_logs_without_their_last_newline_stay_whole(train):
    folder = train("a2c", Counter, steps=24, **TINY).dir
    before = {path: path.read_text() for path in (folder / "episodes.csv", folder / "metrics.jsonl")}
    for path, text in before.items():
        path.write_text(text.rstrip())
    assert pa.resume(folder, 36, quiet=True).summary["episodes"] == len(episodes(folder))
    assert all(path.read_text().startswith(text) for path, text in before.items())


def test_tensorboard_shows_each_step_of_a_resumed_run_once(train):
    folder = train("a2c", Counter, steps=24, checkpoint_seconds=0, eval_every=12, eval_episodes=1, **TINY).dir
    shutil.rmtree(folder / "checkpoints/step-000000000024")
    pa.resume(folder, 36, quiet=True)
    assert [event.step for event in EventAccumulator(str(folder)).Reload().Tensors("episodes")] == [
        12,
        24,
        36,
    ]
