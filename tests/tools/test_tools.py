"""What the tools share, and the search."""

import json
import os
import shutil
import sys
from xml.etree import ElementTree

import pytest
from toys import Counter

import parl_agents as pa
from parl_agents.cli import main

TINY = {"steps": 12, "num_envs": 2, "rollout_steps": 6, "compile": False}
FLAGS = ["--set", "num_envs=2", "--set", "rollout_steps=6", "--set", "compile=false"]
OFF_POLICY = {"steps": 32, "learning_starts": 16, "minibatch_size": 4, "hidden_sizes": [8], "compile": False}


def cli(*arguments):
    return main(list(map(str, arguments)))


def texts(svg):
    return [element.text for element in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return pa.train("a2c", Counter, out=tmp_path_factory.mktemp("run"), quiet=True, actors=0, **TINY).dir


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("video nowhere --out a.mp4", "not a run folder"),
        ("plot nowhere --out a.png", "not a run folder"),
        ("video fresh --out a.mp4", "no checkpoint yet"),
        ("export fresh --out a.onnx", "no checkpoint yet"),
        ("plot fresh --out a.png", "No episode has ended yet"),
        ("video run --out a.mp4", "cannot render"),
        ("video run --out a.avi", "must end in .mp4 or .gif"),
        ("plot run --out a.jpg", "must end in .png or .svg"),
        ("export run --out a.pt", "must end in .onnx or .json"),
        ("plot run --out no/a.png", "folder does not exist"),
        ("train a2c CartPole-v1 --seeds 1,1", "a seed appears twice"),
        ("tune a2c CartPole-v1 --out a --space run/config.yaml", "algorithm: it is fixed"),
    ],
)
def test_bad_input_gets_one_line(trained, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "run")
    os.mkdir("fresh")
    shutil.copy("run/config.yaml", "fresh")
    assert cli(*arguments.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and sorted(os.listdir()) == ["fresh", "run"]


def test_without_an_extra_the_line_that_installs_it_is_printed(trained, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert cli("plot", trained, "--out", trained / "a.png") == 2
    assert "-m pip install 'matplotlib>=" in capsys.readouterr().err


@pytest.mark.slow
def test_an_off_policy_run_is_filmed_plotted_and_tuned(train, tmp_path):
    run = train("dqn", "CartPole-v1", **OFF_POLICY, eval_every=16, eval_episodes=1).dir
    assert (
        cli("video", run, "--out", run / "play.gif")
        == 0
        == cli("plot", run, "--health", "--out", run / "h.svg")
    )
    assert (run / "play.gif").stat().st_size > 1000 and "grad norm" in texts(run / "h.svg")
    search = ["tune", "td3", "toys:Target", "--steps", 16, "--trials", 2, "--set", "learning_starts=12"]
    search += ["--set", "compile=false", "--set", "minibatch_size=4"]
    assert cli(*search, "--out", tmp_path / "search") == 0
    assert "n_step" in (tmp_path / "search" / "best.yaml").read_text()


@pytest.mark.slow
def test_a_search_finds_the_better_setting_prunes_goes_on_and_writes_a_config(tmp_path, capsys):
    out, space = tmp_path / "what? 100%", tmp_path / "space.yaml"
    choices = [{"reward": reward} for reward in (1, 2, 5)]
    space.write_text(
        json.dumps({"env_kwargs": choices, "epochs": {"low": 1, "high": 2}, "gamma": {"low": 0, "high": 1}})
    )
    command = ["tune", "impala", "toys:Counter", "--steps", 120, "--out", out, *FLAGS]
    assert (
        cli(*command, "--space", space, "--trials", 3) == 0 == cli(*command, "--space", space, "--trials", 12)
    )
    output = capsys.readouterr().out
    assert output.count("Trial ") == 12 and "pruned" in output and (out / "study.db").exists()
    assert "reward" not in output and not any(path.stat().st_mode & 0o077 for path in out.glob("[!.]*"))
    assert cli("train", "--config", out / "best.yaml", "--out", tmp_path / "run") == 0
    assert pa.evaluate(tmp_path / "run", 1).returns == [15]
    assert cli(*command) == 2 and "other settings" in capsys.readouterr().err
