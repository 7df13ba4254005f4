"""SAC, TD3, DDPG and DQN: their losses, users' models, and runs."""

import functools
import json
import re

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from paddle import nn
from test_replay import Masked
from toys import Counter, CountingMemory, Strict, Target, same_weights

import parl_agents as pa
from parl_agents.agents import PolicyAgent, ReplayAgent
from parl_agents.algorithms import DQN, PPO, SAC, TD3
from parl_agents.models import DefaultModel, SACModel, TD3Model
from parl_agents.models.distributions import SquashedGaussian, squashed_sample

SPEAKER_LISTENER = "mpe2.simple_speaker_listener_v4:parallel_env"


SMALL = {"learning_starts": 100, "hidden_sizes": [32, 32], "minibatch_size": 32, "learning_rate": 3e-3}


RAW = {"scale_rewards": False, "normalize_observations": False}


OBS, ACTIONS = spaces.Box(-9, 9, (3,)), spaces.Box(-1, 1, (2,))


class Steady(Counter):
    """Always looks the same."""

    def __init__(self, actions, terminated):
        super().__init__(1, terminated, not terminated)
        self.action_space = actions

    def reset(self, **arguments):
        return super().reset(**arguments)[0] + 1, {}

    def step(self, action):
        return np.ones(1, np.float32), *super().step(action)[1:]


@pytest.mark.slow
@pytest.mark.parametrize(("terminated", "value"), [(True, 1), (False, 2)])
@pytest.mark.parametrize(
    ("algorithm", "actions", "settings"),
    [
        ("sac", ACTIONS, {"entropy_coeff": 1e-4, "learn_temperature": False}),
        ("td3", ACTIONS, {}),
        ("dqn", spaces.Discrete(2), {"target_update_every": 1}),
    ],
)
def test_values_bootstrap_at_a_time_limit_and_only_there(
    train, algorithm, actions, settings, terminated, value
):
    settings = SMALL | RAW | settings | {"steps": 400, "gamma": 0.5, "tau": 0.2, "updates_per_step": 0.5}
    model = train(algorithm, lambda: Steady(actions, terminated), **settings).agent.alg.model
    values = (
        model(paddle.ones([1, 1]))
        if algorithm == "dqn"
        else model.value(paddle.ones([1, 1]), paddle.zeros([1, 2]))[1]
    )
    np.testing.assert_allclose(values, value, atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "td3", "ddpg"])
def test_lopsided_bounds_are_kept_and_their_corner_is_found(train, algorithm):
    agent = train(algorithm, Target, steps=500, **SMALL | {"learning_rate": 0.02}).agent
    np.testing.assert_allclose(agent.predict(np.zeros((1, 1)))[0] / [1, 12], Target.best / [1, 12], atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"prioritized": True, "dueling": False, "double": False}])
def test_dqn_learns_cartpole(train, settings):
    run = train(
        "dqn",
        "CartPole-v1",
        steps=12_000,
        until_return=130,
        exploration_steps=4000,
        updates_per_step=0.25,
        **settings,
    )
    assert pa.evaluate(run.dir, 5).mean_return > 100


@pytest.mark.slow
def test_sac_brings_its_entropy_to_the_target(train):
    settings = SMALL | {"steps": 1500, "learning_rate": 1e-2, "minibatch_size": 256, "target_entropy": -1.0}
    settings |= RAW | {"entropy_coeff": 0.2, "policy_delay": 1}
    assert last_metrics(train("sac", Target, **settings))["entropy"] == pytest.approx(-1, abs=0.3)


def test_the_short_way_to_a_squashed_sample_has_the_distributions_density():
    loc, log_scale = paddle.randn([50, 3]) / 2, paddle.rand([50, 3]) - 1.5
    action, log_prob = squashed_sample(loc, log_scale)
    np.testing.assert_allclose(log_prob, SquashedGaussian(loc, log_scale.exp()).log_prob(action), atol=1e-3)


class Table(pa.Model):
    def __init__(self, observation_space=None, action_space=None):
        super().__init__()
        self.values = self.create_parameter([4], default_initializer=nn.initializer.Assign([1.0, 2, 3, 9]))

    def forward(self, obs):
        return self.values.expand([len(obs["step"] if isinstance(obs, dict) else obs), 4])


def test_dqn_takes_no_masked_action_and_a_loaded_one_explores_as_it_last_did(train):
    run = train("dqn", Masked, model=Table, steps=300, learning_starts=50, exploration_steps=100)
    assert pa.load(run.dir).alg.epsilon == pytest.approx(0.03)
    assert pa.evaluate(run.dir, 2, stochastic=True).returns == [3, 3]


def test_td3_moves_its_actor_and_its_targets_at_every_second_update():
    agent = ReplayAgent(TD3(TD3Model(OBS, ACTIONS, hidden_sizes=[8]), tau=0.25), OBS, ACTIONS)
    batch = [np.random.uniform(-1, 1, shape) for shape in ((5, 3), (5, 2), (5, 1), (5, 3))] + [
        np.zeros((5, 1))
    ]
    start = agent.alg.model.get_weights()
    agent.learn(*batch)
    moved = {name for name, array in agent.alg.model.get_weights().items() if (array != start[name]).any()}
    assert {name.split(".")[0] for name in moved} == {"critics"}
    assert same_weights(agent.alg.target.model.get_weights(), start)
    agent.learn(*batch)
    for name, array in agent.alg.model.get_weights().items():
        assert (array != start[name]).any()
        expected = 0.75 * start[name] + 0.25 * array
        np.testing.assert_allclose(agent.alg.target.model.get_weights()[name], expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env"), [("sac", "Pendulum-v1"), ("td3", "Pendulum-v1"), ("dqn", "CartPole-v1")]
)
@pytest.mark.parametrize(
    "settings",
    [
        {"hidden_sizes": [8]},
        {"hidden_sizes": [256, 256], "prioritized": True},
        {"hidden_sizes": [256, 256], "minibatch_size": 1100},
    ],
)
def test_the_fast_paths_end_with_the_weights_of_paddles_own(train, fast_paths, algorithm, env, settings):
    common = {"steps": 128, "learning_starts": 112, "updates_per_step": 0.25, "minibatch_size": 256}
    # A large epsilon keeps Adam from blowing up the rounding of gradients that are nearly zero.
    common |= {"precision": "float32", "optimizer_epsilon": 1e-3, "learning_rate_schedule": "constant"}
    fast = train(algorithm, env, **common | settings).agent
    assert fast_paths["graphs"] >= 4 and fast_paths["flat optimizer"] >= 4
    assert not fast_paths["oneDNN"]
    fast_paths.clear()
    plain = train(algorithm, env, compile=False, **common | settings).agent
    assert not fast_paths
    assert fast.alg.updates == 4
    for name, array in plain.get_weights().items():
        np.testing.assert_allclose(fast.get_weights()[name], array, atol=3e-5)


def test_sac_on_two_threads_repeats_from_its_seed(train, monkeypatch):
    monkeypatch.setattr("parl_agents.backend.process.cores", lambda: 2)
    settings = {"steps": 192, "learning_starts": 112, "hidden_sizes": [256, 256]}
    assert same_weights(*(train("sac", "Pendulum-v1", **settings).agent.get_weights() for _ in range(2)))


def test_minibatches_that_are_drawn_together_are_each_learned_once(train, monkeypatch):
    seen, update = [], DQN.update
    monkeypatch.setattr(
        DQN, "update", lambda self, sample: seen.append(sample.obs.numpy()) or update(self, sample)
    )
    monkeypatch.setattr("parl_agents.data.replay_buffer._BYTES_IN_A_DRAW", 9000)
    agent = train("dqn", "CartPole-v1", steps=128, updates_per_step=1.0, **SMALL).agent
    assert agent.buffer.most_at_once == 6
    assert np.shape(seen) == (28, 32, 4) and len(np.unique(seen, axis=0)) == 28


class ParlStyle(pa.Model):
    """With the methods of the models in PARL's examples, and a layer that actor and critic share."""

    def __init__(self, observation_space, action_space, kind="sac"):
        super().__init__()
        self.kind, self.shared, self.actor = kind, nn.Linear(1, 4), nn.Linear(4, 4)
        self.critics = nn.LayerList(
            [nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 1)) for _ in "12"]
        )

    def policy(self, obs):
        mean, log_std = self.actor(self.shared(obs)).chunk(2, 1)
        return (mean, log_std) if self.kind == "sac" else mean.tanh()

    def value(self, obs, action):
        q1, q2 = (critic(paddle.concat([self.shared(obs), action], 1)) for critic in self.critics)
        return q1 if self.kind == "ddpg" else (q1, q2)

    def get_actor_params(self):
        return self.shared.parameters() + self.actor.parameters()

    def get_critic_params(self):
        return self.shared.parameters() + self.critics.parameters()


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "td3", "ddpg"])
def test_a_parl_style_model_learns(train, algorithm):
    model = functools.partial(ParlStyle, kind=algorithm)
    run = train(algorithm, Target, model=model, steps=500, learning_starts=100, learning_rate=0.02)
    assert pa.evaluate(run.dir, 1, model=model).mean_return > -0.25


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("sac", "CartPole-v1", {}, "needs one Box.*would work: a2c, a3c, dqn, es, impala, ppo"),
        ("td3", lambda: Strict(OBS, spaces.Box(0, np.inf)), {}, "finite bounds.*work: a2c, a3c, es, impala"),
        ("dqn", "Pendulum-v1", {}, "would work: a2c, a3c,.* ddpg,.* sac, td3"),
        ("dqn", SPEAKER_LISTENER, {"central_critic": True}, "central one.*ppo"),
        ("sac", Target, {"memory": "latent"}, "memory.*'lstm'"),
        ("dqn", Counter, {"model": CountingMemory}, "to have recall.*ppo"),
        ("ppo", Counter, {"dueling": True}, "These algorithms have it: dqn"),
        ("dqn", "PongNoFrameskip-v4", {"frame_size": 84, "buffer_size": "900M"}, "replay buffer.*6,376.5 GB"),
        ("dqn", Counter, {"quantiles": 1e10}, "GB, most of it for .*quantiles=10000000000"),
        ("dqn", Counter, {"quantiles": 1e5}, "GB, most of it for a minibatch"),
        ("dqn", Counter, {"minibatch_size": 1e10}, "GB, most of it for a minibatch"),
        ("dqn", Counter, {"memory": "gru", "sequence_length": 1e10}, "GB, most of it for a minibatch"),
        ("dqn", Counter, {"memory": "gru", "burn_in": 1e10}, "GB, most of it for a minibatch"),
        ("dqn", Counter, {"updates_per_step": 1e10}, "updates_per_step"),
        ("dqn", lambda: Strict(OBS, spaces.Discrete(2**31)), {}, "GB, most of it for"),
        ("sac", Target, {"critics": 1e10}, "critics"),
        ("ppo", Counter, {"memory": "transformer", "memory_window": 1e10}, "memory_window"),
        ("ppo", Counter, {"memory": "latent", "latent_size": 1e10}, "latent_size=10000000000"),
        ("ppo", Counter, {"eval_episodes": 1e10}, "eval_episodes=10000000000"),
        ("es", Counter, {"population": 1e10}, "population=10000000000"),
        ("qmix", SPEAKER_LISTENER, {"mixer_size": 1e10}, "mixer_size=10000000000"),
        ("maddpg", SPEAKER_LISTENER, {"critic_hidden_sizes": [1e10]}, "critic_hidden_sizes"),
        ("dqn", Counter, {"buffer_size": 500}, "must hold 1,000 steps"),
        ("dqn", Counter, {"model": Table}, re.escape("action values in shape [3, 2]; got [3, 4]")),
        ("sac", Target, {"model": Table}, re.escape("needs a model with policy(obs)")),
        ("td3", Target, {"model": ParlStyle}, "actions in shape.*got a tuple"),
        ("sac", Target, {"model": functools.partial(ParlStyle, kind="td3")}, "must give a pair"),
    ],
)
def test_a_misfit_is_refused_with_its_cause(train, tmp_path, algorithm, env, settings, message):
    with pytest.raises(pa.InputError, match=message):
        train(algorithm, env, **settings)
    assert not list(tmp_path.iterdir())


def test_the_other_kind_of_agent_is_named():
    with pytest.raises(pa.InputError, match="ReplayAgent"):
        PolicyAgent(SAC(SACModel(OBS, ACTIONS)), OBS, ACTIONS)
    with pytest.raises(pa.InputError, match="PolicyAgent"):
        ReplayAgent(PPO(DefaultModel(OBS, ACTIONS)), OBS, ACTIONS)


def last_metrics(run):
    return json.loads((run.dir / "metrics.jsonl").read_text().splitlines()[-1])


@pytest.mark.slow
@pytest.mark.usefixtures("inline_workers")
def test_updates_go_by_steps_whatever_hosts_the_actors(train):
    settings = SMALL | {
        "steps": 640,
        "num_envs": 4,
        "rollout_steps": 8,
        "updates_per_step": 0.3,
        "memory": "none",
    }
    for way in ({}, {"actors": 2, "overlap": True}):
        assert last_metrics(train("sac", Target, **settings | way))["gradient_updates"] == 162


@pytest.mark.slow
@pytest.mark.parametrize(
    ("observed", "settings"),
    [
        (spaces.Dict(eye=spaces.Box(0, 255, (16, 16, 3), np.uint8), gear=spaces.Discrete(3)), {}),
        (spaces.Dict(own=OBS, secret=OBS), {"critic_only": ["secret"], "normalize_observations": True}),
        (
            spaces.Dict(own=OBS, things=spaces.Box(-1, 1, (4, 2))),
            {"encoder": "attention", "scale_rewards": True},
        ),
    ],
)
def test_every_weight_learns_from_nested_observations(train, observed, settings):
    def run(steps):
        env = functools.partial(Strict, observed, spaces.Box(0, 3, (2, 2)))
        return train("sac", env, steps=steps, **SMALL | settings).agent

    before, after = (agent.alg.model.get_weights() for agent in (run(1), run(128)))
    assert all((before[name] != after[name]).any() for name in before if name.endswith("weight"))


@pytest.mark.slow
def test_several_agents_learn_with_a_central_critic(train):
    settings = {"central_critic": True, "env_kwargs": {"continuous_actions": True}}
    run = train("ddpg", SPEAKER_LISTENER, steps=128, **SMALL | settings)
    assert [policy.alg.updates for policy in run.agent.policies.values()] == [14, 14]
    assert pa.evaluate(run.dir, 1).lengths == [25]
