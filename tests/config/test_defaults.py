"""The recipes need no tuning: units do not matter, and a short run still learns."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import parl_agents as pa
from parl_agents.agents.preprocessing import Preprocessing
from parl_agents.config import env_counts
from parl_agents.preprocessors.moments import Moments
from parl_agents.settings.groups import AgentSettings
from parl_agents.training.planning import plan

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
    plain = {"normalize_observations": False, "scale_rewards": False}
    assert np.abs(weights(plain, factor=1e-9, pay=1e-9) - weights(plain)).max() > 1e-3


@pytest.mark.parametrize(("normalizes", "learns"), [(True, True), (False, False)])
def test_ppo_tells_1000_from_1001(train, normalizes, learns):
    env = functools.partial(Cue, shift=1000.0)
    run = train("ppo", env, steps=640, normalize_observations=normalizes, **SMALL | {"epochs": 4})
    assert (pa.evaluate(run.dir, 20, env=env).mean_return == 0) == learns


def test_observations_get_the_standard_deviation_that_is_asked_for():
    settings = AgentSettings(normalize_observations=True, observation_scale=0.3)
    preprocessing = Preprocessing(Cue.observation_space, settings, 0.99, ())
    obs = np.random.randn(100, 2) * [1, 50] + 7
    preprocessing.absorb({"obs": Moments.of(obs)})
    np.testing.assert_allclose(
        preprocessing.observations(obs), 0.3 * (obs - obs.mean(0)) / obs.std(0), atol=1e-5
    )


@pytest.mark.parametrize(("old", "new"), [(1.0, 0.3), (0.3, 1.0), (0.3, 0.5)])
def test_weights_that_were_learned_with_another_scale_are_refused(train, old, new):
    settings = SMALL | {"steps": 64, "epochs": 1}
    first, second = (train("ppo", Cue, observation_scale=scale, **settings) for scale in (old, new))
    with pytest.raises(pa.InputError, match=f"it learned with observation_scale={old}"):
        train("ppo", Cue, observation_scale=new, init_from=first.dir, **settings)
    with pytest.raises(ValueError, match=r"observation_scale=0\.3"):
        second.agent.set_weights(first.agent.get_weights())


def test_a_failed_update_leaves_the_statistics():
    settings = AgentSettings(normalize_observations=True, scale_rewards=True)
    preprocessing = Preprocessing(Cue.observation_space, settings, 0.99, ())
    measured = {"obs": Moments.of(np.random.randn(8, 2)), "return": Moments.of(np.ones(8))}
    with pytest.raises(KeyError), preprocessing.absorbing([measured]):
        assert preprocessing.rewards.moments.samples == 8
        raise KeyError
    assert not preprocessing.rewards.moments.samples
    assert not preprocessing.observations(np.ones((1, 2))).any()


@pytest.mark.parametrize(
    ("algorithm", "continuous", "settings", "message"),
    [
        ("ppo", True, {"distribution": "beta", "correlated_noise": 1}, "correlated_noise: .* Beta"),
        ("ppo", True, {"distribution": "beta", "state_dependent_scale": True}, "scale: .* Beta"),
        ("ppo", False, {"distribution": "beta"}, "distribution: .* on discrete actions"),
        ("ppo", False, {"initial_log_scale": -1.0}, "initial_log_scale: .* on discrete actions"),
        ("ppo", False, {"latent_size": 4}, "latent_size: .* without memory=latent"),
        ("ppo", False, {"memory": "gru", "memory_window": 4}, "memory_window: .* memory=transformer"),
        ("ppo", False, {"frame_normalization": "mean"}, "without uint8 images"),
        ("a2c", True, {"noise_steps": 100}, "noise_steps: .* without correlated_noise"),
        ("a2c", True, {"optimizer": "paddle.optimizer:SGD", "optimizer_epsilon": 0.1}, "optimizer factory"),
        ("reinforce", False, {"vf_loss_coeff": 1}, "without baseline=true"),
        ("es", True, {"correlated_noise": 0.5}, "correlated_noise: .* in es"),
        ("sac", True, {"memory_size": 8}, "memory_size: .* without a memory"),
        ("dqn", False, {"burn_in": 3}, "burn_in: .* without a memory"),
        ("oac", True, {"critics": 1, "beta": 2}, "beta: .* one critic"),
        ("sac", True, {"priority_exponent": 0.9}, "priority_exponent: .* without prioritized"),
    ],
)
def test_a_setting_without_effect_is_refused(algorithm, continuous, settings, message, tmp_path):
    with pytest.raises(pa.InputError, match=message):
        pa.train(algorithm, functools.partial(Cue, continuous), out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_run_that_only_fills_its_buffer_says_so():
    with pytest.warns(UserWarning, match="ends before learning_starts=1,000"):
        env_counts.check(*plan("dqn", Cue, None, {"steps": 900}), {"steps": 900})


@pytest.mark.parametrize("env", ["FrozenLake-v1", "ALE/Pong-v5"])
def test_a_scale_for_observations_that_are_not_standardised_is_refused(env):
    settings = {"normalize_observations": True, "observation_scale": 0.5}
    env_counts.check(*plan("ppo", "Pendulum-v1", None, settings), settings)
    with pytest.raises(pa.InputError, match="observation_scale: that has no effect"):
        env_counts.check(*plan("ppo", env, None, settings), settings)


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "oac", "ddpg", "es", "reinforce"])
def test_a_whole_config_repeats_its_run(algorithm):
    flat = plan(algorithm, "Pendulum-v1", None, {})[0].flat()
    config, environment = plan(algorithm, "Pendulum-v1", None, flat)
    env_counts.check(config, environment, flat)
    assert config.flat() == flat


def test_the_table_of_sb3s_names_gives_its_standard_deviation(train):
    with pytest.raises(pa.InputError, match=r"log_std_init − log\(\(high − low\) / 2\)"):
        train("ppo", "Pendulum-v1", log_std_init=0)
    converted = 0 - np.log((2 - -2) / 2)
    run = train("a2c", "Pendulum-v1", steps=1, learning_rate=1e-9, initial_log_scale=converted)
    assert run.agent.act(np.zeros((1, 3))).info["dist_params"]["scale"] == pytest.approx(1)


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
    with pytest.raises(pa.InputError, match="it learned with frame_normalization=scale"):
        train("ppo", "ALE/Qbert-v5", init_from=first.dir, **settings | {"frame_normalization": "none"})
