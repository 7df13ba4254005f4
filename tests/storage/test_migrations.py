"""What any release has stored opens, acts as it did, and resumes."""

import json
import re
import shutil

import numpy as np
import paddle
import pytest
import safetensors.numpy
from crowd import Crowd
from toys import ROOT

import parl_agents as pa

DATA = ROOT / "tests" / "stored"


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


FORMAT_3 = json.loads((DATA / "format-3" / "expected.json").read_text())


@pytest.fixture(params=FORMAT_3)
def format_3(request, skip_without_particle_ids):
    """A run of release 0.4.0, what that release gave for it, and the keywords that open it."""
    if request.param == "qmix":
        skip_without_particle_ids()
    if request.param == "attention":
        return DATA / "own-env" / "attention", FORMAT_3["attention"], {"env": lambda: Crowd()}
    return DATA / "format-3" / request.param, FORMAT_3[request.param], {}


def as_arrays(tree):
    return (
        {key: as_arrays(part) for key, part in tree.items()} if isinstance(tree, dict) else np.float32(tree)
    )


def assert_close(found, expected):
    if isinstance(expected, dict):
        for key, part in expected.items():
            assert_close(found[key], part)
    else:
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_a_run_of_format_3_acts_as_it_did(format_3):
    """The last observations lie far outside the range of training."""
    stored, expected, given = format_3
    agent, obs = pa.load(stored), as_arrays(expected["obs"])
    step = agent.act(obs, greedy=True)
    assert_close(step.action, expected["action"])
    assert_close(agent.act(obs, step.state, greedy=True).action, expected["next_action"])
    assert_close(agent.act(obs).info, expected["info"])
    if "q_values" in expected:
        assert_close(agent.alg.model(paddle.to_tensor(obs)).numpy(), expected["q_values"])
    assert pa.evaluate(stored, 2, **given).returns == pytest.approx(expected["returns"], rel=1e-3)


def test_a_run_of_format_3_resumes_with_its_optimizer_and_buffer(format_3, tmp_path, caplog):
    stored, expected, given = format_3
    folder = shutil.copytree(stored, tmp_path / "run")
    saved = safetensors.numpy.load_file(max(folder.glob("checkpoints/step-*")) / "optimizer.safetensors")
    run = pa.resume(folder, quiet=True, **given)
    state = run.agent.get_state()
    for key, array in saved.items():
        np.testing.assert_array_equal(state[key], array)
    if held := expected.get("buffer"):
        [buffer] = run.agent.buffers
        rows = np.arange(buffer.cursor.oldest, buffer.cursor.end)
        assert (len(rows), buffer.cursor.steps) == (held["rows"], held["steps"])
        rewards = buffer.storage.get("reward", rows)[buffer.storage.get("next", rows) != -1]
        assert rewards.sum() == pytest.approx(held["reward_sum"])
        if held["priority_sum"]:
            assert buffer.get_priorities().sum() == pytest.approx(held["priority_sum"])
    summary = pa.resume(folder, run.summary["steps"] + 1, quiet=True, **given).summary
    assert summary["updates"] > expected["updates"] and "replay buffer" not in caplog.text
