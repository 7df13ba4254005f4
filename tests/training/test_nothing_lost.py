"""A run's folder and processes, whatever its environment, its callback, its terminal or its user do."""

import ctypes
import errno
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import paddle
import psutil
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from test_resume import Interrupting, episodes
from toys import Counter, gone, same_weights, start_cli, wait_for

import parl_agents as pa
from parl_agents._files import locked
from parl_agents.cli import main
from parl_agents.storage.checkpoints import Checkpoint, Checkpoints
from parl_agents.storage.run_folder import RunFolder
from parl_agents.workers.processes import Channel

TINY = {"num_envs": 2, "rollout_steps": 6}
FLAGS = ["--actors", "0", "--set", "num_envs=2", "--set", "rollout_steps=6"]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_arrays_with_any_strides_are_saved_as_they_read(tmp_path):
    grid = np.arange(12.0).reshape(3, 4)
    arrays = {"transposed": grid.T, "sliced": grid[::-1, ::2], "scalar": np.array(3.0)}
    Checkpoints(tmp_path).write("step", 1, Checkpoint({"weights": arrays}, {}), keep=1)
    assert same_weights(Checkpoints(tmp_path).read().arrays["weights"], arrays)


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


class Quitting(Counter):
    def __init__(self, after=20):
        super().__init__()
        self.left = after or sys.exit()

    def step(self, action):
        self.left = self.left - 1 or sys.exit()
        return super().step(action)


@pytest.mark.parametrize("actors", ["0", "1"])
def test_an_environment_that_exits_fails_the_run_with_a_checkpoint(tmp_path, capsys, actors):
    arguments = ["train", "a2c", f"{__name__}:Quitting", "--out", str(tmp_path), *FLAGS, "--actors", actors]
    assert main(arguments) == 1 and "sys.exit()" in capsys.readouterr().err
    assert summary(tmp_path)["status"] == "failed" and (tmp_path / "checkpoints/step-000000000036").is_dir()


def test_an_environment_that_exits_as_it_is_made_is_no_success(train):
    with pytest.raises(pa.TrainingError, match=r"sys.exit\(\) at .*test_nothing_lost"):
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


LOCKER = """
import os, pathlib, sys
from parl_agents.storage.files import locked
with locked(pathlib.Path(sys.argv[1])):
    pass
"""
FORKING = """
    if os.fork():
        os.kill(os.getpid(), 9)
    print(flush=True)
    sys.stdin.read()
"""


def test_the_lock_holds_when_a_callback_copies_the_folder(train, tmp_path):
    def copy(_):
        shutil.copytree(tmp_path / "run0", tmp_path / "copy")
        other = subprocess.run([sys.executable, "-c", LOCKER, tmp_path / "run0"], capture_output=True)
        assert b"is in use" in other.stderr
        return True

    assert train("a2c", Counter, callback=copy, **TINY).summary["status"] == "stopped"


def test_a_forked_helper_does_not_keep_the_lock_of_a_killed_run(tmp_path):
    command = [sys.executable, "-c", LOCKER + FORKING, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as learner:
        assert learner.stdout.readline() and learner.wait() == -9
        with locked(tmp_path), pytest.raises(pa.InputError, match="in use"), locked(tmp_path):
            pass


def test_an_interrupted_group_of_seeds_is_finished_by_resume(tmp_path, capsys):
    arguments = ["train", "a2c", "toys:Counter", "--seeds", "3,10,11", "--steps", "99", *FLAGS]
    arguments += ["--set", "wrappers=[test_resume:Interrupting]", "--until-return", "3"]
    assert main([*arguments, "--out", str(tmp_path / "whole")]) == 0
    Interrupting.countdown, group = 90, tmp_path / "broken"
    assert main([*arguments, "--out", str(group)]) == 130
    assert capsys.readouterr().out.endswith(f"parl-agents resume {group}\n")
    first = files(group / "seed-3")
    assert main(["resume", str(group)]) == 0 and files(group / "seed-3") == first
    assert sorted(path.name for path in group.iterdir()) == ["seed-10", "seed-11", "seed-3"]
    for run in group.iterdir():
        assert same_weights(pa.load(run).get_weights(), pa.load(tmp_path / "whole" / run.name).get_weights())
    assert main(["resume", str(group), "--steps", "120"]) == 0
    assert [summary(run)["steps"] for run in group.iterdir()] == [120] * 3


def test_a_group_with_bad_input_leaves_nothing(tmp_path):
    assert main(["train", "a2c", "NoSuch-v0", "--seeds", "0,1", "--out", str(tmp_path / "a" / "b")]) == 2
    assert not list(tmp_path.iterdir())


def test_runs_begun_in_the_same_second_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "strftime", lambda _: "now")
    one, other = (RunFolder.for_new_run(None, "ppo", "env") for _ in range(2))
    with one.claimed(), other.claimed():
        assert [one.root.name, other.config.parent.name] == ["ppo-env-now", "ppo-env-now-2"]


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


def test_a_worker_that_dies_leaves_no_child(train, tmp_path):
    kwargs = {"fault": "dies", "note": str(tmp_path / "note")}
    with pytest.raises(pa.TrainingError, match="status 9"):
        train("a2c", WithChild, env_kwargs=kwargs, actors=1, max_restarts=0, **TINY)
    assert_ended(tmp_path / "note")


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


class Linear(pa.Model):
    def __init__(self, *_, extra=None):
        super().__init__()
        self.actor, self.critic = paddle.nn.Linear(1, 2), paddle.nn.Linear(1, 1)
        self.extra = extra and paddle.nn.Linear(1, extra)

    def policy(self, obs):
        return self.actor(obs)

    def value(self, obs):
        return self.critic(obs).squeeze(1)


def starting_weights(train, source, **given):
    run = train("a2c", Counter, steps=12, seed=1, learning_rate=1e-12, init_from=source, **TINY | given)
    return run.agent.get_weights()


def test_init_from_takes_a_file_or_a_checkpoint(train, tmp_path, caplog):
    run = train("a2c", Counter, steps=96, model=Linear, learning_rate=0.1, **TINY)
    run.agent.save(tmp_path / "agent.pdparams")
    [best], [last] = (run.dir.glob(f"checkpoints/{kind}-*") for kind in ("best", "step"))
    weights = {False: run.agent.get_weights(), True: pa.load(run.dir, best=True, model=Linear).get_weights()}
    assert not np.allclose(weights[False]["critic.bias"], weights[True]["critic.bias"], atol=1e-3)
    for source in (tmp_path / "agent.pdparams", last, last / "weights.safetensors", best, run.dir):
        if source == run.dir:
            shutil.rmtree(last)
        found = starting_weights(train, source, model=Linear)["critic.bias"]
        np.testing.assert_allclose(found, weights[source in (best, run.dir)]["critic.bias"], atol=1e-6)
    assert "init_from" not in caplog.text
    for source in (tmp_path / "nothing", run.dir / "config.yaml"):
        with pytest.raises(pa.InputError, match=r"Cannot start from.*init_from"):
            starting_weights(train, source)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (None, 3, "newly initialised: extra.weight, extra.bias."),
        (3, None, "Not used by this model: extra."),
        (3, 4, "extra.weight has shape [1, 3] and needs [1, 4]"),
    ],
)
def test_init_from_loads_what_fits_and_lists_the_rest(train, caplog, old, new, said):
    run = train("a2c", Counter, steps=12, model=lambda *_: Linear(extra=old), **TINY)
    found = starting_weights(train, run.dir, model=lambda *_: Linear(extra=new))["actor.weight"]
    np.testing.assert_allclose(found, run.agent.get_weights()["actor.weight"], atol=1e-6)
    assert said in caplog.text


class Duel(ParallelEnv):
    """One step, in which `hero` wins from `rival` one more than its action."""

    metadata = {"name": "duel"}  # noqa: RUF012
    possible_agents = ("hero", "rival")

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, np.ones(1, np.float32)), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.agents, won = [], 1.0 + actions["hero"]
        return (
            {},
            {"hero": won, "rival": -won},
            dict.fromkeys(actions, True),
            dict.fromkeys(actions, False),
            {},
        )


def test_a_zero_sum_game_against_a_fixed_agent_is_scored_by_those_who_learn(train, capsys):
    settings = {"fixed_agents": {"rival": "inactive"}, "steps": 2400, "learning_rate": 0.03} | TINY
    run = train("a2c", Duel, until_return=2, quiet=False, **settings)
    assert (run.summary["status"], run.summary["mean_return"]) == ("reached_return", 2)
    assert run.summary["mean_return/rival"] == -2
    assert capsys.readouterr().out.endswith("return 2.00  length 1\n")
    assert next(run.dir.glob("checkpoints/best-*")).name == f"best-{run.summary['steps']:012d}"
    assert episodes(run.dir)[-1][1] == "2.0"
    pa.resume(run.dir, run.summary["steps"] + 12, eval_every=12, eval_episodes=1, quiet=True)
    assert json.loads((run.dir / "metrics.jsonl").read_text().splitlines()[-1])["eval_return"] == 2


def test_a_best_of_format_2_is_scored_again_and_then_outdone(train):
    def best():
        return int(next(folder.glob("checkpoints/best-*")).name.partition("-")[2])

    folder = train("a2c", lambda: Counter(reward=9.0), steps=72, **TINY).dir
    checkpoints = Checkpoints(folder / "checkpoints")
    del (old := checkpoints.read(best=True)).state["best_by"]
    checkpoints.write("best", 60, old, keep=1)
    pa.resume(folder, 96, env=lambda: Counter(reward=5.0), eval_every=12, eval_episodes=1, quiet=True)
    assert best() == 60  # It scores 15 now, like all later ones.
    pa.resume(folder, 108, env=lambda: Counter(reward=1.0), eval_every=None, quiet=True)
    assert best() == 108 and (folder / "checkpoints" / "former-best-000000000060").exists()
    (folder / "checkpoints" / "best-000000000108" / "weights.safetensors").write_bytes(b"")
    with pytest.raises(pa.InputError, match=r"best checkpoint .* is damaged"):
        pa.load(folder, best=True)


def test_what_a_callback_draws_is_not_drawn_again_after_a_resume(train, tmp_path):
    def draw(update):
        drawn.append(np.random.random())
        return update.steps == 24

    drawn = []
    pa.resume(train("a2c", Counter, steps=36, callback=draw, **TINY).dir, callback=draw, quiet=True)
    assert len(set(drawn)) == 3


def test_a_second_thread_is_refused_while_one_trains(train):
    refusals = []

    def other():
        with pytest.raises(pa.InputError, match="Another thread") as refusal:
            train("a2c", Counter, steps=12, **TINY)
        refusals.append(refusal)

    def callback(_):
        (thread := threading.Thread(target=other)).start()
        thread.join()

    run = train("a2c", Counter, steps=24, callback=callback, **TINY)
    alone = train("a2c", Counter, steps=24, **TINY)
    assert len(refusals) == 2 and same_weights(run.agent.get_weights(), alone.agent.get_weights())


IN_A_THREAD = """
import sys, threading
import parl_agents as pa

def train(out):
    run = pa.train("ppo", "CartPole-v1", steps=32, num_envs=2, rollout_steps=16, actors=0, out=out)
    print(sum(float(abs(array).sum()) for array in run.agent.get_weights().values()), file=sys.stderr)

(thread := threading.Thread(target=train, args=["first"])).start()
thread.join()
train("second")
"""


def test_the_first_run_of_a_process_may_be_in_a_thread(tmp_path):
    done = subprocess.run([sys.executable, "-c", IN_A_THREAD], cwd=tmp_path, capture_output=True, text=True)
    first, second = done.stderr.splitlines()[-2:]
    assert done.returncode == 0 and float(first) == float(second)


def test_a_parl_that_was_imported_first_gets_paddles_classes(tmp_path):
    pytest.importorskip("parl")
    program = "import parl, parl_agents; print(parl.Model.__module__, parl.algorithms.A2C.__name__)"
    env = {name: value for name, value in os.environ.items() if name != "PARL_BACKEND"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=env, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.endswith("parl.core.paddle.model A2C\n")
