"""The cluster's key and its connections, on loopback."""

import subprocess
import sys
import threading
import time

import pytest

import parl_agents as pa
from parl_agents.cluster import keys, programs, xparl
from parl_agents.cluster.keys import Key
from parl_agents.cluster.xparl import HungUp, Site

zmq = pytest.importorskip("zmq")
SECRET = b"a secret that is long enough"


@pytest.fixture
def key(tmp_path):
    def key(content, mode=0o600):
        (path := tmp_path / f"key{len(list(tmp_path.iterdir()))}").write_bytes(content)
        path.chmod(mode)
        return Key(path)

    return key


def test_a_key_file_is_taken_as_editors_save_it_and_refused_if_it_is_no_secret(key, tmp_path):
    assert key(b"\xef\xbb\xbf" + SECRET + b"\r\n").client == key(SECRET).client != key(SECRET + b"!").client
    for content, mode, message in [
        (SECRET, 0o644, "chmod 600"),
        (SECRET, 0o660, "chmod"),
        (b"\n", 0o600, "empty"),
        (SECRET[:19], 0o600, "weak"),
        (b"password" * 8, 0o600, "weak"),
        (b"abcdefghijklmnopqrstuvwxyz0123456789", 0o600, "weak"),
    ]:
        with pytest.raises(pa.InputError, match=message):
            key(content, mode)
    for path in (tmp_path / "none", tmp_path):
        with pytest.raises(pa.InputError, match="Cannot read the key file"):
            Key(path)


def test_only_false_stands_for_no_key_and_the_default_one_is_made_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    path = tmp_path / "parl-agents" / "cluster.key"
    assert xparl.read_key(False) is None
    for choice, message in [
        (None, f"{path}.*--no-key"),
        ("", "cluster_key must"),
        (True, "cluster_key must"),
    ]:
        with pytest.raises(pa.InputError, match=message):
            xparl.read_key(choice)
    keys.make(path)
    first = xparl.read_key(None)
    keys.make(path)
    keys.make(tmp_path / "other")
    assert first.client == xparl.read_key(path).client != xparl.read_key(tmp_path / "other").client
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_server_hears_only_clients_with_its_key(key):
    ours, other, half = key(SECRET), key(SECRET + b"!"), key(SECRET)
    half.client = other.client  # It knows the server's public key.
    server, address = Site("127.0.0.1", ours).listen(zmq.REP)
    with server:
        for wrong in (None, other, half):
            with pytest.raises(HungUp):
                xparl.ask(address, wrong, b"stranger", seconds=60)
        echo = threading.Thread(target=lambda: server.send(server.recv()), daemon=True)
        echo.start()
        assert xparl.ask(address, ours, b"friend", seconds=60) == [b"friend"]
        echo.join()


def test_only_heartbeats_with_the_key_keep_a_program_alive(key, monkeypatch):
    monkeypatch.setattr(programs, "_SECONDS_BETWEEN_HEARTBEATS", 0.05)
    ours, other, ends = key(SECRET), key(SECRET + b"!"), []
    listener = programs.HeartbeatListener(Site("127.0.0.1", ours), lambda: ends.append("listener"))
    heard_at = listener._heard_at
    programs.HeartbeatSender(other, listener.get_address(), ends.append, ["stranger"]).run()
    assert listener._heard_at == heard_at
    sender = programs.HeartbeatSender(ours, listener.get_address(), ends.append, ["friend"])
    sender.start()
    while listener._heard_at == heard_at:
        time.sleep(0.01)
    assert ends == ["stranger"]
    monkeypatch.setattr(programs, "_SECONDS_WITHOUT_HEARTBEAT", 0.0)
    listener.run()
    sender.join()
    assert sorted(ends) == ["friend", "listener", "stranger"]


def test_localhost_finds_a_master_on_another_address_and_one_of_an_earlier_release_is_refused(key):
    ours = key(SECRET)
    server, address = Site("127.0.0.2", ours).listen(zmq.REP)
    versions = [b"[NORMAL]", b"2.2.1", *(b"%d" % one for one in sys.version_info[:2]), b"None"]

    def answer():
        server.linger = 10_000
        with server:
            for added in ([xparl.KEYED_HEARTBEATS], []):
                server.recv()
                server.send_multipart(versions + added)

    threading.Thread(target=answer, daemon=True).start()
    assert xparl.check_master(address.replace("127.0.0.2", "localhost"), ours.path).address == address
    with pytest.raises(pa.InputError, match="earlier version"):
        xparl.check_master(address, ours.path)


def test_a_client_with_a_key_does_not_talk_to_a_server_without(key):
    with zmq.Context.instance().socket(zmq.REP) as server:
        address = f"127.0.0.1:{server.bind_to_random_port('tcp://127.0.0.1')}"
        with pytest.raises(pa.InputError, match=r"another key than the one in .*, or no key.*--no-key"):
            xparl.check_master(address, key(SECRET).path)
        assert not server.poll(0)


JOBS_THAT_END = """
import types, zmq
from parl_agents.cluster import host, xparl

client = types.SimpleNamespace(files=b"", jobs=set(), master=xparl.Master("", None))
context = zmq.Context()
for number in range(300):
    server = context.socket(zmq.REP)
    address = f"127.0.0.1:{server.bind_to_random_port('tcp://127.0.0.1')}"
    job = host.Job(client, types.SimpleNamespace(job_address=address))
    job.connect(f"tcp://{address}")
    job.send_multipart([b"call"])
    assert server.poll(30_000), f"deaf after {number} jobs"
    server.send(server.recv())
    assert job.recv_multipart() == [b"call"]
    server.close(0)
    xparl.ask = lambda *_, **__: None  # The port is free again, so nothing more is sent to it.
    job.close()
"""


@pytest.mark.slow
def test_jobs_that_end_as_they_are_closed_leave_the_process_able_to_connect():
    result = subprocess.run(
        [sys.executable, "-c", JOBS_THAT_END], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
