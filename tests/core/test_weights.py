"""Files of weights are read as arrays, and run nothing."""

import pickle
import sys

import numpy as np
import paddle
import pytest

import parl_agents as pa
from parl_agents.core.weights import read_weights

ARRAYS = {
    "matrix": np.arange(6, dtype=np.float32).reshape(2, 3),
    "transposed": np.arange(6.0).reshape(2, 3).T,
    "count": np.array(7),
    "empty": np.zeros((0, 2), bool),
    "big-endian": np.arange(3, dtype=">i4"),
    "scalar": np.float32(0.5),
}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_are_read_as_they_were(tmp_path, protocol):
    (path := tmp_path / "weights").write_bytes(pickle.dumps(ARRAYS, protocol))
    found = read_weights(path)
    assert list(found) == list(ARRAYS)
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


@pytest.mark.parametrize("beside", [{}, {"count": np.array(7)}])
def test_paddles_own_files_are_read(tmp_path, beside):
    tensors = paddle.nn.BatchNorm1D(3).state_dict()
    tensors.update(beside)
    paddle.save(tensors, path := str(tmp_path / "model.pdparams"))
    np.testing.assert_equal(read_weights(path), {name: np.array(one) for name, one in tensors.items()})


def test_restore_imports_nothing_that_a_file_names(tmp_path, monkeypatch):
    (tmp_path / "colleagues_code.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    (path := tmp_path / "weights").write_bytes(b"ccolleagues_code\nThing\n)R.")
    with pytest.raises(pa.InputError, match=r"would run colleagues_code\.Thing"):
        pa.Agent(pa.Algorithm(paddle.nn.Linear(1, 1))).restore(path)
    assert "colleagues_code" not in sys.modules


@pytest.mark.parametrize(
    "data",
    [b"", b"text", *map(pickle.dumps, ([1], {"a": "b"}, {"a": np.array([None])})), pickle.dumps(ARRAYS)[:99]],
)
def test_other_files_are_refused(tmp_path, data):
    (path := tmp_path / "weights").write_bytes(data)
    with pytest.raises(pa.InputError, match="no file of weights"):
        read_weights(path)


def test_a_subclass_checks_the_arrays_before_any_is_restored(tmp_path):
    class Picky(pa.Agent):
        def _from_saved(self, weights, path):
            raise pa.InputError(f"{path} has {sorted(weights)}")

    pa.Agent(pa.Algorithm(paddle.nn.Linear(1, 1))).save(path := tmp_path / "weights")
    before = (agent := Picky(pa.Algorithm(paddle.nn.Linear(1, 1)))).get_weights()
    with pytest.raises(pa.InputError, match=r"weights has \['bias', 'weight'\]"):
        agent.restore(path)
    np.testing.assert_equal(agent.get_weights(), before)
