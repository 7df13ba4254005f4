"""The hand-wired scripts, and the examples in the manual."""

import re
import runpy
import subprocess
import sys

import numpy as np
import paddle
import pytest
from toys import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    "script", ["atari/impala.py", "atari/a2c.py", "mujoco/ppo.py", "mujoco/a3c.py", "mujoco/sac.py"]
)
@pytest.mark.usefixtures("inline_workers")
def test_a_script_trains(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, "--steps", "1000", "--save", "weights"])
    monkeypatch.syspath_prepend((ROOT / script).parent)
    try:
        runpy.run_path(str(ROOT / script), run_name="__main__")
    finally:
        sys.modules.pop("model", None)  # The Atari scripts import their neighbour of this name.
    assert int(capsys.readouterr().out.split()[0]) >= 1000
    weights = paddle.load(str(tmp_path / "weights"), return_numpy=True)
    assert all(
        np.abs(array).max() > 0 for name, array in weights.items() if name.endswith("bias")
    )  # They start at 0.


@pytest.mark.slow
def test_a_script_runs_as_a_program_whose_actor_is_another_process(tmp_path):
    command = [sys.executable, ROOT / "mujoco/a3c.py", "--steps", "500", "--actors", "1"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout.split()[0]) >= 500


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch, capsys, skip_without_particle_ids):
    if page.name in ("agents.md", "joint.md"):
        skip_without_particle_ids()
    if page.name == "export.md" and sys.version_info >= (3, 13):
        pytest.skip("paddle2onnx has no wheel for this Python")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    )
    runpy.run_path("example.py", run_name="__main__")
    assert capsys.readouterr().out


def test_the_settings_page_is_that_of_the_code(capsys):
    runpy.run_path(str(ROOT / "docs" / "make_settings.py"), run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs" / "settings.md").read_text(), "run `make docs`"
