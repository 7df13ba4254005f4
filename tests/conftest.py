import collections
import itertools
import sys

import pytest

import parl_agents as pa
from parl_agents._runtime import seed_everything


@pytest.fixture(autouse=True, scope="session")
def home(tmp_path_factory):
    """The signing key goes into a home folder of the tests' own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("XDG_CONFIG_HOME", raising=False)
        yield


@pytest.fixture(autouse=True)
def seeded():
    seed_everything(0)


@pytest.fixture
def train(tmp_path):
    """`pa.train`, quiet and in this process, into a new folder each time."""
    numbers = itertools.count()

    def train(algorithm, env, **settings):
        defaults = {"out": tmp_path / f"run{next(numbers)}", "quiet": True, "actors": 0}
        return pa.train(algorithm, env, **defaults | settings)

    return train


@pytest.fixture
def skip_without_particle_ids():
    def skip():
        if sys.version_info < (3, 11):
            pytest.skip("mpe2 registers its ids from version 1.2 on, which needs Python 3.11")

    return skip


@pytest.fixture
def warned(recwarn):
    """Gives the text of the user warnings so far."""
    return lambda: "\n".join(str(one.message) for one in recwarn if one.category is UserWarning)


@pytest.fixture
def fast_paths(monkeypatch):
    """Counts how often each runs."""
    from parl_agents.backend import dnnl, graphs, optimizer

    counts = collections.Counter()

    def count(name, kind, method):
        original = getattr(kind, method)
        monkeypatch.setattr(kind, method, lambda *given: counts.update([name]) or original(*given))

    count("graphs", graphs.Graph, "run")
    count("oneDNN", dnnl.Program, "run")
    count("flat optimizer", optimizer._Flat, "step")
    return counts


@pytest.fixture
def inline_workers(monkeypatch):
    """Run the actors in this process, for tests that are not about processes. Each saves an interpreter."""
    from inline import InlineHost

    monkeypatch.setattr("parl_agents.actors.hosts.ProcessHost", InlineHost)
