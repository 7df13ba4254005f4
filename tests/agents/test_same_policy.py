"""A policy acts as it was trained: after `init_from`, and when the user calls it."""

import shutil

import numpy as np
import paddle
import pytest
import safetensors.numpy
from toys import Counter

import parl_agents as pa

STILL = {"steps": 1, "num_envs": 2, "rollout_steps": 20, "learning_rate": 1e-12, "seed": 1}
OBS = np.random.default_rng(0).normal(size=(20, 4))


def logits(agent):
    return agent.act(OBS).info["dist_params"]["logits"]


@pytest.mark.parametrize("network", [{"activation": "relu", "hidden_sizes": [8]}, {"memory": "gru"}])
def test_init_from_takes_the_network_and_the_normalisers(train, tmp_path, caplog, network):
    first = train("ppo", "CartPole-v1", steps=4000, epochs=1, observation_scale=0.5, compile=False, **network)
    first.agent.save(tmp_path / "agent.pdparams")
    loose = shutil.copytree(max(first.dir.glob("checkpoints/step-*")), tmp_path / "checkpoint")
    for source in (first.dir, loose, tmp_path / "agent.pdparams"):
        agent = train("reinforce", "CartPole-v1", init_from=source, compile=False, **STILL).agent
        np.testing.assert_allclose(logits(agent), logits(first.agent), rtol=0.05, atol=2e-3)
    assert "init_from" not in caplog.text
    agent.restore(tmp_path / "agent.pdparams")
    np.testing.assert_array_equal(logits(agent), logits(first.agent))


@pytest.mark.parametrize("normalizes", [False, True])
def test_bare_arrays_bring_the_normalisers_that_they_have(train, tmp_path, normalizes):
    first = train("a2c", "CartPole-v1", steps=2000, normalize_observations=normalizes)
    safetensors.numpy.save_file(first.agent.get_weights(), tmp_path / "weights.safetensors")
    other = "reinforce" if normalizes else "a2c"
    agent = train(other, "CartPole-v1", init_from=tmp_path / "weights.safetensors", **STILL).agent
    np.testing.assert_allclose(logits(agent), logits(first.agent), rtol=0.05, atol=2e-2)


def test_another_activation_is_refused(train):
    first = train("a2c", Counter, steps=1, activation="relu")
    with pytest.raises(pa.InputError, match="it learned with activation=relu"):
        train("a2c", Counter, init_from=first.dir, activation="tanh")


@pytest.mark.parametrize("algorithm", ["a2c", "dqn"])
@pytest.mark.filterwarnings("ignore:The run ends before")
def test_predict_refuses_a_memory(train, algorithm):
    agent = pa.load(train(algorithm, Counter, steps=1, memory="gru", compile=False).dir)
    with pytest.raises(pa.InputError, match=r"agent\.act\(obs, state"):
        agent.predict([[0.0]])


def test_restore_refuses_another_activation_and_predict_a_missing_reading(train, tmp_path):
    relu, tanh = (train("a2c", Counter, steps=1, activation=one).agent for one in ("relu", "tanh"))
    relu.save(tmp_path / "relu")
    with pytest.raises(pa.InputError, match="it learned with activation=relu"):
        tanh.restore(tmp_path / "relu")
    with pytest.raises(pa.InputError, match="obs has NaN"):
        tanh.predict([[np.nan]])


def test_a_recorded_function_sees_the_mask(tmp_path):
    masks = []

    def last_allowed(obs, action_mask):
        masks.append(action_mask)
        return np.flatnonzero(action_mask)[-1]

    pa.record(last_allowed, "Taxi-v4", steps=5, out=tmp_path / "data")
    assert np.shape(masks) == (5, 6) and not np.all(masks)


class Tilted(pa.Model):
    def __init__(self, *_):
        super().__init__()
        self.layer, self.tilt, self.shift = paddle.nn.Linear(1, 2), paddle.ones([2]), paddle.zeros([2])

    def policy(self, obs):
        return self.layer(obs) * self.tilt + self.shift

    def value(self, obs):
        return self.layer(obs)[:, 0]


def test_a_tensor_that_a_callback_changes_is_saved_with_the_weights(train):
    def tilt(update):
        model = update.agent.alg.model
        model.tilt = 3 * model.tilt
        model.shift.set_value(model.shift + 1)

    run = train("a2c", Counter, model=Tilted, steps=1, callback=tilt)
    for model in (pa.load(run.dir).alg.model, pa.resume(run.dir, 128, quiet=True).agent.alg.model):
        assert (model.tilt.tolist(), model.shift.tolist()) == ([3, 3], [1, 1])
