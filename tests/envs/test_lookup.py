"""How environments are found and made, and how an instance is lent."""

import sys
from unittest import mock

import gymnasium
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from test_native import Walk, episodes
from toys import Counter

import parl_agents as pa
from parl_agents.envs import Environment
from parl_agents.envs.lookup import Instance


@pytest.mark.parametrize("wrapper", ["OrderEnforcingWrapper", "AssertOutOfBoundsWrapper"])
def test_an_aec_wrapper_goes_around_a_game_whose_players_act_at_once(wrapper):
    environment = Environment("classic/rps_v2", wrappers=[f"pettingzoo.utils:{wrapper}"])
    envs = environment.make_vector([0])
    envs.reset_all()
    steps = envs.step_all({"player_0": np.array([0]), "player_1": np.array([1])})
    assert [step.reward[0] for step in steps.values()] == [-1, 1]


def test_a_robotics_package_that_does_not_fit_mujoco_is_named(monkeypatch, tmp_path):
    (tmp_path / "gymnasium_robotics.py").write_text(
        "import gymnasium\ndef make():\n    assert False\n"
        "gymnasium.register('FrankaKitchen-v1', 'gymnasium_robotics:make')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules), mock.patch.dict(gymnasium.registry):
        sys.modules.pop("gymnasium_robotics", None)
        with pytest.raises(pa.InputError, match="does not work with this MuJoCo"):
            Environment("FrankaKitchen-v1")


def test_a_turn_based_game_is_found_by_id_or_as_an_instance():
    for env in ("classic/tictactoe-v3", "tictactoe_v3", pettingzoo.make("aec", "classic/tictactoe-v3")):
        environment = Environment(env)
        assert environment.is_turn_based and environment.agents == ["player_1", "player_2"]
        assert environment.kinds[-5:] == ["grid", "multi-agent", "turn-based", "board", "tictactoe"]
    with pytest.raises(pa.InputError, match=r"central_critic.*turn-based"):
        Environment("tictactoe_v3", central_critic=True)


def test_a_turn_based_game_has_no_vector_without_opponents():
    with pytest.raises(pa.InputError, match="without opponents"):
        Environment("tictactoe_v3").make_vector([0])


class Device(gymnasium.Env):
    """Awaits an action after each reset, and pays the first number that an episode's seed gives."""

    observation_space, action_space = spaces.Box(0, 999, (1,)), spaces.Discrete(2)

    def __init__(self, length=3):
        self.length, self.t, self.steps = length, None, 0

    def reset(self, *, seed=None, options=None):
        assert self.t != 0, "two resets in a row"
        super().reset(seed=seed)
        self.t, self.pay = 0, self.np_random.random()
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        return np.float32([self.t]), self.pay, self.t == self.length, False, {}


def test_an_instance_is_reset_once_before_a_step_and_plays_the_seeds_of_a_callable(train):
    settings = {"steps": 8, "num_envs": 1, "rollout_steps": 8}
    run = train("a2c", Device(), **settings)
    assert episodes(run) == episodes(train("a2c", Device, **settings))
    assert pa.evaluate(run.dir, 3, env=Device()).returns == pa.evaluate(run.dir, 3, env=Device).returns


def test_a_resume_sends_an_instance_only_new_actions(train):
    run = train("a2c", Device(999), steps=16, rollout_steps=8)
    pa.resume(run.dir, 24, env=(device := Device(999)), quiet=True)
    assert device.steps == 8


def test_a_copy_of_an_instance_has_the_changes_since_its_constructor():
    env = gymnasium.make("InvertedPendulum-v5")
    env.unwrapped.model.opt.gravity[2], env.unwrapped.model.body_mass[1], env.unwrapped.frame_skip = -3, 7, 5
    reached = []
    for one in (env, Instance(env).duplicate("A test")):
        one.reset(seed=0)
        reached.append(one.step(np.float32([1]))[0])
    np.testing.assert_array_equal(*reached)


def test_evaluation_in_training_leaves_the_instance_alone(train):
    def played(**settings):
        env = Walk()
        run = train("a2c", env, steps=64, rollout_steps=8, compile=False, **settings)
        assert not env.is_closed
        return episodes(run)

    assert played(eval_every=16, eval_episodes=3) == played()


class Pendulum(Counter):
    """Its name is also that of an id of Gymnasium."""


Pong = Pendulum


@pytest.mark.parametrize("name", ["Pendulum", "Pong"])
def test_a_users_class_is_not_taken_for_another_packages_id_of_that_name(name):
    assert isinstance(Environment(f"{__name__}:{name}").make().unwrapped, Pendulum)


def test_an_id_wins_over_the_class_that_it_registers(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Walk-v0", "test_native:Walk", max_episode_steps=7)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert Environment("test_native:Walk").time_limit == 7
