"""Exploration noise that is correlated in time."""

import functools

import numpy as np
import paddle
import pytest
from gymnasium.spaces import Box, Discrete
from toys import Strict, same_weights, wire

import parl_agents as pa
from parl_agents.algorithms import PPO
from parl_agents.models import DefaultModel, noise
from parl_agents.models.distributions import Categorical


def series(draw, share=1.0, steps=6):
    process, drawn = noise.CorrelatedNoise(4, lambda: share), []
    for _ in range(steps):
        with process.step():
            drawn.append(draw())
    return np.array(drawn)


def correlation(a, b):
    return np.corrcoef(a.ravel(), b.ravel())[0, 1]


@pytest.mark.parametrize("share", [1.0, 0.4])
def test_it_is_a_standard_normal_ar1_process(share):
    x = series(lambda: [noise.normal([10_000, 2]).numpy() for _ in range(2)], share)
    np.testing.assert_allclose(x.std((1, 2, 3)), 1, atol=0.02)
    lagged = [correlation(x[0], x[lag]) for lag in range(1, 6)]
    np.testing.assert_allclose(lagged, share * 0.75 ** np.arange(1, 6), atol=0.02)
    assert abs(correlation(x[:, 0], x[:, 1])) < 0.02


def test_choices_persist_and_keep_their_probabilities():
    probabilities = np.float32([0.1, 0.3, 0.6])
    policy = Categorical(paddle.to_tensor(np.tile(np.log(probabilities), (10_000, 1))))
    choices = series(lambda: policy.sample().numpy())
    np.testing.assert_allclose(np.bincount(choices[-1]) / 10_000, probabilities, atol=0.015)
    assert (choices[1:] == choices[:-1]).mean() > (probabilities**2).sum() + 0.2


@pytest.mark.parametrize(("space", "compile"), [(Box(-1, 1, (1,)), True), (Discrete(2), False)])
def test_a_collector_has_it_until_the_run_ends(space, compile):
    algorithm = functools.partial(PPO, correlated_noise=1.0, compile=compile)
    env = functools.partial(Strict, Box(-1, 1, (1,)), space)
    agent, actors = wire(algorithm, DefaultModel, env, num_envs=16, rollout_steps=40)
    with actors:
        early = actors.next().rollouts[0].action
        acted = np.array([agent.act(np.zeros((16, 1))).action for _ in range(40)])
        agent.alg.set_progress(1.0)
        late = actors.next().rollouts[0].action
    assert correlation(early[1:], early[:-1]) > 0.6
    assert all(abs(correlation(one[1:], one[:-1])) < 0.15 for one in (acted, late))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_stopped_run_goes_on_with_the_same_noise(train, algorithm):
    settings = {"steps": 64, "num_envs": 2, "rollout_steps": 8, "hidden_sizes": [8], "correlated_noise": 1}
    settings |= {"learning_starts": 16, "minibatch_size": 8} if algorithm == "sac" else {"epochs": 1}
    whole = train(algorithm, "Pendulum-v1", **settings)
    half = train(algorithm, "Pendulum-v1", callback=lambda update: update.steps == 32, **settings)
    assert half.summary["steps"] == 32
    assert same_weights(pa.resume(half.dir, quiet=True).agent.get_weights(), whole.agent.get_weights())
