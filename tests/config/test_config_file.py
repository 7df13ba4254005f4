"""Settings are kept as they were given, and a mistake in them is named with its cure."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import (
    ROOT,
    Counter,
    Strict,
    same_weights,
)

import parl_agents as pa
from parl_agents.cli import main
from parl_agents.config import config_file
from parl_agents.config.config import Config
from parl_agents.training.planning import plan

ONE_UPDATE = {"steps": 12, "num_envs": 2, "rollout_steps": 6}


class Keeper(Counter):
    last = None

    def __init__(self, **kwargs):
        super().__init__()
        Keeper.last = kwargs


@pytest.mark.slow
def test_arguments_reach_the_environment_as_given_even_from_the_stored_config(train, tmp_path):
    kwargs = {"shape": (3, (4, [5])), "limit": math.inf, "pay": {1: -math.inf, (0, 1): None}, "mode": "off"}
    kwargs["prices"] = np.random.default_rng(0).normal(size=4500).tolist()
    run = train("a2c", Keeper, env_kwargs=kwargs, **ONE_UPDATE).dir
    assert (run / "config.yaml").stat().st_size > 100_000 and Keeper.last == kwargs
    Keeper.last = None
    assert pa.resume(run, 24, quiet=True).summary["steps"] == 24 and Keeper.last == kwargs
    Keeper.last = None
    assert main(["train", "--config", str(run / "config.yaml"), "--out", str(tmp_path / "b")]) == 0
    assert Keeper.last == kwargs


def screen():
    from gymnasium import spaces

    return Strict(spaces.Box(0, 255, (30, 30, 3), np.uint8), spaces.Discrete(2))


def test_a_wrapper_gets_its_tuple(train):
    from gymnasium.wrappers import ResizeObservation

    run = train("a2c", screen, wrappers=[{ResizeObservation: {"shape": (20, 24)}}], **ONE_UPDATE).dir
    assert pa.make_env(run).observation_space.shape == (20, 24, 3)
    typed = config_file.with_assignments({}, ["wrappers=[{a:B: {shape: !tuple [20, 24], top: .inf}}]"])
    assert typed == {"wrappers": [{"a:B": {"shape": (20, 24), "top": math.inf}}]}


WORDS = st.sampled_from(["no", "On", "None", "inf", "(1, 2)", "010", "1e3", "<<", "=", "~", "2020-01-01"])


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | WORDS


VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | WORDS, inner),
    max_leaves=12,
)


@pytest.mark.slow
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(VALUES)
def test_what_is_written_is_read(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "written.yaml"
    flat = Config.parse({"algorithm": "ppo", "env": "any", "env_kwargs": {"x": value}}).flat()
    path.write_text(config_file.dumps({"env_kwargs": flat["env_kwargs"]}), encoding="utf-8")
    assert repr(config_file.read(path)["env_kwargs"]["x"]) == repr(value)


def test_an_argument_that_cannot_be_stored_is_refused_with_the_way_around():
    with pytest.raises(pa.InputError, match=r"cannot store a ndarray.*inside a callable"):
        plan("ppo", Keeper, None, {"env_kwargs": {"map": np.zeros(3)}})


@pytest.mark.parametrize(
    ("word", "cure"),
    [("no", "false"), ("Yes", "true"), ("None", "null"), ("inf", ".inf"), ("(3,4)", "!tuple")],
)
def test_a_word_that_only_looks_like_a_value_is_refused(word, cure, tmp_path):
    (tmp_path / "a.yaml").write_text(f"env_kwargs:\n  is_slippery: {word}")
    with pytest.raises(pa.InputError, match=f"ambiguous.*{cure}"):
        config_file.with_assignments({}, [f"env_kwargs.is_slippery={word}"])
    with pytest.raises(pa.InputError, match=f"a.yaml: env_kwargs: .*ambiguous.*{cure}"):
        config_file.read(tmp_path / "a.yaml")
    assert config_file.with_assignments({}, [f"env_kwargs.x='{word}'"]) == {"env_kwargs": {"x": word}}


def test_such_a_word_in_an_older_run_is_still_text(tmp_path, warned):
    run = Path(shutil.copytree(ROOT / "tests/stored/format-2/dqn", tmp_path / "run"))
    text = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(text.replace("env_kwargs: {}", "env_kwargs:\n  mode: off"))
    assert config_file.read(run / "config.yaml")["env_kwargs"] == {"mode": "off"}
    assert "off is ambiguous" in warned()


@pytest.mark.parametrize("stored", [False, True])
def test_nested_merges_are_refused_before_they_unfold(tmp_path, stored):
    lines = [f"a{i}: &a{i} {{<<: [{', '.join([f'*a{i - 1}'] * 9)}]}}" for i in range(1, 12)]
    (tmp_path / "a.yaml").write_text("\n".join(["a0: &a0 {x: 1}", *lines]))
    with pytest.raises(pa.InputError, match="values at most"):
        config_file.read(tmp_path / "a.yaml", stored)
    (tmp_path / "a.yaml").write_text("env_kwargs: {a: &a {x: 1}, b: {<<: *a, y: 2}}")
    assert config_file.read(tmp_path / "a.yaml", stored)["env_kwargs"]["b"] == {"x": 1, "y": 2}


@pytest.mark.slow
def test_the_algorithm_in_any_case_gives_the_same_run_and_none_is_named(train, capsys):
    plain, odd = (train(name, Counter, **ONE_UPDATE) for name in ("ppo", " PPO "))
    assert same_weights(plain.agent.get_weights(), odd.agent.get_weights())
    assert (plain.dir / "config.yaml").read_text() == (odd.dir / "config.yaml").read_text()
    with pytest.raises(pa.InputError, match="No algorithm was given"):
        train(None, Counter)
    assert main(["train", "--set", "env=CartPole-v1"]) == 2
    assert "No algorithm was given" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *(
            (f"steps: {number}", "for steps: that number is ambiguous")
            for number in ("500.000", "1,500", "010", "5m")
        ),
        ("num_envs: 2\nactors: 3", "for actors: each actor needs an environment"),
        ("cluster: a:1\nactors: 0", "for cluster: a cluster hosts actors"),
        ("num_envs: 1M\nrollout_steps: 1M", "at least 72,002.1 GB, most of it for rollouts"),
        ("hidden_sizes: [1M, 1M]", "GB, most of it for the network"),
    ],
)
def test_a_bad_config_is_named_with_its_file_key_and_cause(tmp_path, capsys, text, message):
    (path := tmp_path / "my settings.yaml").write_text(text)
    assert main(["train", "ppo", "CartPole-v1", "--config", str(path), "--out", str(tmp_path / "run")]) == 2
    error = capsys.readouterr().err
    assert error.startswith(f"error: {path}: ") and message in error and not (tmp_path / "run").exists()


def test_three_decimals_are_ambiguous_only_in_a_count(tmp_path):
    (path := tmp_path / "c.yaml").write_text("max_grad_norm: 1.500\nsteps: 1\nenv_kwargs: {g: 9.810}")
    flags = ["--config", str(path), "--set", "env_kwargs.max_episode_steps=010", "--out", str(tmp_path)]
    assert main(["train", "a2c", "Pendulum-v1", *flags]) == 0
    text = (tmp_path / "config.yaml").read_text()
    assert "max_grad_norm: 1.5\n" in text and "g: 9.81\n" in text and "max_episode_steps: 10\n" in text
