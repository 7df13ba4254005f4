"""Checking a dataset's arrays, and the transitions that they give."""

import tracemalloc

import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from toys import Strict

import parl_agents as pa
from parl_agents.data.columns import KEYS
from parl_agents.data.dataset import Dataset
from parl_agents.storage import dataset_files


def episodes():
    """Three steps to a terminal, three to a time limit, and two more. Each row holds its number."""
    rows = np.arange(8)
    return {
        "observations": rows[:, None] * np.float32([1, 1, 1]),
        "actions": np.linspace(-2, 2, 8, dtype=np.float32)[:, None],
        "rewards": rows.astype(np.float32),
        "terminals": rows == 2,
        "timeouts": rows == 5,
    }


def opened(source, held_out=0.0, needs_next=True):
    columns = dataset_files.read(source)
    columns.check_form(KEYS[:4])
    return Dataset(columns, *columns.own_spaces(), needs_next, held_out)


def everything(dataset):
    return dataset.transitions(np.concatenate(list(dataset.pieces())), 0.5)


def test_no_transition_crosses_an_end_and_a_time_limit_is_no_terminal():
    batch = everything(opened(episodes()))
    assert batch.reward.tolist() == [0, 1, 2, 3, 4, 6]
    assert batch.discount.tolist() == [0.5, 0.5, 0, 0.5, 0.5, 0.5]
    assert batch.next_obs[batch.discount > 0, 0].tolist() == [1, 2, 4, 5, 7]

    following = episodes()["observations"] + np.array([1, 1, 1, 1, 1, 50, 1, 70])[:, None]
    batch = everything(dataset := opened(episodes() | {"next_observations": following}))
    assert batch.next_obs[[5, 7], 0].tolist() == [55, 77] and batch.discount[[5, 7]].all()
    [rollout] = dataset.rollouts()
    assert rollout.truncated.nonzero()[0].tolist() == [5, 7] and rollout.final_obs[:, 0].tolist() == [55, 77]
    assert opened(episodes(), needs_next=False).steps == 8


def test_all_ways_of_saving_give_the_same(tmp_path):
    clean = episodes()
    loose = {key: array.astype(float).reshape(8, -1) for key, array in clean.items()}
    loose |= {"actions": loose["actions"][:, 0], "infos/qpos": np.zeros(3)}
    np.savez_compressed(tmp_path / "a.npz", **loose)
    with h5py.File(tmp_path / "a.data", "w", userblock_size=1024) as file:
        file.update(clean | {"terminals": clean["terminals"].astype(np.uint8), "metadata/note": "text"})
    names = {"terminals": "terminations", "timeouts": "truncations"}
    lists = {names.get(key, key): array.tolist() for key, array in clean.items()}
    expected = opened(clean)
    for source in (tmp_path / "a.npz", str(tmp_path / "a.data"), lists):
        dataset = opened(source)
        assert dataset.checksum == expected.checksum
        np.testing.assert_equal(everything(dataset), everything(expected))


def test_nested_observations_and_frames_give_spaces(tmp_path):
    parts = {
        "observations/camera": np.zeros((8, 16, 16, 3), np.uint8),
        "observations/body/cell": np.arange(8),
    }
    np.savez(tmp_path / "a.npz", **parts, actions=np.arange(8)[:, None] % 3)
    camera = Box(0, 255, (16, 16, 3), np.uint8)
    expected = Dict(camera=camera, body=Dict(cell=Discrete(8))), Discrete(3)
    assert dataset_files.read(tmp_path / "a.npz").own_spaces() == expected


def spoilt(key, row, value):
    data = episodes()
    data[key] = data[key].astype(float)
    data[key][row] = value
    return data


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (episodes() | {"rewards": np.zeros(7)}, "rewards has 7 rows, and observations has 8"),
        (spoilt("observations", 4, np.nan), "observations has NaN in row 4"),
        (spoilt("rewards", 1, np.inf), "rewards has inf in row 1"),
        (spoilt("actions", 6, 2.5), r"actions has 2.5 in row 6, which is not in Box\(-2"),
        (spoilt("terminals", 3, 0.5), "terminals has 0.5 in row 3, which is not 0 or 1"),
        (episodes() | {"observations": np.zeros((8, 4))}, r"observations has rows of shape \(4,\)"),
        (episodes() | {"rewards": np.zeros((8, 2))}, "rewards must have one number in each row"),
        (episodes() | {"actions": np.array([{}] * 8)}, "actions needs pickle"),
        ({"seen": np.zeros(3)}, "observations is missing. It has: seen"),
        (
            {key: one for key, one in episodes().items() if key != "timeouts"} | {"terminals": np.zeros(8)},
            "Add timeouts",
        ),
        ({key: array[:0] for key, array in episodes().items()}, "no rows"),
    ],
)
def test_bad_data_is_named(tmp_path, train, data, message):
    np.savez(tmp_path / "a.npz", **data)
    with pytest.raises(pa.InputError, match=f"a.npz: .*{message}"):
        train("iql", "Pendulum-v1", dataset=tmp_path / "a.npz")
    assert not (tmp_path / "run0").exists()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"rewards": np.ma.masked_equal(np.arange(8), 3)}, "rewards has NaN in row 3"),
        ({"rewards": [0, None, *range(6)]}, "rewards has NaN in row 1"),
        ({"terminations": np.zeros(8)}, "terminations stands for terminals"),
        ({"actions": np.array([0, 1, 2, 2**31 - 1] * 2)}, "actions has integers from 0 to 2147483647"),
    ],
)
def test_gaps_and_doubles_are_named(columns, message):
    with pytest.raises(pa.InputError, match=message):
        opened(episodes() | columns)


def test_a_column_of_arrays_is_stacked():
    cells = np.fromiter(episodes()["observations"], object)
    assert opened(episodes() | {"observations": cells}).checksum == opened(episodes()).checksum


@pytest.mark.parametrize("names", ["obs action reward next_obs", "State Act Rew Next-State"])
def test_other_usual_names_are_read_as_meant(names):
    clean = episodes() | {"next_observations": -episodes()["observations"]}
    other = {name: clean[key] for name, key in zip(names.split(), (*KEYS[:3], KEYS[5]), strict=True)}
    done = {"dones": clean["terminals"] | clean["timeouts"]}
    for flags in ({"truncated": clean["timeouts"]}, {"terminated": clean["terminals"]}):
        assert opened(other | done | flags).checksum == opened(clean).checksum


def test_dones_at_the_time_limit_are_no_terminals():
    data = {key: episodes()[key] for key in KEYS[:3]} | {"dones": np.isin(np.arange(8), [1, 5])}
    terminal, timeout = dataset_files.read(data).endings(4)
    assert (terminal.nonzero()[0].tolist(), timeout.nonzero()[0].tolist()) == ([1], [5])


def test_a_run_that_passed_over_a_key_resumes_without_it(train):
    run = train("bc", None, dataset=episodes(), steps=1, hidden_sizes=[2])
    data = episodes() | {"next_obs": -episodes()["observations"]}
    assert pa.resume(run.dir, 2, dataset=data, quiet=True).summary["steps"] == 2


def test_images_come_in_their_spaces_units_and_near_actions_are_clipped():
    frames = np.random.randint(256, size=(8, 12, 12, 3), dtype=np.uint8)
    data, acted = episodes() | {"actions": 1.05 * episodes()["actions"]}, Box(-2, 2, (1,))
    as_bytes, as_floats = Box(0, 255, frames.shape[1:], np.uint8), Box(0, 1, frames.shape[1:])

    def read(stored, space):
        return everything(Dataset(dataset_files.read(data | {"observations": stored}), space, acted, False))

    for stored in (frames / 255, frames * 1.0):
        np.testing.assert_array_equal((batch := read(stored, as_bytes)).obs, frames, strict=True)
    np.testing.assert_allclose(read(frames, as_floats).obs, frames / 255, atol=1e-6)
    assert (batch.action.min(), batch.action.max()) == (-2, 2)
    for stored in (frames / 127.5 - 1, frames / 100, (frames > 99) * 1.0):
        with pytest.raises(pa.InputError, match="Store them as uint8"):
            read(stored, as_bytes)


def test_shuffled_stacks_of_frames_are_all_kept_or_refused(train):
    now, later = np.random.randint(1, 256, size=(2, 40, 6, 12, 12), dtype=np.uint8)
    data = dict.fromkeys(KEYS[1:4], np.zeros(40, int)) | {"observations": now, "next_observations": later}
    env = lambda: Strict(Box(0, 255, (12, 12, 3), np.uint8), Discrete(2))  # noqa: E731
    with pytest.raises(pa.InputError, match="buffer_size of 160 or more"):
        train("dqn", env, dataset=data, frame_stack=2, buffer_size=159, learning_starts=0)


def test_spaces_cover_the_next_observations_and_keep_the_order_of_keys():
    now, following = ({"z": np.arange(8) + k, "a": np.ones(8)} for k in (0, 1))
    columns = dataset_files.read(episodes() | {"observations": now, "next_observations": following})
    assert next(iter(columns.own_spaces()[0].items())) == ("z", Discrete(9))


@pytest.mark.parametrize("end", [19, 598])
def test_uneven_episodes_hold_out_the_share_that_was_asked_for(end):
    data = {key: np.resize(array, (600, *array.shape[1:])) for key, array in episodes().items()}
    dataset = opened(data | {"terminals": np.zeros(600), "timeouts": np.arange(600) == end}, 0.1)
    assert 55 <= len(dataset.held_out_rows) <= 65 and dataset.steps > 530


def test_whole_episodes_are_held_out_and_opening_copies_nothing():
    rows = np.arange(1_000_000)
    data = {"observations": np.zeros((len(rows), 6), np.float32), "actions": rows % 2, "rewards": rows * 1.0}
    data |= {"terminals": rows % 100 == 99, "timeouts": rows < 0}
    tracemalloc.start()
    dataset = opened(data, held_out=0.1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.2 * sum(array.nbytes for array in data.values())
    learned = set(dataset.draw(np.random.default_rng(0), 100_000) // 100)
    assert abs(dataset.steps - 900_000) < 500 and len(learned) > 8900
    assert len(held := set(dataset.held_out_rows // 100)) > 500 and not held & learned
