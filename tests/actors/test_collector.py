"""Long episodes of a fixed length do not stay in lockstep."""

from functools import partial

import numpy as np
import pytest
from toys import Counter, ValueIsObservation, same_weights, totals, wire

import parl_agents as pa
from parl_agents.algorithms import A2C
from parl_agents.training.planning import plan


@pytest.mark.parametrize(("length", "phases"), [(600, [600, 450, 300, 150]), (400, [400, 400, 400, 400])])
def test_environments_that_end_together_go_on_at_even_intervals(length, phases):
    settings = {"env_settings": {"stagger_episodes": True}, "num_envs": 4, "rollout_steps": 50}
    _, actors = wire(A2C, ValueIsObservation, partial(Counter, length), **settings)
    with actors:
        collected = [actors.next() for _ in range(2 * length // 50)]
    rollouts = [one.rollouts[0] for one in collected]
    obs = np.concatenate([one.obs[:-1, :, 0] for one in rollouts])
    valid = np.concatenate([one.valid for one in rollouts])
    for i, phase in enumerate(phases):  # Each step is there once, and no pause counts as one.
        assert obs[valid[:, i], i].tolist() == [*range(length), *range(phase)]
    assert sum(one.steps for one in collected) == valid.sum()
    assert {total for one in collected for total in totals(one.episodes)} == {(length, length)}


@pytest.mark.slow
def test_a_run_that_is_resumed_within_the_pauses_ends_on_the_same_weights(train):
    settings = {"steps": 1900, "num_envs": 2, "rollout_steps": 100, "env_kwargs": {"length": 500}}
    whole = train("a2c", Counter, **settings)
    half = train("a2c", Counter, callback=lambda update: update.steps > 1000, **settings)
    assert half.summary["steps"] == 1100
    assert same_weights(pa.resume(half.dir, quiet=True).agent.get_weights(), whole.agent.get_weights())


def test_tuned_recipes_and_off_policy_algorithms_stay_in_lockstep(train):
    for algorithm, env in [("a2c", "CartPole-v1"), ("a2c", "HalfCheetah-v5"), ("dqn", Counter)]:
        assert not plan(algorithm, env, None, {})[0].environment.stagger_episodes
    with pytest.raises(pa.InputError, match="for on-policy"):
        train("dqn", Counter, stagger_episodes=True)
