"""A user's model means what it means in Paddle: strides, frozen layers, modes, hooks and copies."""

import copy
import functools
import gc
import pickle
import weakref

import numpy as np
import paddle
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn
from toys import Strict, same_weights

import parl_agents as pa
from parl_agents.agents import PolicyAgent, ReplayAgent
from parl_agents.algorithms import DQN, PPO, SAC
from parl_agents.models import DefaultModel, QModel, SACModel
from parl_agents.models.distributions import Categorical

OBS, IMAGES = Box(-1, 1, (4,)), Box(0, 255, (1, 16, 16), np.uint8)
TINY = {"num_envs": 2, "rollout_steps": 8}
REPLAY = TINY | {"learning_starts": 16, "minibatch_size": 8, "updates_per_step": 0.25}
FEW_EPOCHS = TINY | {"epochs": 2}
NARROW = REPLAY | {"hidden_sizes": [8, 8]}
SPEAKER_LISTENER = "mpe2.simple_speaker_listener_v4:parallel_env"


class Layered(pa.Model):
    """For on-policy algorithms and DQN alike."""

    def __init__(
        self, observation_space=None, action_space=None, middle=nn.Tanh, frozen=False, evaluating=False
    ):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 8), middle())
        self.actor, self.critic = nn.Linear(8, 2), nn.Linear(8, 1)
        self.trunk[0].weight.stop_gradient = frozen
        if evaluating:
            self.trunk.eval()

    def forward(self, obs):
        return self.policy(obs)

    def policy(self, obs):
        return self.actor(self.trunk(obs))

    def value(self, obs):
        return self.critic(self.trunk(obs))


def batch_norm():
    return nn.BatchNorm1D(8)


@settings(max_examples=5, deadline=None, derandomize=True, database=None)
@given(st.permutations([0, 1, 2]), st.sampled_from([1, 2]), st.sampled_from(["float32", "float64", "int64"]))
def test_a_model_with_any_strides_acts_alike_when_saved_and_loaded(tmp_path_factory, order, step, dtype):
    class Strided(Layered):
        def __init__(self, *spaces):
            super().__init__()
            self.register_buffer(
                "table", paddle.randn([2, 4, 6]).scale(9).astype(dtype).transpose(order)[:, :, ::step]
            )

        def policy(self, obs):
            return super().policy(obs) + self.table.flatten()[1:3].astype("float32")

    folder, obs = tmp_path_factory.mktemp("strides"), np.ones((3, 4))
    agent = pa.train(
        "a2c", "CartPole-v1", model=Strided, steps=16, out=folder / "run", quiet=True, **TINY
    ).agent
    agent.save(folder / "file")
    loaded, restored = (pa.load(folder / "run", model=Strided) for _ in range(2))
    restored.alg.model.table.zero_()
    restored.restore(folder / "file")
    for other in (loaded, restored):
        assert other.alg.model.table.tolist() == agent.alg.model.table.tolist()
        assert (
            other.act(obs).info["dist_params"]["logits"] == agent.act(obs).info["dist_params"]["logits"]
        ).all()


@pytest.mark.parametrize(("algorithm", "settings"), [("ppo", FEW_EPOCHS), ("dqn", REPLAY)])
@pytest.mark.parametrize("compile", [True, False])
def test_layers_that_a_callback_thaws_freezes_or_replaces_are_heeded(train, algorithm, settings, compile):
    def change(update):
        model = update.agent.alg.model
        if update.steps == 32:
            model.trunk[0].weight.stop_gradient, model.trunk[0].bias.stop_gradient = False, True
            model.actor = nn.Linear(8, 2)
        seen.append(model.get_weights())

    seen, model = [], functools.partial(Layered, frozen=True)
    run = train(algorithm, "CartPole-v1", model=model, steps=64, callback=change, compile=compile, **settings)
    moved = {name for name in seen[0] if (seen[1][name] != seen[3][name]).any()}
    assert (seen[0]["trunk.0.weight"] == seen[1]["trunk.0.weight"]).all()
    assert {"trunk.0.weight", "actor.weight"} <= moved and "trunk.0.bias" not in moved
    later = pa.resume(run.dir, 80, model=model, quiet=True).agent.get_weights()
    assert [(later[name] != seen[3][name]).any() for name in ("trunk.0.weight", "trunk.0.bias")] == [
        True,
        False,
    ]


def test_a_head_that_is_replaced_in_a_built_in_model_acts_at_once(train):
    def replace(update):
        model = update.agent.alg.model
        model.actor.head.parts[0].logits = nn.Linear(64, 2, bias_attr=nn.initializer.Assign([50.0, 0]))
        entropies.append(update.metrics["entropy"])

    entropies = []
    train("ppo", "CartPole-v1", steps=32, callback=replace, **TINY)
    assert entropies[0] > 0.5 and entropies[1] < 1e-6


def test_weights_of_a_layer_that_changed_its_kind_need_a_model_of_that_kind(train):
    def replace(update):
        update.agent.alg.model.trunk[1] = nn.ReLU()

    run = train("a2c", "CartPole-v1", model=Layered, steps=32, callback=replace, **TINY)
    with pytest.raises(pa.InputError, match=r"trunk\.1 was changed to ReLU"):
        pa.load(run.dir)
    loaded = pa.load(run.dir, model=functools.partial(Layered, middle=nn.ReLU))
    assert same_weights(loaded.get_weights(), run.agent.get_weights())


def test_weights_of_a_model_whose_activation_was_swapped_need_that_activation():
    trained, new = (PPO(Layered()) for _ in range(2))
    for alg in (trained, new):
        alg.model.activation = nn.functional.relu
        alg.refresh()
    trained.model.activation = nn.functional.elu
    with pytest.raises(pa.InputError, match="activation was changed to elu"):
        new.set_weights(trained.get_weights())


def test_a_resume_with_a_trunk_newly_frozen_goes_on(train):
    run = train("ppo", "CartPole-v1", model=Layered, steps=32, **TINY)
    agent = pa.resume(run.dir, 64, model=functools.partial(Layered, frozen=True), quiet=True).agent
    before, after = run.agent.get_weights(), agent.get_weights()
    assert (before["trunk.0.weight"] == after["trunk.0.weight"]).all()
    assert (before["actor.weight"] != after["actor.weight"]).all()


@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_the_first_ratio_is_one_with_dropout_and_batch_normalization(train, algorithm):
    kls, model = [], functools.partial(Layered, middle=lambda: nn.Sequential(batch_norm(), nn.Dropout()))
    settings = TINY | {
        "steps": 64,
        "learning_rate": 1e-12,
        "normalize_observations": False,  # With it, the first rollout is acted on zeros.
        "callback": lambda update: kls.append(update.metrics["kl"]),
    }
    with pytest.warns(UserWarning, match="Dropout has no effect"):
        agent = train(algorithm, "CartPole-v1", model=model, **settings).agent
    assert len(kls) == 4 and max(kls) < 1e-9
    assert (agent.get_weights()["trunk.1.0._variance"] != 1).all()


class Watched(nn.Dropout):
    def forward(self, x):
        MODES.add((self.training, paddle.is_grad_enabled()))
        return super().forward(x)


MODES = set()


@pytest.mark.parametrize(("algorithm", "settings"), [("a2c", TINY), ("reinforce", TINY), ("dqn", REPLAY)])
def test_acting_and_targets_are_in_eval_mode_and_the_loss_in_train_mode(train, algorithm, settings):
    MODES.clear()
    train(algorithm, "CartPole-v1", model=functools.partial(Layered, middle=Watched), steps=48, **settings)
    assert {(False, False), (True, True)} == MODES


@pytest.mark.parametrize(("algorithm", "settings"), [("ppo", FEW_EPOCHS), ("a2c", TINY), ("dqn", REPLAY)])
def test_a_layer_that_the_factory_put_in_eval_mode_stays_so(train, algorithm, settings):
    model = functools.partial(Layered, middle=batch_norm, evaluating=True)
    agent = train(
        algorithm, "CartPole-v1", model=model, steps=64, eval_every=16, eval_episodes=1, **settings
    ).agent
    assert (agent.get_weights()["trunk.1._variance"] == 1).all()
    agent.eval()
    agent.train()
    assert agent.alg.model.actor.training and not agent.alg.model.trunk[1].training


def test_a_target_network_has_the_running_statistics_of_its_model(train):
    model = functools.partial(Layered, middle=batch_norm)
    algorithm = train(
        "dqn", "CartPole-v1", model=model, steps=48, tau=0.1, target_update_every=1, **REPLAY
    ).agent.alg
    assert (algorithm.target.trunk[1]._mean != 0).all()
    assert paddle.equal_all(algorithm.target.trunk[1]._mean, algorithm.model.trunk[1]._mean)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", FEW_EPOCHS),
        ("ppo", FEW_EPOCHS | {"compile": False}),
        ("sac", NARROW),
        ("td3", NARROW | {"policy_delay": 1}),
    ],
)
@pytest.mark.slow
def test_a_copy_of_an_agent_learns_as_the_original_would_and_apart(train, algorithm, settings):
    def learn(agent):
        paddle.seed(3)
        agent.learn(*batch)
        return agent.get_weights()

    obs, action, number = np.random.randn(64, 3), np.random.uniform(-2, 2, (64, 1)), np.random.randn(64)
    batch = (obs, action, number, number) if algorithm == "ppo" else (obs, action, number, -obs, number > 1)
    agent = train(algorithm, "Pendulum-v1", steps=48, **settings).agent
    twins, before = (copy.deepcopy(agent), pickle.loads(pickle.dumps(agent))), agent.get_weights()
    after, after_pickling = map(learn, twins)
    assert same_weights(agent.get_weights(), before) and not same_weights(before, after)
    assert same_weights(learn(agent), after) and same_weights(after, after_pickling)


def test_a_team_can_be_pickled(train):
    agent = train(
        "ppo", SPEAKER_LISTENER, steps=16, fixed_agents={"speaker_0": "inactive"}, **FEW_EPOCHS
    ).agent
    obs = {name: space.sample()[None] for name, space in agent.observation_space.items()}
    assert (
        pickle.loads(pickle.dumps(agent)).predict(obs)
        == copy.deepcopy(agent).predict(obs)
        == agent.predict(obs)
    )


def test_a_batch_from_the_users_buffer_is_standardized_and_scaled(monkeypatch):
    seen, space = [], Box(0, 200, (4,))
    monkeypatch.setattr(DQN, "train_step", lambda self, batch: seen.append(batch))
    algorithm = DQN(QModel(space, Discrete(2)), gamma=0.6)
    agent = ReplayAgent(algorithm, space, Discrete(2), normalize_observations=True, scale_rewards=True)
    obs, reward = np.random.uniform(50, 150, (64, 4)), 100 * np.random.randn(64)
    agent.learn(obs, np.zeros(64, int), reward, obs, np.zeros(64))
    np.testing.assert_allclose(seen[0].obs, (obs - obs.mean(0)) / obs.std(0), atol=1e-4)
    third = np.sort(np.abs(reward))[-3]
    returns = np.abs(reward.clip(-third, third)) / 0.8
    size = np.square(returns).mean() / returns.mean()
    np.testing.assert_allclose(seen[0].reward, 3 * reward / size, atol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "path"),
    [
        ("ppo", lambda: Strict(IMAGES, Discrete(2)), FEW_EPOCHS, "trunk.pictures.0.network.convolutions.1"),
        ("ppo", lambda: Strict(IMAGES, Discrete(2)), FEW_EPOCHS, "trunk.pictures.0.network.convolutions"),
        ("ppo", "CartPole-v1", FEW_EPOCHS | {"activation": "relu"}, "actor.encoder.mlp.layers.1"),
        (
            "sac",
            "Pendulum-v1",
            REPLAY | {"minibatch_size": 64, "hidden_sizes": [128, 128]},
            "critics.1.head.layers.1",
        ),
        ("sac", "Pendulum-v1", NARROW, "critics.1.head"),
        ("sac", "Pendulum-v1", NARROW, "critics.1"),
    ],
)
@pytest.mark.slow
def test_a_hook_on_a_built_in_layer_fires_in_each_update(train, algorithm, env, settings, path):
    def hook(update):
        if update.steps == 32:
            layer = dict(update.agent.alg.model.named_sublayers())[path]
            layer.register_forward_post_hook(lambda _, inputs, output: calls.append(output.numpy().size))
        counts.append(len(calls))

    calls, counts = [], []
    train(algorithm, env, steps=64, callback=hook, **settings)
    assert 0 == counts[1] < counts[2] and counts[3] == 2 * counts[2]


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [("ppo", "CartPole-v1", TINY), ("sac", "Pendulum-v1", NARROW), ("ppo", SPEAKER_LISTENER, TINY)],
)
def test_an_update_that_fails_halfway_is_undone(train, tmp_path, monkeypatch, algorithm, env, settings):
    def poison(update):
        whole[:] = update.agent.get_weights(), update.agent.get_state(), update.agent
        last = list(update.agent.policies.values())[-1].alg
        steps, apply = iter(range(99)), type(last).apply
        if update.steps == 32:
            monkeypatch.setattr(
                type(last),
                "apply",
                lambda self, gradient, *name: apply(
                    self, gradient * np.nan if self is last and next(steps) == 5 else gradient, *name
                ),
            )

    whole = []
    with pytest.raises(pa.TrainingError, match="not finite"):
        train(algorithm, env, steps=64, callback=poison, out=tmp_path / "run", **settings)
    weights, state, agent = whole
    assert same_weights(pa.load(tmp_path / "run").get_weights(), weights)
    assert same_weights(agent.get_state(), state)


@pytest.mark.slow
def test_agents_that_share_a_policy_update_as_often_as_separate_ones(train):
    def last(policies):
        run = train(
            "dqn",
            "mpe2.simple_spread_v4:parallel_env",
            steps=64,
            policies=policies,
            exploration_steps=96,
            compile=False,
            **NARROW,
        )
        return {(policy.alg.updates, policy.alg.epsilon) for policy in run.agent.policies.values()}

    assert last("shared") == last("separate") == {(12, 1 - 0.5 * (1 - 0.03))}


def test_many_options_have_the_log_probabilities_of_few():
    logits = paddle.randn([3, 500]) * 5
    mask = paddle.rand([3, 500]) < 0.5
    expected = nn.functional.log_softmax(paddle.where(mask, logits, -1e9 * paddle.ones_like(logits)))
    np.testing.assert_allclose(Categorical(logits).masked(mask).probs(), expected.exp(), atol=1e-6)


def test_the_graphs_of_many_batch_sizes_are_bounded():
    agent = PolicyAgent(PPO(DefaultModel(OBS, Discrete(2), hidden_sizes=[8]), epochs=1), OBS, Discrete(2))
    for size in range(2, 10):
        agent.learn(np.ones((size, 4)), np.zeros(size, int), np.arange(size), np.ones(size))
    [function] = agent.alg.engine._functions.values()
    assert len(function._compiled._graphs) == 6


@pytest.mark.slow
def test_nothing_keeps_the_weights_of_a_finished_run(train):
    agent = train(
        "sac", "Pendulum-v1", steps=32, **REPLAY | {"minibatch_size": 64, "hidden_sizes": [128, 128]}
    ).agent
    weight = weakref.ref(agent.alg.model.critics[0].head.layers[1].weight)
    del agent
    gc.collect()
    assert weight() is None
    train(
        "sac", "Pendulum-v1", steps=32, **REPLAY | {"minibatch_size": 64, "hidden_sizes": [128, 128]}
    )  # On the plans that came back.


def test_get_weights_copies_no_more_than_the_weights(monkeypatch):
    agent = ReplayAgent(SAC(SACModel(OBS, OBS)), OBS, OBS)
    agent.learn(*np.ones((2, 8, 4)), np.ones(8), np.ones((8, 4)), np.ones(8))
    held, numpy = [], paddle.Tensor.numpy
    monkeypatch.setattr(
        paddle.Tensor, "numpy", lambda self: held.append(self.is_contiguous() and self.offset) or numpy(self)
    )
    assert len(agent.alg.model.get_weights()) == len(held) and set(held) == {0}
