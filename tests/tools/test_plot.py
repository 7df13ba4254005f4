"""What a reader can tell from a plot."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from toys import Counter

import parl_agents as pa
from parl_agents.cli import main
from parl_agents.config import config_file

TINY = {"steps": 12, "num_envs": 2, "rollout_steps": 6, "compile": False}
FLAGS = ["--set", "num_envs=2", "--set", "rollout_steps=6", "--set", "compile=false"]


def cli(*arguments):
    return main(list(map(str, arguments)))


def texts(svg):
    return [element.text for element in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text")]


def drawn(*arguments, out):
    assert main(["plot", *map(str, arguments), "--out", str(out)]) == 0
    return texts(out)


@pytest.mark.slow
def test_the_algorithm_and_environment_are_named_and_small_returns_keep_their_digits(train, tmp_path):
    a2c, ppo = (train(name, Counter, env_kwargs={"reward": 0.15}, **TINY).dir for name in ("a2c", "ppo"))
    assert {"a2c on toys:Counter", "0.45"} <= set(drawn(a2c, out=tmp_path / "a.svg"))
    starts = {text.partition(": ")[0] for text in drawn(a2c, ppo, out=tmp_path / "a.svg")}
    assert {"a2c on toys:Counter", "ppo on toys:Counter"} <= starts


@pytest.mark.slow
def test_one_outlier_does_not_flatten_a_panel(train, tmp_path):
    run = train("a2c", Counter, **TINY).dir
    lines = [{"steps": i, "seconds": i, "vf_loss": 1e9 if i == 7 else 700 + i} for i in range(1, 21)]
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    texts = drawn(run, "--health", out=tmp_path / "a.svg")
    assert {"710", "1 off the scale, to 1,000,000,000.0"} <= set(texts)
    assert any(text.startswith("a2c on toys:Counter") for text in texts)


@pytest.mark.slow
def test_seeds_are_grouped_a_run_may_be_under_way_and_odd_names_stay_text(tmp_path, capsys):
    group, lone = tmp_path / "_$x^$ <b>&", tmp_path / "a\x1b[2J"
    assert cli("train", "a2c", "toys:Counter", "--steps", 36, "--seeds", "0,1,2", "--out", group, *FLAGS) == 0
    assert (
        cli(
            "train",
            "ppo",
            "toys:Counter",
            "--steps",
            12,
            "--set",
            "env_kwargs.reward=2",
            "--out",
            lone,
            *FLAGS,
        )
        == 0
    )
    assert config_file.read(group / "seed-2" / "config.yaml")["seed"] == 2
    for name, half in (("episodes.csv", "48,1.0,9"), ("metrics.jsonl", '{"ste')):
        with (lone / name).open("a") as file:
            file.write(half)
    capsys.readouterr()
    assert cli("plot", group, lone, "--out", tmp_path / "a.svg", "--x", "time") == 0
    rows = capsys.readouterr().out.splitlines()
    assert rows[1].removeprefix(str(group)).split() == ["3", "36", "3.0", "3.0", "to", "3.0"]
    assert rows[2].split() == [f"{tmp_path}/a\\x1b[2J", "1", "12", "6.0", "-"]
    assert any(text.endswith("_$x^$ <b>&") for text in texts(tmp_path / "a.svg"))
    assert cli("plot", lone, "--health", "--out", tmp_path / "b.svg") == 0
    assert {"entropy", "kl", "clip fraction", "policy lag", "learning"} <= set(texts(tmp_path / "b.svg"))


def test_attention_is_drawn_for_each_agent(tmp_path):
    info = {"attention": np.full((1, 4, 2), 0.5)}
    pa.draw_attention({"$a$": info, "b": info, "fixed": {}}, tmp_path / "a.svg")
    assert {"$a$", "b", "entity"} <= set(texts(tmp_path / "a.svg"))
