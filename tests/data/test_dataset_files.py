"""Reading dataset files, and recording Minari datasets."""

import json
import os
import pickle
import resource
import shutil
import sys
from pathlib import Path

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from test_dataset import episodes, everything, opened
from toys import Counter

import parl_agents as pa
from parl_agents import cli
from parl_agents.storage import dataset_files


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


def test_hdf5_that_leads_in_circles_or_to_other_files_is_refused(tmp_path):
    (tmp_path / "private").write_bytes(bytes(32))
    with h5py.File(tmp_path / "circle.h5", "w") as file:
        file["observations/again"] = file.create_group("observations")
    with h5py.File(tmp_path / "outside.h5", "w") as file:
        file.create_dataset("observations", (8,), "f4", external=[(str(tmp_path / "private"), 0, 32)])
    for name, message in {"circle.h5": "reached twice", "outside.h5": "another file"}.items():
        with pytest.raises(pa.InputError, match=message):
            dataset_files.read(tmp_path / name)


def test_minaris_episodes_keep_their_own_dtypes_and_its_metadata_run_nothing(tmp_path, monkeypatch):
    out = pa.record("random", Counter, steps=6, out=tmp_path / "mixed-v0", env_kwargs={"length": 3})
    with h5py.File(out / "data/main_data.hdf5", "a") as file:
        for number, value in enumerate((0, 0.5)):
            for key in ("rewards", "actions"):
                del file[f"episode_{number}/{key}"]
                file[f"episode_{number}/{key}"] = np.full(3, value)
    (tmp_path / "planted.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    metadata = json.loads((out / "data/metadata.json").read_text())
    metadata["env_spec"] = gymnasium.envs.registration.EnvSpec("Planted-v0", "planted:make").to_json()
    del metadata["action_space"]
    (out / "data/metadata.json").write_text(json.dumps(metadata))
    for source in (out, "mixed-v0"):
        batch = everything(opened(source))
        assert batch.reward.tolist() == batch.action[:, 0].tolist() == [0, 0, 0, 0.5, 0.5, 0.5]
    assert "planted" not in sys.modules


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


def test_a_controller_may_reuse_its_array(tmp_path):
    class Keyed(Counter):
        observation_space = Dict({7: Counter.observation_space})
        action_space = Box(0, 9, (1,))

        def reset(self, **arguments):
            return {7: super().reset(**arguments)[0]}, {}

        def step(self, action):
            obs, *rest = super().step(0)
            return {7: obs}, *rest

    action = np.zeros(1, np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(gymnasium.registry, "Keyed-v0", gymnasium.envs.registration.EnvSpec("Keyed-v0", Keyed))
        out = pa.record(lambda obs: np.add(action, 1, out=action), "Keyed-v0", steps=4, out=tmp_path)
    batch = everything(opened(out))
    assert batch.action[:, 0].tolist() == [1, 2, 3, 4] and list(batch.obs) == [7]


def test_a_recording_holds_no_argument_of_the_environment(tmp_path):
    out = pa.record("random", "Pendulum-v1", steps=2, out=tmp_path, env_kwargs={"g": 7.654321})
    assert not any(b"7.654321" in path.read_bytes() for path in out.glob("data/*"))


def test_a_recording_is_whole_at_every_moment(tmp_path, monkeypatch):
    moments = []

    def copying(function):
        def call(*arguments):
            moments.append(shutil.copytree(tmp_path / "out/data", tmp_path / str(len(moments))))
            return function(*arguments)

        return call

    monkeypatch.setattr(os, "link", copying(os.link))
    monkeypatch.setattr(Path, "replace", copying(Path.replace))
    monkeypatch.setattr(h5py.File, "close", copying(h5py.File.close))
    pa.record("random", Counter, steps=9, out=tmp_path / "out", env_kwargs={"length": 3})
    monkeypatch.undo()
    steps = [opened(one).steps if (one / "metadata.json").exists() else 0 for one in moments]
    assert steps == sorted(steps) and set(steps) == {0, 3, 6}


@pytest.mark.parametrize("room", [1000, 60_000])
def test_a_full_disk_leaves_whole_episodes_or_nothing(tmp_path, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(pa.TrainingError, match="whole episodes") as raised:
            pa.record("random", Counter, steps=9999, out=tmp_path, env_kwargs={"length": 3})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    kept = opened(tmp_path).episodes if any(tmp_path.iterdir()) else 0
    assert f"keeps {kept} whole" in str(raised.value) and bool(kept) == (room > 1000)


def test_random_play_obeys_masks(tmp_path):
    out = pa.record("random", "Taxi-v4", steps=100, out=tmp_path / "taxi")
    batch, taxi = everything(opened(out)), gymnasium.make("Taxi-v4").unwrapped
    assert all(taxi.action_mask(obs)[action] for obs, action in zip(batch.obs, batch.action, strict=True))
    np.testing.assert_array_equal(batch.next_mask, list(map(taxi.action_mask, batch.next_obs)))


@pytest.mark.slow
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
