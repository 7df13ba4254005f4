"""Studies: what their files mean, and how they go on."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from toys import Counter, Interrupting, same_weights

import parl_agents as pa
from parl_agents.cli import main
from parl_agents.config import config_file
from parl_agents.config.study_file import StudyFile
from parl_agents.tools import histories
from parl_agents.tools.report_scores import Comparison
from parl_agents.tools.study_sources import digests
from parl_agents.training import executor

TINY = {"steps": 16, "num_envs": 1, "rollout_steps": 4, "compile": False, "hidden_sizes": [4]}
BASE = {"algorithms": ["a2c"], "envs": ["toys:Counter"], "seeds": [0], "settings": TINY}


class Fragile(Counter):
    """Refuses to step while the file `broken` exists, with the error that would end a group of seeds."""

    def step(self, action):
        if Path("broken").exists():
            raise pa.InputError("the gearbox broke")
        return super().step(action)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def study(jobs=0, **content):
    Path("study.yaml").write_text(config_file.dumps(BASE | content))
    return main(["study", "study.yaml", "--out", "out", "--jobs", str(jobs)])


def ended():
    """When each run has ended, by its folder."""
    return {str(path.parent)[4:]: path.stat().st_mtime_ns for path in Path("out").rglob("summary.json")}


def cells(text):
    Path("study.yaml").write_bytes(text.encode())
    return list(StudyFile.read("study.yaml").cells())


def test_a_setting_goes_to_the_algorithms_that_have_it_and_the_nearest_value_wins():
    found = cells(
        "\ufeffAlgorithms: {PPO: {Learning-Rate: 2, gamma: 2}, dqn: }\r\n"
        "envs: [{A: {gamma: 3, env_kwargs: {Size: 3}}}]\r\n"
        "settings: {buffer_size: 1, learning_rate: 1, env_kwargs: {a: 1}}\r\n"
        "variants: {1e-1: {clip_range: 0.1}, 0.30: {clip_range: 0.3, gamma: 4}, More: {clip_range: 0.5}}\r\n"
    )
    shared = {"gamma": 3, "env_kwargs": {"a": 1, "Size": 3}}
    assert [(one.algorithm, one.variant) for one in found] == [
        *(("ppo", name) for name in ("1e-1", "0.30", "More")),
        *(("dqn", name) for name in ("", "0.30")),
    ]
    assert found[1].settings == shared | {"learning_rate": 2, "clip_range": 0.3, "gamma": 4}
    assert found[3].settings == shared | {"learning_rate": 1, "buffer_size": 1}
    assert [one.env for one in cells("algorithms: ppo\nenvs: [[A, B], C]")] == ["A,B", "C"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("steps: 5", "goes under `settings`"),
        ("envs: A, B", "is ambiguous"),
        ("envs: [A, A]", "A appears twice"),
        ("seeds: [1, 1]", "a seed appears twice"),
        ("settings: {seed: 1}", "seed is not allowed here"),
        ("settings: {steps: 500.000}", "ambiguous"),
        ("variants: {a: {env_kwargs: {hard: no}}}", "no is ambiguous"),
        ("variants: {a: {cluster: 'b:1'}}", "applies to the whole study"),
        ("variants: {a: , b: {buffer_size: 5}}", "a2c b on toys:Counter: a2c has no setting 'buffer_size'"),
        ("variants: {a: , b: {model: 'toys:Nothing'}}", "Unknown name in toys"),
        ("variants: {a: , b: {learning_rate_schedule: 'toys:nothing'}}", "Unknown name in toys"),
        ("algorithms: [a2c, sac]", "sac on toys:Counter: "),
    ],
)
def test_one_bad_cell_stops_the_study_before_anything_is_written(lines, message, capsys):
    others = [line for line in ("algorithms: [a2c]", "envs: ['toys:Counter']") if line[:4] != lines[:4]]
    Path("study.yaml").write_text("\n".join([*others, lines]))
    assert main(["study", "study.yaml", "--out", "out"]) == 2
    assert message in capsys.readouterr().err and not Path("out").exists()


@pytest.mark.slow
def test_a_study_grows_and_keeps_its_runs_but_refuses_changed_settings(capsys):
    assert study() == 0
    first = ended()
    variants = {"base": {}, "../x": {"gamma": 0.5}, "X": {"gamma": 0.6}}
    assert study(seeds=2, variants=variants, settings=TINY | {"steps": "0.016k", "log_seconds": 1}) == 0
    after = ended()
    assert first.items() < after.items() and len(after) == 6
    assert {Path(name).parts[0] for name in after} == {"a2c", "a2c-..-x", "a2c-X"}
    found = Comparison(histories.find_runs(["out"]), None, None, 5, {})
    assert found.methods == ["a2c base", "a2c ../x", "a2c X"] and not found.notes

    index = Path("out/study-index.json").read_text()
    assert study(seeds=[5], variants=variants | {"X": {"gamma": 0.7, "env_kwargs": {"reward": 1234}}}) == 2
    error = capsys.readouterr().err
    assert "a2c X on toys:Counter: Its runs have gamma=0.6, not 0.7; another env_kwargs" in error
    assert "1234" not in error and ended() == after and Path("out/study-index.json").read_text() == index
    assert main(["resume", "out"]) == 2 and "holds a study" in capsys.readouterr().err


@pytest.mark.slow
def test_an_interrupted_study_ends_as_an_unbroken_one_does(monkeypatch):
    content = {"seeds": 3, "settings": TINY | {"wrappers": ["toys:Interrupting"]}}
    assert study(**content) == 0
    Path("out").rename("unbroken")
    monkeypatch.setattr(Interrupting, "countdown", 26)
    assert study(**content) == 130
    runs = Path("a2c/toys-Counter")
    assert json.loads(("out" / runs / "seed-1/summary.json").read_text())["status"] == "interrupted"
    assert "has not started these runs: 1 of a2c" in str(
        Comparison(histories.find_runs(["out"]), None, None, 20, {}).notes
    )
    assert study(**content) == 0
    for seed in ("seed-1", "seed-2"):
        assert same_weights(*(pa.load(out / runs / seed).get_weights() for out in ("out", "unbroken")))


@pytest.mark.slow
def test_a_run_that_was_killed_between_its_first_two_checkpoints_starts_over():
    content = {"settings": TINY | {"steps": 80}}
    assert study(**content) == 0
    run = Path("out/a2c/toys-Counter/seed-0")
    (run / "summary.json").unlink()
    shutil.rmtree(next(run.glob("checkpoints/step-*")))
    assert study(**content) == 0 and len(ended()) == 1 and list(run.glob("checkpoints-*/best*"))


@pytest.mark.slow
def test_a_failed_run_does_not_cost_the_others_and_is_tried_again(capsys):
    envs = ["test_study:Fragile", "toys:Counter"]
    Path("broken").touch()
    assert study(jobs=1, envs=envs) == 1
    assert "the gearbox broke" in (error := capsys.readouterr().err) and "1 of 2 runs failed" in error
    Path("broken").unlink()
    assert study(envs=envs) == 0 and "Ended: 1. To train: 1." in capsys.readouterr().out


OWN = """
import gymnasium
from toys import Counter
from .sizes import LARGE, SMALL

class Own(Counter):
    def __init__(self):
        super().__init__(reward=SMALL)

class Other(Counter):
    size = LARGE

gymnasium.registry.pop("Own-v0", None)
gymnasium.register("Own-v0", "mine.envs:Own", max_episode_steps=7)
"""


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Makes the user's package `mine`, and replaces text in it."""
    Path("mine").mkdir()
    for name, source in {"__init__": "", "envs": OWN, "sizes": "SMALL = 1\nLARGE = 9\n"}.items():
        Path(f"mine/{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def edit(old, new):
        [path] = [path for path in Path("mine").glob("*.py") if old in path.read_text()]
        path.write_text(path.read_text().replace(old, new))

    yield edit
    for name in ("mine", "mine.envs", "mine.sizes"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("class Own(Counter):", "# Why.\n\nclass Own( Counter ):\n    'What.'", []),
        ("import Counter", "import Interrupting, Counter", []),
        ("LARGE = 9", "LARGE = 8", ["Other"]),
        ("SMALL = 1", "SMALL = 2", ["Own", "Own-v0"]),
        ("reward=SMALL", "reward=-SMALL", ["Own", "Own-v0"]),
        ("steps=7", "steps=8", ["Own-v0"]),
        ("SMALL = 1", "SMALL =", ["Own", "Other", "Own-v0"]),
    ],
)
def test_a_digest_follows_the_code_that_a_definition_uses(edit, old, new, changed):
    names = {f"mine.envs:{name}": name for name in ("Own", "Other", "Own-v0")}
    before = digests([*names, "gymnasium.wrappers:TimeLimit", "missing:Thing"])
    edit(old, new)
    assert list(before) == list(names) and "mine" not in sys.modules
    assert [names[name] for name, digest in digests(names).items() if digest != before[name]] == changed


@pytest.mark.slow
def test_a_study_refuses_edited_source_while_it_has_runs_of_the_old(edit, capsys):
    envs, index = ["mine.envs:Own"], Path("out/study-index.json")
    assert study(envs=envs) == 0
    first, stored = ended(), index.read_text()
    edit("SMALL = 1", "SMALL = 2")
    for content in ({}, {"seeds": 2}, {"algorithms": ["ppo"]}):
        assert study(envs=envs, **content) == 2
        assert "The source of mine.envs:Own was edited after out/a2c/" in capsys.readouterr().err
    assert ended() == first and index.read_text() == stored

    index.write_text(json.dumps(json.loads(stored) | {"sources": {}}))
    assert study(envs=envs) == 0 and ended() == first
    edit("SMALL = 2", "SMALL = 3")
    assert study(envs=envs) == 2
    shutil.rmtree("out/a2c")
    assert study(envs=envs) == 0


@pytest.mark.slow
def test_no_run_starts_from_source_that_was_edited_during_the_study(edit, monkeypatch, capsys):
    def train_and_edit(*given, train=executor._train_here):
        edit("SMALL = 1", "SMALL = 2")
        return train(*given)

    monkeypatch.setattr(executor, "_train_here", train_and_edit)
    assert study(envs=["mine.envs:Own"], seeds=2) == 1
    assert "seed-1: The source of mine.envs:Own was edited during the study" in capsys.readouterr().err
    assert list(ended()) == ["a2c/mine.envs-Own/seed-0"]
