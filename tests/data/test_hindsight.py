"""Hindsight replay: relabelled transitions against what the environment would have given for their goals."""

import functools
import re

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from test_replay_files import contents, reopened
from toys import same_weights

import parl_agents as pa
from parl_agents.errors import InputError

PLACE = spaces.Box(-99, 99, (1,))
COLLECT = {"hindsight": True, "learning_starts": 999, "hidden_sizes": [8], "num_envs": 2, "rollout_steps": 3}


class Track(gymnasium.Env):
    """Moves on by 1 at each step, for five steps at most. A step costs its number, if `cost` says so."""

    observation_space = spaces.Dict(observation=PLACE, achieved_goal=PLACE, desired_goal=PLACE)
    action_space = spaces.Discrete(2)
    ends, cost, crash, penalty = True, 0.0, None, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start, self.t = 10 * self.np_random.integers(5), 0
        self.goal = self.start + self.np_random.choice([3, 7])
        return self._observed(), {}

    def step(self, action):
        self.t += 1
        obs, info = self._observed(), {"cost": self.cost * self.t, "name": "step"}
        reward, terminated = self.truth(self.start + self.t, self.goal)
        return obs, reward, terminated, self.t == 5, info

    def truth(self, place, goal):
        reward = (
            float(place == goal) - 1 - self.cost * (place % 10) - self.penalty * (place % 10 == self.crash)
        )
        return reward, bool((self.ends and place == goal) or place % 10 == self.crash)

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0

    def _observed(self):
        place, goal = np.array([[self.start + self.t], [self.goal]], np.float32)
        return {"observation": place, "achieved_goal": place, "desired_goal": goal}


class Endless(Track):
    ends = False


class Crashing(Track):
    """Its `step` adds a penalty of which `compute_reward` knows nothing."""

    crash, penalty = 4, 5.0


class Telling(Crashing):
    def compute_terminated(self, achieved, desired, info):
        return bool((achieved == desired).all())


class OneAtATime(Track):
    """Its formula gives a batch one number, and reads `info`."""

    cost = 0.25

    def compute_reward(self, achieved, desired, info):
        return float(np.array_equal(achieved, desired)) - 1 - info["cost"] - info.get("fine", 0)


class OnlyBatches(Track):
    cost = 0.25

    def compute_reward(self, achieved, desired, infos):
        return (achieved == desired).all(1) - 1.0 - [info["cost"] for info in infos]


class WrongOnBatches(Track):
    def compute_reward(self, achieved, desired, info):
        return np.full(np.shape(achieved)[:-1], (achieved == desired).all() - 1.0)


class NeedsAReset(Track):
    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0 - 0 * self.start


class Dense(Track):
    def truth(self, place, goal):
        return -abs(float(place - goal)), bool(place == goal)

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Track, {"n_step": 1}),
        (Track, {"prioritized": True, "buffer_size": 100, "learning_starts": 100, "updates_per_step": 0.05}),
        *((env, {}) for env in (Endless, Crashing, Telling, OneAtATime, OnlyBatches, WrongOnBatches, Dense)),
        (NeedsAReset, {}),
        (Crashing, {"clip_rewards": True}),
        pytest.param(OneAtATime, {"actors": 1}, marks=pytest.mark.slow),
    ],
)
def test_transitions_are_those_of_the_environment_with_that_goal(train, env, settings, warned):
    settings = COLLECT | {"steps": 180, "gamma": 0.5, "n_step": 3, "minibatch_size": 500} | settings
    batch = train("dqn", env, **settings).agent.buffer.sample()[1]
    places, goals = batch.obs["achieved_goal"][:, 0], batch.obs["desired_goal"][:, 0]
    np.testing.assert_array_equal(batch.next_obs["desired_goal"][:, 0], goals)
    reached = batch.next_obs["achieved_goal"][:, 0]
    for place, goal, end, reward, discount in zip(places, goals, reached, *batch[2:4], strict=True):
        steps = [env().truth(at, goal) for at in range(int(place) + 1, int(end) + 1)]
        steps = [(max(paid, -1), ends) for paid, ends in steps] if "clip_rewards" in settings else steps
        assert not any(terminated for _, terminated in steps[:-1])
        assert reward == pytest.approx(sum(0.5**k * paid for k, (paid, _) in enumerate(steps)))
        assert discount == (0 if steps[-1][1] else 0.5 ** len(steps))
    assert (reached - places).max() == settings["n_step"]
    assert (places // 10 == goals // 10).all() and ((goals > places) | (goals % 10 == 3)).all()
    assert set(goals % 10) == {1, 2, 3, 4, 7} | (set() if env.crash else {5})
    assert 0.05 < (goals % 10 == 7).mean() < 0.2 and "compute_reward" not in warned()


def test_a_goal_that_never_varies_is_standardised_like_the_achieved_ones(train):
    class Fixed(Track):
        def _observed(self):
            self.goal = 77
            return super()._observed()

    agent = train("dqn", Fixed, steps=120, normalize_observations=True, **COLLECT).agent
    goals = agent.preprocessing.observations(agent.buffer.sample()[1].obs)["desired_goal"]
    assert np.abs(goals).max() < 3


@pytest.mark.slow
def test_a_resumed_run_is_the_unbroken_one(train, caplog):
    settings = COLLECT | {"learning_starts": 100, "buffer_size": 150, "learning_rate_schedule": "constant"}
    settings |= {"minibatch_size": 8, "compile": False}
    whole, half = (train("dqn", OneAtATime, steps=steps, **settings) for steps in (204, 150))
    resumed = pa.resume(half.dir, 204, quiet=True).agent
    assert same_weights(resumed.get_weights(), whole.agent.get_weights())
    np.testing.assert_equal(contents(resumed.buffer), contents(whole.agent.buffer))
    assert "replay buffer" not in caplog.text


def test_a_buffer_without_episodes_is_not_taken_for_one_with_them(train):
    folder = train("dqn", Track, steps=60, **COLLECT | {"hindsight": False}).dir
    config = folder / "config.yaml"
    config.write_text(re.sub("hindsight: false", "hindsight: true", config.read_text()))
    with pytest.raises(InputError, match="hindsight"):
        reopened(folder)
    assert list(folder.glob("replay/0/*"))


def test_what_breaks_the_convention_is_named(train, tmp_path):
    class Wordy(Track):
        def compute_reward(self, achieved, desired, info):
            return len(info["name"])

    class Silent(Track):
        compute_reward = None

    class Deaf(Track):
        def compute_reward(self, achieved, desired, info):
            return super().compute_reward(achieved, self.goal, info)

    class Told(Track):
        def compute_reward(self, achieved, desired, info):
            return info.get("is_success", 0) + super().compute_reward(achieved, desired, info)

    causes = {
        Silent: "compute_reward",
        Wordy: "'name'",
        Deaf: "same value for any desired_goal",
        Told: "is_success",
    }
    for env, words in (causes | {"CartPole-v1": "achieved_goal"}).items():
        with pytest.raises(InputError, match=words):
            train("dqn", env, **COLLECT)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("base", [Crashing, Dense])
def test_a_bonus_for_success_that_compute_reward_lacks_stops_the_run(train, base):
    class Generous(base):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward + 10 * (self.start + self.t == self.goal), *rest

    with pytest.raises(InputError, match="every reward that depends on the goal"):
        train("dqn", Generous, steps=120, **COLLECT)


def test_a_wrapper_that_scales_rewards_scales_those_of_new_goals(train):
    env = lambda: gymnasium.wrappers.TransformReward(Crashing(), lambda reward: 2 * reward + 1)  # noqa: E731
    batch = train("dqn", env, steps=120, n_step=1, **COLLECT).agent.buffer.sample()[1]
    pairs = zip(batch.next_obs["achieved_goal"][:, 0], batch.obs["desired_goal"][:, 0], strict=True)
    np.testing.assert_allclose(batch.reward, [2 * Crashing().truth(*pair)[0] + 1 for pair in pairs])


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
def test_a_vector_environment_has_its_goals_replaced_too(train, mode):
    envs = gymnasium.vector.SyncVectorEnv([OneAtATime] * 2, autoreset_mode=mode)
    batch = train("dqn", envs, steps=90, n_step=1, **COLLECT).agent.buffer.sample()[1]
    reached, goals = batch.next_obs["achieved_goal"][:, 0], batch.obs["desired_goal"][:, 0]
    np.testing.assert_array_equal(reached, batch.obs["achieved_goal"][:, 0] + 1)
    np.testing.assert_allclose(batch.reward, (reached == goals) - 1 - 0.25 * (reached % 10))
    np.testing.assert_array_equal(batch.discount == 0, reached == goals)


class Bits(gymnasium.Env):
    observation_space = spaces.Dict(achieved_goal=spaces.MultiBinary(10), desired_goal=spaces.MultiBinary(10))
    action_space = spaces.Discrete(10)
    compute_reward = Track.compute_reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = dict(zip(self.observation_space, self.np_random.integers(2, size=(2, 10)), strict=True))
        return self.obs, {}

    def step(self, action):
        self.obs["achieved_goal"][action] ^= 1
        reward = self.compute_reward(*self.obs.values(), {})
        return self.obs, reward, reward == 0, False, {}


@pytest.mark.slow
def test_bits_are_flipped_with_hindsight_and_not_without(train):
    env = lambda: gymnasium.wrappers.TimeLimit(Bits(), 10)  # noqa: E731
    settings = {"steps": 4000, "exploration_steps": 1000, "learning_rate": 1e-2, "num_envs": 16}
    run = functools.partial(
        train,
        "dqn",
        env,
        hidden_sizes=[64],
        updates_per_step=0.12,
        learning_starts=300,
        target_update_every=10,
        **settings,
    )
    with_it, without = (pa.evaluate(run(hindsight=one).dir, 20, env=env).mean_return for one in (True, False))
    assert with_it > -6.5 and without < -8.5
