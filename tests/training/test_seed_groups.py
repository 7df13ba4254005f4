"""A group of seeds can be interrupted and resumed, and bad input leaves nothing behind."""

import pytest
from run_files import files, summary
from toys import Interrupting, same_weights

import parl_agents as pa
from parl_agents.cli import main

FLAGS = ["--actors", "0", "--set", "num_envs=2", "--set", "rollout_steps=6"]


@pytest.mark.slow
def test_an_interrupted_group_of_seeds_is_finished_by_resume(tmp_path, capsys):
    arguments = ["train", "a2c", "toys:Counter", "--seeds", "3,10,11", "--steps", "99", *FLAGS]
    arguments += ["--set", "wrappers=[toys:Interrupting]", "--until-return", "3"]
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
