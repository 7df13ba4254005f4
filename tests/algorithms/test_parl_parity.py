"""Our flat calls against PARL's own algorithms."""

import numpy as np
import paddle
import parl
import pytest
from paddle import nn

import parl_agents as pa
from parl_agents.agents import AtariAgent
from parl_agents.algorithms import A2C, IMPALA

T, B, ACTIONS = 6, 4, 5


class Model(parl.Model):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2D(4, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(48, 16), nn.Tanh())
        self.actor, self.critic = nn.Linear(16, ACTIONS), nn.Linear(16, 1)

    def policy(self, obs):
        return self.actor(self.trunk(obs / 255.0))

    def value(self, obs):
        return self.critic(self.trunk(obs / 255.0)).squeeze(1)

    def policy_and_value(self, obs):
        return self.policy(obs), self.value(obs)


@pytest.fixture
def models():
    ours, theirs = Model(), Model()
    theirs.set_weights(ours.get_weights())
    start = ours.get_weights()
    yield ours, theirs
    for name, weights in theirs.get_weights().items():
        assert np.abs(weights - start[name]).max() > 2e-4
        np.testing.assert_allclose(ours.get_weights()[name], weights, atol=2e-5)


def frames():
    return np.random.randint(256, size=(B * T, 4, 6, 6)).astype(np.float32)


def normal(*shape):
    return np.random.randn(B * T, *shape).astype(np.float32)


def test_the_three_layers_are_parl_subclasses():
    assert issubclass(pa.Model, parl.Model)
    assert issubclass(IMPALA, parl.Algorithm) and issubclass(IMPALA, pa.Algorithm)
    assert issubclass(AtariAgent, parl.Agent) and issubclass(AtariAgent, pa.Agent)


@pytest.mark.parametrize("reward_scale", [0.1, 30.0], ids=["unclipped", "clipped"])
def test_impala(models, reward_scale):
    arguments = (T, 0.9, 0.5, 1.5, 1.2)
    agent, theirs = AtariAgent(IMPALA(models[0], *arguments)), parl.algorithms.IMPALA(models[1], *arguments)
    for rate in (1e-3, 2e-3, 5e-4, 1e-3, 1e-3):
        batch = (
            frames(),
            np.random.randint(ACTIONS, size=B * T),
            normal(ACTIONS),
            reward_scale * normal(),
            normal() > 0.8,
        )
        loss, kl = theirs.learn(*map(paddle.to_tensor, batch), rate, -0.01)
        expected = [float(part) for part in (loss.total_loss, loss.pi_loss, loss.vf_loss, loss.entropy, kl)]
        np.testing.assert_allclose(agent.learn(*batch, rate, -0.01), expected, rtol=2e-4, atol=1e-4)
    obs = paddle.to_tensor(frames())
    np.testing.assert_allclose(agent.alg.sample(obs), theirs.sample(obs), atol=1e-4)


def test_a2c(models):
    ours, theirs = A2C(models[0], 0.5), parl.algorithms.A2C(models[1], 0.5)
    for scale in (0.1, 30.0, 1.0, 30.0, 0.1):
        batch = [
            paddle.to_tensor(x)
            for x in (frames(), np.random.randint(ACTIONS, size=B * T), scale * normal(), normal())
        ]
        np.testing.assert_allclose(
            ours.learn(*batch, 1e-3, -0.01), theirs.learn(*batch, 1e-3, -0.01), rtol=2e-4, atol=1e-4
        )
    obs = paddle.to_tensor(frames())
    for got, expected in zip(ours.prob_and_value(obs), theirs.prob_and_value(obs), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4)
    np.testing.assert_allclose(ours.value(obs), theirs.value(obs), atol=1e-4)
    assert ours.predict(obs).tolist() == theirs.predict(obs).tolist()


def test_weights_that_parl_saved_restore_here(tmp_path):
    theirs, ours = parl.Agent(parl.algorithms.A2C(Model(), 0.5)), AtariAgent(A2C(Model(), 0.5))
    theirs.save(str(tmp_path / "weights"))
    ours.restore(tmp_path / "weights")
    np.testing.assert_array_equal(ours.get_weights()["actor.weight"], theirs.get_weights()["actor.weight"])
