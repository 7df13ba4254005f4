"""Several runs in this process and in local ones. test_cluster.py has them on a cluster."""

import os
import signal
from pathlib import Path

import pytest
from toys import Counter, same_weights

import parl_agents as pa
from parl_agents.storage.run_folder import RunFolder
from parl_agents.training.executor import Task, execute

SETTINGS = {"algorithm": "a2c", "env": "toys:Counter", "steps": 24, "num_envs": 1, "rollout_steps": 4}
SETTINGS |= {"actors": 0, "compile": False, "hidden_sizes": [4]}


class Doomed(Counter):
    """Kills its process at its tenth step, if it finds the file `doom`."""

    steps_taken = 0

    def step(self, action):
        self.steps_taken += 1
        if self.steps_taken == 10 and Path("doom").exists():
            Path("doom").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


def test_a_task_is_taken_after_the_last_result_and_a_stopped_run_is_resumed(tmp_path):
    folder, results = RunFolder(tmp_path), []

    def tasks():
        yield Task(folder, SETTINGS, evaluation={"episodes": 1}, should_stop=lambda steps, _: steps == 8)
        assert results == [(None, None)] and folder.read_summary()["steps"] == 8
        yield Task(folder, {"steps": 12}, evaluation={"episodes": 1})

    execute(tasks(), lambda _, result: results.append(result), {}, quiet=True)
    assert results[1] == (3, None) and folder.read_summary()["steps"] == 12


@pytest.mark.slow
def test_a_run_whose_process_is_killed_goes_on_and_learns_what_it_does_here(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    settings, results = SETTINGS | {"env": "test_executor:Doomed", "checkpoint_seconds": 0}, []
    pa.train(**settings, out="here", quiet=True)
    Path("doom").touch()
    task = Task(RunFolder("there"), settings, evaluation={"episodes": 1})
    execute([task], lambda _, result: results.append(result), {}, processes=2, quiet=True)
    assert "there has lost its process" in caplog.text and results == [(3, None)]
    assert same_weights(pa.load("here").get_weights(), pa.load("there").get_weights())
