"""An environment with its settings, from a run's point of view."""

import csv

import gymnasium
import numpy as np
import pytest
from toys import Counter, Faulty

import parl_agents as pa
from parl_agents.envs import Environment
from parl_agents.envs.environment import Stream, env_seeds


def test_episode_statistics_equal_those_of_a_plain_loop(train):
    run = train(
        "a2c", lambda: Counter(None, reward=2.5), steps=120, num_envs=2, rollout_steps=6, clip_rewards=True
    )
    expected = []
    for seed in env_seeds(0, Stream.TRAINING, 2):
        env, length = Counter(None), 0
        env.reset(seed=seed)
        for _ in range(60):
            length += 1
            if env.step(0)[2]:
                expected.append((2.5 * length, length))
                length = 0
                env.reset()
    with (run.dir / "episodes.csv").open() as file:
        logged = [(float(row["return"]), int(row["length"])) for row in csv.DictReader(file)]
    assert sorted(logged) == sorted(expected)
    assert run.summary["episodes"] == len(logged) > 20
    assert run.summary["mean_return"] == pytest.approx(np.mean(logged[-20:], 0)[0])


def test_no_two_seeds_or_uses_share_an_environment():
    seeds = [seed for run in range(3) for stream in Stream for seed in env_seeds(run, stream, 16)]
    assert len(set(seeds)) == len(seeds)


def test_keyword_arguments_and_wrappers_come_from_settings():
    wrappers = [
        "gymnasium.wrappers:FlattenObservation",
        {"gymnasium.wrappers:FrameStackObservation": {"stack_size": 2}},
    ]
    environment = Environment(
        "parl_agents.envs:GridNavigation-v0", env_kwargs={"view_radius": 1}, wrappers=wrappers
    )
    assert environment.observation_space.shape == (2, 11)
    assert Environment("toys:Counter", env_kwargs={"length": 8}).make().length == 8


class NoSeed(Counter):
    def reset(self):
        return self.obs


class NoInfo(Counter):
    def reset(self, **_):
        return self.obs


class FourResults(Counter):
    def step(self, action):
        return self.obs, 0.0, False, {}


class NotGymnasium:
    def step(self, action):
        return 0, 0.0, False, {}


@pytest.mark.parametrize("env", [NoSeed, NoInfo, FourResults, NotGymnasium])
def test_the_old_gym_api_is_named(train, env):
    with pytest.raises(pa.InputError, match="old Gym API"):
        train("a2c", env)


def test_one_environment_cannot_stand_for_many(train):
    env = Counter()
    with pytest.raises(pa.InputError, match="same environment"):
        train("a2c", lambda: env)
    with pytest.raises(pa.InputError, match=r"one environment, not num_envs=2.*callable that makes"):
        train("a2c", env, num_envs=2)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("observation", "observation that is not finite"),
        ("reward", "reward that is not finite"),
        ("shape", r"shape \(2,\)"),
    ],
)
def test_a_bad_step_stops_the_run_with_good_weights_saved(train, tmp_path, fault, message):
    with pytest.raises(pa.TrainingError, match=message):
        train("a2c", lambda: Faulty(fault), num_envs=2, rollout_steps=8, out=tmp_path / "run", compile=False)
    assert np.isfinite(pa.load(tmp_path / "run").act([[1.0]]).info["value"]).all()


def test_the_grid_always_has_a_way_and_pays_on_arrival():
    env = gymnasium.make("GridNavigation-v0", size=5, pillars=20, max_episode_steps=5000)
    env.action_space.seed(0)
    for seed in range(30):
        obs, done = env.reset(seed=seed)[0], False
        while not done:
            action = env.action_space.sample()
            blocked = obs["view"][[1, 2, 3, 2][action], [2, 3, 2, 1][action]]
            before, (obs, reward, done, truncated, _) = obs, env.step(action)
            assert not truncated and np.array_equal(obs["destination"], before["destination"]) == blocked
        assert reward == 1 and not obs["destination"].any()
