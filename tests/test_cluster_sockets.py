"""The cluster's key and its connections, on loopback."""

import subprocess
import sys
import threading

import pytest

import parl_agents as pa
from parl_agents.actors.cluster import xparl
from parl_agents.actors.cluster.sockets import HungUp, Key, KeyedZmq

zmq = pytest.importorskip("zmq")
SECRET = b"a secret that is long enough"


@pytest.fixture
def key(tmp_path):
    def key(content, mode=0o600):
        (path := tmp_path / f"key{len(list(tmp_path.iterdir()))}").write_bytes(content)
        path.chmod(mode)
        return Key(path)

    return key


def test_a_key_file_is_taken_as_editors_save_it_and_refused_if_it_is_no_secret(key, tmp_path, warned):
    assert key(b"\xef\xbb\xbf" + SECRET + b"\r\n").client == key(SECRET).client != key(SECRET + b"!").client
    assert not warned() and key(b"hunter2") and "short enough to be guessed" in warned()
    for content, mode, message in [
        (SECRET, 0o644, "chmod 600"),
        (SECRET, 0o660, "chmod"),
        (b"\n", 0o600, "empty"),
    ]:
        with pytest.raises(pa.InputError, match=message):
            key(content, mode)
    for path in (tmp_path / "none", tmp_path):
        with pytest.raises(pa.InputError, match="Cannot read the key file"):
            Key(path)


def test_a_server_hears_only_clients_with_its_key(key):
    ours, other, half = key(SECRET), key(SECRET + b"!"), key(SECRET)
    half.client = other.client  # It knows the server's public key.
    program = KeyedZmq(ours)
    with program.Context().socket(zmq.REP) as server:
        address = f"127.0.0.1:{server.bind_to_random_port('tcp://127.0.0.1')}"
        for wrong in (None, other, half):
            with pytest.raises(HungUp):
                xparl.ask(address, wrong, b"stranger", seconds=60)
        echo = threading.Thread(target=lambda: server.send(server.recv()), daemon=True)
        echo.start()
        assert xparl.ask(address, ours, b"friend", seconds=60) == [b"friend"]
        echo.join()
    program._authenticator.stop()


def test_a_client_with_a_key_does_not_talk_to_a_server_without(key):
    with zmq.Context.instance().socket(zmq.REP) as server:
        address = f"127.0.0.1:{server.bind_to_random_port('tcp://127.0.0.1')}"
        with pytest.raises(pa.InputError, match=r"another key than that in .*, or none"):
            xparl.check_master(address, key(SECRET).path)
        assert not server.poll(0)


JOBS_THAT_END = """
import types, zmq
from parl_agents.actors.cluster import xparl

client = types.SimpleNamespace(files=b"", jobs=set(), master=xparl.Master("", None))
context = zmq.Context()
for number in range(300):
    server = context.socket(zmq.REP)
    address = f"127.0.0.1:{server.bind_to_random_port('tcp://127.0.0.1')}"
    job = xparl.Job(client, types.SimpleNamespace(job_address=address))
    job.connect(f"tcp://{address}")
    job.send_multipart([b"call"])
    assert server.poll(30_000), f"deaf after {number} jobs"
    server.send(server.recv())
    assert job.recv_multipart() == [b"call"]
    server.close(0)
    xparl.ask = lambda *_, **__: None  # The port is free again, so nothing more is sent to it.
    job.close()
"""


def test_jobs_that_end_as_they_are_closed_leave_the_process_able_to_connect():
    result = subprocess.run(
        [sys.executable, "-c", JOBS_THAT_END], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
