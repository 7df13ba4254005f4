import gymnasium
import numpy as np
import pytest
from toys import Counter, wire

import parl_agents as pa
from parl_agents.algorithms import A2C
from parl_agents.envs import Environment
from parl_agents.envs.adapters.atari import AtariVector
from parl_agents.models import DefaultModel
from parl_agents.preprocessors import FramePreprocessor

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
def test_a_step_is_four_frames_under_every_spelling(spelling, sticky):
    environment = Environment(spelling, noop_max=0, fire_on_reset=False)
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
def test_opencv_frames_match_those_of_ale(game, size):
    ale, ours = both_hosts(f"{game}NoFrameskip-v4", frame_size=size, noop_max=0)
    frames = [(ale.reset().obs, ours.reset().obs)]
    for action in np.random.randint(6, size=(150, 1)):
        steps = ale.step(action), ours.step(action)
        assert steps[0].reward == steps[1].reward
        frames.append(tuple(step.observed.obs for step in steps))
    ale.close()
    expected, got = np.array(frames).swapaxes(0, 1)
    assert got.dtype == np.uint8 and got.shape == (151, 1, 4, size, size)
    assert np.abs(got.astype(int) - expected).max() <= 1  # Rounding, from colour to grey.
    assert np.abs(got[1:].astype(int) - expected[:-1]).max() > 50


def test_a_lost_life_ends_an_episode_but_not_the_game():
    for envs in both_hosts("BreakoutNoFrameskip-v4", terminal_on_life_loss=True):
        envs.reset()
        steps = [envs.step(FIRE)]
        while not steps[-1].over[0]:
            steps.append(envs.step(FIRE))
        steps += [envs.step(FIRE) for _ in range(3)]
        envs.close()
        assert sum(step.terminated[0] for step in steps) == 5


def test_learning_sees_clipped_rewards_and_the_score_is_the_raw_game():
    settings = {"frame_size": 12, "clip_rewards": True, "terminal_on_life_loss": True}
    _, actors = wire(
        A2C,
        DefaultModel,
        "SpaceInvadersNoFrameskip-v4",
        num_envs=1,
        rollout_steps=1500,
        env_settings=settings,
    )
    with actors:
        experience = actors.next()
    [rollout], game = experience.rollouts, experience.episodes[0]
    assert rollout.terminated[: game.length].sum() == 3
    assert rollout.reward.max() == 1
    assert game.score >= 5 * rollout.reward[: game.length].sum() > 0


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


def test_a_pong_run_keeps_its_mean_frame_and_plays_through_gymnasium(train):
    run = train("ppo", "ALE/Pong-v5", steps=64, num_envs=2, env_kwargs={"max_num_frames_per_episode": 400})
    agent, env = pa.load(run.dir), pa.make_env(run.dir, render_mode="rgb_array")
    mean = agent.get_weights()["preprocessing/obs/mean"]
    assert mean.shape == (4, 42, 42) and 80 < np.median(mean) < 95
    obs = env.reset(seed=0)[0][None]
    np.testing.assert_array_equal(agent.act(obs).info["value"], run.agent.act(obs).info["value"])
    assert env.render().shape == (210, 160, 3)
    assert pa.evaluate(run.dir, episodes=2).lengths == [100, 100]
