"""One wild value blinds no normaliser, and a reward that is rare and large counts in full."""

import functools

import gymnasium
import numpy as np
import paddle
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from hypothesis import given, settings
from hypothesis import strategies as st

import parl_agents as pa
from parl_agents.agents.preprocessing import Preprocessing
from parl_agents.algorithms import PPO
from parl_agents.models import DefaultModel
from parl_agents.preprocessors.rewards import RETURN, REWARD, RewardScaler
from parl_agents.settings.groups import AgentSettings

NUMBERS = Box(-np.inf, np.inf, (2,))


def normalizer(batches, space=NUMBERS):
    preprocessing = Preprocessing(
        space, AgentSettings(normalize_observations=True), 1, ()
    )
    for batch in batches:
        preprocessing.absorb(preprocessing.measure_transitions(batch))
    return preprocessing


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    rows=st.lists(st.integers(0, 4095), min_size=1, max_size=4),
    wild=st.sampled_from([-9999, 65535, 1e9, -3e38]),
    size=st.sampled_from([16, 64, 4096]),
    unit=st.sampled_from([1e-6, 1, 10]),
)
def test_wild_observations_hardly_move_the_statistics(rows, wild, size, unit):
    clean = (unit * np.random.default_rng(0).normal(3, 1, (4096, 2))).astype(np.float32)
    spoilt = clean.copy()
    spoilt[rows] = wild
    observations = normalizer(spoilt.reshape(-1, size, 2)).observations
    np.testing.assert_allclose(observations(clean).std(0), 1, atol=0.2)
    np.testing.assert_allclose(observations(clean).mean(0), 0, atol=0.05)
    assert (observations(spoilt[rows]) == 10 * np.sign(wild)).all()


@pytest.mark.parametrize("size", [50, 2000])
@pytest.mark.parametrize("start", [0, 1000])
def test_a_spike_that_decays_hardly_moves_the_statistics(start, size):
    clean = np.random.randn(2000, 2)
    spoilt = clean.copy()
    spoilt[start : start + 8] = 9999 * 0.3 ** np.arange(8)[:, None]
    assert (normalizer(spoilt.reshape(-1, size, 2)).observations(clean).std(0) > 0.5).all()


def test_usual_numbers_and_a_frequent_flag_have_their_exact_moments():
    random = np.random.default_rng(0)
    samples = np.stack([random.normal(5, 2, 4096), 500 * (random.random(4096) < 0.05)], 1)
    moments = normalizer(samples.reshape(4, -1, 2)).observations.moments["obs"]
    np.testing.assert_allclose(moments.variance, samples.var(0))


def test_a_rare_flag_stays_visible_and_a_new_scale_is_followed():
    samples = np.zeros((20_000, 2))
    samples[3000::2500, 0] = 1
    samples[:, 1] = np.random.randn(20_000) * np.where(np.arange(20_000) < 4000, 1, 1000)
    observations = normalizer(samples.reshape(-1, 500, 2)).observations
    assert observations(np.array([[1.0, 0.0]]))[0, 0] == 10
    assert observations(samples[4000:])[:, 1].std() == pytest.approx(1, abs=0.25)


def test_a_timestamp_keeps_its_digits_and_weights_that_ignored_it_still_do():
    space, times = Box(-np.inf, np.inf, (2,), np.float64), 1.7e9 + np.random.randn(100, 2)
    weights, copy = normalizer([times], space).get_weights(), normalizer([], space)
    copy.set_weights(weights)
    np.testing.assert_allclose(copy.observations(times), (times - times.mean(0)) / times.std(0), atol=1e-5)
    del weights["preprocessing/float64"]
    copy.set_weights(weights)
    assert not copy.observations(times).any()


def scaler_after(rewards, invariant):
    """Of episodes of one step, in rollouts [10, 4]."""
    scaler, everywhere = RewardScaler(0.99, invariant), np.ones((10, 4), bool)
    for rollout in rewards.reshape(-1, 10, 4):
        measured = scaler.measure(rollout, everywhere, everywhere)
        scaler.moments = scaler.moments.merge(measured[RETURN])
        scaler.extremes = scaler.extremes.merge(measured[REWARD])
    return scaler


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("steps", [[0], [700], [400, 401, 402, 403], [5, 900]])
def test_a_wild_reward_leaves_the_scale(invariant, steps):
    rewards = np.random.randint(2, size=1000).astype(float)
    clean = scaler_after(rewards, invariant)
    rewards[steps] = -1e5
    scaler = scaler_after(rewards, invariant)
    assert scaler.unit == pytest.approx(clean.unit, rel=0.03)
    assert scaler(np.array([-1e5])) == pytest.approx(-30 / scaler.unit)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("usual", [0.0, 1.0])
def test_a_rare_reward_that_recurs_counts_in_full(invariant, usual):
    rewards = np.full(4000, usual)
    rewards[999::1000] = -2000
    small, large = scaler_after(rewards, invariant)(np.array([1.0, -2000.0]))
    assert large / small == pytest.approx(-2000)
    assert -50 < large < -3 + 1e-9


def test_returns_that_are_all_alike_get_a_moderate_size():
    assert scaler_after(np.full(40, -50.0), True)(np.array([50.0])) == pytest.approx(3)
    assert scaler_after(np.full(40, -50.0), False)(np.array([50.0])) == pytest.approx(10)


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


@pytest.mark.parametrize(("algorithm", "steps"), [("a2c", 60_000), ("ppo", 60_000), ("dqn", 16_000)])
def test_a_bet_that_loses_on_average_is_declined(train, algorithm, steps):
    assert train(algorithm, Bet, steps=steps).agent.predict([[0.0, 0.0]]) == 0


class Sign(gymnasium.Env):
    """One step, which pays for the sign of the first number. Its twentieth has a wild reading and reward."""

    observation_space, action_space, steps = NUMBERS, Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.obs = self.steps + 1, self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.obs * (1e9 if self.steps == 20 else 1), {}

    def step(self, action):
        return self.obs, -1e5 if self.steps == 20 else float(action == (self.obs[0] > 0)), True, False, {}


@pytest.mark.parametrize(("algorithm", "actors"), [("ppo", 2), ("a2c", 0), ("dqn", 0), ("bc", 0)])
def test_a_task_is_learned_in_spite_of_a_bad_reading(train, algorithm, actors):
    obs = np.random.uniform(-1, 1, (1000, 2)).astype(np.float32)
    data = {"observations": np.where(np.arange(1000)[:, None] == 7, -9999, obs), "actions": obs[:, 0] > 0}
    own = {"dataset": data, "steps": 100} if algorithm == "bc" else {"steps": 4000, "actors": actors}
    assert np.mean(train(algorithm, Sign, **own).agent.predict(obs) == data["actions"]) > 0.9


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_every_hidden_layer_learns_from_a_constant_observation(train, activation):
    run = functools.partial(train, "dqn", Bet, steps=1100, activation=activation, dueling=False)
    still, moved = (run(learning_rate=rate).agent.get_weights() for rate in (1e-12, 1e-3))
    for name in ("layers.0.bias", "layers.1.weight", "last.weight"):
        assert np.abs(moved[f"network.head.{name}"] - still[f"network.head.{name}"]).max() > 1e-4


class Crowd(gymnasium.Env):
    """Fills the first one to three of six slots, and pads the others."""

    observation_space = Dict(crowd=Box(-np.inf, np.inf, (6, 2)), crowd_mask=MultiBinary(6))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        mask = np.arange(6) < self.np_random.integers(1, 4)
        crowd = np.where(mask[:, None], self.np_random.normal(50, 2, (6, 2)), 0)
        self.obs = {"crowd": crowd.astype(np.float32), "crowd_mask": mask.astype(np.int8)}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action), True, False, {}


def test_all_slots_share_the_statistics_of_the_entities_that_are_present(train):
    agent = train("a2c", Crowd, steps=256, encoder="attention").agent
    moments = agent.preprocessing.observations.moments["obs/crowd"]
    np.testing.assert_allclose(moments.mean, 50, atol=0.4)
    np.testing.assert_allclose(moments.variance, 4, atol=1)
    crowd = np.random.normal(50, 2, (6, 2))
    crowds = np.stack([crowd, crowd[::-1], crowd + 3 * (np.arange(6) == 5)[:, None]])
    value, reversed_, other = agent.act({"crowd": crowds, "crowd_mask": np.ones((3, 6))}).info["value"]
    assert value == pytest.approx(reversed_, abs=1e-5) and abs(value - other) > 1e-3


def test_a_wild_action_gives_no_bounds(train):
    obs = np.random.uniform(-1, 1, (500, 1))
    with pytest.raises(pa.InputError, match=r"actions has values from -9999 to .*nearly all"):
        train("bc", None, dataset={"observations": obs, "actions": np.r_[obs[1:], [[-9999]]]})
