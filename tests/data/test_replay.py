"""The replay buffer, against what the environments did."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from teams import Shifts
from toys import Counter

from parl_agents.actors import start_actors
from parl_agents.agents import ReplayAgent
from parl_agents.algorithms import DQN
from parl_agents.data.replay_buffer import ReplayBuffer
from parl_agents.data.ring_storage import row_bytes
from parl_agents.data.samplers import SumTree
from parl_agents.envs import Environment
from parl_agents.models import QModel
from parl_agents.settings.off_policy import DQNSettings, SACSettings


def filled(env, rollouts=8, actors=(), env_settings=None, **settings):
    """A buffer, and the rollouts that went into it."""
    environment = Environment(env, **env_settings or {})
    both = environment.observation_space, environment.action_space
    agent = ReplayAgent(DQN(QModel(*both, hidden_sizes=[2]), compile=False), *both)
    settings = DQNSettings.parse(
        {"minibatch_size": 2000, "learning_starts": 0, "buffer_size": 9999} | settings
    )
    buffer, seen = ReplayBuffer(*both, settings, environment.settings.frame_stack or 1), []
    with start_actors(
        agent, None, environment, **{"num_envs": 3, "rollout_steps": 2} | dict(actors)
    ) as hosted:
        for _ in range(rollouts):
            seen += hosted.next().rollouts
            buffer.add(seen[-1])
    return buffer, seen


def kinds(sample):
    columns = sample.obs[:, 0], sample.reward, sample.discount, sample.next_obs[:, 0] * (sample.discount > 0)
    return set(zip(*(column.tolist() for column in columns), strict=True))


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("rollout_steps", [1, 2, 12])
@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ((True, False), {(0, 1.75, 0.125, 3), (1, 1.75, 0, 0), (2, 1.5, 0, 0), (3, 1, 0, 0)}),
        ((True, True), {(0, 1.75, 0.125, 3), (1, 1.75, 0, 0), (2, 1.5, 0, 0), (3, 1, 0, 0)}),
        ((False, True), {(0, 1.75, 0.125, 3), (1, 1.75, 0.125, 4), (2, 1.5, 0.25, 4), (3, 1, 0.5, 4)}),
    ],
)
def test_n_step_returns_cross_rollouts_and_no_episodes_end(ending, expected, rollout_steps, prioritized):
    buffer, _ = filled(
        lambda: Counter(4, *ending),
        12 // rollout_steps,
        {"rollout_steps": rollout_steps},
        n_step=3,
        gamma=0.5,
        prioritized=prioritized,
    )
    assert buffer.steps == 36 and kinds(buffer.sample()[1]) == expected


@pytest.mark.parametrize(("progress", "gamma"), [(0.0, 0.5), (0.5, 0.75), (1.0, 0.875), (2.0, 0.875)])
def test_replayed_returns_follow_a_rising_gamma(progress, gamma):
    _, seen = filled(lambda: Counter(99), 1)
    settings = SACSettings(n_step=2, gamma=0.5, final_gamma=0.875)
    buffer = ReplayBuffer(Counter.observation_space, Counter.action_space, settings)
    buffer.add(seen[0])
    assert kinds(buffer.sample(progress)[1]) == {(0, 1 + gamma, gamma**2, 2), (1, 1, gamma, 2)}


def test_a_lost_rollout_cuts_the_sum_and_the_newest_steps_take_what_there_is():
    _, seen = filled(lambda: Counter(99), 3)
    both = Counter.observation_space, Counter.action_space
    buffer = ReplayBuffer(*both, DQNSettings(n_step=3, gamma=0.5))
    buffer.add(seen[0])
    buffer.add(seen[2])
    assert kinds(buffer.sample()[1]) == {(0, 1.5, 0.25, 2), (1, 1, 0.5, 2), (4, 1.5, 0.25, 6), (5, 1, 0.5, 6)}


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("rollout_steps", [2, 150])
def test_a_full_buffer_forgets_the_oldest(prioritized, rollout_steps):
    actors = {"num_envs": 1, "rollout_steps": rollout_steps}
    buffer, _ = filled(
        lambda: Counter(999), 300 // rollout_steps, actors, buffer_size=100, prioritized=prioritized
    )
    sample = buffer.sample()[1]
    assert (sample.obs.min(), sample.obs.max()) == (201, 299)
    np.testing.assert_array_equal(sample.next_obs, sample.obs + 1)


class Images(gymnasium.Env):
    """Random images, in episodes that end in either way."""

    observation_space = spaces.Box(0, 255, (12, 12, 3), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        chance = self.np_random.random()
        return (
            self.np_random.integers(256, size=(12, 12, 3), dtype=np.uint8),
            0.0,
            chance < 0.1,
            chance > 0.9,
            {},
        )


@pytest.mark.parametrize(
    ("env", "env_settings", "rollouts", "size"),
    [
        (Images, {"frame_stack": 3}, 40, 100),
        (Images, {"frame_stack": 3}, 40, 999),
        pytest.param(
            "BreakoutNoFrameskip-v4",
            {"frame_size": 42, "terminal_on_life_loss": True},
            40,
            999,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_stacks_come_back_whole_from_frames_that_stand_once(env, env_settings, rollouts, size):
    buffer, seen = filled(env, rollouts, env_settings=env_settings, buffer_size=size, minibatch_size=2000)
    happened = set()
    for rollout in seen:
        after = rollout.obs[1:].copy()
        if rollout.final_obs is not None:
            after[rollout.truncated] = rollout.final_obs
        for t, b in np.ndindex(rollout.reward.shape):
            led_to = None if rollout.terminated[t, b] else after[t, b].tobytes()
            happened.add((rollout.obs[t, b].tobytes(), int(rollout.action[t, b]), led_to))
    sample = buffer.sample()[1]
    drawn = {
        (obs.tobytes(), int(action), after.tobytes() if discount else None)
        for obs, action, _, discount, after in zip(*sample[:5], strict=True)
    }
    assert sample.obs.dtype == np.uint8 and any(led_to is None for *_, led_to in drawn)
    assert drawn <= happened and len(drawn) > 0.7 * min(size, len(happened))
    assert buffer.storage.count < 1.25 * buffer.steps


def test_a_million_atari_steps_take_under_8_gb():
    assert 84 * 84 < row_bytes(spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(18), 4) < 7200


def test_masks_take_no_room_until_one_forbids_an_action():
    cart = spaces.Box(-1, 1, (4,))
    storage = ReplayBuffer(cart, spaces.Discrete(10_000), DQNSettings(buffer_size=1000)).storage
    for mask in (True, np.ones(10_000, bool)):
        storage.append([cart.sample()], mask, None)
    assert storage.row_bytes == 45
    before = storage.read(np.arange(2))
    storage.append([cart.sample()], np.arange(10_000) < 3, None)
    storage.write(np.arange(1), [field[:1] for field in before])
    assert storage.get("mask", np.arange(3)).sum(1).tolist() == [10_000, 10_000, 3]


class Masked(Counter):
    """Allows only the action of its step's number. Its observation is nested."""

    observation_space = spaces.Dict(
        step=spaces.Discrete(4), pair=spaces.Tuple([Counter.observation_space] * 2)
    )
    action_space = spaces.Discrete(4)

    def __init__(self):
        super().__init__(3, False, True)

    def reset(self, **arguments):
        return self._seen(super().reset(**arguments)[0])

    def step(self, action):
        assert action == self.obs[0]
        obs, *rest, _ = super().step(action)
        obs, info = self._seen(obs)
        return obs, *rest, info

    @staticmethod
    def _seen(obs):
        return {"step": int(obs[0]), "pair": (obs, -obs)}, {"action_mask": np.arange(4) == obs[0]}


def test_nests_and_masks_stay_with_their_steps_even_at_a_time_limit():
    sample = filled(Masked)[0].sample()[1]
    assert set(sample.next_obs["step"]) == {1, 2, 3}
    np.testing.assert_array_equal(sample.next_mask, np.eye(4)[sample.obs["step"] + 1])
    np.testing.assert_array_equal(sample.next_obs["pair"][1][:, 0], -sample.action - 1)


def test_agents_that_come_and_go_leave_only_their_own_steps(train):
    run = train("dqn", Shifts, steps=60, num_envs=2, rollout_steps=3, n_step=2, gamma=0.5, minibatch_size=500)
    [policy] = run.agent.policies.values()
    early, guest = {(0, 1.5, 0, 0), (1, 1, 0, 0)}, {(2, 1, 0, 0)}
    late = {(1, 1.5, 0.25, 3), (2, 1.5, 0.25, 4), (3, 1.5, 0.25, 5), (4, 1, 0.5, 5)}
    assert kinds(policy.buffer.sample()[1]) == early | guest | late


def test_steps_are_drawn_by_their_errors_and_weighted_against_that():
    buffer, _ = filled(lambda: Counter(2), prioritized=True, priority_exponent=0.5, minibatch_size=20_000)
    rows, sample = buffer.sample()
    buffer.set_errors(rows, np.where(sample.obs[:, 0] == 1, -9.0, 1.0))
    for progress, exponent in ((0.0, 0.4), (1.0, 1.0)):
        sample = buffer.sample(progress)[1]
        assert sample.obs.mean() == pytest.approx(0.75, abs=0.01)
        np.testing.assert_allclose(sample.weight, np.where(sample.obs[:, 0], 3**-exponent, 1), rtol=1e-3)


@pytest.mark.parametrize("size", [1, 32, 33, 5000])
def test_the_sum_tree_finds_what_a_running_sum_does(size):
    tree, priorities, fractions = SumTree(size), np.random.random(size), np.random.random(300)
    tree.set(np.arange(size), 7.0)
    tree.set(np.arange(size), priorities)
    expected = np.searchsorted(priorities.cumsum(), fractions * priorities.sum())
    np.testing.assert_array_equal(tree.find(fractions), expected)
