"""The recipes need no tuning: units do not matter, and a short run still learns."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import parl_agents as pa
from parl_agents.agents.preprocessing import Preprocessing
from parl_agents.config import idle
from parl_agents.config.config import plan
from parl_agents.preprocessors.moments import Moments
from parl_agents.preprocessors.rewards import RewardScaler
from parl_agents.settings.groups import AgentSettings

SMALL = {"num_envs": 4, "rollout_steps": 16, "hidden_sizes": [16], "minibatch_size": 32, "compile": False}
REPLAY = {"learning_starts": 64, "updates_per_step": 0.1}


class Cue(gymnasium.Env):
    """One step, which pays more if the action matches the first number. The second never changes."""

    observation_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, continuous=False, factor=1.0, shift=0.0, pay=1.0, base_pay=0.0):
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)
        self.factor, self.shift, self.pay, self.base_pay = factor, shift, pay, base_pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        return self.showing(self.cue), {}

    def step(self, action):
        return self.showing(0), self.base_pay - self.pay * abs(np.sum(action) - self.cue), True, False, {}

    def showing(self, cue):
        return np.float32([cue, 0.3]) * self.factor + self.shift


def model_weights(run):
    weights = run.agent.alg.model.get_weights()
    return np.concatenate([weights[name].ravel() for name in sorted(weights)])


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "td3", "dqn"])
def test_a_recipe_learns_the_same_weights_in_other_units(train, algorithm):
    def weights(settings, **units):
        env = functools.partial(Cue, algorithm in ("sac", "td3"), **units)
        settings = SMALL | ({"epochs": 1} if algorithm == "ppo" else REPLAY) | settings
        return model_weights(train(algorithm, env, steps=192, **settings))

    usual = weights({})
    np.testing.assert_allclose(weights({}, factor=100, shift=1000, pay=1000), usual, atol=1e-4)
    np.testing.assert_allclose(weights({}, factor=1e-9, pay=1e-9), usual, atol=1e-4)
    plain = {"unit_invariant": False}
    assert np.abs(weights(plain, factor=1e-9, pay=1e-9) - weights(plain)).max() > 1e-3


@pytest.mark.parametrize(("normalizes", "learns"), [(True, True), (False, False)])
def test_ppo_tells_1000_from_1001(train, normalizes, learns):
    env = functools.partial(Cue, shift=1000.0)
    run = train("ppo", env, steps=640, normalize_observations=normalizes, **SMALL | {"epochs": 4})
    assert (pa.evaluate(run.dir, 20, env=env).mean_return == 0) == learns


def test_observations_get_the_standard_deviation_that_is_asked_for():
    settings = AgentSettings(normalize_observations=True, unit_invariant=True, observation_scale=0.3)
    preprocessing = Preprocessing(Cue.observation_space, settings, 0.99, ())
    obs = np.random.randn(100, 2) * [1, 50] + 7
    preprocessing.absorb({"obs": Moments.of(obs)})
    np.testing.assert_allclose(
        preprocessing.observations(obs), 0.3 * (obs - obs.mean(0)) / obs.std(0), atol=1e-5
    )


@pytest.mark.parametrize(("old", "new"), [(1.0, 0.3), (0.3, 1.0), (0.3, 0.5)])
def test_weights_that_were_learned_with_another_scale_are_named(train, caplog, old, new):
    settings = SMALL | {"steps": 64, "epochs": 1}
    first = train("ppo", Cue, observation_scale=old, **settings)
    train("ppo", Cue, observation_scale=old, init_from=first.dir, **settings)
    assert "observation_scale" not in caplog.text
    second = train("ppo", Cue, observation_scale=new, init_from=first.dir, **settings)
    assert f"Set observation_scale={old} to keep it" in caplog.text
    with pytest.raises(ValueError, match=r"observation_scale=0\.3"):
        second.agent.set_weights(first.agent.get_weights())


@pytest.mark.parametrize("returns", [[0.0] * 9999 + [50.0], [-50.0] * 100], ids=["rare", "all alike"])
def test_returns_get_one_size_however_they_are_spread(returns):
    scaler = RewardScaler(0.99, invariant=True)
    scaler.moments = scaler.moments_of(np.array(returns))
    np.testing.assert_allclose(scaler(np.array([50.0, 5000.0])), [3, 300])


def test_a_failed_update_leaves_the_statistics():
    settings = AgentSettings(normalize_observations=True, scale_rewards=True, unit_invariant=True)
    preprocessing = Preprocessing(Cue.observation_space, settings, 0.99, ())
    measured = {"obs": Moments.of(np.random.randn(8, 2)), "return": Moments.of(np.ones(8))}
    with pytest.raises(KeyError), preprocessing.absorbing([measured]):
        assert preprocessing.rewards.moments.samples == 8
        raise KeyError
    assert not preprocessing.rewards.moments.samples
    assert not preprocessing.observations(np.ones((1, 2))).any()


def hidden_by(early, late, path="obs"):
    """The normalisers meet a few `early` values, and then many `late` ones."""
    settings = AgentSettings(normalize_observations=True, scale_rewards=True, unit_invariant=True)
    preprocessing = Preprocessing(Cue.observation_space, settings, 0.99, ())
    for values in (early, *[late] * 3):
        values = np.stack([np.zeros(len(values)), values], 1) if path == "obs" else np.abs(values)
        with preprocessing.absorbing([{path: Moments.of(values)}]):
            pass


def test_what_the_normalisers_hide_is_named(recwarn, warned):
    usual = np.random.randn(5000)
    for path in ("obs", "return"):
        hidden_by(100 * usual, usual, path)
        hidden_by(usual, np.zeros(5000), path)
    assert not warned()
    hidden_by(np.full(16, 1e6), usual)
    hidden_by(np.full(16, 1e6), usual, "return")
    hidden_by(1.7e9 + usual, 1.7e9 + usual)
    spoilt, dwarfed, coarse = warned().splitlines()
    assert "obs[1] is normalised for earlier" in spoilt and "Rewards are scaled for earlier" in dwarfed
    assert "obs[1] varies too little for float32" in coarse


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("ppo", {"distribution": "beta", "correlated_noise": 1}, "correlated_noise: .* Beta"),
        ("a2c", {"noise_steps": 100}, "noise_steps: .* without correlated_noise"),
        ("es", {"correlated_noise": 0.5}, "correlated_noise: .* in es"),
        ("sac", {"memory_size": 8}, "memory_size: .* without a memory"),
        ("oac", {"critics": 1, "beta": 2}, "beta: .* one critic"),
        ("sac", {"priority_exponent": 0.9}, "priority_exponent: .* without prioritized"),
        ("td3", {"steps": 900}, "ends before learning_starts=1,000"),
    ],
)
def test_a_setting_without_effect_is_named(algorithm, settings, message):
    with pytest.warns(UserWarning, match=message):
        idle.check(*plan(algorithm, functools.partial(Cue, True), None, settings), settings)


@pytest.mark.parametrize("env", ["Pendulum-v1", "FrozenLake-v1", "ALE/Pong-v5"])
def test_a_scale_for_observations_that_are_not_standardised_is_named(env, warned):
    settings = {"normalize_observations": True, "observation_scale": 0.5}
    idle.check(*plan("ppo", env, None, settings), settings)
    assert ("observation_scale: that has no effect" in warned()) == (env != "Pendulum-v1")


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "oac", "es"])
def test_a_whole_config_has_no_such_setting(algorithm, warned):
    flat = plan(algorithm, "Pendulum-v1", None, {})[0].flat()
    idle.check(*plan(algorithm, "Pendulum-v1", None, flat), flat)
    assert not warned()


def test_a_short_run_gets_to_the_end_of_its_exploration():
    assert plan("dqn", Cue, None, {"steps": 8000})[0].learner.exploration_steps == 2000
    assert plan("dqn", Cue, None, {})[0].learner.exploration_steps == 15_000


def test_small_returns_keep_their_digits(train, capsys):
    train("a2c", Cue, steps=64, quiet=False, env_kwargs={"pay": 0.0, "base_pay": 0.00123})
    assert "return 0.0012 " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "starts"),
    [({}, 5000), ({"steps": "10k"}, 2000), ({"steps": 500}, 1000), ({"buffer_size": 3000}, 3000)],
)
def test_a_recipes_random_start_gives_way(settings, starts):
    assert plan("sac", functools.partial(Cue, True), None, settings)[0].learner.learning_starts == starts


@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_atari_rewards_are_clipped_unless_they_are_scaled(algorithm):
    def clips_and_scales(**settings):
        config = plan(algorithm, "ALE/Qbert-v5", None, settings)[0]
        return config.environment.clip_rewards, config.agent.scale_rewards

    assert clips_and_scales() == (False, True)
    assert clips_and_scales(scale_rewards=False) == (True, False)
    assert clips_and_scales(scale_rewards=False, clip_rewards=False) == (False, False)


def test_weights_without_a_scale_of_rewards_load_into_an_agent_that_has_one(train):
    unscaled, scaled = (train("ppo", Cue, steps=64, scale_rewards=one, **SMALL) for one in (False, True))
    with pytest.raises(pa.InputError, match="other preprocessing"):
        unscaled.agent.set_weights(scaled.agent.get_weights())
    scaled.agent.set_weights(unscaled.agent.get_weights())
    np.testing.assert_array_equal(model_weights(scaled), model_weights(unscaled))
    assert scaled.agent.preprocessing.rewards.moments.samples == 64


def test_the_statistics_of_another_game_are_not_taken_over(train, caplog):
    settings = {"steps": 32, "num_envs": 2, "rollout_steps": 16, "actors": 0, "frame_normalization": "scale"}
    first = train("ppo", "ALE/Qbert-v5", **settings)
    for game, samples in (("QbertNoFrameskip-v4", 64), ("ALE/SpaceInvaders-v5", 32)):
        run = train("ppo", game, init_from=first.dir, **settings)
        assert run.agent.preprocessing.rewards.moments.samples == samples
    assert not caplog.text
    train("ppo", "ALE/Qbert-v5", init_from=first.dir, **settings | {"frame_normalization": "none"})
    assert "Set frame_normalization=scale to keep it" in caplog.text
