"""A run keeps the classes of the script that trained it, and never runs that script's work again."""

import runpy
import shutil
import sys

import numpy as np
import pytest

import parl_agents as pa
from parl_agents import _scripts
from parl_agents._references import NOT_IMPORTABLE
from parl_agents.cli import main
from parl_agents.config import config_file

DEFINITIONS = """
import gymnasium
from paddle import nn

import parl_agents as pa
from parl_agents.algorithms import A2C

BIAS = {"value": 7.0}

class Model(pa.Model):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.logits = nn.Linear(4, 2)

    def policy(self, obs):
        return self.logits(obs)

    def value(self, obs):
        return 0 * obs[:, 0] + BIAS["value"]

class Mine(A2C):
    pass

def env():
    return gymnasium.make("CartPole-v1")

TINY = dict(steps=4, num_envs=1, rollout_steps=4, quiet=True)
"""
TRAIN = 'pa.train(Mine, env, model=Model, out="run", **TINY)\n'
GUARD = 'if __name__ == "__main__":\n    '
GUARDED = DEFINITIONS + GUARD + TRAIN


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    """Runs a text as a program. Afterwards this process knows nothing of it, and stands in another folder."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "argv", ["my-script.py"])
    (tmp_path / "elsewhere").mkdir()

    def run_script(text):
        (path := tmp_path / "my-script.py").write_bytes(text.encode())
        monkeypatch.chdir(tmp_path)
        try:
            runpy.run_path(str(path), run_name="__main__")
        finally:
            forget()
        monkeypatch.chdir("elsewhere")
        return tmp_path / "run"

    return run_script


def forget():
    _scripts.sources.clear()
    _scripts._imported.clear()


def value_of(run, **keywords):
    return pa.load(run, **keywords).act(np.zeros((1, 4))).info["value"].item()


def config_of(run):
    return config_file.read(run / "config.yaml")


def test_a_run_acts_as_it_did_after_its_script_is_edited_or_deleted(run_script, tmp_path):
    first = run_script("\ufeff" + GUARDED.replace("\n", "\r\n")).rename(tmp_path / "first")
    second = run_script(GUARDED.replace("7.0", "9.0"))
    (tmp_path / "my-script.py").unlink()
    assert (value_of(first), value_of(second), value_of(first)) == (7, 9, 7)
    assert pa.evaluate(first, episodes=1).mean_return > 0
    before, after = config_of(first), config_of(second)
    assert before["model"] != after["model"]
    assert (before["env"], before["algorithm"]) == (after["env"], after["algorithm"])  # Plots group by these.


def test_the_commands_resume_it_under_the_same_names_and_begin_anew_from_its_config(run_script):
    run = run_script(GUARDED)
    before = config_of(run)
    assert main(["resume", str(run), "--steps", "8"]) == 0
    assert config_of(run) == before | {"steps": 8}
    forget()
    assert main(["train", "--config", str(run / "config.yaml"), "--out", "again"]) == 0
    forget()
    assert value_of("again") == 7


def test_a_resume_with_the_classes_of_an_edited_script_keeps_those(run_script):
    run_script(GUARDED)
    edited = DEFINITIONS.replace("7.0", "9.0")
    run = run_script(edited + GUARD + 'pa.resume("run", 8, algorithm=Mine, env=env, model=Model, quiet=True)')
    assert value_of(run) == 9


@pytest.mark.filterwarnings("ignore:The run ends before learning_starts")
@pytest.mark.parametrize("guard", ["", GUARD])
def test_an_env_that_is_passed_again_is_the_same_task_whatever_its_name_was(run_script, guard):
    run_script(DEFINITIONS + guard + 'pa.train("dqn", env, out="run", buffer_size=2000, **TINY)')
    edited = DEFINITIONS.replace('v1")', 'v1", render_mode=None)')
    run = run_script(edited + GUARD + 'pa.resume("run", 8, env=env, quiet=True)')  # It keeps its buffer.
    assert config_of(run)["steps"] == 8


def test_the_copy_finds_the_modules_and_files_beside_its_script(run_script, tmp_path, monkeypatch):
    (tmp_path / "beside_script.py").write_text("TWO = 2")
    (tmp_path / "number").write_text("5")
    reads = 'TWO * int(Path(__file__).with_name("number").read_text())'
    sys.path.insert(0, str(tmp_path))
    run = run_script(
        "from pathlib import Path\nfrom beside_script import TWO" + GUARDED.replace("7.0", reads)
    )
    del sys.path[0], sys.modules["beside_script"]
    assert value_of(run) == 10
    del sys.modules["beside_script"]


def test_an_unguarded_script_is_not_kept_even_if_it_ends_with_a_guard(run_script):
    earlier = 'done = pa.train("a2c", "CartPole-v1", out="earlier", **TINY)\n'
    run = run_script(DEFINITIONS + earlier + GUARD + TRAIN)
    assert config_of(run)["model"] == NOT_IMPORTABLE and not (run / "scripts").exists()
    with pytest.raises(pa.InputError, match="pass the class as algorithm="):
        pa.load(run)


@pytest.mark.parametrize(
    ("outside", "under", "reason"),
    [
        ("import shutil\nshutil.rmtree('run', ignore_errors=True)", "pass", "is not under"),
        ("import sys\ndef flags(): return sys.argv\nFLAGS = flags()", "pass", "reads the command line"),
        ("", "BIAS = {'value': 1.0}", "BIAS is set only when"),
        ("def configure(): BIAS.update(value=1.0)", "configure()", "BIAS is set only when"),
        ("", "Model.width = 3", "Model is set only when"),
    ],
)
def test_a_class_that_an_import_would_not_safely_make_again_has_no_name(run_script, outside, under, reason):
    asks = "from parl_agents._references import reference_to; assert reference_to(Model) is None"
    with pytest.warns(UserWarning, match=reason):
        run_script(f"{DEFINITIONS}{outside}\n{GUARD}{under}\n    {asks}")


def test_a_script_that_was_edited_while_it_ran_is_not_kept(run_script):
    edits = 'import pathlib; p = pathlib.Path(__file__); p.write_text(p.read_text().replace("7.0", "9.0"))'
    assert config_of(run_script(f"{DEFINITIONS}{GUARD}{edits}\n    {TRAIN}"))["model"] == NOT_IMPORTABLE


@pytest.mark.parametrize("change", ["another user", "another copy"])
def test_a_copy_that_the_user_did_not_sign_needs_trust(run_script, tmp_path, monkeypatch, capsys, change):
    run = run_script("print('imported')" + GUARDED)
    if change == "another user":
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / change))
    else:
        for copy in (run / "scripts").iterdir():
            copy.write_text(copy.read_text().replace("7.0", "9.0"))
    capsys.readouterr()
    with pytest.raises(pa.InputError, match=r"(?s)model: 'my_script_py_.*--trust"):
        pa.load(run)
    assert "imported" not in capsys.readouterr().out and not _scripts.sources
    assert value_of(run, trust=True) == (7 if change == "another user" else 9)
    shutil.rmtree(run / "scripts")
    forget()
    with pytest.raises(pa.InputError, match="copy is missing"):
        pa.load(run, trust=True)


@pytest.mark.slow
def test_a_worker_process_finds_what_the_settings_name_in_the_script(run_script):
    wrapper = "def doubled(env): return gymnasium.wrappers.TransformReward(env, lambda r: 2 * r)\n"
    run = run_script(DEFINITIONS + wrapper + GUARD + TRAIN.replace("**", "wrappers=[doubled], **"))
    summary = pa.resume(run, 100, actors=1, quiet=True).summary
    assert summary["mean_return"] == 2 * summary["mean_length"]
