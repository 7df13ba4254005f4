"""BC, IQL and CQL: their equations, what they learn, and the way from data to a simulator."""

import json
import shutil

import gymnasium
import numpy as np
import paddle
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from scipy.special import logsumexp
from toys import Strict

import parl_agents as pa
from parl_agents.agents.offline import OfflineAgent
from parl_agents.algorithms import CQL, IQL
from parl_agents.data.transitions import TransitionBatch
from parl_agents.models.off_policy import CQLModel, IQLModel

SMALL = {"hidden_sizes": [32], "minibatch_size": 64}


SEEN = Box(-9, 9, (2,))


def prepared(kind, model, actions, **settings):
    """An algorithm whose target differs from its model, and a batch."""
    alg = OfflineAgent(kind(model(SEEN, actions, hidden_sizes=[8]), **settings), SEEN, actions).alg
    _ = alg.target
    for parameter in alg.model.parameters():
        parameter.set_value(parameter + 0.3 * paddle.randn(parameter.shape))
    action = paddle.to_tensor(np.array([actions.sample() for _ in range(6)]))
    discount = paddle.to_tensor([0.9, 0.0] * 3)
    return alg, TransitionBatch(
        paddle.randn([6, 2]), action, paddle.randn([6]), discount, paddle.randn([6, 2])
    )


def flat(tensors):
    return np.array([one.numpy().ravel() for one in tensors])


def test_iql_is_the_papers():
    alg, b = prepared(IQL, IQLModel, Discrete(3), expectile=0.8, beta=2.0, max_weight=3.0)
    v, next_v = flat([alg.model.value(b.obs), alg.model.value(b.next_obs)])
    y = b.reward.numpy() + b.discount.numpy() * next_v
    q_loss = ((flat(alg.model.q(b.obs, b.action)) - y) ** 2).mean(1).sum() / 2
    u = flat(alg.target.q(b.obs, b.action)).min(0) - v
    vf_loss = np.mean([(0.8 if x > 0 else 0.2) * x**2 for x in u])
    pi_loss = -(np.minimum(np.exp(2 * u), 3) * alg.model.policy(b.obs).log_prob(b.action).numpy()).mean()
    found = alg.critic_loss(b).loss, *alg.actor_loss(b).metrics.values()
    np.testing.assert_allclose(found, [q_loss, vf_loss, pi_loss], rtol=1e-4)


def test_discrete_cql_is_the_papers():
    alg, b = prepared(CQL, CQLModel, Discrete(3), conservative_coeff=2.0)
    q, rows = alg.model(b.obs).numpy(), np.arange(6)
    best = alg.target(b.next_obs).numpy()[rows, alg.model(b.next_obs).numpy().argmax(1)]
    taken, y = q[rows, b.action.numpy()], b.reward.numpy() + b.discount.numpy() * best
    expected = (2 * (logsumexp(q, 1) - taken) + (taken - y) ** 2 / 2).mean()
    np.testing.assert_allclose(alg.discrete_loss(b).loss, expected, rtol=1e-4)


def test_continuous_cql_estimates_the_integral_of_exp_q():
    alg, b = prepared(CQL, CQLModel, Box(0, 4, (1,)), action_samples=4000)
    grid = [flat(alg.model.value(b.obs, paddle.full([6, 1], a))) for a in np.linspace(-0.99, 0.99, 100)]
    gaps = logsumexp(grid, 0) + np.log(0.02) - flat(alg.model.value(b.obs, b.action / 2 - 1))
    np.testing.assert_allclose(alg.critic_loss(b).metrics["conservative_gap"], gaps.mean(1).sum(), atol=0.05)


class Fork(gymnasium.Env):
    """Two steps. Going high at the first costs 0.2, and makes going high at the second pay 1."""

    observation_space = Box(0, 1, (2,))

    def __init__(self, continuous=False):
        self.action_space = Box(0, 4, (1,)) if continuous else Discrete(2, start=2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.zeros(2, np.float32)
        return self.obs, {}

    def step(self, action):
        (is_second, is_open), high = self.obs, float(np.sum(action) > 2)
        self.obs = np.float32([1, high])
        return self.obs, is_open * high if is_second else -0.2 * high, bool(is_second), False, {}


@pytest.fixture(scope="module", params=[False, True], ids=["discrete", "continuous"])
def mostly_low(request):
    env, random, steps = Fork(request.param), np.random.default_rng(0), []
    for _ in range(500):
        obs = env.reset()[0]
        for _ in range(2):
            high = random.random() < 0.35
            action = [1 + 2 * high + random.normal(0, 0.2)] if request.param else 2 + high
            following, reward, terminal, *_ = env.step(action)
            steps.append((obs, action, reward, terminal, False))
            obs = following
    keys = "observations", "actions", "rewards", "terminals", "timeouts"
    data = dict(zip(keys, map(np.array, zip(*steps, strict=True)), strict=True))
    return {"dataset": data, "env_kwargs": {"continuous": request.param}}


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "expected"), [("bc", 0.0), ("iql", 0.8), ("cql", 0.8)])
def test_values_improve_on_the_data_and_cloning_does_not(train, mostly_low, algorithm, expected):
    own = {"conservative_coeff": 0.1} if algorithm == "cql" else {}
    own |= {"entropy_coeff": 0.05} if own and mostly_low["env_kwargs"]["continuous"] else {}
    run = train(algorithm, Fork, steps=400, learning_rate=0.01, eval_every=300, **SMALL, **mostly_low, **own)
    lines = map(json.loads, (run.dir / "metrics.jsonl").read_text().splitlines())
    returns = {line["steps"]: line["eval_return"] for line in lines if "eval_return" in line}
    assert list(returns) == [300, 400] and returns[400] == pytest.approx(expected)


class Gate(gymnasium.Env):
    """Action 0 costs 1. Action 1 is free, but is allowed in only some steps, and the observation is blank."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[::4]

    def step(self, action):
        mask = np.int8([1, self.np_random.random() < 0.2])
        return np.ones(1, np.float32), action - 1.0, False, True, {"action_mask": mask}


@pytest.fixture(scope="module")
def gates():
    mask = np.arange(200) % 5 == 0
    flags = {"terminals": mask & False, "timeouts": mask & False}
    data = {"observations": np.ones((200, 1)), "actions": 1 * mask, "rewards": mask - 1.0, **flags}
    return data | {"action_masks": np.stack([mask | True, mask], 1)}


@pytest.mark.parametrize("algorithm", ["bc", "iql"])
def test_an_action_that_was_taken_whenever_it_was_allowed_is_cloned_so(train, gates, algorithm):
    agent = train(algorithm, None, dataset=gates, steps=20, learning_rate=0.01, **SMALL).agent
    assert agent.act([[1.0]], greedy=True, action_mask=[[1, 1]]).action == [1]


def test_no_value_comes_from_a_forbidden_action(train, gates):
    settings = SMALL | {"gamma": 0.5, "scale_rewards": False, "normalize_observations": False}
    run = train(
        "cql", Gate, dataset=gates, steps=150, learning_rate=0.01, tau=0.5, conservative_coeff=0, **settings
    )
    # V = 0.8 (-1 + V / 2) + 0.2 (V / 2) = -1.6. Without masks it would be 0.
    np.testing.assert_allclose(run.agent.alg.model(paddle.ones([1, 1])), [[-1.8, -0.8]], atol=0.2)
    buffer = train("dqn", Gate, dataset=gates, steps=1, num_envs=1, rollout_steps=1, n_step=1).agent.buffer
    assert buffer.sample(count=10)[1].next_mask[:, 1].mean() == pytest.approx(0.2, abs=0.06)
    with pytest.raises(pa.InputError, match="no action masks"):
        train("dqn", Gate, dataset={key: one for key, one in gates.items() if key != "action_masks"})


def pendulum(size=200):
    random = np.random.default_rng(0)
    obs = random.normal(size=(size, 3)).astype(np.float32)
    flags = {"terminals": np.arange(size) % 40 == 9, "timeouts": np.arange(size) % 40 == 39}
    return {"observations": obs, "actions": np.tanh(obs[:, :1]), "rewards": obs[:, 1], **flags}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["iql", "cql"])
def test_a_resume_is_exact_and_notices_other_data(train, algorithm):
    data, settings = pendulum(), SMALL | {"learning_rate_schedule": "constant"}
    whole, part = (train(algorithm, None, dataset=data, steps=steps, **settings) for steps in (70, 30))
    with pytest.raises(pa.InputError, match="pass it again as dataset="):
        pa.resume(part.dir, 70)
    with pytest.raises(pa.InputError, match="not the data that the run has learned from"):
        pa.resume(part.dir, 70, dataset=data | {"rewards": -data["rewards"]})
    resumed = pa.resume(part.dir, 70, dataset=data, quiet=True)
    np.testing.assert_equal(resumed.agent.get_weights(), whole.agent.get_weights())


@pytest.mark.slow
def test_any_spaces_can_be_cloned(train):
    cell = np.arange(60) % 3
    obs = {"camera": (cell[:, None, None] * np.full((12, 12), 100)).astype(np.uint8), "cell": cell}
    actions = (cell - 1, cell[:, None] == [0, 2])
    data = {
        "observations": obs,
        "actions": actions,
        "rewards": cell,
        "terminals": cell < 3,
        "timeouts": cell < 0,
    }
    for algorithm in ("bc", "iql"):
        own = {"beta": 0.0} if algorithm == "iql" else {}
        agent = train(algorithm, None, dataset=data, steps=50, learning_rate=0.01, **SMALL, **own).agent
        assert agent.action_space == Tuple([Discrete(3, start=-1), MultiBinary(2)])
        assert isinstance(agent.observation_space, Dict)
        np.testing.assert_equal(agent.predict(obs), actions)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("bc", "Pendulum-v1", {"dataset": None}, "Give it dataset="),
        ("ppo", "Pendulum-v1", {}, "ppo cannot learn from a dataset. These can: bc, cql, iql"),
        ("sac", None, {}, "No env was given"),
        ("bc", None, {"eval_every": 5}, "eval_every needs an environment"),
        ("bc", None, {"env_kwargs": {"g": 9}}, "env_kwargs needs an environment"),
        ("bc", "Pendulum-v1", {"actors": 2}, "actors is for actors"),
        ("bc", "Pendulum-v1", {"memory": "gru"}, "cannot have a memory"),
        ("sac", "Pendulum-v1", {"buffer_size": 100, "learning_starts": 0}, "buffer_size of 205"),
    ],
)
def test_what_cannot_be_is_refused(train, algorithm, env, settings, message):
    with pytest.raises(pa.InputError, match=message):
        train(algorithm, env, **{"dataset": pendulum()} | settings)


@pytest.mark.slow
def test_a_dataset_fills_a_replay_buffer_once(train, monkeypatch):
    monkeypatch.setattr("parl_agents.data.columns._BYTES_IN_A_CHUNK", 500)
    data, settings = pendulum(), {"learning_starts": 100, "n_step": 1, "updates_per_step": 0.25}
    run = train(
        "sac", "Pendulum-v1", dataset=data, steps=64, num_envs=4, rollout_steps=16, **settings, **SMALL
    )
    assert run.agent.alg.updates == 16
    buffer = pa.resume(run.dir, 128, dataset=data, quiet=True).agent.buffer
    assert buffer.steps == 195 + 128
    row_of = {obs.tobytes(): i for i, obs in enumerate(data["observations"])}
    batch = buffer.sample(count=20)[1]
    stored = [(i, row_of[obs.tobytes()]) for i, obs in enumerate(batch.obs) if obs.tobytes() in row_of]
    assert len(stored) > 500
    for i, row in stored:
        assert row % 40 != 39 and (batch.discount[i] == 0) == (row % 40 == 9)
        assert not batch.discount[i] or (batch.next_obs[i] == data["observations"][row + 1]).all()
        assert batch.action[i] == data["actions"][row]


@pytest.mark.parametrize("env", ["Pendulum-v1", "MountainCar-v0"])
def test_a_policy_cloned_in_narrower_spaces_stays_the_same(train, env):
    obs = pendulum()["observations"][:, : 3 if env == "Pendulum-v1" else 2]
    actions = 1 + 0.5 * np.tanh(obs[:, :1]) if env == "Pendulum-v1" else obs[:, 0] > 0
    data = {"observations": obs, "actions": actions}
    cloned = train("bc", None, dataset=data, steps=30, learning_rate=0.01, **SMALL)
    run = train("a2c", env, init_from=cloned.dir, steps=1, num_envs=1, rollout_steps=1, learning_rate=1e-9)
    clear = obs[(np.abs(obs[:, 0]) > 0.3) & (np.abs(obs[:, 0]) < 1)]
    np.testing.assert_allclose(run.agent.predict(clear), cloned.agent.predict(clear), atol=0.05)


@pytest.mark.parametrize("space", [Discrete(3, start=1), MultiDiscrete([3, 4], start=[1, -1])])
def test_a_cloned_choice_keeps_its_value_where_the_options_begin_elsewhere(train, tmp_path, space):
    obs = np.float32([[1, 0], [0, 1]] * 20)
    actions = 1 + (obs if space.shape else obs[:, 0]).astype(int)
    data = {"observations": obs, "actions": actions}
    cloned = train("bc", None, dataset=data, steps=30, learning_rate=0.01, **SMALL)
    still = {"steps": 1, "num_envs": 1, "rollout_steps": 1, "learning_rate": 1e-9}
    run = train("a2c", lambda: Strict(SEEN, space), init_from=cloned.dir, **still)
    np.testing.assert_equal(run.agent.predict(obs), actions)
    copy = shutil.copytree(next(cloned.dir.glob("checkpoints/step-*")), tmp_path / "copy")
    with pytest.raises(pa.InputError, match="Give that folder"):
        train("a2c", lambda: Strict(SEEN, space), init_from=copy, hidden_sizes=[32], **still)


def test_a_clone_that_saw_too_few_states_is_refused(train):
    data = {"observations": np.arange(15), "actions": np.arange(15) % 4}
    cloned = train("bc", None, dataset=data, steps=1, **SMALL)
    with pytest.raises(pa.InputError, match=r"Discrete\(15\).*Discrete\(16\).*with this environment"):
        train("ppo", "FrozenLake-v1", init_from=cloned.dir)


@pytest.mark.slow
def test_ppo_keeps_a_cloned_policy(train, tmp_path):
    def balance(obs):
        return int(obs @ [0.1, 0.5, 10, 2] > 0)

    short = {"env_kwargs": {"max_episode_steps": 100}}
    data = pa.record(balance, "CartPole-v1", steps=2000, out=tmp_path / "data", **short)
    cloned = train("bc", "CartPole-v1", dataset=data, steps=300, learning_rate=0.01, **SMALL, **short)
    run = train("ppo", "CartPole-v1", init_from=cloned.dir, steps=8000, **short)
    assert run.summary["mean_return"] > 95 and pa.evaluate(run.dir, 3).mean_return == 100


def test_a_wild_action_gives_no_bounds(train):
    obs = np.random.uniform(-1, 1, (500, 1))
    with pytest.raises(pa.InputError, match=r"actions has values from -9999 to .*nearly all"):
        train("bc", None, dataset={"observations": obs, "actions": np.r_[obs[1:], [[-9999]]]})
