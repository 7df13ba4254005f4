"""Each loss, and its gradient, against a naive NumPy version of its paper's formula.

The models are linear. A naive loss takes the weights that are varied, `w`, apart from those that
the formula holds constant, so that its numeric gradient also shows where no gradient may flow.
"""

import numpy as np
import paddle
import pytest
from gymnasium.spaces import Box, Discrete
from paddle import nn
from scipy.special import huber, log_softmax
from scipy.stats import norm

import parl_agents as pa
from parl_agents.agents import PolicyAgent, ReplayAgent
from parl_agents.algorithms import A2C, DQN, IMPALA, PPO, REINFORCE, SAC, TD3
from parl_agents.data.rollout import Experience, Rollout
from parl_agents.data.transitions import TransitionBatch

T, B, N, GAMMA, RATE = 5, 3, 12, 0.9, 0.5
OBS, CHOICES, LOPSIDED = Box(-9, 9, (2,)), Discrete(3), Box(np.float32([0, -2]), np.float32([1, 10]))
SGD = {"optimizer": paddle.optimizer.SGD, "learning_rate": RATE, "max_grad_norm": None, "gamma": GAMMA}

pytestmark = [
    pytest.mark.parametrize("compile", [False, True]),
    pytest.mark.filterwarnings("error:.*eagerly"),
]


def normal(*shape):
    return np.random.randn(*shape).astype(np.float32)


def doubles(layer):
    return {name: np.asarray(one, float) for name, one in layer.state_dict().items()}


def affine(w, name, x):
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def pick(rows, index):
    return np.take_along_axis(rows, index[..., None], -1)[..., 0]


def assert_descended(loss, before, after, prefix="", rate=RATE):
    """By one step of SGD on the numeric gradient of `loss`."""
    for name in (name for name in before if name.startswith(prefix)):
        gradient = np.zeros_like(before[name])
        for place in np.ndindex(gradient.shape):
            nudge = np.zeros_like(gradient)
            nudge[place] = 1e-5
            up, down = (loss(before | {name: before[name] + sign * nudge}) for sign in (1, -1))
            gradient[place] = (up - down) / 2e-5
        np.testing.assert_allclose((before[name] - after[name]) / rate, gradient, atol=3e-4, err_msg=name)


class ActorCritic(pa.Model):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = nn.Linear(2, 3), nn.Linear(2, 1)

    def policy(self, obs):
        return self.actor(obs)

    def value(self, obs):
        return self.critic(obs)


class OnPolicyCase:
    """A rollout by another policy, with a termination, a time limit and a step of padding."""

    def __init__(self, algorithm, **settings):
        settings = SGD | {"entropy_coeff": 0.3, "vf_loss_coeff": 0.7} | settings
        self.agent = PolicyAgent(algorithm(ActorCritic(), **settings), OBS, CHOICES)
        terminated, truncated, valid = np.zeros((T, B), bool), np.zeros((T, B), bool), np.ones((T, B), bool)
        terminated[1, 0] = terminated[3, 2] = truncated[2, 1] = True
        valid[4, 2] = False
        first = np.concatenate([np.ones((1, B), bool), terminated | truncated])
        extras = {"log_prob": np.log(np.random.uniform(0.1, 0.9, (T, B))).astype(np.float32)}
        steps = np.random.randint(3, size=(T, B)), normal(T, B), terminated, truncated, valid
        self.r = Rollout(normal(T + 1, B, 2), first, *steps, extras, final_obs=normal(1, 2), final_state=())
        self.estimate()

    def estimate(self):
        self.start = doubles(self.agent.alg.model)
        self.v = self.values(self.start)
        self.next_v = affine(self.start, "critic", self.r.obs[1:])[..., 0]
        self.next_v[2, 1] = affine(self.start, "critic", self.r.final_obs[0])[0]
        self.next_v[self.r.terminated] = 0
        self.delta = self.r.reward + GAMMA * self.next_v - self.v
        self.rho = np.exp(self.log_prob(self.start) - self.r.extras["log_prob"])

    def values(self, w):
        return affine(w, "critic", self.r.obs[:-1])[..., 0]

    def log_prob(self, w):
        return pick(log_softmax(affine(w, "actor", self.r.obs[:-1]), -1), self.r.action)

    def entropy(self, w):
        log_p = log_softmax(affine(w, "actor", self.r.obs[:-1]), -1)
        return -(np.exp(log_p) * log_p).sum(-1)

    def mean(self, x):
        return x[self.r.valid].mean()

    def standardized(self, x):
        return (x - self.mean(x)) / x[self.r.valid].std()

    def summed(self, terms, decay):
        """For each step, the sum to its episode's end of the terms, each times the decays before it."""
        total = np.zeros((T, B))
        for t, b in np.ndindex(T, B):
            for k in range(t, T):
                total[t, b] += np.prod(np.broadcast_to(decay, (T, B))[t:k, b]) * terms[k, b]
                if self.r.first[k + 1, b]:
                    break
        return total

    def total(self, w, pi, vf):
        return self.mean(pi + 0.7 * vf - 0.3 * self.entropy(w))

    def actor_critic(self, advantages, targets):
        return lambda w: self.total(w, -self.log_prob(w) * advantages, 0.5 * (self.values(w) - targets) ** 2)

    def update(self):
        self.metrics = self.agent.update(Experience(T * B, [], lag=1, rollouts=[self.r]))
        return doubles(self.agent.alg.model)

    def check(self, loss):
        assert_descended(loss, self.start, self.update())
        assert self.metrics["total_loss"] == pytest.approx(loss(self.start), abs=1e-5)
        assert self.metrics["entropy"] == pytest.approx(self.mean(self.entropy(self.start)), abs=1e-5)


@pytest.mark.parametrize("normalize", [False, True])
def test_a2c(compile, normalize):
    case = OnPolicyCase(A2C, compile=compile, gae_lambda=0.8, normalize_advantages=normalize)
    advantages = case.summed(case.delta, GAMMA * 0.8)
    case.check(
        case.actor_critic(case.standardized(advantages) if normalize else advantages, case.v + advantages)
    )
    explained = 1 - advantages[case.r.valid].var() / (case.v + advantages)[case.r.valid].var()
    assert case.metrics["explained_variance"] == pytest.approx(explained, abs=1e-5)


def test_impala(compile):
    clips = {"clip_rho_threshold": 1.5, "clip_pg_rho_threshold": 1.2}
    case = OnPolicyCase(IMPALA, compile=compile, vtrace_lambda=0.8, **clips)
    assert case.rho.max() > 1.5 and case.rho.min() < 1
    v_s = case.v + case.summed(np.minimum(1.5, case.rho) * case.delta, GAMMA * 0.8 * np.minimum(1, case.rho))
    next_v_s = case.next_v.copy()
    next_v_s[:-1] += 0.8 * (v_s - case.v)[1:] * ~case.r.first[1:-1]
    case.check(
        case.actor_critic(np.minimum(1.2, case.rho) * (case.r.reward + GAMMA * next_v_s - case.v), v_s)
    )


def test_reinforce(compile):
    case = OnPolicyCase(REINFORCE, compile=compile, normalize_advantages=False)
    returns = case.summed(case.r.reward, GAMMA)
    case.check(lambda w: case.total(w, -case.log_prob(w) * returns, 0))


def test_reinforce_with_a_baseline(compile):
    case = OnPolicyCase(REINFORCE, compile=compile, baseline=True)
    advantages = case.summed(case.delta, GAMMA)
    case.check(case.actor_critic(case.standardized(advantages), case.v + advantages))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("value_clip", [None, 0.05])
def test_ppo_over_two_epochs(compile, value_clip, recompute):
    def make(epochs):
        pa._runtime.seed_everything(1)
        settings = {"clip_range": 0.1, "value_clip_range": value_clip, "recompute_advantages": recompute}
        return OnPolicyCase(PPO, compile=compile, epochs=epochs, gae_lambda=0.8, **settings)

    def objective(estimated):
        advantages = estimated.summed(estimated.delta, GAMMA * 0.8)
        targets, scaled = estimated.v + advantages, np.minimum(case.rho, 2) * case.standardized(advantages)

        def loss(w):
            pi = -np.minimum(ratio(w) * scaled, np.clip(ratio(w), 0.9, 1.1) * scaled)
            vf = 0.5 * (case.values(w) - targets) ** 2
            if value_clip:
                clipped = case.v + np.clip(case.values(w) - case.v, -value_clip, value_clip)
                vf = np.maximum(vf, 0.5 * (clipped - targets) ** 2)
            return case.total(w, pi, vf)

        return loss

    def ratio(w):
        return np.exp(case.log_prob(w) - case.log_prob(case.start))

    case, halfway = make(2), make(1).update()
    assert case.rho.max() > 2 and ratio(halfway).max() > 1.1 and ratio(halfway).min() < 0.9
    assert_descended(objective(case), case.start, halfway)
    later = make(1)
    later.agent.set_weights(halfway if recompute else case.start)
    later.estimate()
    assert_descended(objective(later), halfway, case.update())
    totals = objective(case)(case.start), objective(later)(halfway)
    assert case.metrics["total_loss"] == pytest.approx(np.mean(totals), abs=1e-5)
    kl = case.mean(ratio(halfway) - 1 - np.log(ratio(halfway)))
    assert case.metrics["kl"] == pytest.approx((0 + kl) / 2, abs=1e-6)


@pytest.mark.parametrize(("progress", "horizon"), [(0, 2), (0.5, 20), (1, 200), (1.1, 200)])
def test_ppos_horizon_grows_by_a_constant_factor(compile, progress, horizon):
    case = OnPolicyCase(PPO, compile=compile, epochs=1, gae_lambda=0.8, gamma=0.5, final_gamma=0.995)
    case.agent.alg.set_progress(progress)
    gamma = 1 - 1 / horizon
    advantages = case.summed(case.r.reward + gamma * case.next_v - case.v, gamma * 0.8)
    case.update()
    assert case.metrics["vf_loss"] == pytest.approx(case.mean(advantages**2) / 2, rel=1e-4)


class Control(pa.Model):
    def __init__(self, stochastic):
        super().__init__()
        self.stochastic, self.actor = stochastic, nn.Linear(2, 4 if stochastic else 2)
        self.critic1, self.critic2 = nn.Linear(4, 1), nn.Linear(4, 1)

    def policy(self, obs):
        if not self.stochastic:
            return self.actor(obs).tanh()
        return (0.3 * self.actor(obs)).chunk(2, 1)

    def value(self, obs, action):
        both = paddle.concat([obs, action], 1)
        return self.critic1(both), self.critic2(both)

    def get_actor_params(self):
        return self.actor.parameters()

    def get_critic_params(self):
        return self.critic1.parameters() + self.critic2.parameters()


class OffPolicyCase:
    """One step on a weighted batch, with a target network that differs from the model."""

    def __init__(self, algorithm, make_model, space, **settings):
        self.alg = ReplayAgent(algorithm(make_model(), tau=0.25, **SGD | settings), OBS, space).alg
        self.alg.target.model.set_state_dict(make_model().state_dict())
        self.start, self.target = doubles(self.alg.model), doubles(self.alg.target)
        action = np.array([space.sample() for _ in range(N)])
        discount = np.random.choice(np.float32([0, GAMMA, GAMMA**2]), N)
        mask = np.eye(3)[np.random.randint(3, size=N)] == 0 if space is CHOICES else None
        weight = np.random.rand(N).astype(np.float32)
        self.b = TransitionBatch(normal(N, 2), action, 3 * normal(N), discount, normal(N, 2), mask, weight)
        paddle.seed(5)
        self.noises = [paddle.randn([N, 2]).numpy() for _ in range(2)]
        paddle.seed(5)
        with self.alg.updating():
            tensors = (one if one is None else paddle.to_tensor(one) for one in self.b)
            self.outputs = self.alg.update(TransitionBatch(*tensors))
        self.end = doubles(self.alg.model)

    def check_target(self):
        for name, array in doubles(self.alg.target).items():
            np.testing.assert_allclose(array, 0.75 * self.target[name] + 0.25 * self.end[name], atol=1e-6)

    def check_critics(self, next_value, rate=RATE):
        b = self.b
        y, action = b.reward + b.discount * next_value, (b.action - [0.5, 4]) / [0.5, 6]

        def loss(w):
            return np.mean(b.weight * 0.5 * ((q(w, b.obs, action) - y) ** 2).sum(0))

        assert_descended(loss, self.start, self.end, "critic", rate)
        np.testing.assert_allclose(self.outputs[0].td_error, q(self.start, b.obs, action)[0] - y, atol=1e-4)
        self.check_target()


def q(w, obs, action):
    return np.array([affine(w, name, np.hstack([obs, action]))[:, 0] for name in ("critic1", "critic2")])


@pytest.mark.parametrize("target_entropy", [None, 0.5])
def test_sac(compile, target_entropy):
    def sample(w, obs, noise):
        mean, log_std = np.hsplit(0.3 * affine(w, "actor", obs), 2)
        u = mean + np.exp(log_std) * noise
        return np.tanh(u), (norm.logpdf(u, mean, np.exp(log_std)) - np.log(1 - np.tanh(u) ** 2)).sum(1)

    def actor_loss(w):
        action, log_prob = sample(w, case.b.obs, case.noises[1])
        return np.mean(0.4 * log_prob - q(case.start, case.b.obs, action).min(0))

    settings = {"compile": compile, "entropy_coeff": 0.4, "target_entropy": target_entropy}
    case = OffPolicyCase(SAC, lambda: Control(True), LOPSIDED, critic_learning_rate=0.2, **settings)
    action, log_prob = sample(case.start, case.b.next_obs, case.noises[0])
    case.check_critics(q(case.target, case.b.next_obs, action).min(0) - 0.4 * log_prob, rate=0.2)
    assert_descended(actor_loss, case.start, case.end, "actor")
    shortfall = np.mean(sample(case.start, case.b.obs, case.noises[1])[1] + (target_entropy or -2))
    assert case.alg.log_temperature.item() == pytest.approx(np.log(0.4) + RATE * shortfall, abs=1e-4)


def test_td3(compile):
    def actor_loss(w):
        return -q(case.end, case.b.obs, np.tanh(affine(w, "actor", case.b.obs)))[0].mean()

    settings = {"compile": compile, "target_noise": 0.6, "target_noise_clip": 0.5, "policy_delay": 1}
    case = OffPolicyCase(TD3, lambda: Control(False), LOPSIDED, **settings)
    action = np.tanh(affine(case.target, "actor", case.b.next_obs)) + np.clip(0.6 * case.noises[0], -0.5, 0.5)
    assert np.abs(action).max() > 1
    case.check_critics(q(case.target, case.b.next_obs, action.clip(-1, 1)).min(0))
    assert_descended(actor_loss, case.start, case.end, "actor")


@pytest.mark.parametrize("double", [False, True])
def test_dqn(compile, double):
    settings = {"compile": compile, "double": double, "target_update_every": 1}
    case = OffPolicyCase(DQN, lambda: nn.Sequential(nn.Linear(2, 3)), CHOICES, **settings)
    b = case.b
    best = np.where(
        b.next_mask, affine(case.start if double else case.target, "0", b.next_obs), -np.inf
    ).argmax(1)
    y = b.reward + b.discount * pick(affine(case.target, "0", b.next_obs), best)
    assert_descended(
        lambda w: np.mean(b.weight * huber(1, pick(affine(w, "0", b.obs), b.action) - y)),
        case.start,
        case.end,
    )
    case.check_target()
