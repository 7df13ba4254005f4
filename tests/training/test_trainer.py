"""The training loop: when it stops, and what it saves on a signal, an exit or an error."""

import json
import os
import signal
import sys

import gymnasium
import numpy as np
import paddle
import pytest
from run_files import summary
from toys import (
    Counter,
    ValueIsObservation,
)

import parl_agents as pa
from parl_agents.cli import main

TINY = {"num_envs": 2, "rollout_steps": 6}
ONE_UPDATE = {"steps": 16, "num_envs": 2, "rollout_steps": 8}
FLAGS = ["--actors", "0", "--set", "num_envs=2", "--set", "rollout_steps=6"]


def test_until_return_waits_for_twenty_episodes(train):
    result = train("a2c", Counter, until_return=3, **TINY).summary
    assert (result["episodes"], result["status"]) == (20, "reached_return")


def test_minutes_stop_a_run(train):
    result = train("a2c", Counter, minutes=1e-9, **TINY).summary
    assert (result["steps"], result["status"]) == (12, "out_of_time")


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
        train("a2c", lambda: Exiting(Counter()), **ONE_UPDATE)


class Quitting(Counter):
    def __init__(self, after=20):
        super().__init__()
        self.left = after or sys.exit()

    def step(self, action):
        self.left = self.left - 1 or sys.exit()
        return super().step(action)


@pytest.mark.slow
@pytest.mark.parametrize("actors", ["0", "1"])
def test_an_environment_that_exits_fails_the_run_with_a_checkpoint(tmp_path, capsys, actors):
    arguments = ["train", "a2c", f"{__name__}:Quitting", "--out", str(tmp_path), *FLAGS, "--actors", actors]
    assert main(arguments) == 1 and "sys.exit()" in capsys.readouterr().err
    assert summary(tmp_path)["status"] == "failed" and (tmp_path / "checkpoints/step-000000000036").is_dir()


def test_an_environment_that_exits_as_it_is_made_is_no_success(train):
    with pytest.raises(pa.TrainingError, match=r"sys.exit\(\) at .*test_trainer"):
        train("a2c", lambda: Quitting(after=0))


def test_a_callback_that_exits_gets_its_way_after_a_checkpoint(train, tmp_path):
    with pytest.raises(SystemExit, match="7"):
        train("a2c", Counter, out=tmp_path, callback=lambda _: sys.exit(7), **TINY)
    assert summary(tmp_path)["status"] == "stopped" and (tmp_path / "checkpoints/step-000000000012").is_dir()


@pytest.mark.parametrize(
    ("handler", "status"), [(signal.SIG_DFL, "interrupted"), (signal.SIG_IGN, "finished")]
)
def test_sighup_saves_however_often_it_comes_and_nohup_holds(train, tmp_path, monkeypatch, handler, status):
    def hang_up(*_):
        signal.raise_signal(signal.SIGHUP)

    def callback(_):
        monkeypatch.setattr(os, "fsync", hang_up)
        hang_up()

    earlier = signal.signal(signal.SIGHUP, handler)
    try:
        train("a2c", Counter, steps=36, out=tmp_path, callback=callback, **TINY)
    except KeyboardInterrupt:
        assert status == "interrupted"
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert summary(tmp_path)["status"] == status and list(tmp_path.glob("checkpoints/step-*"))


@pytest.mark.parametrize("closed", ["the reader", "the file", "from the start"])
def test_training_goes_on_without_standard_output(train, monkeypatch, closed):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as output, monkeypatch.context() as patch:  # Its last flush must not fail either.
        if closed == "the file":
            output.close()
        patch.setattr(sys, "stdout", None if closed == "from the start" else output)
        assert train("a2c", Counter, steps=24, quiet=False, **TINY).summary["status"] == "finished"
