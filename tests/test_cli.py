import json
import os
import pty
import re
import shlex
import subprocess
import sys

import pytest
from toys import same_weights, start_cli

import parl_agents as pa
from parl_agents.cli import main
from parl_agents.cli.help import CLUSTER_ACTIONS, COMMANDS
from parl_agents.cli.parser import build_parser
from parl_agents.config import config_file, recipes
from parl_agents.config.config import Config
from parl_agents.training.planning import plan

CARTPOLE = ["ppo", "CartPole-v1"]
CHEAP = ["--set=epochs=1", "--set=compile=false"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["pp0", "CartPole-v1"], "Did you mean 'ppo'"),
        (["ppo", "Cartpole-v1"], "Did you mean 'CartPole-v1'"),
        (["ppo", "PongNoFrameSkip-v4"], "Did you mean 'PongNoFrameskip-v4'"),
        (["ppo", "no_such_module:Env-v0"], "Cannot import the module 'no_such_module'"),
        (["CartPole-v1", "ppo"], "Choose from: a2c, a3c"),
        (["ppo", "--seed", "1", "my_env.py"], "Give your own as module:Class"),
        ([*CARTPOLE, "--set", "lr=0.1"], "Did you mean 'learning_rate'"),
        ([*CARTPOLE, "--set", "hidden_sizes=64,64"], "written as [first, second]"),
        (["ppo"], "needs ALGO and ENV"),
        ([*CARTPOLE, "--set", "gama=0.9"], "Did you mean 'gamma'"),
        ([*CARTPOLE, "--set", "vtrace_lambda=1"], "These algorithms have it: impala"),
        ([*CARTPOLE, "--set", "gamma=1.5"], "1.5 for gamma: input should be less than or equal to 1"),
        ([*CARTPOLE, "--set", "learning_rate=.nan"], "learning_rate"),
        ([*CARTPOLE, "--set", "epochs=true"], "should be a number"),
        ([*CARTPOLE, "--set", "encoder=natur"], "'nature'"),
        ([*CARTPOLE, "--set", "encoder=nature"], "is for images"),
        ([*CARTPOLE, "--set", "frame_size=42"], "are for uint8 images"),
        ([*CARTPOLE, "--set", "entropy_schedule=[[0.5, 1], [0.2, 0]]"], "rising starts"),
        ([*CARTPOLE, "--set", "env_kwargs.colour=red"], "colour"),
        ([*CARTPOLE, "--set", "wrappers=[gymnasium.wrappers:TimeLimits]"], "Did you mean 'TimeLimit'"),
        ([*CARTPOLE, "--set", "gamma"], "KEY=VALUE"),
        ([*CARTPOLE, "--set", "quiet=true"], "Unknown setting 'quiet'"),
        ([*CARTPOLE, "--steps", "0"], "steps"),
        ([*CARTPOLE, "--steps", "1,000"], "steps"),
        ([*CARTPOLE, "--seed", "-1"], "seed"),
        ([*CARTPOLE, "--actors", "3", "--set", "num_envs=2"], "each actor needs an environment"),
        ([*CARTPOLE, "--model", "toys:CountingMemoy"], "Did you mean 'CountingMemory'"),
        ([*CARTPOLE, "--model", "toys:CountingMemory", "--set", "encoder=mlp"], "built-in model"),
        ([*CARTPOLE, "--config", "missing.yaml"], "Cannot read missing.yaml"),
        ([*CARTPOLE, "--out", __file__], "is a file"),
    ],
)
def test_bad_input_is_named_with_status_2_and_leaves_nothing(arguments, message, capsys):
    assert main(["train", *arguments]) == 2
    output = capsys.readouterr()
    assert message in output.err and output.out == "" and output.err.count("\n") == 1
    assert not os.listdir()


@pytest.mark.slow
def test_help_and_bad_input_do_not_load_paddle():
    program = (
        "import sys; from parl_agents.cli import main; assert 'numpy' not in sys.modules; "
        "assert main('train ppo ALE/Pong-v5 --set clip_range=0'.split()) == 2; "
        "assert not {'paddle', 'parl'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.slow
def test_a_runs_config_alone_repeats_it(capsys):
    flags = ["--steps", "0.6k", "--seed", "3", "--set", "Learning-Rate=3e-3", *CHEAP]
    assert main(["train", *CARTPOLE, *flags, "--out", "a é"]) == 0
    assert main(["train", "--config", "a é/config.yaml", "--out", "b"]) == 0
    assert same_weights(pa.load("a é").get_weights(), pa.load("b").get_weights())
    config = config_file.read("b/config.yaml")
    assert (config["steps"], config["seed"], config["learning_rate"]) == (600, 3, 3e-3)
    capsys.readouterr()

    assert main(["eval", "b", "--episodes", "12", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["returns"] == result["lengths"] == pa.evaluate("b", episodes=12).lengths
    assert result["mean_return"] == pytest.approx(sum(result["returns"]) / 12) and result["std_return"] > 0
    assert main(["eval", "."]) == main(["eval", "b", "--episodes", "0"]) == 2


@pytest.mark.slow
def test_output_is_plain_lines_and_libraries_are_quiet():
    process = start_cli("train", "a2c", "HalfCheetah-v5", "--steps", 1, "--actors", 0, "--set", "num_envs=1")
    output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    assert [line.split()[0] for line in output.splitlines()] == ["a2c", "5", "Finished"]
    assert os.listdir() == ["runs"]


def test_a_terminal_gets_a_live_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    reader, terminal = pty.openpty()
    with open(terminal, "w") as screen, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", screen)
        main(["train", *CARTPOLE, *CHEAP, "--steps", "1", "--out", "[bold]x"])
        shown = os.read(reader, 100_000).decode()
    os.close(reader)
    assert all(part in shown for part in ("━", "steps/s", "return", "left", "[bold]x"))


def test_recipes_are_listed_and_printed(capsys):
    assert main(["recipes"]) == main(["recipes", "ppo"]) == main(["recipes", "ppo", "ALE/Breakout-v5"]) == 0
    output = capsys.readouterr().out
    assert all(part in output for part in ("impala", "pong:", "sticky_actions: 0.25"))


def test_layers_for_a_memory_come_after_those_of_the_environment():
    found = [
        plan("ppo", env, None, {"memory": "gru"})[0].learner.gamma for env in ("CartPole-v1", "Pendulum-v1")
    ]
    assert (
        found == [0.99, 0.9] and plan("ppo", "CartPole-v1", None, {"memory": "lstm"})[0].learner.gamma == 0.98
    )


@pytest.mark.parametrize("algorithm", recipes.algorithms())
def test_each_layer_of_a_recipe_is_valid(algorithm):
    recipe = recipes.of(algorithm)
    for kind, layer in recipe.sections.items():
        flat = Config.parse(
            recipe.settings_for(["default", kind]) | {"algorithm": algorithm, "env": "any"}
        ).flat()
        assert layer.items() <= flat.items()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.yaml", b"steps: 1_000_000\nlearning_rate: 1e-4"),
        ("a.yaml", "Steps: 1M\r\nlearning-rate: .0001\r\n".encode("utf-16")),
        ("a.yml", "steps: 1000k\nlearning_rate: '1e-4'".encode("utf-8-sig")),
        ("a.json", '{\n\t"steps": 1e6,\n\t"learning_rate": 1e-4\n}'.encode("utf-8-sig")),
    ],
)
def test_configs_as_people_write_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    config = Config.parse(config_file.read(name) | {"algorithm": "ppo", "env": "any"})
    assert (config.run.steps, config.learner.learning_rate) == (1_000_000, 1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gamma: 0.9\ngamma: 0.8", 'line 2: found duplicate key "gamma"'),
        ("num_envs: 1\nnum-envs: 2", "'num_envs' appears twice"),
        ("- gamma", "setting: value"),
        ("a: !!python/object/apply:os.getcwd []", "line 1"),
        ("a: &a [*a, *a]", "at most"),
        ("a: " + "[" * 20 + "]" * 20, "levels deep"),
        ("#" * 200_000, "bytes"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_config_is_named(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(pa.InputError, match=f"a.yaml: .*{message}"):
        config_file.read("a.yaml")


@pytest.mark.parametrize("name", [*COMMANDS, *(f"cluster {action}" for action in CLUSTER_ACTIONS)])
def test_the_help_of_a_command_has_examples_that_parse(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*name.split(), "--help"])
    examples = capsys.readouterr().out.partition("\nexamples:\n")[2]
    assert f"parl-agents {name}" in examples
    for line in re.findall(r"^  parl-agents (.*)", examples, re.MULTILINE):
        assert callable(build_parser().parse_args(shlex.split(line, comments=True)).command)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "commands:"),
        ("train --algo ppo", "Give ALGO without a flag"),
        ("train ppo CartPole-v1 --learning-rate 1e-3", "write --set learning_rate=VALUE"),
        ("train ppo CartPole-v1 gamma=0.9", "write --set gamma=0.9"),
        ("train ppo CartPole-v1 --until_return 9", "Did you mean '--until-return'?\n"),
        ("eval runs/a --episode 3", "eval: error: Unknown flag '--episode'. Did you mean '--episodes'?"),
    ],
)
def test_a_wrong_command_line_gets_a_hint(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("eval runs/cartpol", "it does not exist. Did you mean runs/cartpole?"),
        ("eval runs", "it has no config.yaml. Did you mean runs/cartpole?"),
        ("resume runs/cartpole/config.yaml", "it is a file"),
        ("train ppo mine.py:make", "without a path or .py"),
        ("recipes ppo --preset paper", "--preset needs ALGO and ENV"),
    ],
)
def test_a_wrong_path_or_a_flag_without_effect_is_explained(line, message, tmp_path, capsys):
    (tmp_path / "runs/cartpole").mkdir(parents=True)
    (tmp_path / "runs/cartpole/config.yaml").touch()
    (tmp_path / "mine.py").touch()
    assert main(line.split()) == 2
    assert message in capsys.readouterr().err


def test_eval_gives_the_human_normalised_score_of_an_atari_game_alone(capsys):
    short = ["--episodes=1", "--set=env_kwargs.max_episode_steps=40"]
    assert main(["eval", "random", "ALE/Pong-v5", *short]) == 0
    assert "human-normalised score: 0.586" in capsys.readouterr().out  # 0 points, between -20.7 and 14.6.
    assert main(["eval", "random", "CartPole-v1", *short]) == 0
    assert "human" not in capsys.readouterr().out
