"""One wild value does not spoil the statistics of observations."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from hypothesis import given, settings
from hypothesis import strategies as st

from parl_agents.agents.preprocessing import Preprocessing
from parl_agents.settings.groups import AgentSettings

NUMBERS = Box(-np.inf, np.inf, (2,))


def normalizer(batches, space=NUMBERS):
    preprocessing = Preprocessing(space, AgentSettings(normalize_observations=True), 1, ())
    for batch in batches:
        preprocessing.absorb(preprocessing.measure_transitions(batch))
    return preprocessing


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True)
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
    assert observations(np.array([[1.0, 0.0]]))[0, 0] > 2
    assert observations(samples[4000:])[:, 1].std() == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("share", [0.002, 0.02, 0.1, 0.9, 0.998])
@pytest.mark.parametrize(("unit", "shift"), [(1, 0), (1e-3, 5)])
def test_a_mostly_idle_number_jumps_by_about_three_however_rarely(share, unit, shift):
    random = np.random.default_rng(0)
    samples = shift + unit * np.stack([random.random(40_000) < share, random.normal(size=40_000)], 1)
    found = normalizer(samples.reshape(-1, 1000, 2)).observations(samples)
    assert 2.5 < np.ptp(found[:, 0]) < 4
    assert found[:, 1].std() == pytest.approx(1, abs=0.01)


def test_an_error_code_in_one_reading_of_two_hundred_leaves_the_others_visible():
    clean = np.random.default_rng(0).normal(size=(400_000, 2))
    spoilt = clean.copy()
    spoilt[100::200] = -9999
    assert (normalizer(spoilt.reshape(-1, 1000, 2)).observations(clean).std(0) > 0.5).all()


def test_weights_without_deviations_divide_an_idle_number_by_its_standard_deviation():
    samples = 50.0 * (np.random.default_rng(0).random((1000, 2)) < 0.02)
    weights, copy = normalizer([samples]).get_weights(), normalizer([])
    del weights["preprocessing/obs/deviation"]
    copy.check(weights)
    copy.set_weights(weights)
    np.testing.assert_allclose(copy.observations(samples).std(0), 1, rtol=1e-5)


def test_a_timestamp_keeps_its_digits_and_weights_that_ignored_it_still_do():
    space, times = Box(-np.inf, np.inf, (2,), np.float64), 1.7e9 + np.random.randn(100, 2)
    weights, copy = normalizer([times], space).get_weights(), normalizer([], space)
    copy.set_weights(weights)
    np.testing.assert_allclose(copy.observations(times), (times - times.mean(0)) / times.std(0), atol=1e-5)
    del weights["preprocessing/float64"]
    copy.set_weights(weights)
    assert not copy.observations(times).any()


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


@pytest.mark.slow
def test_all_slots_share_the_statistics_of_the_entities_that_are_present(train):
    agent = train("a2c", Crowd, steps=256, encoder="attention").agent
    moments = agent.preprocessing.observations.moments["obs/crowd"]
    np.testing.assert_allclose(moments.mean, 50, atol=0.4)
    np.testing.assert_allclose(moments.variance, 4, atol=1)
    crowd = np.random.normal(50, 2, (6, 2))
    crowds = np.stack([crowd, crowd[::-1], crowd + 3 * (np.arange(6) == 5)[:, None]])
    value, reversed_, other = agent.act({"crowd": crowds, "crowd_mask": np.ones((3, 6))}).info["value"]
    assert value == pytest.approx(reversed_, abs=1e-5) and abs(value - other) > 1e-3
