"""Reading, checking and recording datasets."""

import json
import pickle
import tracemalloc

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import parl_agents as pa
from parl_agents import cli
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
    with h5py.File(tmp_path / "a.data", "w") as file:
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
        ({"obs": np.zeros(3)}, "observations is missing. It has: obs"),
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
    ],
)
def test_gaps_and_doubles_are_named(columns, message):
    with pytest.raises(pa.InputError, match=message):
        opened(episodes() | columns)


def test_a_column_of_arrays_is_stacked():
    cells = np.fromiter(episodes()["observations"], object)
    assert opened(episodes() | {"observations": cells}).checksum == opened(episodes()).checksum


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"next_obs": np.zeros((8, 3))}, "next_obs is not read"),
        ({"actions": np.array([0, 1, 2, 65535] * 2)}, "actions.*65,536 options, of which only 4 occur"),
    ],
)
def test_what_was_hardly_meant_is_warned_of(columns, message):
    with pytest.warns(UserWarning, match=message):
        opened(episodes() | columns)


def test_spaces_cover_the_next_observations_and_keep_the_order_of_keys():
    now, following = ({"z": np.arange(8) + k, "a": np.ones(8)} for k in (0, 1))
    columns = dataset_files.read(episodes() | {"observations": now, "next_observations": following})
    assert next(iter(columns.own_spaces()[0].items())) == ("z", Discrete(9))


@pytest.mark.parametrize("end", [19, 598])
def test_uneven_episodes_hold_out_the_share_that_was_asked_for(end):
    data = {key: np.resize(array, (600, *array.shape[1:])) for key, array in episodes().items()}
    dataset = opened(data | {"terminals": np.zeros(600), "timeouts": np.arange(600) == end}, 0.1)
    assert 55 <= len(dataset.held_out_rows) <= 65 and dataset.steps > 530


def test_bad_files_are_named(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(episodes()))
    np.savez(tmp_path / "cut.npz", **episodes())
    (tmp_path / "cut.npz").write_bytes((tmp_path / "cut.npz").read_bytes()[:300])
    for name, message in {
        "a.pkl": "pickle",
        "cut.npz": "Cannot read",
        "b.npz": "no such",
        ".": "no Minari",
    }.items():
        with pytest.raises(pa.InputError, match=message):
            dataset_files.read(tmp_path / name)
    with pytest.warns(UserWarning, match="no timeouts and no next_observations"):
        opened({key: array for key, array in episodes().items() if key != "timeouts"})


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


def swing(obs):
    return [float(np.sign(obs[2]))]


def test_a_recording_is_minaris_and_has_what_happened(tmp_path, monkeypatch):
    out = pa.record(
        swing, "Pendulum-v1", steps=25, out=tmp_path / "swing-v0", env_kwargs={"max_episode_steps": 10}
    )
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    stored = minari.load_dataset("swing-v0")
    assert [len(episode) for episode in stored] == [10, 10, 5]
    env = stored.recover_environment()
    seen = [env.reset(seed=next(stored.storage.get_episode_metadata([0]))["seed"])[0]]
    for _ in range(10):
        seen.append(env.step(np.float32(swing(seen[-1])))[0])
    np.testing.assert_array_equal(stored[0].observations, seen)
    for source in (out, out / "data", out / "data/main_data.hdf5", "swing-v0", stored):
        batch = everything(opened(source))
        assert len(batch.reward) == 25 and batch.discount.all()
        np.testing.assert_array_equal(batch.next_obs[:10], seen[1:])
    with pytest.raises(pa.InputError, match="is there already"):
        pa.record("random", "Pendulum-v1", steps=1, out=out)
    with pytest.raises(pa.InputError, match=r"chose 7, which is not in Discrete\(2\)"):
        pa.record(lambda obs: 7, "CartPole-v1", steps=1, out=tmp_path / "other")


def test_random_play_obeys_masks(tmp_path):
    out = pa.record("random", "Taxi-v4", steps=100, out=tmp_path / "taxi")
    batch, taxi = everything(opened(out)), gymnasium.make("Taxi-v4").unwrapped
    assert all(taxi.action_mask(obs)[action] for obs, action in zip(batch.obs, batch.action, strict=True))


def test_the_commands_go_from_a_run_to_data_and_back(tmp_path, monkeypatch, train, capsys):
    monkeypatch.chdir(tmp_path)
    run = train("a2c", "CartPole-v1", steps=64)
    assert cli.main(["record", str(run.dir), "--steps", "300", "--out", "data", "--stochastic"]) == 0
    assert everything(opened("data")).discount.min() == 0
    assert cli.main(["train", "bc", "--dataset", "data", "--steps", "5", "--out", "bc"]) == 0
    assert json.loads((tmp_path / "bc/metrics.jsonl").read_text().splitlines()[-1])["held_out_loss"] > 0
    (tmp_path / "data").rename("moved")
    assert cli.main(["resume", "bc", "--steps", "9", "--dataset", "moved"]) == 0
    assert cli.main(["eval", "bc"]) == 2 and "--set env=ID" in capsys.readouterr().err
    assert cli.main(["eval", "bc", "--episodes", "1", "--set", "env=CartPole-v1"]) == 0
    assert cli.main(["export", "bc", "--out", "policy.json"]) == 0
