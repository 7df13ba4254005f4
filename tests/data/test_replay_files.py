"""A replay buffer on disk: after a kill, after a failed update, with another size, and as once stored."""

import errno
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from teams import Shifts
from test_replay import Images, filled
from toys import Counter, same_weights, start_cli, wait_for

import parl_agents as pa
from parl_agents.algorithms import DQN
from parl_agents.data.replay_buffer import ReplayBuffer
from parl_agents.envs import Environment
from parl_agents.storage import checkpoints, replay_files

SMALL = {"learning_starts": 100, "hidden_sizes": [8], "minibatch_size": 8, "num_envs": 2, "rollout_steps": 16}
SMALL |= {"compile": False}
OFTEN = SMALL | {"checkpoint_seconds": 0, "buffer_size": 150, "prioritized": True, "n_step": 1}
STORED = Path(__file__).parents[1] / "stored" / "format-2" / "full-buffer"


def contents(buffer):
    cursor = buffer.cursor
    fields = {name: buffer.storage.get(name, np.arange(*cursor[:2])) for name in buffer.storage.arrays}
    with_step = fields["next"] != -1  # In other rows, a step's fields are left over.
    fields |= {name: fields[name][with_step] for name in ("action", "reward", "terminated")}
    return [np.asarray(part).tolist() for part in (*cursor, *fields.values(), buffer.get_priorities())]


def reopened(folder, **given):
    """The agent as a resumed run has it before its first step."""
    steps = int(max(folder.glob("checkpoints/step-*")).name.partition("-")[2])
    config = folder / "config.yaml"
    config.write_text(re.sub(r"(?m)^steps: .*", f"steps: {steps}", config.read_text()))
    return pa.resume(folder, quiet=True, **given).agent


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A run whose buffer has wrapped around. Beside it are copies of its folder from earlier moments."""
    root, write = tmp_path_factory.mktemp("unbroken"), checkpoints.Checkpoints.write

    def copying(self, kind, steps, *rest, **named):
        if (kind, steps) == ("step", 320):
            shutil.copytree(root / "run", root / "before the checkpoint")
        write(self, kind, steps, *rest, **named)
        if (kind, steps) == ("step", 320):
            shutil.copytree(root / "run", root / "after it")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints.Checkpoints, "write", copying)
        return pa.train("dqn", "CartPole-v1", steps=384, out=root / "run", quiet=True, actors=0, **OFTEN)


@pytest.fixture(scope="module", params=["current", "format 1"])
def full_run(request, unbroken, tmp_path_factory):
    """The folder of a run with a full buffer, and that buffer's contents."""
    if request.param == "current":
        return unbroken.dir, contents(unbroken.agent.buffer)
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("stored") / "run")
    config = folder / "config.yaml"
    config.write_text(re.sub(r"n_step: \d+", "n_step: 1", config.read_text()))
    return folder, contents(reopened(folder).buffer)


@pytest.fixture(scope="module")
def run_with_two_files(tmp_path_factory):
    """A run whose buffer has a file from step 256 and one from step 384. Tests change copies of it."""
    out, settings = tmp_path_factory.mktemp("two"), SMALL | {"n_step": 1, "prioritized": True}
    pa.train("dqn", "CartPole-v1", steps=256, out=out, quiet=True, actors=0, **settings)
    return pa.resume(out, 384, quiet=True).dir


def set_buffer_size(folder, size):
    config = folder / "config.yaml"
    config.write_text(re.sub(r"buffer_size: \d+", f"buffer_size: {size}", config.read_text()))


def happened(buffer):
    """Whether each of many transitions obeys CartPole's x' = x + 0.02 v."""
    _, batch = buffer.sample(count=200)
    expected, open_ = batch.obs[:, 0] + 0.02 * batch.obs[:, 1], batch.discount > 0
    return np.allclose(batch.next_obs[open_, 0], expected[open_], atol=1e-6)


@pytest.mark.slow
def test_a_killed_run_has_the_buffer_of_its_last_checkpoint(train, tmp_path, caplog):
    settings = OFTEN | {
        "learning_rate_schedule": "constant",
        "exploration_steps": 15_000,
        "prioritized": False,
    }
    flags = [part for key, value in settings.items() for part in ("--set", f"{key}={json.dumps(value)}")]
    out = tmp_path / "killed"
    learner = start_cli("train", "dqn", "CartPole-v1", "--steps", "9M", "--actors", 0, "--out", out, *flags)
    try:
        wait_for(lambda: any(path.name > "step-000000000400" for path in out.glob("checkpoints/step-*")))
    finally:
        learner.kill()
        learner.communicate()
    agent = reopened(out)
    assert "replay buffer" not in caplog.text and agent.buffer.steps > 400
    unbroken = train("dqn", "CartPole-v1", steps=agent.buffer.steps, **settings).agent.buffer
    assert contents(agent.buffer) == contents(unbroken)


@pytest.mark.parametrize("moment", ["before the checkpoint", "after it"])
@pytest.mark.slow
def test_a_run_that_is_cut_off_while_it_saves_ends_as_an_unbroken_one(unbroken, moment):
    resumed = pa.resume(unbroken.dir.with_name(moment), quiet=True).agent
    assert same_weights(resumed.get_weights(), unbroken.agent.get_weights())
    assert contents(resumed.buffer) == contents(unbroken.agent.buffer)


def test_a_checkpoint_writes_only_new_rows_and_overwritten_ones_are_removed(unbroken):
    files = sorted(unbroken.dir.glob("replay/0/*"))
    assert len(files) == 6  # 150 rows and one checkpoint more, at 32 rows each.
    for path in files:
        with np.load(path) as saved:
            assert 32 <= len(saved["rows"]) <= 36


@pytest.mark.parametrize(
    ("env", "settings"),
    [(Images, {"frame_stack": 3}), (Shifts, {"policies": "separate"})],
)
@pytest.mark.slow
def test_stacked_frames_and_several_policies_come_back(train, monkeypatch, env, settings):
    monkeypatch.setattr(replay_files, "_BYTES_IN_A_PIECE", 5_000)
    run = train(
        "dqn", env, steps=192, **OFTEN | settings | {"learning_starts": 150, "updates_per_step": 0.05}
    )
    for name, policy in reopened(run.dir).policies.items():
        assert contents(policy.buffer) == contents(run.agent.policies[name].buffer)


@pytest.mark.parametrize("size", [100, 149, 400])
def test_another_buffer_size_keeps_the_newest_transitions(full_run, tmp_path, caplog, size):
    folder, before = shutil.copytree(full_run[0], tmp_path / "run"), full_run[1]
    set_buffer_size(folder, size)
    agent = reopened(folder)
    buffer = agent.buffer
    after, kept = contents(buffer), min(size, 150)
    assert (after[6], after[-1]) == (before[6][-kept:], before[-1][-kept:]) and happened(buffer)
    assert ("buffer_size is smaller" in caplog.text) == (size < 150)
    buffer = pa.resume(folder, agent.alg.steps + 64, quiet=True).agent.buffer
    assert happened(buffer) and contents(reopened(folder).buffer) == contents(buffer)


def test_a_buffer_of_format_1_opens_whole_and_gives_way_to_the_new_files(tmp_path, caplog):
    folder = shutil.copytree(STORED, tmp_path / "run")
    buffer = reopened(folder).buffer
    with np.load(STORED / "replay.npz") as saved:
        for field, (name, array) in enumerate(buffer.storage.arrays.items()):
            if name != "mask":
                np.testing.assert_array_equal(array, saved[f"0/{field}/0"])
        np.testing.assert_array_equal(buffer.get_priorities(), saved["0/7/0"][np.arange(108, 258) % 150])
    buffer = pa.resume(folder, 288, quiet=True).agent.buffer
    assert not (folder / "replay.npz").exists() and contents(reopened(folder).buffer) == contents(buffer)
    assert "replay buffer" not in caplog.text


def test_a_buffer_of_format_1_may_be_stored_in_several_pieces(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "run")
    whole = contents(reopened(folder).buffer)
    with np.load(STORED / "replay.npz") as saved:
        arrays = dict(saved)
    for field in range(8):
        values = arrays[f"0/{field}/0"]
        arrays |= {f"0/{field}/{start}": values[start : start + 40] for start in range(0, len(values), 40)}
    np.savez(folder / "replay.npz", **arrays)
    assert contents(reopened(folder).buffer) == whole


def flip(path):
    path.write_bytes(path.read_bytes().replace(b"\x80?", b"\x80@"))


@pytest.mark.parametrize(
    ("harm", "message", "steps"),
    [
        (lambda files: None, "^$", 384),
        (lambda files: shutil.rmtree(files[0].parent), "not saved, or is lost. It refills for 100", 0),
        (lambda files: files[1].unlink(), "saved at step 256, not 384", 256),
        (lambda files: flip(files[1]), "(?s)is damaged.*saved at step 256", 256),
        (lambda files: files[0].write_bytes(files[0].read_bytes()[:-9]), "(?s)damaged.*newest 128 of", 128),
    ],
)
def test_a_lost_file_costs_only_what_depends_on_it_and_the_run_says_so(
    run_with_two_files, tmp_path, caplog, harm, message, steps
):
    folder = shutil.copytree(run_with_two_files, tmp_path / "run")
    harm(sorted(folder.glob("replay/0/*")))
    buffer = pa.resume(folder, 512, quiet=True).agent.buffer
    assert buffer.steps == steps + 128 and happened(buffer) and re.search(message, caplog.text)
    assert contents(reopened(folder).buffer)[5:] == contents(buffer)[5:]


def test_the_checkpoint_before_a_damaged_one_has_its_buffer_too(unbroken, tmp_path, caplog):
    folder = shutil.copytree(unbroken.dir, tmp_path / "run")
    (folder / "checkpoints/step-000000000384/checkpoint.json").write_text("{")
    with pytest.warns(UserWarning, match="damaged checkpoint"):
        resumed = pa.resume(folder, quiet=True)
    assert contents(resumed.agent.buffer) == contents(unbroken.agent.buffer) and "replay" not in caplog.text


def test_a_disk_too_full_for_the_buffer_still_gets_the_checkpoint(train, tmp_path, monkeypatch):
    def fill_up(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(pa.TrainingError, match=r"replay buffer.*No space"):
        patch.setattr(replay_files.np, "save", fill_up)
        train("dqn", Counter, steps=64, out=tmp_path, **SMALL)
    assert not list(tmp_path.glob("replay/0/*")) and pa.load(tmp_path).alg.steps == 64


def test_a_later_format_is_refused(train):
    folder = train("dqn", Counter, steps=32, **SMALL).dir
    np.savez(next(folder.glob("replay/0/*")), format_version=99)
    with pytest.raises(pa.InputError, match="Upgrade"):
        pa.resume(folder, 64, quiet=True)


@pytest.mark.parametrize(("env", "frames"), [("CartPole-v1", {}), (Images, {"frame_stack": 4})])
def test_a_transaction_that_fails_leaves_a_full_buffer_as_it_was(env, frames):
    buffer, rollouts = filled(
        env, 10, {"rollout_steps": 6}, frames, buffer_size=100, prioritized=True, minibatch_size=9
    )
    environment = Environment(env, **frames)
    stack = environment.settings.frame_stack or 1
    buffer = ReplayBuffer(environment.observation_space, environment.action_space, buffer.settings, stack)
    for rollout in rollouts[:-1]:
        buffer.add(rollout)
    before = contents(buffer)
    with pytest.raises(KeyError), buffer.transaction():
        buffer.add(rollouts[-1])
        buffer.set_errors(buffer.sample()[0], np.arange(9.0))
        raise KeyError
    assert contents(buffer) == before


class Failing(DQN):
    fails_at = None

    def update(self, *batch):
        if self.updates == Failing.fails_at:
            raise pa.TrainingError("The loss is not finite.")
        return super().update(*batch)


@pytest.mark.slow
def test_after_a_failed_update_the_counters_and_the_buffer_are_those_of_the_last_whole_one(
    train, tmp_path, monkeypatch
):
    settings, whole = OFTEN | {"steps": 640, "checkpoint_seconds": 999}, []
    monkeypatch.setattr(Failing, "fails_at", 22)  # In the middle of the update that follows step 256.
    with pytest.raises(pa.TrainingError, match="not finite"):
        train(
            Failing,
            "CartPole-v1",
            out=tmp_path,
            callback=lambda update: whole.append(contents(update.agent.buffer)),
            **settings,
        )
    assert json.loads((tmp_path / "summary.json").read_text())["steps"] == 32 * len(whole) == 256
    assert contents(reopened(tmp_path).buffer) == whole[-1]
