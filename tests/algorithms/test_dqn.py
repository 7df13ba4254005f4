"""DQN's quantile head."""

import numpy as np
import paddle
import pytest
from toys import Counter

from parl_agents.algorithms.dqn import quantile_huber


def test_the_loss_is_equation_10():
    theta, targets = 2 * np.random.randn(2, 4, 3).astype(np.float32)
    expected = np.zeros(3)
    for i, j, n in np.ndindex(4, 4, 3):
        u, tau = targets[j, n] - theta[i, n], (2 * i + 1) / 8
        expected[n] += abs(tau - (u < 0)) * (u**2 / 2 if abs(u) <= 1 else abs(u) - 0.5) / 4
    np.testing.assert_allclose(quantile_huber(*map(paddle.to_tensor, (theta, targets))), expected, rtol=1e-5)


class Gamble(Counter):
    """At its second step, action 1 pays 0 or 12, and action 0 pays 4."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, (obs[0] == 2) * (12.0 * np.random.randint(2) if action else 4.0), *rest


@pytest.mark.parametrize("settings", [{"n_step": 1, "dueling": False}, {"n_step": 2, "prioritized": True}])
@pytest.mark.slow
def test_the_quantiles_are_those_of_the_discounted_return(train, settings):
    settings |= {"hidden_sizes": [32], "learning_rate": 0.01, "learning_starts": 100, "minibatch_size": 64}
    settings |= {"scale_rewards": False, "normalize_observations": False, "target_update_every": 20}
    settings |= {"steps": 1600, "updates_per_step": 0.25, "gamma": 0.5, "exploration_steps": 1500}
    agent = train("dqn", lambda: Gamble(2), quantiles=6, **settings).agent
    first, second = agent.alg.model(paddle.to_tensor([[0.0], [1.0]])).numpy()
    np.testing.assert_allclose(second[0, 2:4], 4, atol=1)
    np.testing.assert_allclose(second[1, [0, -1]], [0, 12], atol=1.5)
    np.testing.assert_allclose(first[:, [0, -1]], [[0, 6], [0, 6]], atol=1.5)
    assert agent.predict([[1.0]]) == [1]
