"""What was written against release 3132ea5, or stored by it, still works."""

import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from toys import ROOT

import parl_agents as pa

DATA = ROOT / "tests" / "data"
PROGRAMS = {
    section.partition("\n")[0]: "\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL))
    for section in (DATA / "release-3132ea5.md").read_text().split("\n## ")[1:]
}


@pytest.mark.parametrize("page", [name for name in PROGRAMS if name.endswith(".md")])
def test_the_examples_of_its_manual_run(page, tmp_path, monkeypatch, capsys, skip_without_particle_ids):
    if page == "docs/agents.md":
        skip_without_particle_ids()
    if page == "docs/export.md" and sys.version_info >= (3, 13):
        pytest.skip("paddle2onnx has no wheel for this Python")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(PROGRAMS[page])
    runpy.run_path("example.py", run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    "script", [name for name in PROGRAMS if name.endswith(".py") and name != "atari/model.py"]
)
def test_its_scripts_train(script, tmp_path):
    (tmp_path / "script.py").write_text(PROGRAMS[script])
    (tmp_path / "model.py").write_text(PROGRAMS["atari/model.py"])
    command = [sys.executable, "script.py", "--steps", "1000"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout.split()[0]) >= 1000


@pytest.mark.parametrize(
    "stored",
    sorted(path.parent for path in DATA.glob("format-[12]/*/config.yaml")),
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
@pytest.mark.filterwarnings("error:.*begins anew")
def test_a_stored_run_resumes_with_its_optimizer(stored, tmp_path, skip_without_particle_ids):
    if stored.name == "team":
        skip_without_particle_ids()
    folder = shutil.copytree(stored, tmp_path / "run")
    flat = safetensors.numpy.load_file(max(folder.glob("checkpoints/step-*")) / "optimizer.safetensors")
    run = pa.resume(folder, quiet=True)
    state = run.agent.get_state()
    for key, array in flat.items():
        if found := re.fullmatch(r"(.*?)(?:(actor|critic|model)/)?0/(\w+)", key):
            policy, optimizer, kind = found.groups(default="model")
            parts = [
                state[name]
                for name in state
                if re.fullmatch(f"{policy}optimizer:{optimizer}:.*:{kind}", name)
            ]
            np.testing.assert_array_equal(
                parts[0] if kind.endswith("pow_acc") else np.concatenate(parts, None), array
            )
        else:
            np.testing.assert_array_equal(state[key], array)
    steps = run.summary["steps"] + 64
    assert pa.resume(folder, steps, quiet=True).summary["steps"] >= steps
