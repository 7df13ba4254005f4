"""Worker processes: their channel, and that none outlives its learner."""

import ctypes
import errno
import io
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
from toys import (
    Counter,
    gone,
    start_cli,
    wait_for,
)

import parl_agents as pa
from parl_agents.workers.processes import Channel, new_memory

TINY = {"num_envs": 2, "rollout_steps": 6}
FLAGS = ["--actors", "0", "--set", "num_envs=2", "--set", "rollout_steps=6"]


@pytest.mark.parametrize("shared", [True, False])
def test_a_channel_carries_growing_messages_that_stay_the_receivers(shared):
    (read, write), memory = os.pipe(), new_memory() if shared else None
    sender, receiver = (
        Channel(os.fdopen(write, "wb"), memory),
        Channel(os.fdopen(read, "rb"), memory and os.dup(memory)),
    )
    sent, received = [np.random.randn(size) for size in (3, 0, 1_000_000 if shared else 99, 5)], []
    for array in sent:
        sender.send({"array": array})
        received.append(receiver.receive()["array"])
    sender.close()
    np.testing.assert_equal(received, sent)
    with pytest.raises(EOFError):
        receiver.receive()
    receiver.close()


@pytest.mark.slow
def test_no_port_is_open_and_a_hung_worker_ends_with_a_killed_learner(tmp_path):
    learner = start_cli(
        "train",
        "a2c",
        "toys:Faulty",
        "--set",
        "env_kwargs.fault=hang with a helper",
        "--set",
        "num_envs=1",
        "--actors",
        1,
        "--out",
        tmp_path,
    )
    try:
        for _ in range(40):
            assert learner.stderr.readline() == "an environment may print\n"
        assert learner.stderr.readline() == "a helper runs\n"
        workers = learner.children(recursive=True)
        assert sorted(one.name() for one in workers)[-2:] == ["sh", "sleep"] and len(workers) == 3
        assert not learner.net_connections() and not workers[0].net_connections()
    finally:
        learner.kill()
    learner.communicate()
    wait_for(lambda: gone(workers), seconds=10)


class WithChild(Counter):
    """Starts a simulator's process at its 8th step, notes its id and the worker's, and goes wrong."""

    def __init__(self, fault, note):
        super().__init__()
        self.fault, self.note, self.steps = fault, Path(note), 0

    def step(self, action):
        self.steps += 1
        if self.steps == 8:
            child = subprocess.Popen(["sleep", "600"], close_fds=False)
            self.note.with_suffix(".new").write_text(f"{child.pid} {os.getpid()}")
            self.note.with_suffix(".new").rename(self.note)
            os._exit(9) if self.fault == "dies" else ctypes.PyDLL(None).sleep(600)  # It holds the GIL.
        return super().step(action)


def assert_ended(note):
    left = [psutil.Process(pid) for pid in map(int, note.read_text().split()) if psutil.pid_exists(pid)]
    try:
        wait_for(lambda: gone(left), seconds=20)
    except AssertionError:
        for process in left:
            process.kill()
        raise


@pytest.mark.slow
def test_a_worker_that_dies_leaves_no_child(train, tmp_path):
    kwargs = {"fault": "dies", "note": str(tmp_path / "note")}
    with pytest.raises(pa.TrainingError, match="status 9"):
        train("a2c", WithChild, env_kwargs=kwargs, actors=1, max_restarts=0, **TINY)
    assert_ended(tmp_path / "note")


@pytest.mark.slow
def test_a_worker_that_is_stuck_in_c_ends_with_its_killed_learner(tmp_path):
    (tmp_path / "stuck.json").write_text(json.dumps({"env_kwargs": {"fault": "stuck", "note": "note"}}))
    arguments = ["a2c", f"{__name__}:WithChild", "--config", "stuck.json", *FLAGS, "--actors", 1]
    with start_cli("train", *arguments, cwd=tmp_path) as learner:
        try:
            wait_for((tmp_path / "note").exists)
        finally:
            learner.kill()
    assert_ended(tmp_path / "note")


def test_a_dead_pipe_as_windows_reports_it_is_a_broken_pipe():
    class Dead(io.RawIOBase):
        def write(self, _):
            raise OSError(errno.EINVAL, "Invalid argument")

    with pytest.raises(BrokenPipeError):
        Channel(Dead(), None).send("weights")
