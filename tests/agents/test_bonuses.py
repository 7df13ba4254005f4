"""Exploration bonuses: their formulas, their cells, and runs with them."""

import collections
import types

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import same_weights

import parl_agents as pa
from parl_agents.agents import Bonus
from parl_agents.agents.bonuses import CountBonus, EpisodicBonus
from parl_agents.preprocessors.cells import Cells


class Corridor(gymnasium.Env):
    """Only the far end pays, and each wrong action leads back to the start. Chance gets there once in 3⁹."""

    observation_space, action_space = Discrete(10), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.steps = 0
        return 0, {}

    def step(self, action):
        self.place, self.steps = self.place + 1 if action == self.place % 3 else 0, self.steps + 1
        return self.place, float(self.place == 9), self.place == 9, self.steps == 10, {}


class Visits(Bonus):
    def __init__(self, observation_space, action_space):
        super().__init__(observation_space, action_space)
        self.visits, self.calls = collections.Counter(), 0

    def __call__(self, rollout):
        self.calls += 1
        self.visits.update(rollout.obs[1:].ravel().tolist())
        return self.calls / np.vectorize(self.visits.get)(rollout.obs[1:])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(1, 6), st.integers(1, 3))
def test_the_bonuses_are_those_of_a_set_for_each_episode_and_a_counter(seed, steps, columns):
    random, space = np.random.default_rng(seed), Discrete(5, start=-2)
    episodic, counted = EpisodicBonus(space, None), CountBonus(space, None)
    seen, counts = collections.defaultdict(set), collections.Counter()
    for _ in range(4):
        names = random.choice(4, columns, replace=False)  # Rollouts of several actors come in any order.
        rollout = types.SimpleNamespace(
            obs=random.integers(-2, 3, (steps + 1, columns)),
            first=random.random((steps + 1, columns)) < 0.2,
            valid=random.random((steps, columns)) < 0.9,
            origin=np.stack([names, names], 1),
        )
        is_new = np.zeros((steps, columns), bool)
        for t, b in np.ndindex(steps, columns):
            cell = rollout.obs[t + 1, b]
            if rollout.first[t + 1, b]:
                seen[names[b]].clear()
            if rollout.valid[t, b] and cell not in seen[names[b]]:
                seen[names[b]].add(cell)
                counts[cell] += 1
                is_new[t, b] = not rollout.first[t + 1, b]
        np.testing.assert_array_equal(episodic(rollout), is_new)
        visits = np.vectorize(lambda cell: max(1, counts[cell]))(rollout.obs[1:])
        np.testing.assert_allclose(counted(rollout), is_new / np.sqrt(visits), rtol=1e-6)


@pytest.mark.parametrize("size", [1, 2, 4, 30])
@pytest.mark.parametrize("unit", [2.0**-20, 2.0**20])
def test_quantities_share_cells_whatever_their_number_and_their_unit(size, unit):
    x, space = np.random.default_rng(0).standard_normal((20_000, size)), Box(-np.inf, np.inf, (size,))
    cells = Cells(space)(x)
    assert 50 < len(set(cells)) < 5000
    np.testing.assert_array_equal(Cells(space)(x * unit), cells)


@pytest.mark.parametrize("shape", [(4, 42, 42), (64, 48, 3), (20, 20)])
def test_an_image_changes_its_cell_when_a_thing_moves_but_not_with_faint_noise(shape):
    images = np.full((3, *shape), 16, np.uint8)
    planes = images.transpose(0, 3, 1, 2) if shape[-1] == 3 else images
    planes[:2, ..., 2:6, 2:6] = planes[2, ..., 12:16, 2:6] = 210
    planes[1, ..., 18, 18] += 2
    first, noisy, moved = Cells(Dict(x=Box(0, 255, shape, np.uint8)))({"x": images})
    assert first == noisy != moved


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "steps"), [("ppo", 16_000), ("impala", 40_000), ("dqn", 12_000)])
def test_the_bonus_finds_a_rare_reward_and_stays_out_of_the_returns(train, algorithm, steps):
    scores, more = set(), {"rollout_steps": 16} if algorithm == "ppo" else {}
    run = train(
        algorithm,
        Corridor,
        steps=steps,
        intrinsic_reward=True,
        callback=lambda update: scores.update(one.score for one in update.episodes),
        **more,
    )
    assert pa.evaluate(run.agent, 1, env=Corridor).mean_return == 1 and scores == {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "bonus"), [("impala", Corridor, Visits), ("dqn", "MountainCar-v0", True)]
)
def test_a_resumed_run_is_exact(train, algorithm, env, bonus):
    options = {"steps": 512, "num_envs": 4, "rollout_steps": 16, "intrinsic_reward": bonus}
    options |= {"learning_starts": 100} if algorithm == "dqn" else {}
    whole = train(algorithm, env, **options)
    half = train(algorithm, env, **options, callback=lambda update: update.steps == 256)
    weights = whole.agent.get_weights()
    assert same_weights(pa.resume(half.dir, quiet=True).agent.get_weights(), weights)
    without = train(algorithm, env, **options | {"intrinsic_reward": False})
    assert not same_weights(without.agent.get_weights(), weights)


def test_what_cannot_work_is_refused(train):
    class Flat(Bonus):
        def __call__(self, rollout):
            return np.ones(3)

    for options, message in [
        ({"intrinsic_reward": len}, "a subclass of agents.Bonus"),
        ({"intrinsic_reward": Flat}, "a finite number for each step"),
        ({"intrinsic_reward": "rnd"}, "intrinsic_reward"),
        ({"intrinsic_coeff": 2}, "no effect without intrinsic_reward"),
        ({"intrinsic_reward": True, "data_parallel": True, "actors": 2}, "one learner that sees all steps"),
    ]:
        with pytest.raises(pa.InputError, match=message):
            train("impala", Corridor, steps=64, **options)


@pytest.mark.parametrize(("algorithm", "columns"), [("impala", 4), ("dqn", 5)])
def test_a_flat_batch_is_refused_rather_than_learned_without_the_bonus(train, algorithm, columns):
    more = {"learning_starts": 64} if algorithm == "dqn" else {}
    agent = train(algorithm, Corridor, steps=64, intrinsic_reward=True, **more).agent
    with pytest.raises(pa.InputError, match="intrinsic_reward needs rollouts"):
        agent.learn(*np.zeros((columns, 2), int))
