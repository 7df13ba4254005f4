"""The tutorials in which the reader saves files and runs commands on them, followed with few steps."""

import re
import runpy
import shlex
import sys

import numpy as np
import pytest
from toys import ROOT

import parl_agents as pa
from parl_agents.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Save each block of a page that has a title, and run its commands but for `pip` and `doctor`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def follow(page):
        text = (ROOT / "docs/tutorials" / page).read_text(encoding="utf-8")
        text = re.sub(r"(steps(?: |: |=))\d[\d_]*k?\b", r"\g<1>128", text)
        for name, content in re.findall(r'```\w+ title="(.*?)"\n(.*?)```', text, re.DOTALL):
            (tmp_path / name).write_text(content, encoding="utf-8")
        for line in "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines():
            program, *words = shlex.split(line)
            if program == "python":
                runpy.run_path(words[0], run_name="__main__")
            elif program == "parl-agents" and words[0] != "doctor":
                assert main(words + ["--jobs", "0"] * (words[0] == "study")) == 0, line

    yield follow
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="paddle2onnx has no wheel for this Python")
def test_the_shops_exported_policy_plays_an_episode_within_its_mask(follow, capsys):
    follow("own-environment.md")  # The shop itself asserts that each order is allowed.
    assert "profit:" in capsys.readouterr().out


def test_leaky_vtrace_without_a_leak_is_impala_and_the_study_compares_the_two(follow, tmp_path):
    follow("own-algorithm.md")
    impala, leaky = (pa.load(f"runs/{name}").get_weights() for name in ("impala", "leaky"))
    for name, array in impala.items():
        np.testing.assert_allclose(leaky[name], array, atol=1e-5, err_msg=name)
    assert "| impala | leaky:LeakyIMPALA |" in (tmp_path / "runs/study/report/report.md").read_text("utf-8")
