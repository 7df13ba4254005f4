"""Settings that would have no effect are refused, and a stored config plans the same run."""

import functools

import pytest
from toys import Cue

import parl_agents as pa
from parl_agents.algorithms import PPO
from parl_agents.training.planning import check_effects, plan


@pytest.mark.parametrize(
    ("algorithm", "continuous", "settings", "message"),
    [
        (
            "ppo",
            True,
            {"distribution": "beta", "correlated_noise": 1},
            "correlated_noise has no effect .*Beta",
        ),
        ("ppo", True, {"distribution": "beta", "state_dependent_scale": True}, "scale has no effect .*Beta"),
        ("ppo", False, {"distribution": "beta"}, "distribution has no effect .*on discrete actions"),
        ("ppo", False, {"initial_log_scale": -1.0}, "initial_log_scale has no effect .*on discrete actions"),
        ("ppo", False, {"latent_size": 4}, "latent_size has no effect .*without memory=latent"),
        (
            "ppo",
            False,
            {"memory": "gru", "memory_window": 4},
            "memory_window has no effect .*memory=transformer",
        ),
        ("ppo", False, {"frame_normalization": "mean"}, "without uint8 images"),
        ("a2c", True, {"noise_steps": 100}, "noise_steps has no effect .*without correlated_noise"),
        ("a2c", True, {"optimizer": "paddle.optimizer:SGD", "optimizer_epsilon": 0.1}, "optimizer factory"),
        ("reinforce", False, {"vf_loss_coeff": 1}, "without baseline=true"),
        ("es", True, {"correlated_noise": 0.5}, "correlated_noise has no effect .*in evolution strategies"),
        ("sac", True, {"memory_size": 8}, "memory_size has no effect .*without a recurrent model"),
        ("dqn", False, {"burn_in": 3}, "burn_in has no effect .*without a recurrent model"),
        ("oac", True, {"critics": 1, "beta": 2}, "beta has no effect .*one critic"),
        ("sac", True, {"priority_exponent": 0.9}, "priority_exponent has no effect .*without prioritized"),
    ],
)
def test_a_setting_without_effect_is_refused(algorithm, continuous, settings, message, tmp_path):
    with pytest.raises(pa.InputError, match=message):
        pa.train(algorithm, functools.partial(Cue, continuous), out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_run_that_only_fills_its_buffer_says_so():
    with pytest.warns(UserWarning, match="ends before learning_starts=1,000"):
        config, environment = plan("dqn", Cue, None, {"steps": 900})
        config.recipe.family.check(config, environment)


@pytest.mark.parametrize("env", ["FrozenLake-v1", "ALE/Pong-v5"])
def test_a_scale_for_observations_that_are_not_standardised_is_refused(env):
    settings = {"normalize_observations": True, "observation_scale": 0.5}
    check_effects(*plan("ppo", "Pendulum-v1", None, settings), settings)
    with pytest.raises(pa.InputError, match="observation_scale has no effect"):
        check_effects(*plan("ppo", env, None, settings), settings)


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "oac", "ddpg", "es", "reinforce"])
def test_a_whole_config_repeats_its_run(algorithm):
    flat = plan(algorithm, "Pendulum-v1", None, {})[0].flat()
    config, environment = plan(algorithm, "Pendulum-v1", None, flat)
    check_effects(config, environment, flat)
    assert config.flat() == flat


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, 0.999),
        ({"steps": "500k"}, 0.9968),
        ({"steps": "5M"}, 0.999),
        ({"cost_limits": {"x_velocity": 9}}, None),
        ({"gamma": 0.9}, None),
        ({"gamma": 0.9, "final_gamma": 0.95}, 0.95),
        ({"preset": "cleanrl"}, None),
    ],
)
def test_the_recipes_rising_gamma_gives_way_to_the_users_own(given, expected):
    assert plan("ppo", "Hopper-v5", None, given)[0].learner.final_gamma == expected


@pytest.mark.parametrize(
    ("env", "given", "expected"),
    [
        ("Hopper-v5", {}, 0.998),
        ("Hopper-v5", {"steps": "300k"}, 0.998),
        ("Hopper-v5", {"steps": "150k"}, 0.9955),
        ("Hopper-v5", {"gamma": 0.9}, None),
        ("Hopper-v5", {"cost_limits": {"x_velocity": 9}}, None),
        ("Hopper-v5", {"preset": "paper"}, None),
        ("Ant-v5", {}, None),
        ("Pendulum-v1", {}, None),
    ],
)
def test_sacs_gamma_rises_for_a_walker(env, given, expected):
    assert plan("sac", env, None, given)[0].learner.final_gamma == expected


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_gamma_cannot_move_away_from_an_infinite_horizon(algorithm):
    with pytest.raises(pa.InputError, match="gamma=1"):
        plan(algorithm, "Pendulum-v1", None, {"gamma": 1, "final_gamma": 0.9})


@pytest.mark.parametrize(
    ("given", "rate"),
    [
        ({}, 1.5e-3),
        ({"optimizer": "soap"}, 1.5e-3),
        ({"optimizer": "adam"}, 7e-4),
        ({"optimizer": "rmsprop", "learning_rate": 0.1}, 0.1),
    ],
)
def test_the_atari_recipes_rate_follows_the_optimizer(given, rate):
    assert plan("ppo", "ALE/Pong-v5", None, given)[0].learner.learning_rate == rate


def test_the_rate_follows_an_optimizer_that_a_subclass_chooses():
    class Settings(PPO.settings_class):
        optimizer: str = "adamw"

    class Variant(PPO):
        settings_class = Settings

    assert plan(Variant, "ALE/Pong-v5", None, {})[0].learner.learning_rate == 7e-4
    assert plan(Variant, "ALE/Pong-v5", None, {"optimizer": "soap"})[0].learner.learning_rate == 1.5e-3


def test_layer_norm_is_refused_where_no_mlp_follows_the_encoder():
    given = {"layer_norm": True, "buffer_size": 10_000}
    check_effects(*plan("dqn", "CartPole-v1", None, given), given)
    with pytest.raises(pa.InputError, match="layer_norm has no effect"):
        check_effects(*plan("dqn", "ALE/Pong-v5", None, given), given)
