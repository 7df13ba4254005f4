"""Atari games as they come, and as users change them by arguments, wrappers or a class."""

import contextlib
import functools

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import WrapperSpec
from toys import Counter, ValueIsObservation, wire

import parl_agents as pa
from parl_agents.actors.hosts import fit_mean_frame
from parl_agents.algorithms import A2C
from parl_agents.envs import Environment
from parl_agents.envs.adapters.atari import AtariVector
from parl_agents.preprocessors import FramePreprocessor

pytestmark = pytest.mark.filterwarnings("error::UserWarning:parl_agents.envs.adapters.atari")
PLAIN = {"noop_max": 0, "fire_on_reset": False, "frame_size": 12}
FIRE = np.array([1])


def both_hosts(game, **settings):
    environment = Environment(game, **settings)
    vector = environment.make_vector([0])
    assert isinstance(vector, AtariVector)
    return vector, environment.vector_of(environment.make, [0])


@pytest.mark.parametrize(
    ("spelling", "sticky"),
    [
        ("PongNoFrameskip-v4", 0.0),
        ("ALE/Pong-v5", 0.25),
        ("ale_py:ALE/Pong-v5", 0.25),
        ("Pong-v4", 0.0),
        ("Pong-v0", 0.25),
        ("PongDeterministic-v4", 0.0),
        ("ALE/Pong", 0.25),
    ],
)
@pytest.mark.slow
def test_a_step_is_four_frames_under_every_spelling(spelling, sticky):
    environment = Environment(spelling, **PLAIN)
    assert environment.settings.sticky_actions == sticky and environment.kinds[-2:] == ["atari", "pong"]
    vector = environment.make_vector([0])
    vector.reset()
    assert vector._env.step(FIRE)[4]["episode_frame_number"] == [4]
    vector.close()


def test_a_game_from_a_callable_is_not_skipped_twice():
    env = Environment(
        lambda: gymnasium.make("ALE/Pong-v5"), noop_max=0, fire_on_reset=False, sticky_actions=0.1
    ).make()
    assert env.reset(seed=0)[0].shape == (4, 84, 84)
    assert env.step(0)[4]["episode_frame_number"] == 4
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == pytest.approx(0.1)


@pytest.mark.parametrize(("game", "size"), [("Pong", 42), ("SpaceInvaders", 84)])
@pytest.mark.slow
def test_opencv_frames_match_those_of_ale(game, size):
    ale, ours = both_hosts(f"{game}NoFrameskip-v4", frame_size=size, noop_max=0)
    frames = [(ale.reset().obs, ours.reset().obs)]
    for action in np.random.randint(6, size=(60, 1)):
        steps = ale.step(action), ours.step(action)
        assert steps[0].reward == steps[1].reward
        frames.append(tuple(step.observed.obs for step in steps))
    ale.close()
    expected, got = np.array(frames).swapaxes(0, 1)
    assert got.dtype == np.uint8 and got.shape == (61, 1, 4, size, size)
    assert np.abs(got.astype(int) - expected).max() <= 1  # Rounding, from colour to grey.
    assert np.abs(got[1:].astype(int) - expected[:-1]).max() > 50


@pytest.mark.slow
def test_a_lost_life_ends_an_episode_but_not_the_game():
    for envs in both_hosts("BreakoutNoFrameskip-v4", terminal_on_life_loss=True, frame_size=12):
        envs.reset()
        steps = [envs.step(FIRE)]
        while not steps[-1].over[0]:
            steps.append(envs.step(FIRE))
        steps += [envs.step(FIRE) for _ in range(3)]
        envs.close()
        assert sum(step.terminated[0] for step in steps) == 5


class Blind(ValueIsObservation):
    """Plays Space Invaders at random, without the cost of looking."""

    def __init__(self, *_):
        super().__init__()
        self.logits = self.create_parameter([6], is_bias=True)

    def policy(self, obs):
        return self.logits.expand([len(obs), 6])

    def value(self, obs):
        return obs[:, 0, 0, 0]


@pytest.mark.slow
def test_learning_sees_clipped_rewards_and_the_score_is_the_raw_game():
    settings = {"frame_size": 12, "clip_rewards": True, "terminal_on_life_loss": True}
    env = "SpaceInvadersNoFrameskip-v4"
    _, actors = wire(A2C, Blind, env, num_envs=1, rollout_steps=700, env_settings=settings)
    with actors:
        experience = actors.next()
    [rollout], game = experience.rollouts, experience.episodes[0]
    assert rollout.terminated[: game.length].sum() == 3
    assert rollout.reward.max() == 1
    assert game.score >= 5 * rollout.reward[: game.length].sum() > 0


@pytest.mark.slow
def test_only_truncated_games_give_final_observations():
    settings = {"noop_max": 0, "fire_on_reset": False}
    cut = Environment(
        "PongNoFrameskip-v4", env_kwargs={"max_num_frames_per_episode": 81}, **settings
    ).make_vector([0, 1])
    cut.reset()
    steps = [cut.step(np.array([2, 3])) for _ in range(21)]
    cut.close()
    assert all(step.final_obs is None for step in steps[:-1]) and steps[-1].truncated.all()
    np.testing.assert_array_equal(steps[-1].final_obs[:, :3], steps[-2].observed.obs[:, 1:])
    assert not steps[-1].observed.obs[:, :3].any()


@pytest.mark.parametrize("shape", [(30, 40), (30, 40, 3), (3, 30, 40), (30, 40, 4)])
def test_any_image_becomes_a_stack(shape):
    frames = FramePreprocessor(size=16, stack=2)
    assert frames.reset(np.full(shape, 10, np.uint8))[:, 0, 0].tolist() == [0, 10]
    stack = frames.step(np.full(shape, 20, np.uint8), previous=np.full(shape, 30, np.uint8))
    assert stack.shape == (2, 16, 16) and stack[:, 0, 0].tolist() == [10, 30]


@pytest.mark.parametrize(("settings", "reward"), [({}, 1), ({"frame_skip": 3}, 3)])
def test_outside_atari_nothing_is_skipped_unless_asked(settings, reward):
    env = Environment(lambda: Counter(9), **settings).make()
    env.reset()
    assert env.step(0)[1] == reward


@pytest.mark.slow
def test_a_pong_run_keeps_its_mean_frame_and_plays_through_gymnasium(train, monkeypatch):
    monkeypatch.setattr(f"{fit_mean_frame.__module__}._STEPS", 200)
    settings = {"steps": 16, "num_envs": 2, "rollout_steps": 8, "epochs": 1, "fire_on_reset": False}
    run = train("ppo", "ALE/Pong-v5", env_kwargs={"max_num_frames_per_episode": 120}, **settings)
    agent, env = pa.load(run.dir), pa.make_env(run.dir, render_mode="rgb_array")
    mean = agent.get_weights()["preprocessing/obs/mean"]
    assert mean.shape == (4, 42, 42) and 80 < np.median(mean) < 95
    obs = env.reset(seed=0)[0][None]
    np.testing.assert_array_equal(agent.act(obs).info["value"], run.agent.act(obs).info["value"])
    assert env.render().shape == (210, 160, 3)
    assert pa.evaluate(run.dir, episodes=2).lengths == [30, 30]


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
    steps = idle(Environment(env, **settings, **PLAIN), 20)[1]
    assert [i + 1 for i, step in enumerate(steps) if step.truncated] == [10, 20]


@pytest.mark.slow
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
@pytest.mark.slow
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
        while len(games) < 12:
            step = envs.step(np.zeros(2, int))
            lost += step.terminated
            games += lost[step.over].tolist()
            lost[step.over] = 0
    assert set(games) == {1}


def test_the_agent_keeps_its_first_actions_where_fire_changes_nothing():
    with contextlib.closing(Environment("ALE/Pong-v5").make_vector([0])) as envs:
        assert envs._fire_steps == 0


def test_atari_s_metrics_are_of_the_game_that_ended():
    limit = {"max_num_frames_per_episode": 60}
    environment = Environment("ALE/Pong-v5", env_kwargs=limit, log_info=["episode_frame_number"])
    with contextlib.closing(environment.make_vector([0])) as envs:
        envs.reset()
        ends = [step.info[0] for _ in range(16) if (step := envs.step(np.zeros(1, int))).over[0]]
    assert ends[0] == {"episode_frame_number": 60}
