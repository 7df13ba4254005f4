"""Atari games that the user has changed, by arguments, wrappers or a class."""

import contextlib
import functools

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import WrapperSpec

import parl_agents as pa
from parl_agents.envs import Environment
from parl_agents.envs.adapters.atari import AtariVector

pytestmark = pytest.mark.filterwarnings("error::UserWarning:parl_agents.envs.adapters.atari")
PLAIN = {"noop_max": 0, "fire_on_reset": False, "frame_size": 12}


class PaidAndWhite(ale_py.AtariEnv):
    def reset(self, **arguments):
        screen, info = super().reset(**arguments)
        return np.full_like(screen, 255), info

    def step(self, action):
        screen, _, *rest = super().step(action)
        return screen, 1.0, *rest


@pytest.fixture
def register(monkeypatch):
    def register(entry_point="ale_py.env:AtariEnv", kwargs=(), **fields):
        spec = gymnasium.envs.registration.EnvSpec(
            "Variant-v0", entry_point, kwargs={"game": "pong", **dict(kwargs)}, **fields
        )
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return spec.id

    return register


def idle(environment, steps):
    with contextlib.closing(environment.make_vector([0])) as envs:
        return envs.reset().obs, [envs.step(np.zeros(1, int)) for _ in range(steps)]


def frames_of_a_step(environment):
    env = environment.make()
    env.reset()
    return env.step(0)[4]["episode_frame_number"]


def test_an_id_with_its_own_class_is_that_variant_from_the_first_frame(register):
    obs, [step] = idle(Environment(register(PaidAndWhite)), 1)
    assert step.reward == 4 and (obs[0, -1] == 255).all()


def test_an_id_with_its_own_wrappers_is_that_variant(register):
    wrapper = WrapperSpec("ClipReward", "gymnasium.wrappers:ClipReward", {"min_reward": 1, "max_reward": 2})
    assert idle(Environment(register(additional_wrappers=(wrapper,))), 1)[1][0].reward == 4


@pytest.mark.parametrize("way", ["env_kwargs", "id", "callable", "wrapper"])
def test_a_time_limit_counts_the_agents_steps(register, way):
    limit = {"max_episode_steps": 10}
    env, settings = {
        "env_kwargs": ("ALE/Pong-v5", {"env_kwargs": limit}),
        "id": (register(**limit), {}),
        "callable": (functools.partial(gymnasium.make, "ALE/Pong-v5", **limit), {}),
        "wrapper": ("PongNoFrameskip-v4", {"wrappers": [{"gymnasium.wrappers:TimeLimit": limit}]}),
    }[way]
    steps = idle(Environment(env, **settings), 20)[1]
    assert [i + 1 for i, step in enumerate(steps) if step.truncated] == [10, 20]


def test_a_chosen_frameskip_is_honoured(register):
    environment = Environment("ALE/Pong-v5", env_kwargs={"frameskip": 2}, **PLAIN)
    assert environment.settings.frame_skip == frames_of_a_step(environment) == 2
    with contextlib.closing(environment.make_vector([0])) as envs:
        envs.reset()
        assert envs._env.step(np.zeros(1, int))[4]["episode_frame_number"] == [2]
    assert Environment(register(kwargs={"frameskip": 3}), **PLAIN).settings.frame_skip == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_kwargs": {"frameskip": 2}, "frame_skip": 4}, "frameskip=2 cannot be used"),
        ({"env_kwargs": {"repeat_action_probability": 0.1}, "sticky_actions": 0}, "sticky_actions=0"),
        ({"wrappers": [{"gymnasium.wrappers:MaxAndSkipObservation": {"skip": 4}}]}, "16 frames.*MaxAnd"),
    ],
)
def test_what_clashes_with_the_preprocessing_is_refused(settings, message):
    with pytest.raises(pa.InputError, match=message):
        Environment("ALE/Pong-v5", **settings, **PLAIN)


def test_a_frameskip_of_1_leaves_the_skipping_to_the_preprocessing():
    with pytest.warns(UserWarning, match="frame_skip=4"):
        assert frames_of_a_step(Environment("ALE/Pong-v5", env_kwargs={"frameskip": 1}, **PLAIN)) == 4


def test_vectorize_keeps_a_game_s_recipe_and_its_raw_scores():
    plain = Environment("ALE/Pong-v5", vectorize=True, **PLAIN)
    assert "atari" in plain.kinds and not plain.is_vector and plain.time_limit == 27_000
    own = Environment("ALE/Pong-v5", vectorize=True, env_kwargs={"stack_num": 2})
    assert own.observation_space.shape == (2, 84, 84) and own.settings.env_kwargs["reward_clipping"] is False


def test_a_wrapper_may_do_the_skipping():
    wrappers = [{"gymnasium.wrappers:MaxAndSkipObservation": {"skip": 4}}]
    assert frames_of_a_step(Environment("ALE/Pong-v5", wrappers=wrappers, frame_skip=1, **PLAIN)) == 4


@pytest.mark.parametrize("limit", [0, None])
def test_a_game_may_have_no_frame_limit(limit):
    environment = Environment("ALE/Pong-v5", env_kwargs={"max_num_frames_per_episode": limit}, **PLAIN)
    assert not any(step.over for step in idle(environment, 5)[1])


@pytest.mark.parametrize("in_ale", [True, False])
def test_every_game_is_served_under_sticky_actions(in_ale):
    """An idle player loses a ball only if it was served. Each game is cut after 200 frames."""
    environment = Environment(
        "ALE/Breakout-v5",
        env_kwargs={"max_num_frames_per_episode": 200},
        terminal_on_life_loss=True,
        frame_size=12,
    )
    envs = environment.make_vector([0, 1]) if in_ale else environment.vector_of(environment.make, [0, 1])
    assert isinstance(envs, AtariVector) == in_ale
    with contextlib.closing(envs):
        envs.reset()
        lost, games = np.zeros(2, int), []
        while len(games) < 24:
            step = envs.step(np.zeros(2, int))
            lost += step.terminated
            games += lost[step.over].tolist()
            lost[step.over] = 0
    assert set(games) == {1}


def test_the_agent_keeps_its_first_actions_where_fire_changes_nothing():
    with contextlib.closing(Environment("ALE/Pong-v5").make_vector([0])) as envs:
        assert envs._fire_steps == 0
