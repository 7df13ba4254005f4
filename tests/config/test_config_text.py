"""Settings are kept as they were given, and a mistake in them is named with its cure."""

import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import ROOT, Counter, Strict, same_weights

import parl_agents as pa
from parl_agents.cli import main
from parl_agents.config import config_file, recipes
from parl_agents.config.config import Config
from parl_agents.settings.other_names import NAMES
from parl_agents.training.planning import plan

TINY = {"steps": 12, "num_envs": 2, "rollout_steps": 6}


class Keeper(Counter):
    last = None

    def __init__(self, **kwargs):
        super().__init__()
        Keeper.last = kwargs


def test_arguments_reach_the_environment_as_given_even_from_the_stored_config(train, tmp_path):
    kwargs = {"shape": (3, (4, [5])), "limit": math.inf, "pay": {1: -math.inf, (0, 1): None}, "mode": "off"}
    kwargs["prices"] = np.random.default_rng(0).normal(size=4500).tolist()
    run = train("a2c", Keeper, env_kwargs=kwargs, **TINY).dir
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

    run = train("a2c", screen, wrappers=[{ResizeObservation: {"shape": (20, 24)}}], **TINY).dir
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


def test_the_algorithm_in_any_case_gives_the_same_run_and_none_is_named(train, capsys):
    plain, odd = (train(name, Counter, **TINY) for name in ("ppo", " PPO "))
    assert same_weights(plain.agent.get_weights(), odd.agent.get_weights())
    assert (plain.dir / "config.yaml").read_text() == (odd.dir / "config.yaml").read_text()
    with pytest.raises(pa.InputError, match="No algorithm was given"):
        train(None, Counter)
    assert main(["train", "--set", "env=CartPole-v1"]) == 2
    assert "No algorithm was given" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("algorithm", "theirs", "ours"),
    [
        ("ppo", "n_steps", "`rollout_steps`"),
        ("dqn", "n_steps", "`n_step`"),
        ("ppo", "clip_range_vf", "`value_clip_range`"),
        ("ppo", "normalize", "`normalize_observations` and `scale_rewards`"),
        ("dqn", "exploration_final_eps", "`final_epsilon`"),
        ("sac", "gradient_steps", "`updates_per_step`"),
        ("sac", "her", "`hindsight`"),
    ],
)
def test_a_name_of_stable_baselines3_leads_to_ours(algorithm, theirs, ours):
    with pytest.raises(pa.InputError, match=ours) as refusal:
        plan(algorithm, "CartPole-v1", None, {theirs: 1})
    assert "Did you mean" not in str(refusal.value)


def test_those_names_are_the_manuals_and_lead_to_settings_that_exist():
    page, known = (ROOT / "docs" / "sb3.md").read_text(encoding="utf-8"), set()
    for name in recipes.algorithms():
        known |= Config.parse({"algorithm": name, "env": "any"}).flat().keys()
    for theirs, ours in NAMES.items():
        assert f"| `{'`, `'.join(theirs.split())}` | {ours} |" in page
        assert set(re.findall(r"`(\w+)`", ours)) <= known and not known & set(theirs.split())
