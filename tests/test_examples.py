"""The scripts in atari/ and mujoco/, and the manual: its examples, its links and its generated pages."""

import itertools
import json
import re
import runpy
import shlex
import subprocess
import sys

import numpy as np
import pytest
from toys import ROOT

import parl_agents as pa
from parl_agents.cli import main
from parl_agents.cli.parser import build_parser
from parl_agents.config import config_file, recipes
from parl_agents.core.weights import read_weights
from parl_agents.settings.models import OF_THE_NETWORK

SCRIPTS = [
    path.relative_to(ROOT).as_posix() for one in ("atari", "mujoco") for path in ROOT.glob(f"{one}/*.py")
]


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(SCRIPTS))
def test_a_script_has_its_recipes_settings_and_learns_the_same_weights(script, tmp_path, monkeypatch, train):
    folder, algorithm = script.removesuffix(".py").split("/")
    # Two rollouts. In a third, the cheetah's contacts magnify differences in rounding a thousandfold.
    tiny = {"steps": 64, "actors": 0, "num_envs": 2, "rollout_steps": 16, "compile": False}
    tiny |= {"learning_starts": 32, "buffer_size": 1000} if algorithm in ("dqn", "sac", "td3") else {}
    flags = [f"--set={key}={value}" for key, value in tiny.items()]
    monkeypatch.setattr("parl_agents.actors.hosts._STEPS", 200)  # Those that measure the mean frame.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, *flags, "--out", "own", "--save", "weights"])
    runpy.run_path(str(ROOT / script), run_name="__main__")
    built_in = train(algorithm, "PongNoFrameskip-v4" if folder == "atari" else "HalfCheetah-v5", **tiny)

    own, recipe = (config_file.read(run / "config.yaml") for run in (tmp_path / "own", built_in.dir))
    assert {key for key in own if own[key] != recipe[key]} == {"algorithm", "model"}
    assert not own.keys() & OF_THE_NETWORK
    # The layers have other names, so they are paired by shape and value.
    ours, theirs = read_weights("weights"), built_in.agent.get_weights()
    assert sum(ours[name].size for name in ours if name != "settings.json") == sum(
        map(np.size, theirs.values())
    )
    for name, array in theirs.items():
        assert any(
            one.shape == array.shape and np.allclose(one, array, atol=2e-5) for one in ours.values()
        ), name


@pytest.mark.slow
def test_the_commands_take_the_run_of_a_changed_copy_from_another_folder(tmp_path, monkeypatch):
    changed = (ROOT / "mujoco/a3c.py").read_text().replace("[64, 64]", "[24]")
    (script := tmp_path / "mine.py").write_text(changed.replace('"entropy": entropy', '"mine": entropy'))
    command = [
        sys.executable,
        script,
        "--env",
        "InvertedPendulum-v5",
        "--steps",
        "256",
        "--actors",
        "1",
        "--out",
        "run",
    ]
    result = subprocess.run(
        [*command, "--set", "compile=false"], capture_output=True, text=True, cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    script.unlink()
    monkeypatch.chdir(tmp_path.parent)
    monkeypatch.setattr(sys, "path", [*sys.path])
    run = tmp_path / "run"
    assert main(["resume", str(run), "--steps", "768", "--actors", "0"]) == 0
    assert main(["eval", str(run), "--episodes", "1"]) == 0
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["steps"] == 768 and {"mine", "mean_abs_action"} <= last.keys()
    assert pa.load(run).alg.model.critic[1].weight.shape == [24, 1]


def read(page):
    return page.read_text(encoding="utf-8")


MANUAL = sorted(ROOT.glob("docs/**/*.md"))
OUTSIDE = sorted(
    [*ROOT.glob("*.md"), *(ROOT / one / "README.md" for one in ("atari", "mujoco", "benchmarks"))]
)
PAGES = [page for page in [ROOT / "README.md", *MANUAL] if "```python" in read(page)]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch, capsys, skip_without_particle_ids):
    if page.name in ("multi-agent.md", "joint.md"):
        skip_without_particle_ids()
    if page.name in ("export.md", "logs.md") and sys.version_info >= (3, 13):
        pytest.skip("paddle2onnx has no wheel for this Python")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", read(page), re.DOTALL)), encoding="utf-8"
    )
    runpy.run_path("example.py", run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("file", ["commands.md", "settings.md"])
def test_a_generated_page_is_that_of_the_code(file):
    page = runpy.run_path(str(ROOT / "docs/make_reference.py"))["PAGES"][file]
    assert page() == read(ROOT / "docs/reference" / file), "run `make reference`"


def commands_of(page):
    """Yield the arguments of each `parl-agents` command in the `sh` blocks of a page."""
    for block in re.findall(r"```sh\n(.*?)```", read(page), re.DOTALL):
        for line in re.findall(r"(?m)^(?:\s*|(?:srun|ssh) .* )parl-agents (.*)", block.replace("\\\n", " ")):
            words = shlex.split(re.sub(r"\$\(.*\)", "1", line), comments=True)
            yield list(itertools.takewhile(lambda word: not re.match(r"[|&;>]|2>", word), words))


def test_the_commands_in_the_manual_have_real_flags_and_settings(capsys):
    parser = build_parser()
    known = {"env"} | {name for one in recipes.algorithms() for name in recipes.of(one).setting_names}
    commands = [(page, words) for page in [*OUTSIDE, *MANUAL] for words in commands_of(page)]
    assert len(commands) > 50
    for page, words in commands:
        try:
            given = vars(parser.parse_args(words))
        except SystemExit as stop:  # `--help` exits too, with status 0.
            assert not stop.code, f"{page}: {shlex.join(words)}: {capsys.readouterr().err}"
            continue
        algorithm = given.get("algorithm") or ""
        if ":" not in algorithm:  # A user's algorithm can have settings of its own.
            keys = config_file.with_assignments({}, given.get("set", [])).keys()
            names = recipes.of(algorithm).setting_names if algorithm else known
            assert keys <= set(names), f"{page}: {shlex.join(words)}"


@pytest.mark.parametrize("page", OUTSIDE, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_the_links_of_a_page_outside_the_manual_lead_somewhere(page):
    """`make docs` checks those of the manual itself."""
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', read(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", read(target))
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], link


@pytest.mark.slow
def test_the_api_reference_has_every_exported_name_and_only_real_members():
    package = pytest.importorskip("griffe").load("parl_agents", search_paths=[ROOT])
    text = "".join(map(read, ROOT.glob("docs/reference/api/*.md")))
    for name, members in re.findall(r"::: parl_agents\.(\S+)\n.* members: \[(.*)\]", text):
        assert set(members.split(", ")) <= package[name].all_members.keys(), name
    shown = {word.removeprefix("parl_agents.") for word in re.findall(r"[\w.]+", text)}
    shown |= {name.rpartition(".")[0] for name in shown}  # A module is shown by its members.
    shown |= {"compat.Model", "compat.Algorithm", "compat.Agent"}
    packages = [one for one in package.modules.values() if not one.is_alias and one.is_subpackage]
    exported = {*pa.__all__, *(f"{one.name}.{name}" for one in packages for name in one.exports or ())}
    assert sorted(exported - shown) == []
