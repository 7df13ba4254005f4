"""PopArt against a naive version of Hessel et al. (2019)."""

import functools

import gymnasium
import numpy as np
import paddle
import pytest

import parl_agents as pa
from parl_agents.agents import PolicyAgent
from parl_agents.algorithms import IMPALA, PPO
from parl_agents.algorithms.popart import Statistics
from parl_agents.data.rollout import Experience, Rollout
from parl_agents.models import ActorCritic, DefaultModel

T, B, GAMMA = 5, 4, 0.9
SPACES = gymnasium.spaces.Box(-9, 9, (3,)), gymnasium.spaces.Discrete(2)
TASK = np.array([0, 1, 1, 0])
MU, SIGMA = np.array([3.0, -200.0]), np.array([2.0, 150.0])


def own_model(observation_space, action_space):
    inputs = observation_space.shape[0]
    return ActorCritic(paddle.nn.Linear(inputs, 2), paddle.nn.Linear(inputs, 1))


def outputs(algorithm, obs):
    """Return the normalised value of each task, as [..., 2]."""
    n = algorithm.model.value(paddle.to_tensor(obs.reshape(-1, 3))).numpy()
    if (linear := algorithm.task_values.linear) is not None:
        n = n * linear.weight.numpy() + linear.bias.numpy()
    return n.reshape(*obs.shape[:-1], 2).astype(float)


def log_probs(algorithm, obs, action):
    first = paddle.zeros(action.shape, "bool")
    policy = algorithm.network.policy(paddle.to_tensor(obs), first, ()).policy
    return policy.log_prob(paddle.to_tensor(action)).numpy()


@pytest.mark.parametrize("make_model", [functools.partial(DefaultModel, hidden_sizes=[8]), own_model])
@pytest.mark.parametrize("kind", [IMPALA, PPO])
def test_an_update_follows_the_papers_equations(kind, make_model):
    paddle.seed(0)
    random = np.random.default_rng(0)
    more = {"gae_lambda": 1.0, "normalize_advantages": False} if kind is PPO else {}
    settings = {"gamma": GAMMA, "epochs": 1, "learning_rate": 1e-12, "compile": False}
    algorithm = kind(make_model(*SPACES), popart=True, **settings, **more)
    algorithm.tasks = "a", "b"
    agent = PolicyAgent(algorithm, *SPACES)
    for parameter in [*algorithm.model.parameters(), *algorithm.task_values.parameters()]:
        parameter.set_value(random.normal(size=parameter.shape).astype(np.float32))
    algorithm.value_statistics = Statistics(MU, SIGMA, SIGMA, np.array([36.0, 36.0]))
    beta = 0.1

    obs, final = (random.normal(size=shape).astype(np.float32) for shape in [(T + 1, B, 3), (1, 3)])
    action, reward = random.integers(2, size=(T, B)), random.normal(size=(T, B)) * SIGMA[TASK]
    terminated, truncated = np.zeros((2, T, B), bool)
    terminated[1, 1] = terminated[3, 0] = truncated[2, 2] = True
    log_pi = log_probs(algorithm, obs[:-1], action)
    log_mu = log_pi + (kind is IMPALA) * random.normal(size=(T, B)).astype(np.float32)
    before = SIGMA * outputs(algorithm, obs) + MU

    # V-trace on the unnormalised values. Without lag, that is the n-step return.
    rho, v = np.minimum(1, np.exp(log_pi - log_mu)), before[:, range(B), TASK]
    targets, advantages = v.copy(), np.zeros((T, B))
    for b in range(B):
        for t in reversed(range(T)):
            v_next, target_next = v[t + 1, b], targets[t + 1, b]
            if terminated[t, b]:
                v_next = target_next = 0
            elif truncated[t, b]:
                v_next = target_next = (SIGMA * outputs(algorithm, final) + MU)[0, TASK[b]]
            delta = reward[t, b] + GAMMA * v_next - v[t, b]
            targets[t, b] = v[t, b] + rho[t, b] * (delta + GAMMA * (target_next - v_next))
            advantages[t, b] = rho[t, b] * (reward[t, b] + GAMMA * target_next - v[t, b]) / SIGMA[TASK[b]]
    targets = targets[:-1]
    errors = (targets - MU[TASK]) / SIGMA[TASK] - (v[:-1] - MU[TASK]) / SIGMA[TASK]
    mu = (1 - beta) * MU + beta * np.array([targets[:, i == TASK].mean() for i in (0, 1)])
    nu = (1 - beta) * (SIGMA**2 + MU**2) + beta * np.array(
        [(targets[:, i == TASK] ** 2).mean() for i in (0, 1)]
    )

    steps = obs, np.zeros((T + 1, B), bool), action, reward.astype(np.float32), terminated, truncated
    extras = {
        "log_prob": log_mu,
        "value": algorithm.network.values(paddle.to_tensor(obs[:-1]), paddle.zeros([T, B]), ()).numpy(),
    }
    rollout = Rollout(
        *steps, np.ones((T, B), bool), extras, final_obs=final, final_state=(), task=np.tile(TASK, (T, 1))
    )
    metrics = agent.update(Experience(T * B, [], rollouts=[rollout]))

    close = functools.partial(pytest.approx, rel=1e-4, abs=1e-3)
    assert metrics["vf_loss"] == close(0.5 * (errors**2).mean())
    assert metrics["pi_loss"] == close(-(advantages * (log_pi if kind is IMPALA else 1)).mean())
    assert [metrics[f"popart_mean/{name}"] for name in "ab"] == close(mu)
    assert [metrics[f"popart_std/{name}"] for name in "ab"] == close(sigma := np.sqrt(nu - mu**2))
    assert sigma * outputs(algorithm, obs) + mu == close(before)


def pole(pay):
    return lambda: gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda r: pay * r)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "model", "pays"),
    [("impala", None, [1.0, 1e5]), ("ppo", own_model, [1e-6, 300.0]), ("ppo", None, [1e4])],
)
def test_the_units_of_a_tasks_rewards_do_not_matter(algorithm, model, pays, tmp_path):
    def weights(pays, out, **settings):
        settings |= {"steps": 192, "num_envs": 4, "rollout_steps": 8, "model": model, "quiet": True}
        run = pa.train(algorithm, list(map(pole, pays)), out=tmp_path / out, popart=True, **settings)
        return np.concatenate(list(run.agent.alg.get_weights().values()), axis=None)

    assert weights(pays, "own") == pytest.approx(weights([1.0] * len(pays), "one", compile=False), abs=1e-4)


def test_one_bad_reading_does_not_set_the_scale():
    old = Statistics(np.zeros(1), np.ones(1), np.ones(1), np.array([96.0]))
    targets = np.append(np.resize([1.0, -1.0], 999), 1e12)
    assert old.moved(targets, np.zeros(1000, int), lambda sums: sums).scale == pytest.approx(1, abs=0.05)
