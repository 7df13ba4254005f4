"""A family and an offline algorithm from outside the package, and shared code that knows no family."""

import ast
import importlib
import re
import sys
import traceback

import numpy as np
import pytest
from toys import ROOT, same_weights

import parl_agents as pa
from parl_agents import settings
from parl_agents._references import resolved
from parl_agents.cli import main
from parl_agents.config import recipes
from parl_agents.families import Family

LIKELIHOOD = """
from parl_agents.algorithms import Offline
from parl_agents.settings import OfflineSettings


class CloneSettings(OfflineSettings):
    needs_rewards = False
    learning_rate: float = 0.1


class Clone(Offline):
    settings_class, model_class = CloneSettings, Linear

    def select_action(self, obs, action_mask, greedy):
        return self.model.logits(obs).argmax(-1)

    def loss(self, batch):
        return paddle.nn.functional.cross_entropy(self.model.logits(batch.obs), batch.action)

    def objectives(self):
        return {"model": self.loss}
"""


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """The manual's family and an offline algorithm, as the module `taught`."""
    example = re.search(
        r"```python\n(.*?)\nrun = ", (ROOT / "docs/guides/families.md").read_text(), re.DOTALL
    )[1]
    folder = tmp_path_factory.mktemp("taught")
    (folder / "taught.py").write_text(example + LIKELIHOOD)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module("taught")
    del sys.modules["taught"]


def rule(obs):
    return int(obs[2] + obs[3] > 0)


@pytest.mark.parametrize(("name", "steps"), [("Distil", 3200), ("Clone", 50)])
def test_it_trains_resumes_exactly_and_is_evaluated(taught, train, tmp_path, capsys, name, steps):
    given = {"learning_rate_schedule": "constant"}
    if name == "Clone":
        obs = np.random.default_rng(0).normal(size=(500, 4)).astype(np.float32)
        np.savez(data := tmp_path / "data.npz", observations=obs, actions=list(map(rule, obs)))
        given |= {"dataset": data, "eval_every": None}
    whole = train(f"taught:{name}", "CartPole-v1", steps=2 * steps, **given)
    half = train(getattr(taught, name), "CartPole-v1", steps=steps, **given)
    assert not same_weights(half.agent.get_weights(), whole.agent.get_weights())
    assert main(["resume", str(half.dir), "--steps", str(2 * steps)]) == 0
    assert same_weights(pa.load(half.dir).get_weights(), whole.agent.get_weights())
    assert main(["eval", str(half.dir), "--episodes", "2"]) == 0
    assert float(re.search(r"return ([\d.]+) \+-", capsys.readouterr().out)[1]) > 100


@pytest.mark.parametrize(
    ("env", "given", "message"),
    [
        ("Acrobot-v1", {}, "needs observations of four numbers"),
        ("CartPole-v1", {"actors": 1}, "own source of experience, and no actors"),
    ],
)
def test_its_settings_are_checked_before_anything_is_written(taught, train, tmp_path, env, given, message):
    with pytest.raises(pa.InputError, match=message):
        train(taught.Distil, env, **given)
    assert not list(tmp_path.iterdir())


def test_what_would_silently_learn_nothing_is_refused(taught, train, monkeypatch):
    with pytest.raises(pa.InputError, match="normalisers would stay empty"):
        train(taught.Distil, "CartPole-v1", normalize_observations=True)
    monkeypatch.setattr(taught.Distil, "family", Family)
    with pytest.raises(pa.InputError, match="override learn_from"):
        train(taught.Distil, "CartPole-v1", rollout_steps=2)


def test_a_snapshot_comes_back_or_is_refused_before_training(taught, train, monkeypatch, caplog):
    restored, snapshot = [], {"best": -np.inf, "counts": [1, None, "a"]}
    monkeypatch.setattr(taught.Teacher, "snapshot", lambda _: snapshot)
    monkeypatch.setattr(taught.Teacher, "restore", lambda _, one: restored.append(one))
    pa.resume(train(taught.Distil, "CartPole-v1", steps=64).dir, 128, quiet=True)
    assert restored == [snapshot] and "episodes" not in caplog.text
    snapshot["counts"] = {3: 1}
    with pytest.raises(pa.InputError, match="keys are text"):
        train(taught.Distil, "CartPole-v1", callback=pytest.fail)


@pytest.mark.parametrize("name", recipes.algorithms())
def test_a_recipe_names_the_family_and_the_settings_of_its_class(name):
    recipe = recipes.of(name)
    assert type(recipe.family) is resolved(recipe.algorithm.family)
    assert recipe.settings_class is recipe.algorithm.settings_class


def test_shared_code_names_no_family_and_no_settings_class_of_one():
    own = {*settings.__all__} - {"AlgorithmSettings"}
    own |= {type(recipes.of(name).family).__name__ for name in recipes.algorithms()}
    own |= {"whole_episodes", "asynchronous"}
    for package in ("training", "actors", "workers", "config", "storage", "tools"):
        for path in (ROOT / "parl_agents" / package).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_text())))
            names = {getattr(node, field, None) for node in nodes for field in ("id", "attr")}
            assert not names & own, path


@pytest.mark.parametrize(("name", "loss"), [("ppo", "loss"), ("dqn", "loss"), ("sac", "critic_loss")])
def test_a_loss_lies_at_most_ten_calls_below_train(tmp_path, name, loss):
    depths = []

    def measured(self, batch):
        functions = [frame.name for frame in traceback.extract_stack()]
        depths.append(len(functions) - 1 - functions.index("train"))
        return getattr(super(kind, self), loss)(batch)

    kind = type("Measured", (recipes.of(name).algorithm,), {loss: measured})
    short = {"num_envs": 2, "rollout_steps": 8} | ({} if name == "ppo" else {"learning_starts": 4})
    env = "Pendulum-v1" if name == "sac" else "CartPole-v1"
    pa.train(kind, env, steps=32, compile=False, out=tmp_path, quiet=True, **short)
    assert depths and max(depths) <= 10
