"""What any release has stored opens, acts as it did, and resumes."""

import json
import re
import shutil

import numpy as np
import paddle
import pytest
import safetensors.numpy
from crowd import Crowd
from run_files import summary
from toys import (
    ROOT,
    same_weights,
)

import parl_agents as pa
from parl_agents import _nests as nests
from parl_agents._spaces import as_nest
from parl_agents.agents import PolicyAgent
from parl_agents.config import config_file
from parl_agents.storage import migrations

DATA = ROOT / "tests" / "stored"


def without_graphs(run):
    """Return `compile=False` for a run with a memory, whose graph would take seconds to record."""
    return {} if config_file.read(run / "config.yaml").get("memory") in (None, "none") else {"compile": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    "stored",
    sorted(path.parent for path in DATA.glob("format-[12]/*/config.yaml")),
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
@pytest.mark.filterwarnings("error:.*begins anew")
def test_a_stored_run_resumes_with_its_optimizer(stored, tmp_path, skip_without_particle_ids):
    if stored.name == "team":
        skip_without_particle_ids()
    folder = shutil.copytree(stored, tmp_path / "run")
    flat = safetensors.numpy.load_file(max(folder.glob("checkpoints/step-*")) / "optimizer.safetensors")
    run = pa.resume(folder, quiet=True)
    state = run.agent.get_state()
    for key, array in flat.items():
        if found := re.fullmatch(r"(.*?)(?:(actor|critic|model)/)?0/(\w+)", key):
            policy, optimizer, kind = found.groups(default="model")
            parts = [
                state[name]
                for name in state
                if re.fullmatch(f"{policy}optimizer:{optimizer}:.*:{kind}", name)
            ]
            np.testing.assert_array_equal(
                parts[0] if kind.endswith("pow_acc") else np.concatenate(parts, None), array
            )
        else:
            np.testing.assert_array_equal(state[key], array)
    before = summary(stored)
    after = pa.resume(folder, before["steps"] + 1, quiet=True, **without_graphs(stored)).summary
    assert after["steps"] > before["steps"] and after["updates"] == before["updates"] + 1
    assert (folder / "episodes.csv").read_text().startswith((stored / "episodes.csv").read_text())


FORMAT_3 = json.loads((DATA / "format-3" / "expected.json").read_text())


@pytest.fixture(params=FORMAT_3)
def format_3(request, skip_without_particle_ids):
    """A run of release 0.4.0, what that release gave for it, and the keywords that open it."""
    if request.param == "qmix":
        skip_without_particle_ids()
    if request.param == "attention":
        return DATA / "own-env" / "attention", FORMAT_3["attention"], {"env": lambda: Crowd()}
    return DATA / "format-3" / request.param, FORMAT_3[request.param], {}


def as_arrays(tree):
    return (
        {key: as_arrays(part) for key, part in tree.items()} if isinstance(tree, dict) else np.float32(tree)
    )


def assert_close(found, expected):
    if isinstance(expected, dict):
        for key, part in expected.items():
            assert_close(found[key], part)
    else:
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_run_of_format_3_acts_as_it_did(format_3):
    """The last observations lie far outside the range of training."""
    stored, expected, given = format_3
    agent, obs = pa.load(stored), as_arrays(expected["obs"])
    step = agent.act(obs, greedy=True)
    assert_close(step.action, expected["action"])
    assert_close(agent.act(obs, step.state, greedy=True).action, expected["next_action"])
    assert_close(agent.act(obs).info, expected["info"])
    if "q_values" in expected:
        assert_close(agent.alg.model(paddle.to_tensor(obs)).numpy(), expected["q_values"])
    assert pa.evaluate(stored, 2, **given).returns == pytest.approx(expected["returns"], rel=1e-3)


@pytest.mark.slow
def test_a_run_of_format_3_resumes_with_its_optimizer_and_buffer(format_3, tmp_path, caplog):
    stored, expected, given = format_3
    folder = shutil.copytree(stored, tmp_path / "run")
    saved = safetensors.numpy.load_file(max(folder.glob("checkpoints/step-*")) / "optimizer.safetensors")
    run = pa.resume(folder, quiet=True, **given)
    state = run.agent.get_state()
    for key, array in saved.items():
        np.testing.assert_array_equal(state[key], array)
    if held := expected.get("buffer"):
        [buffer] = run.agent.buffers
        rows = np.arange(buffer.cursor.oldest, buffer.cursor.end)
        assert (len(rows), buffer.cursor.steps) == (held["rows"], held["steps"])
        rewards = buffer.storage.get("reward", rows)[buffer.storage.get("next", rows) != -1]
        assert rewards.sum() == pytest.approx(held["reward_sum"])
        if held["priority_sum"]:
            assert buffer.get_priorities().sum() == pytest.approx(held["priority_sum"])
    after = pa.resume(folder, run.summary["steps"] + 1, quiet=True, **given, **without_graphs(stored)).summary
    assert after["updates"] > expected["updates"] and "replay buffer" not in caplog.text


def stored_statistics(run, path):
    """Return the mean and the variance as they stand in the newest checkpoint's file."""
    arrays = safetensors.numpy.load_file(max(run.glob("checkpoints/step-*")) / "weights.safetensors")
    return arrays[f"{path}/mean"], arrays[f"{path}/variance"]


def policies_of(run):
    """Return each policy of a run, under the prefix of its arrays."""
    return {name and f"policy/{name}/": policy for name, policy in pa.load(run).policies.items()}


OLD_NORMALIZERS = ["format-1/pendulum", "format-2/full-buffer", "format-2/team", "format-3/lstm"]
"""Runs without `unit_invariant` that normalise both observations and rewards."""


@pytest.mark.parametrize("name", OLD_NORMALIZERS)
def test_without_unit_invariant_observations_are_normalised_by_the_old_formula(name):
    for prefix, policy in policies_of(DATA / name).items():
        normalizer = policy.preprocessing.observations
        assert normalizer.moments
        statistics = {
            path: stored_statistics(DATA / name, f"{prefix}preprocessing/{path}")
            for path in normalizer.moments
        }
        spaces = nests.named_leaves(as_nest(policy.observation_space), "obs")
        obs = {path: np.zeros((60, *space.shape), space.dtype) for path, space in spaces.items()}
        for path, (mean, variance) in statistics.items():
            # The widest rows are clipped, and even a number that never varied in training moves.
            widths = np.multiply.outer(np.repeat([0.1, 1, 30], 20), np.sqrt(variance) + 1e-4)
            obs[path] = np.float32(mean + widths * np.random.randn(*widths.shape))
        leaves = iter(obs.values())
        nested = nests.map_leaves(lambda _, leaves=leaves: next(leaves), as_nest(policy.observation_space))
        found = nests.named_leaves(normalizer(nested), "obs")
        for path, (mean, variance) in statistics.items():
            # The old release rounded the mean to float32 too, which shows where the variance is tiny.
            expected = ((obs[path] - np.float32(mean)) / np.sqrt(variance + 1e-8)).clip(-10, 10)
            assert np.abs(expected).max() == 10
            np.testing.assert_allclose(found[path], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", [*OLD_NORMALIZERS, "format-2/latent"])
def test_without_unit_invariant_rewards_are_divided_as_they_were(name):
    for prefix, policy in policies_of(DATA / name).items():
        mean, variance = stored_statistics(DATA / name, f"{prefix}preprocessing/return")
        divisor = max(np.sqrt(variance), np.sqrt(mean**2 + variance) / 10)
        assert policy.preprocessing.rewards.unit == pytest.approx(divisor)
        np.testing.assert_allclose(
            policy.preprocessing.rewards(np.array([-1.0, 0.5])), np.array([-1, 0.5]) / divisor
        )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "was_invariant"), [("ppo", True), ("lstm", False)])
def test_older_checkpoints_give_the_same_policy_after_a_resume_has_rewritten_the_config(
    tmp_path, name, was_invariant
):
    stored = DATA / "format-3" / name
    assert config_file.read(stored / "config.yaml")["unit_invariant"] is was_invariant
    original, folder = pa.load(stored), shutil.copytree(stored, tmp_path / "run")
    if was_invariant:  # Its statistics need no restating.
        moments = original.preprocessing.rewards.moments
        assert (moments.mean, moments.variance) == stored_statistics(stored, "preprocessing/return")
    [old] = folder.glob("checkpoints/step-*")
    for _ in range(2):  # The second resume starts from a config that no longer has the setting.
        pa.resume(folder, summary(folder)["steps"] + 1, keep_checkpoints=3, compile=False, quiet=True)
    assert "unit_invariant" not in config_file.read(folder / "config.yaml")
    for path in set(folder.glob("checkpoints/*")) - {old}:
        shutil.rmtree(path)
    assert same_weights(pa.load(folder).get_weights(), original.get_weights())
    expected = FORMAT_3[name]
    assert_close(pa.load(folder).act(as_arrays(expected["obs"])).info, expected["info"])


FORMAT_1 = ROOT / "tests" / "stored" / "format-1"


def test_a_stored_run_of_format_1_opens():
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    for name, case in expected.items():
        obs = np.resize(np.arange(251), case["shape"])
        step = pa.load(FORMAT_1 / name).act(obs)
        np.testing.assert_allclose(step.info["value"], case["value"], atol=1e-4)
        np.testing.assert_allclose(next(iter(step.info["dist_params"].values())), case["policy"], atol=1e-5)


def test_a_newer_format_is_refused(tmp_path):
    run = shutil.copytree(FORMAT_1 / "pendulum", tmp_path / "run")
    index = next(run.glob("checkpoints/step-*/checkpoint.json"))
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format_version": 99}))
    with pytest.raises(pa.InputError, match=r"version 99.*Upgrade"):
        pa.load(run)


@pytest.mark.parametrize(
    ("name", "returns"), json.loads((DATA / "format-2" / "expected.json").read_text()).items()
)
def test_stored_runs_of_format_2_play_as_they_did(name, returns, skip_without_particle_ids):
    if name == "team":
        skip_without_particle_ids()
    result = pa.evaluate(DATA / "format-2" / name, 2)
    # That release's returns were the mean over all agents, the fixed ones too.
    found = np.mean([*result.agent_returns.values()], 0) if name == "team" else result.returns
    assert found == pytest.approx(returns, rel=1e-3)


@pytest.mark.slow
def test_a_stored_run_takes_up_its_episodes(tmp_path, caplog):
    pa.resume(shutil.copytree(DATA / "format-2" / "latent", tmp_path / "run"), 100, compile=False, quiet=True)
    assert "cannot be restored" not in caplog.text


@pytest.mark.parametrize(("name", "updates"), [("sac", 46), ("dqn", 11)])
def test_a_stored_buffer_is_taken_up(tmp_path, caplog, name, updates):
    run = pa.resume(shutil.copytree(DATA / "format-2" / name, tmp_path / "run"), 192, quiet=True)
    assert run.agent.alg.updates == updates and "replay buffer" not in caplog.text


def test_a_file_of_an_earlier_release_keeps_its_scale_of_a_number_that_hardly_varies(train, tmp_path):
    run = train("a2c", "Pendulum-v1", steps=1, num_envs=2, rollout_steps=4)
    old, variance = run.agent.get_weights(), np.array([1.0, 1e-12, 4.0])
    old |= {"preprocessing/obs/mean": np.zeros(3), "preprocessing/obs/variance": variance}
    del old["preprocessing/reward/largest"], old["preprocessing/obs/deviation"]
    paddle.save(old, path := str(tmp_path / "old"))
    obs, both = np.float32([[1, 1e-6, 1]]), (run.agent.observation_space, run.agent.action_space)

    def restored(path):
        agent = PolicyAgent(run.agent.alg, *both, normalize_observations=True, scale_rewards=True)
        agent.restore(path)
        return agent

    by_hand = restored(path)
    by_hand.save(again := tmp_path / "again")
    for agent in (by_hand, restored(again)):
        np.testing.assert_allclose(
            agent.preprocessing.observations(obs), obs / np.sqrt(variance + 1e-8), 1e-6
        )
    with pytest.raises(pa.InputError, match="upgrade_file"):
        run.agent.restore(path)
    with pytest.raises(pa.InputError, match="upgrade_file"):
        train("a2c", "Pendulum-v1", init_from=path)
    migrations.upgrade_file(path, new := tmp_path / "new", unit_invariant=True)
    np.testing.assert_allclose(restored(new).preprocessing.observations(obs), obs / np.sqrt(variance), 1e-6)
