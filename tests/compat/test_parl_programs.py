"""The rules of `compat.remote_class`, on threads of this process. test_cluster.py runs it in jobs."""

import pickle
import queue
import re
import threading

import pytest
from toys import ROOT

import parl_agents as pa
from parl_agents import compat
from parl_agents.cluster import remote_objects
from parl_agents.compat import remote
from parl_agents.workers.links import Link, Server, Waiting

errors = pytest.importorskip("parl.remote.exceptions")
GATE = threading.Event()


class ThreadLink(Link):
    """An actor in a thread. A job for each exception would take seconds to start."""

    def __init__(self, pickled_spec, deliver):
        self.requests, self.stopped = queue.SimpleQueue(), threading.Event()
        self.request = self.requests.put

        def serve(server):
            deliver(self, server.start(pickled_spec))
            while request := self.requests.get():
                deliver(self, server.answer(request))

        threading.Thread(target=serve, args=(Server(),), daemon=True).start()

    def stop(self):
        self.stopped.set()
        self.requests.put(None)

    request = join = lambda *_: None


class ThreadHost(list):
    def start(self, pickled_spec, deliver):
        self.append(ThreadLink(pickled_spec, deliver))
        return self[-1]

    def explained(self, message):
        return message


@pytest.fixture
def links(monkeypatch):
    host = ThreadHost()
    monkeypatch.setattr(remote, "_host_of", lambda pid: host)
    monkeypatch.setattr(pa._runtime, "_most_cores", pa._runtime._most_cores)
    GATE.clear()
    return host


class Counter:
    unit = "m"

    def __init__(self, count=0):
        self.count = int(count)

    @property
    def double(self):
        return 2 * self.count

    def add(self, name):
        self.count += name
        self.last = name
        return self.count

    def wait(self):
        return GATE.wait(60)

    def lock(self):
        return threading.Lock()


@pytest.mark.parametrize("wait", [True, False])
def test_attributes_are_read_and_set_and_deletion_frees_the_cpu(links, wait):
    cls = compat.remote_class(wait=wait)(Counter)
    counter = cls(count=1)
    counter.count += 2
    result = counter.add(name=4)
    assert (result if wait else result.get()) == 7 and isinstance(counter, cls)
    assert (counter.last, counter.double, counter.unit) == (4, 14, "m")
    assert not links[0].stopped.is_set()
    del counter
    assert links[0].stopped.wait(60)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda counter: counter.add("x"), errors.RemoteError, r"(?s)`add`.*self.count \+= name.*TypeError"),
        (lambda counter: counter.subtract(), errors.RemoteAttributeError, "subtract"),
        (lambda counter: counter.lock(), errors.RemoteSerializeError, "lock"),
        (lambda counter: setattr(counter, "double", 1), errors.RemoteAttributeError, "double"),
    ],
)
def test_an_exception_has_parls_class_and_ends_the_object(links, call, error, text):
    counter = compat.remote_class(Counter)()
    for attempt in (call, lambda counter: counter.count):
        with pytest.raises(errors.RemoteError, match=text) as caught:
            attempt(counter)
        assert caught.type is error and links[0].stopped.is_set()


def test_a_traceback_names_the_file_of_a_class_that_travels_by_value(links):
    class Local:
        def fail(self):
            raise KeyError("the cause")

    with pytest.raises(
        errors.RemoteError, match=rf'{re.escape(__file__)}", line \d+, in fail\s+raise KeyError'
    ):
        compat.remote_class(Local)().fail()


def test_an_object_that_cannot_be_made_raises(links):
    with pytest.raises(compat.remote.RemoteError, match=r"(?s)__init__.*ValueError"):
        compat.remote_class(Counter)("x")
    with pytest.raises(errors.RemoteSerializeError):
        compat.remote_class(Counter)(threading.Lock())
    counter = compat.remote_class(wait=False)(Counter)("x")
    for _ in range(2):
        with pytest.raises(errors.FutureFunctionError, match="ValueError"):
            counter.add(1)


def test_a_future_gives_its_result_once_and_outlives_its_object(links):
    future = compat.remote_class(wait=False)(Counter)().wait()
    assert future.empty() and not links[0].stopped.is_set()
    for get in (future.get_nowait, lambda: future.get(timeout=0.01)):
        with pytest.raises(errors.FutureObjectEmpty):
            get()
    GATE.set()
    assert links[0].stopped.wait(60) and not future.empty() and future.get_nowait() is True
    with pytest.raises(errors.FutureGetRepeatedlyError):
        future.get()
    failed = compat.remote_class(wait=False)(Counter)().add("x")
    for _ in range(2):
        with pytest.raises(errors.FutureFunctionError, match="TypeError"):
            failed.get()


def test_an_object_that_gets_no_cpu_raises(links, monkeypatch):
    monkeypatch.setattr(remote_objects, "_SECONDS_FOR_A_CPU", 0.01)
    monkeypatch.setattr(Server, "start", lambda *_: Waiting("all are taken"))
    with pytest.raises(errors.ResourceError, match="all are taken"):
        compat.remote_class(Counter)()


def test_the_manuals_example_prints_what_it_says(links, monkeypatch, capsys):
    monkeypatch.setattr(compat, "connect", lambda address: None)
    exec(
        re.search(r"```py\n(.*?)```", (ROOT / "docs/guides/parl.md").read_text(), re.S)[1],
        {"__name__": "manual"},
    )
    assert capsys.readouterr().out == "[30, 6]\n"


@compat.remote_class
class Base:
    pass


def test_a_decorated_class_can_be_a_base_and_travels_by_name():
    class Derived(Base):
        pass

    assert Derived.__bases__ == (Base._original,) and pickle.loads(pickle.dumps(Base)) is Base


def test_window_and_time_stats_give_what_parls_do():
    from parl.utils.window_stat import WindowStat

    ours, theirs, timer = compat.WindowStat(3), WindowStat(3), compat.TimeStat(2)
    for value in (9, -1, 2, 5, 4):
        assert all(getattr(ours, name) == getattr(theirs, name) for name in ("mean", "min", "max", "count"))
        with timer:
            ours.add(value)
            theirs.add(value)
    assert 0 < timer.min <= timer.mean <= timer.max
