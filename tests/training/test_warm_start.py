"""A run that begins with `init_from` has the policy of its source."""

import shutil

import numpy as np
import paddle
import pytest
import safetensors.numpy
from toys import (
    Counter,
)

import parl_agents as pa

TINY = {"num_envs": 2, "rollout_steps": 6}


def test_a_new_run_starts_from_anothers_weights(train):
    run = train("a2c", Counter, steps=24, **TINY)
    first, source = run.agent.get_weights(), run.dir
    second = train("a3c", Counter, steps=12, seed=1, learning_rate=1e-9, init_from=source, **TINY)
    weights = second.agent.get_weights()
    np.testing.assert_allclose(weights["critic.head.weight"], first["critic.head.weight"], atol=1e-6)
    assert (second.summary["steps"], weights["preprocessing/obs/samples"]) == (12, 36)
    with pytest.raises(pa.InputError, match=r"init_from.*has shape"):
        train("a2c", Counter, init_from=source, hidden_sizes=[3, 3])


class Linear(pa.Model):
    def __init__(self, *_, extra=None):
        super().__init__()
        self.actor, self.critic = paddle.nn.Linear(1, 2), paddle.nn.Linear(1, 1)
        self.extra = extra and paddle.nn.Linear(1, extra)

    def policy(self, obs):
        return self.actor(obs)

    def value(self, obs):
        return self.critic(obs).squeeze(1)


def starting_weights(train, source, **given):
    run = train("a2c", Counter, steps=12, seed=1, learning_rate=1e-12, init_from=source, **TINY | given)
    return run.agent.get_weights()


@pytest.mark.slow
def test_init_from_takes_a_file_or_a_checkpoint(train, tmp_path, caplog):
    run = train("a2c", Counter, steps=96, model=Linear, learning_rate=0.1, **TINY)
    run.agent.save(tmp_path / "agent.pdparams")
    [best], [last] = (run.dir.glob(f"checkpoints/{kind}-*") for kind in ("best", "step"))
    weights = {False: run.agent.get_weights(), True: pa.load(run.dir, best=True, model=Linear).get_weights()}
    assert not np.allclose(weights[False]["critic.bias"], weights[True]["critic.bias"], atol=1e-3)
    for source in (tmp_path / "agent.pdparams", last, last / "weights.safetensors", best, run.dir):
        if source == run.dir:
            shutil.rmtree(last)
        found = starting_weights(train, source, model=Linear)["critic.bias"]
        np.testing.assert_allclose(found, weights[source in (best, run.dir)]["critic.bias"], atol=1e-6)
    assert "init_from" not in caplog.text
    for source in (tmp_path / "nothing", run.dir / "config.yaml"):
        with pytest.raises(pa.InputError, match=r"Cannot start from.*init_from"):
            starting_weights(train, source)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (None, 3, "newly initialised: extra.weight, extra.bias."),
        (3, None, "Not used by this model: extra."),
        (3, 4, "extra.weight has shape [1, 3] and needs [1, 4]"),
    ],
)
def test_init_from_loads_what_fits_and_lists_the_rest(train, caplog, old, new, said):
    run = train("a2c", Counter, steps=12, model=lambda *_: Linear(extra=old), **TINY)
    found = starting_weights(train, run.dir, model=lambda *_: Linear(extra=new))["actor.weight"]
    np.testing.assert_allclose(found, run.agent.get_weights()["actor.weight"], atol=1e-6)
    assert said in caplog.text


STILL = {"steps": 1, "num_envs": 2, "rollout_steps": 20, "learning_rate": 1e-12, "seed": 1}


OBS = np.random.default_rng(0).normal(size=(20, 4))


def logits(agent):
    return agent.act(OBS).info["dist_params"]["logits"]


@pytest.mark.slow
@pytest.mark.parametrize("network", [{"activation": "relu", "hidden_sizes": [8]}, {"memory": "gru"}])
def test_init_from_takes_the_network_and_the_normalisers(train, tmp_path, caplog, network):
    first = train("ppo", "CartPole-v1", steps=3000, epochs=1, observation_scale=0.5, compile=False, **network)
    first.agent.save(tmp_path / "agent.pdparams")
    loose = shutil.copytree(max(first.dir.glob("checkpoints/step-*")), tmp_path / "checkpoint")
    for source in (first.dir, loose, tmp_path / "agent.pdparams"):
        agent = train("reinforce", "CartPole-v1", init_from=source, compile=False, **STILL).agent
        np.testing.assert_allclose(logits(agent), logits(first.agent), rtol=0.05, atol=2e-3)
    assert "init_from" not in caplog.text
    agent.restore(tmp_path / "agent.pdparams")
    np.testing.assert_array_equal(logits(agent), logits(first.agent))


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_statistics_of_another_game_are_not_taken_over(train, caplog):
    settings = {"steps": 32, "num_envs": 2, "rollout_steps": 16, "actors": 0, "frame_normalization": "scale"}
    first = train("ppo", "ALE/Qbert-v5", **settings)
    for game, samples in (("QbertNoFrameskip-v4", 64), ("ALE/SpaceInvaders-v5", 32)):
        run = train("ppo", game, init_from=first.dir, **settings)
        assert run.agent.preprocessing.rewards.moments.samples == samples
    assert "init_from" not in caplog.text
    with pytest.raises(pa.InputError, match="it learned with frame_normalization=scale"):
        train("ppo", "ALE/Qbert-v5", init_from=first.dir, **settings | {"frame_normalization": "none"})
