"""Optimistic exploration, against its definition."""

import numpy as np
import paddle
import pytest

import parl_agents as pa
from parl_agents.algorithms.oac import optimistic_shift, upper_bound_gradient


def test_the_shift_is_the_best_of_all_at_that_kl():
    loc, scale, beta, delta = np.array([0.3, -0.5]), np.array([0.02, 0.005]), 2.0, 0.5
    weights = np.array([[1.0, 3.0], [2.0, -4.0]])

    def upper_bound(mean):
        q1, q2 = weights @ np.tanh(mean)
        return (q1 + q2) / 2 + beta * abs(q1 - q2) / 2

    angles = np.linspace(0, 2 * np.pi, 2000)
    shifts = np.sqrt(2 * delta) * scale * np.stack([np.cos(angles), np.sin(angles)], 1)
    best = max(shifts, key=lambda shift: upper_bound(loc + shift))

    class Model(paddle.nn.Layer):
        def value(self, obs, action):
            return [(action * paddle.to_tensor(row, "float32")).sum(1) for row in weights]

    with paddle.no_grad():
        locs, scales = (paddle.to_tensor([one, 3 * one], "float32") for one in (loc, scale))
        found = optimistic_shift(upper_bound_gradient(Model(), None, locs, beta), scales, delta)
    np.testing.assert_allclose(found[0], best, rtol=0.02)


@pytest.mark.filterwarnings("error:.*eagerly")
def test_it_explores_where_the_critics_disagree_and_trains(train):
    run = train("oac", "Pendulum-v1", steps=192, learning_starts=64, hidden_sizes=[16], delta=200.0)
    obs = np.tile(np.float32([1, 0, 0]), (200, 1))
    actions = pa.load(run.dir).act(obs).action
    assert abs(actions.mean()) > 1.9 and abs(run.agent.predict(obs).mean()) < 1.5
