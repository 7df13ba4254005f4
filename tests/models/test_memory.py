"""Memory, latent state, attention, privileged critics, and the two modes of acting."""

import functools

import gymnasium
import numpy as np
import paddle
import pytest
from gymnasium import spaces
from paddle import nn
from toys import Counter, CountingMemory, Strict, same_weights, wire

import parl_agents as pa
from parl_agents import _nests as nests
from parl_agents.agents import PolicyAgent
from parl_agents.algorithms import A2C, PPO
from parl_agents.models import DefaultModel
from parl_agents.models.distributions import Categorical, Distribution
from parl_agents.models.memory import MEMORIES
from parl_agents.settings.models import ModelSettings

KINDS = ["lstm", "gru", "transformer", "latent"]
SMALL = {"hidden_sizes": [8], "memory_size": 8, "memory_window": 3}
BOX, CHOICE = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)


def make_agent(observation_space=BOX, action_space=CHOICE, **settings):
    model = DefaultModel(observation_space, action_space, **SMALL | settings)
    for parameter in model.parameters():  # A new policy is nearly blind.
        parameter.set_value(0.4 * paddle.randn(parameter.shape))
    return PolicyAgent(PPO(model), observation_space, action_space)


class Cue(gymnasium.Env):
    """Shows a sign once, and pays two steps later for naming it. A third choice is masked."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.steps = self.np_random.integers(2), 0
        return np.float32([2 * self.sign - 1]), {"action_mask": [1, 1, 0]}

    def step(self, action):
        assert action != 2
        self.steps += 1
        ends = self.steps == 3
        reward = float(ends and action == self.sign)
        return np.zeros(1, np.float32), reward, ends, False, {"action_mask": [1, 1, 0]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "memory", "steps"),
    [
        *(("ppo", kind, 2048) for kind in (*KINDS, "none")),
        ("a2c", "lstm", 5120),
        ("impala", "gru", 3200),
        ("a3c", "transformer", 3200),
    ],
)
def test_only_a_memory_learns_a_cue_and_keeps_it_in_evaluation(train, algorithm, memory, steps):
    settings = {"num_envs": 32, "rollout_steps": 4, "learning_rate": 1e-2, "hidden_sizes": [16]}
    settings |= {} if memory == "none" else {"memory_size": 16}
    settings |= {"epochs": 4, "minibatch_size": 128} if algorithm == "ppo" else {}
    run = train(algorithm, Cue, memory=memory, steps=steps, **settings)
    assert (pa.evaluate(run.dir, 30).mean_return == 1) == (memory != "none")


@pytest.mark.parametrize(
    "settings", [{"memory": kind} for kind in KINDS] + [{"memory": "gru", "memory_for": "critic"}]
)
def test_a_replay_finds_what_acting_found_across_both_kinds_of_end(settings):
    class Ending(Strict):
        def step(self, action):
            obs, reward, _, truncated, info = super().step(action)
            return obs, reward, reward < 0.15, truncated, info

    action_space = spaces.Dict(move=spaces.Box(0, 4, (2,)), pick=spaces.Discrete(3, start=5))
    model = functools.partial(DefaultModel, **SMALL | settings)
    agent, actors = wire(PPO, model, lambda: Ending(BOX, action_space), num_envs=3, rollout_steps=7)
    for parameter in agent.alg.model.parameters():
        parameter.set_value(0.3 * paddle.randn(parameter.shape))
    with actors:
        rollouts = [actors.next().rollouts[0] for _ in range(3)]
    assert any(one.truncated.any() for one in rollouts) and any(one.terminated.any() for one in rollouts)
    for rollout in rollouts:
        tensors = agent.as_tensors(rollout)
        replay = agent.alg.evaluate_actions(tensors)
        np.testing.assert_allclose(np.exp(replay.log_prob.numpy() - rollout.extras["log_prob"]), 1, atol=1e-5)
        np.testing.assert_allclose(replay.values, rollout.extras["value"], atol=1e-5)
        v_t = agent.alg.transitions(tensors, replay.values, replay.state).v_t.numpy()
        if rollout.final_obs is not None and settings["memory"] != "latent":
            final = agent.act(rollout.final_obs, rollout.final_state).info["value"]
            np.testing.assert_allclose(v_t[rollout.truncated], final, atol=1e-5)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_new_recurrent_layer_still_tells_two_cues_apart_after_twenty_blank_steps(kind):
    layer, x = MEMORIES[kind](8, ModelSettings()), np.zeros((21, 2, 8), np.float32)
    x[0] = np.eye(2, 8)
    found = layer(paddle.to_tensor(x), paddle.zeros([21, 2], "bool"), layer.initial_state(2))[0].numpy()
    gap = np.linalg.norm(found[:, 0] - found[:, 1], axis=1)
    assert gap[20] > 0.05 * gap[0]


@pytest.mark.parametrize(("kind", "cell"), [("lstm", nn.LSTMCell), ("gru", nn.GRUCell)])
def test_the_recurrent_layers_are_paddles(kind, cell):
    ours, theirs = MEMORIES[kind](3, ModelSettings(memory_size=4)), cell(3, 4)
    ours.from_input.set_state_dict({"weight": theirs.weight_ih.T, "bias": theirs.bias_ih})
    ours.from_hidden.set_value(theirs.weight_hh.T)
    theirs.bias_hh.set_value(paddle.zeros_like(theirs.bias_hh))
    x = paddle.randn([5, 2, 3])
    found, _ = ours(x, paddle.zeros([5, 2], "bool"), ours.initial_state(2))
    np.testing.assert_allclose(found, nn.RNN(theirs, time_major=True)(x)[0], atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_first_forgets_everything_and_the_transformer_all_beyond_its_window(kind):
    agent = make_agent(memory=kind)

    def last_state(opening, steps, first):
        state = agent.act([[opening, 0.0]], greedy=True).state
        for _ in range(steps):
            state = agent.act([[0.5, 0.5]], state, [first], greedy=True).state
        return np.concatenate([np.ravel(leaf) for leaf in nests.leaves(state)])

    def remembers(steps, first):
        if kind != "transformer":
            return not np.array_equal(last_state(1.0, steps, first), last_state(-1.0, steps, first))
        values = []
        for opening in (1.0, -1.0):
            step = agent.act([[opening, 0.0]])
            for _ in range(steps):
                step = agent.act([[0.5, 0.5]], step.state, [first])
            values.append(step.info["value"])
        return values[0] != values[1]

    assert remembers(2, first=False) and not remembers(1, first=True)
    assert remembers(3, first=False) == (kind != "transformer")


@pytest.mark.parametrize(
    ("role", "keys"),
    [("separate", ["actor", "critic"]), ("shared", ["shared"]), ("actor", ["actor"]), ("critic", ["critic"])],
)
def test_the_state_holds_only_the_memories_that_there_are(role, keys):
    agent = make_agent(memory="gru", memory_for=role)
    state = agent.act(np.ones((5, 2))).state
    assert list(state) == keys and all(state[key]["hidden"].any() for key in keys)
    with pytest.raises(pa.InputError, match=r"The state has shape .*\[5, 8\].*expected .*\[4, 8\]"):
        agent.act(np.ones((4, 2)), state)


def test_collecting_gives_parameters_and_values_and_greedy_acting_skips_the_critic():
    agent = make_agent(action_space=spaces.Dict(a=CHOICE, b=spaces.Tuple([BOX])), memory="lstm")
    info, calls = agent.act(np.ones((3, 2))).info, []
    assert info["value"].shape == (3,) and info["dist_params"]["b"][0].keys() == {"loc", "scale"}
    assert "value" not in agent.act(np.ones((3, 2)), value=False).info
    agent.alg.model.critic.head.register_forward_pre_hook(lambda *_: calls.append(1))
    step = agent.act(np.ones((3, 2)), greedy=True)
    assert not calls and not step.info
    np.testing.assert_array_equal(step.action["a"], info["dist_params"]["a"]["logits"].argmax(-1))


@pytest.mark.slow
def test_values_left_to_the_learner_give_the_same_weights(train):
    class WithoutRecordedValues(PPO):
        records_values = False

    settings = {"memory": "gru", "memory_size": 8, "hidden_sizes": [8], "compile": False}
    settings |= {"steps": 48, "num_envs": 2, "rollout_steps": 4, "epochs": 1}
    settings["normalize_observations"] = False  # With it, the first rollout is acted on zeros.
    env = functools.partial(Counter, terminated=False, truncated=True)
    one, other = (train(kind, env, **settings).agent.get_weights() for kind in (PPO, WithoutRecordedValues))
    for name in one:
        np.testing.assert_allclose(one[name], other[name], atol=1e-4)


def test_a_distribution_without_a_mode_says_so():
    class Coin(Categorical):
        mode = Distribution.mode

    class Model(CountingMemory):
        def unroll(self, obs, first, state):
            policy, values, state = super().unroll(obs, first, state)
            return Coin(policy.logits), values, state

    with pytest.raises(pa.InputError, match="Coin has no mode"):
        PolicyAgent(A2C(Model()), BOX, CHOICE).act(np.ones((1, 2)), greedy=True)


@pytest.mark.parametrize("method", ["initial_state", "unroll"])
def test_a_models_state_of_the_wrong_shape_is_named_before_training(train, tmp_path, method):
    class Model(CountingMemory):
        def initial_state(self, batch):
            return super().initial_state(1 if method == "initial_state" else batch)

        def unroll(self, obs, first, state):
            return *super().unroll(obs, first, state)[:2], {"count": paddle.zeros([3, 7])}

    with pytest.raises(pa.InputError, match=r"state.* has shape \{'state/count'"):
        train("ppo", Counter, model=Model, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


class Odometer(nn.Layer):
    """Believes in the first observation, plus all actions since."""

    def first_filter(self, obs):
        return obs + 10

    def filter(self, obs, latent, last_action):
        return latent + last_action.astype("float32").unsqueeze(1)


def test_a_users_filter_opens_each_episode_and_then_gets_the_last_action(train):
    run = train(
        "ppo", Counter, model=lambda *both: DefaultModel(*both, filter=Odometer()), steps=64, rollout_steps=4
    )
    state, expected = None, np.zeros(40)
    for t in range(6):
        step = run.agent.act(np.zeros((40, 1)), state, np.full(40, t % 3 == 0))
        if t % 3 == 0:
            expected = step.info["latent"][:, 0].copy()
            assert np.ptp(expected) == 0 and expected[0] > 5
        np.testing.assert_allclose(step.info["latent"][:, 0], expected, atol=1e-5)
        state, expected = step.state, expected + step.action


@pytest.mark.slow
def test_the_latent_model_learns_to_predict(train):
    class PaysAnyAnswer(Cue):
        def step(self, action):
            obs, _, ends, *rest = super().step(action)
            return obs, float(ends), ends, *rest

    settings = {"num_envs": 8, "rollout_steps": 3, "latent_loss_coeff": 1.0, "scale_rewards": False}
    settings |= {"hidden_sizes": [16], "memory_size": 16, "learning_rate": 1e-2, "steps": 720}
    seen = []
    train(
        "a2c", PaysAnyAnswer, memory="latent", callback=lambda now: seen.append(dict(now.metrics)), **settings
    )
    first, *_, last = seen
    assert all(0 < last[name] < first[name] / 2 for name in ("observation_loss", "reward_loss"))
    assert last["latent_kl_loss"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "a2c", "impala"])
def test_any_models_auxiliary_loss_is_minimised(train, algorithm):
    class Model(CountingMemory):
        def __init__(self, *spaces):
            super().__init__()
            self.guess = self.create_parameter([], is_bias=True)

        def auxiliary_losses(self, steps, info):
            return {"guess": (self.guess - steps.reward).square()}

    settings = {"steps": 180, "num_envs": 1, "rollout_steps": 2, "learning_rate": 0.05}
    settings |= {"scale_rewards": False, "max_grad_norm": None} | (
        {"epochs": 1} if algorithm == "ppo" else {}
    )
    run = train(algorithm, lambda: Counter(reward=0.5), model=Model, **settings)
    assert run.agent.get_weights()["guess"] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    "settings",
    [{}, {"shared_encoder": True}, {"memory": "lstm", "memory_for": "shared"}, {"memory": "latent"}],
)
def test_only_the_critic_sees_privileged_observations(settings):
    agent, seen = (
        make_agent(spaces.Dict(seen=BOX, secret=BOX), critic_only=["secret"], **settings),
        np.ones((1, 2)),
    )

    def act(obs):
        paddle.seed(0)
        return agent.act(obs).info

    one, other, blind = (act({"seen": seen} | secret) for secret in ({"secret": seen}, {"secret": -seen}, {}))
    assert one["value"] != other["value"] and "value" not in blind
    assert same_weights(one["dist_params"], other["dist_params"]) and same_weights(
        one["dist_params"], blind["dist_params"]
    )


def test_attention_ignores_masked_entities_and_their_order(tmp_path):
    space = spaces.Dict(me=BOX, things=spaces.Box(-1, 1, (4, 3)), things_mask=spaces.Box(0, 1, (4,)))
    agent = make_agent(space, encoder="attention")
    mask = np.float32([[1, 0, 1, 1], [0, 0, 0, 0]])
    obs = {"me": np.ones((2, 2)), "things": np.random.randn(2, 4, 3), "things_mask": mask}
    info = agent.act(obs).info
    np.testing.assert_allclose(info["attention"].sum(-1), [[1] * 4, [0] * 4], atol=1e-6)
    assert not info["attention"][:, :, 1].any()
    changed = np.where(mask[..., None], obs["things"], 99)
    other = agent.act(obs | {"things": changed[:, ::-1], "things_mask": mask[:, ::-1]}).info
    np.testing.assert_allclose(other["dist_params"]["logits"], info["dist_params"]["logits"], atol=1e-5)
    np.testing.assert_allclose(
        other["attention"][..., ::-1], agent.act(obs, greedy=True).info["attention"], atol=1e-6
    )
    normalizing = PolicyAgent(agent.alg, space, CHOICE, normalize_observations=True)
    assert not [name for name in normalizing.get_weights() if "things_mask" in name]
