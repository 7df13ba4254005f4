"""What goes to a cluster's hosts, and how their copy of the library is compared with ours."""

import importlib
import shutil
import sys
import traceback

import numpy as np
import pytest
from toys import ROOT

import parl_agents as pa
from parl_agents.actors.cluster import host
from parl_agents.actors.cluster.shipping import Shipment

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
    ("pattern", "message"), [("data/*.csv", "matches no file"), ("../outside/id_rsa", "lies neither")]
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


def test_the_library_is_compared_by_its_code_whatever_the_line_endings(tmp_path, monkeypatch):
    actor = host._actor_class()()
    ours, theirs = actor.library(), tmp_path / "parl_agents"
    shutil.copytree(ROOT / "parl_agents", theirs, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(importlib.resources, "files", lambda package: theirs)
    (theirs / "errors.py").write_bytes((theirs / "errors.py").read_bytes().replace(b"\n", b"\r\n"))
    assert actor.check(ours) is None
    (theirs / "recipes" / "ppo.yaml").write_text("{}")
    assert "other code there than here, in recipes/ppo.yaml." in actor.check(ours)
