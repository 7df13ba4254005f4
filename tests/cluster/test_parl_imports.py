"""PARL beside the current pyarrow and protobuf, which the `dev` extra installs."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("parl")


def test_parl_works_beside_a_current_pyarrow_and_leaves_it_alone():
    import parl
    import pyarrow
    from parl.remote import communication, worker

    import parl_agents as pa

    assert not hasattr(pyarrow, "serialize") and pyarrow.array([1, 2]).sum().as_py() == 3
    assert issubclass(pa.Model, parl.Model)
    assert communication.loads_return(communication.dumps_return({"a": (1, 2)})) == {"a": (1, 2)}
    assert worker.get_version("pyarrow") is None  # So a host with it can join one without.


def test_parls_heartbeats_have_their_bytes_on_a_current_and_compiled_protobuf():
    from google import protobuf
    from google.protobuf.internal import api_implementation
    from parl.remote.grpc_heartbeat import heartbeat_pb2

    assert int(protobuf.__version__.partition(".")[0]) >= 6 and api_implementation.Type() != "python"
    request = heartbeat_pb2.Request(client_id="a", tag=b"b", instance_id="c", extra_msg="d")
    assert request.SerializeToString() == b"\x0a\x01a\x12\x01b\x22\x01c\x42\x01d"
    assert heartbeat_pb2.Reply.FromString(b"\x0a\x01b").tag == b"b"


@pytest.mark.slow
def test_parl_imports_after_both_in_a_process_without_parl_agents(tmp_path):
    """So do xparl's own master, workers and jobs."""
    program = """
import sys
sys.modules["paddle"] = None
sys.modules["scipy.signal"] = sys  # PARL would spend most of this test on importing it.
import pyarrow, google.protobuf.any_pb2, parl.remote
assert sys.modules["pyarrow"] is pyarrow and "parl_agents" not in sys.modules
"""
    env = os.environ | {"XPARL_igonre_core": "true"}
    done = subprocess.run([sys.executable, "-c", program], env=env, cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
