"""What goes to a cluster's hosts and comes back, and how their copy of the library is compared with ours."""

import importlib
import shutil
import sys
import traceback

import gymnasium
import numpy as np
import pytest
from toys import ROOT, wire

import parl_agents as pa
from parl_agents.algorithms import IMPALA
from parl_agents.cluster import host
from parl_agents.cluster.shipping import Shipment, Wire
from parl_agents.models import DefaultModel

FILES = """
outside/id_rsa outside/private.py outside/shared.py
project/shipped/__init__.py project/shipped/worlds/later.py project/shipped/worlds/map.csv
project/shipped/credentials.json project/shipped/id_rsa project/shipped/.env project/shipped/.old/a.py
project/shipped/env/pyvenv.cfg project/shipped/env/lib.py
project/scripts/lone.py project/scripts/beside.py project/scripts/table.csv
project/data/a.npy project/data/deep/b.npy project/data/.token
target/pipped.py target/pipped-1.dist-info/RECORD
"""
LINKS = {
    "shipped/private.py": "outside/private.py",
    "shipped/shared.py": "outside/shared.py",
    "shipped/folder": "outside",
    "shipped/disguised.py": "project/shipped/id_rsa",
    "scripts/linked.py": "outside/private.py",
    "data/key.npy": "outside/id_rsa",
    "data/folder": "outside",
}


@pytest.fixture
def sent(tmp_path, monkeypatch):
    """Gives the names under which the files of a project arrive, for some patterns."""
    for name in FILES.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"# {tmp_path / name}")
    for name, target in LINKS.items():
        (tmp_path / "project" / name).symlink_to(tmp_path / target)
    monkeypatch.chdir(tmp_path / "project")
    for folder in ("target", "project/scripts", "project"):
        monkeypatch.syspath_prepend(tmp_path / folder)
    for name in (names := ("shipped", "shipped.shared", "lone", "pipped")):
        importlib.import_module(name)
    yield lambda *patterns: {
        name for name, content in Shipment(patterns).files.items() if bytes(tmp_path) in content
    }
    for name in names:
        del sys.modules[name]


def test_only_source_is_sent_and_a_link_that_leads_out_only_if_it_was_imported(sent):
    in_package = {f"shipped/{name}.py" for name in ("__init__", "worlds/later", "shared")}
    assert sent() == in_package | {"lone.py", "beside.py"}


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("shipped/worlds/map.csv", {"shipped/worlds/map.csv"}),
        ("./data", {"data/a.npy", "data/deep/b.npy"}),
        ("data/*.npy", {"data/a.npy"}),
        ("data/**", {"data/a.npy", "data/deep/b.npy"}),
        ("data/key.npy", {"data/key.npy"}),
        ("scripts/table.csv", {"scripts/table.csv", "table.csv"}),
    ],
)
def test_a_named_file_keeps_its_place_and_a_wildcard_follows_no_link_out(sent, pattern, names):
    assert sent(pattern) - sent() == names


@pytest.mark.parametrize(
    ("pattern", "message"), [("data/*.csv", "matches no file"), ("../outside/id_rsa", "is neither")]
)
def test_a_name_that_cannot_be_sent_is_refused(sent, pattern, message):
    with pytest.raises(pa.InputError, match=message):
        sent(pattern)


def test_a_file_that_a_job_lacks_is_named_with_its_cure(sent, tmp_path, monkeypatch):
    shipment = Shipment()
    (job := tmp_path / "job").mkdir()

    def advice(read, path):
        with monkeypatch.context() as patch, pytest.raises(OSError) as caught:
            patch.chdir(job)
            read(path)
        return shipment.advice("".join(traceback.format_exception(caught.value)))

    assert "cluster_files=['shipped/worlds/map.csv']" in advice(open, job / "shipped/worlds/map.csv")
    assert "cluster_files=['scripts/table.csv']" in advice(np.loadtxt, "table.csv")
    assert advice(open, "nowhere.csv") is None
    assert "the same path" in shipment.advice(f"FileNotFoundError: '{tmp_path}/outside/id_rsa'")
    assert shipment.advice("ValueError: 'data/a.npy' has the wrong shape") is None


def test_the_cure_comes_first_and_the_traceback_is_cut_to_the_users_frame(sent):
    try:
        importlib.import_module("rare_module")
    except ImportError:
        cure, frame, exception = Shipment().advice(traceback.format_exc()).splitlines()
    assert "lacks the module 'rare_module'. Install it on every host" in cure and __file__ in frame
    assert exception == "ModuleNotFoundError: No module named 'rare_module'"


def test_the_library_is_compared_by_its_code_whatever_the_line_endings(tmp_path, monkeypatch):
    actor = host._server_class()()
    ours, theirs = actor.library(), tmp_path / "parl_agents"
    shutil.copytree(ROOT / "parl_agents", theirs, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(importlib.resources, "files", lambda package: theirs)
    (theirs / "errors.py").write_bytes((theirs / "errors.py").read_bytes().replace(b"\n", b"\r\n"))
    assert actor.check(ours) is None
    (theirs / "recipes" / "ppo.yaml").write_text("{}")
    assert "differs from the copy here, in recipes/ppo.yaml." in actor.check(ours)


class Noise(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(256, size=(32, 32, 3), dtype=np.uint8), {}

    def step(self, action):
        return self.reset()[0], 0.0, self.np_random.random() < 0.2, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings", "frame_bytes"),
    [
        ("PongNoFrameskip-v4", {"frame_size": 42, "frame_stack": 4}, 42 * 42),
        (Noise, {"frame_stack": 3}, 3 * 32 * 32),
        (Noise, {}, 3 * 32 * 32),
    ],
)
def test_each_frame_crosses_the_wire_once(env, settings, frame_bytes):
    _, actors = wire(IMPALA, DefaultModel, env, num_envs=2, rollout_steps=20, env_settings=settings)
    sender, receiver = (Wire(settings.get("frame_stack", 1)) for _ in range(2))
    with actors:
        for _ in range(3):
            data = sender.encode(experience := actors.next())
            received = receiver.decode(data).rollouts[0].obs
            np.testing.assert_array_equal(received, experience.rollouts[0].obs, strict=True)
    assert 40 * frame_bytes < len(data) < 40 * frame_bytes + 3500
