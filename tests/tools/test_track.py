"""Both trackers' real clients, offline and on a local store."""

import json
import os
import sys

import pytest

import parl_agents as pa
from parl_agents.training import tracking

pytestmark = pytest.mark.slow
SHORT = {"steps": 128, "num_envs": 4, "rollout_steps": 16, "log_seconds": 0}
SECRET = {"env_kwargs": {"max_episode_steps": 987_654}}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


def interrupt(update):
    if update.steps == 128:
        raise KeyboardInterrupt


def test_mlflow_gets_one_record_of_a_resumed_run_with_its_video(train, tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    out = tmp_path / "cartpole"
    with pytest.raises(KeyboardInterrupt):
        train("a2c", "CartPole-v1", **SHORT | SECRET, out=out, track="mlflow", callback=interrupt)
    sent = json.loads((out / "mlflow.json").read_text())
    (out / "mlflow.json").write_text(
        json.dumps(sent | {"steps": 999})
    )  # As after a kill past the checkpoint.
    monkeypatch.chdir(out)
    pa.resume(out, 256, quiet=True, callback=lambda update: update.metrics.update({"a (b)": 1.0}))
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    [record] = client.search_runs(client.get_experiment_by_name("parl-agents").experiment_id)
    logged = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    history = client.get_metric_history(record.info.run_id, "entropy")
    assert [(one.step, one.value) for one in history] == [(one["steps"], one["entropy"]) for one in logged]
    assert (record.info.run_name, record.info.status, len(history)) == ("cartpole", "FINISHED", 4)
    assert (record.data.params["steps"], record.data.tags["steps"]) == ("128", "256")
    assert record.data.metrics["a _b_"] == 1 and "987654" not in str(record)
    [video] = client.list_artifacts(record.info.run_id)
    assert video.path == "video-256.mp4" and video.file_size > 1000


def test_wandb_gets_one_record_of_a_resumed_run_with_its_video(train, tmp_path):
    pytest.importorskip("wandb")
    out = tmp_path / "cartpole"
    with pytest.raises(KeyboardInterrupt):
        train("a2c", "CartPole-v1", **SHORT | SECRET, out=out, track="wandb", callback=interrupt)
    pa.resume(out, 256, quiet=True)
    first, second = sorted(out.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name == f"run-{json.loads((out / 'wandb.json').read_text())['id']}.wandb"
    logged = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    for file, lines, others in ((first, logged[:2], logged[2:]), (second, logged[2:], logged[:2])):
        content = file.read_bytes()
        assert all(repr(line["entropy"]).encode() in content for line in lines)
        assert not any(repr(line["entropy"]).encode() in content for line in others)
        assert b"rollout_steps" in content and b"987654" not in content
    assert len(list(out.glob("wandb/offline-run-*/files/media/videos/*.mp4"))) == 1


@pytest.mark.parametrize("client", ["raise SystemExit(3)", "import time; time.sleep(600)"])
def test_a_client_that_fails_or_hangs_does_not_cost_the_run(train, tmp_path, monkeypatch, caplog, client):
    (tmp_path / "wandb.py").write_text(client)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tracking, "_SECONDS_TO_FINISH", 1)
    assert train("a2c", "CartPole-v1", **SHORT, track="wandb").summary["status"] == "finished"
    assert caplog.text.count("wandb does not have all of this run") == 1


def test_a_missing_client_is_refused_before_a_folder_is_made(train, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(pa.InputError, match="track=wandb needs its client"):
        train("a2c", "CartPole-v1", **SHORT, track="wandb", out=tmp_path / "none")
    assert not (tmp_path / "none").exists()
