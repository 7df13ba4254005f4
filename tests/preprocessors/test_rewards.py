"""One wild reward leaves the scale as it is, and a rare large reward counts in full."""

import functools

import gymnasium
import numpy as np
import paddle
import pytest
from gymnasium.spaces import Box, Discrete

from parl_agents.algorithms import PPO
from parl_agents.models import DefaultModel
from parl_agents.preprocessors.rewards import RETURN, REWARD, RewardScaler

NUMBERS = Box(-np.inf, np.inf, (2,))


def scaler_after(rewards):
    """Of episodes of one step, in rollouts [10, 4]."""
    scaler, everywhere = RewardScaler(0.99), np.ones((10, 4), bool)
    for rollout in rewards.reshape(-1, 10, 4):
        measured = scaler.measure(rollout, everywhere, everywhere)
        scaler.moments = scaler.moments.merge(measured[RETURN])
        scaler.extremes = scaler.extremes.merge(measured[REWARD])
    return scaler


@pytest.mark.parametrize("steps", [[0], [700], [400, 401, 402, 403], [5, 900]])
def test_a_wild_reward_leaves_the_scale(steps):
    rewards = np.random.randint(2, size=1000).astype(float)
    clean = scaler_after(rewards)
    rewards[steps] = -1e5
    scaler = scaler_after(rewards)
    assert scaler.unit == pytest.approx(clean.unit, rel=0.03)
    assert scaler(np.array([-1e5])) == pytest.approx(-30 / scaler.unit)


@pytest.mark.parametrize("usual", [0.0, 1.0])
def test_a_rare_reward_that_recurs_counts_in_full(usual):
    rewards = np.full(4000, usual)
    rewards[999::1000] = -2000
    small, large = scaler_after(rewards)(np.array([1.0, -2000.0]))
    assert large / small == pytest.approx(-2000)
    assert -50 < large < -3 + 1e-9


def test_returns_that_are_all_alike_get_a_moderate_size():
    assert scaler_after(np.full(40, -50.0))(np.array([50.0])) == pytest.approx(3)


def test_each_minibatch_of_advantages_has_the_same_scale():
    alg, valid = PPO(DefaultModel(NUMBERS, Discrete(2))), paddle.ones([1, 4], "bool")
    for variance in (4.0, 9.0):
        alg.track_advantages({"advantage": 1.0, "squared_advantage": 1.0 + variance})
    for advantages in (np.float32([[1, 0, 1, 0]]), np.float32([[1, 0, -2000, 0]])):
        expected = (advantages - advantages.mean()) / np.sqrt(0.2 * 4 + 0.8 * 9)
        np.testing.assert_allclose(alg.normalized(paddle.to_tensor(advantages), valid), expected, rtol=1e-5)


class Bet(gymnasium.vector.VectorEnv):
    """Action 1 pays 1, or −2,000 at every thousandth try. Action 0 pays nothing."""

    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space, single_action_space = NUMBERS, Discrete(2)

    def __init__(self, num_envs=1):
        self.num_envs, self.tries = num_envs, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros((self.num_envs, 2), np.float32), {}

    def step(self, actions):
        tries = self.tries + np.cumsum(actions)
        self.tries, ends = tries[-1], np.ones(self.num_envs, bool)
        return self.reset()[0], actions * np.where(tries % 1000, 1.0, -2000.0), ends, ~ends, {}


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "steps"), [("a2c", 40_000), ("ppo", 30_000), ("dqn", 10_000)])
def test_a_bet_that_loses_on_average_is_declined(train, algorithm, steps):
    assert train(algorithm, Bet, steps=steps).agent.predict([[0.0, 0.0]]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_every_hidden_layer_learns_from_a_constant_observation(train, activation):
    run = functools.partial(train, "dqn", Bet, steps=1100, activation=activation, dueling=False)
    still, moved = (run(learning_rate=rate).agent.get_weights() for rate in (1e-12, 1e-3))
    for name in ("layers.0.bias", "layers.1.weight", "last.weight"):
        assert np.abs(moved[f"network.head.{name}"] - still[f"network.head.{name}"]).max() > 1e-4
