"""The all-reduce of data-parallel learning, with a thread for each worker, on both transports."""

import contextlib
import os
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from parl_agents.actors import local_mesh
from parl_agents.backend.mesh import GroupBroken
from parl_agents.cluster import programs
from parl_agents.cluster.keys import Key
from parl_agents.cluster.xparl import Site, client_socket

LOOPBACK = "127.0.0.7"


def new_key(path):
    path.touch(0o600)
    path.write_text(secrets.token_hex())
    return Key(path)


@pytest.fixture(params=["local", "cluster"])
def new_mesh(request, monkeypatch, tmp_path):
    module, kind = local_mesh, local_mesh.LocalMesh
    if request.param == "cluster":
        pytest.importorskip("zmq")
        from parl_agents.cluster import mesh as module

        site, kind = Site(LOOPBACK, new_key(tmp_path / "key")), module.ClusterMesh
        monkeypatch.setattr(programs, "site_of_job", lambda: site)
    with contextlib.ExitStack() as opened:

        def new_mesh(seconds=30):
            monkeypatch.setattr(module, "SECONDS_TO_WAIT", seconds)
            return opened.enter_context(contextlib.closing(kind()))

        yield new_mesh


def together(meshes, work):
    """What each worker's `work` gives, or the `GroupBroken` at which it hangs up."""

    def run(mesh):
        try:
            mesh.join([one.address for one in meshes])
            return work(mesh)
        except GroupBroken as error:
            mesh.close()
            return error

    with ThreadPoolExecutor(len(meshes)) as threads:
        return list(threads.map(run, meshes))


@pytest.mark.parametrize("size", [1, 2, 5])
def test_all_workers_get_the_same_bits_of_each_sum(new_mesh, size):
    rng = np.random.default_rng(0)
    rounds = [rng.standard_normal((size, length), np.float32) for length in (1, 3, 100_003, 7, 300_000) * 3]

    def work(mesh):
        for own in (arrays := [rows[mesh.rank].copy() for rows in rounds]):
            mesh.all_reduce(own)
        return np.concatenate(arrays), mesh.all_gather(np.array([mesh.rank, 7]))

    results = together([new_mesh() for _ in range(size)], work)
    np.testing.assert_allclose(results[0][0], np.hstack(rounds).sum(0, float), atol=1e-5)
    for sums, gathered in results:
        assert sums.tobytes() == results[0][0].tobytes()
        assert gathered.tolist() == [[rank, 7] for rank in range(size)]


@pytest.mark.parametrize(
    ("seconds", "odd_one", "message"),
    [
        (30, lambda mesh: mesh.close(), "hung up|Broken pipe|reset"),
        (30, lambda mesh: mesh.all_reduce(np.ones(30)), "different sizes|hung up|Broken pipe|reset"),
        (0.5, lambda mesh: None, "waiting"),
    ],
    ids=["lost", "out of step", "frozen"],
)
def test_a_worker_that_fails_breaks_the_group(new_mesh, seconds, odd_one, message):
    def work(mesh):
        return mesh.all_reduce(np.ones(9)) if mesh.rank else odd_one(mesh)

    _, found = together([new_mesh(seconds), new_mesh(seconds)], work)
    with pytest.raises(GroupBroken, match=message):
        raise found


def sum_of_ones(mesh):
    mesh.all_reduce(ones := np.ones(2))
    return ones.tolist()


@pytest.mark.parametrize("new_mesh", ["cluster"], indirect=True)
def test_a_sender_without_the_key_neither_changes_a_sum_nor_breaks_the_group(new_mesh, tmp_path):
    import zmq

    meshes = [new_mesh(), new_mesh()]
    assert meshes[0].address.startswith(f"{LOOPBACK}:")
    for key in (None, new_key(tmp_path / "other")):
        with client_socket(key, zmq.DEALER) as stranger:
            with stranger.get_monitor_socket(zmq.EVENT_DISCONNECTED) as ends:
                stranger.connect(f"tcp://{meshes[0].address}")
                stranger.send_multipart([b"1", np.full(1, 100.0).tobytes()])
                is_turned_away = ends.poll(10_000)
                stranger.disable_monitor()
            assert is_turned_away
    assert together(meshes, sum_of_ones) == [[2, 2], [2, 2]]


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can act as another user.")
@pytest.mark.parametrize("new_mesh", ["local"], indirect=True)
def test_another_user_of_the_machine_gets_no_shared_memory(new_mesh):
    meshes = [new_mesh(), new_mesh()]
    with socket.socket(socket.AF_UNIX) as stranger:
        os.seteuid(65534)
        try:
            stranger.connect(meshes[0].address)
        finally:
            os.seteuid(0)
        assert together(meshes, sum_of_ones) == [[2, 2], [2, 2]]
        assert socket.recv_fds(stranger, 4, 2)[:2] == (b"", [])
