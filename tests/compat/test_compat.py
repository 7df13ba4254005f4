"""parl_agents.compat against PARL's own algorithms: the same seeds give the same losses and weights."""

import copy
import logging
import re
import runpy
import subprocess
import sys

import gymnasium
import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from toys import ROOT

import parl_agents as pa
from parl_agents import compat
from parl_agents._nests import leaves

N, OBS, ACT = 12, 4, 3


@pytest.fixture
def theirs():
    return pytest.importorskip("parl").algorithms


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


class Flat(compat.Model):
    def __init__(self, last=lambda x: x):
        super().__init__()
        self.net, self.last = mlp(OBS, ACT), last

    def forward(self, obs):
        return self.last(self.net(obs))


class Control(compat.Model):
    def __init__(self, critics=2, gaussian=True, agents=1):
        super().__init__()
        self.gaussian, self.actor = gaussian, mlp(OBS, ACT * (1 + gaussian))
        self.critics = nn.LayerList([mlp(agents * (OBS + ACT), 1) for _ in range(critics)])

    def policy(self, obs):
        return (0.5 * self.actor(obs)).chunk(2, 1) if self.gaussian else self.actor(obs).tanh()

    def value(self, obs, action):
        values = [critic(paddle.concat(leaves((obs, action)), 1)) for critic in self.critics]
        return values if len(values) > 1 else values[0]

    def Q1(self, obs, action):
        return self.value(obs, action)[0]

    def get_actor_params(self):
        return self.actor.parameters()

    def get_critic_params(self):
        return self.critics.parameters()


class ActorCritic(compat.Model):
    def __init__(self, continuous):
        super().__init__()
        self.actor, self.critic, self.continuous = mlp(OBS, ACT), mlp(OBS, 1), continuous
        self.log_std = self.create_parameter([1, ACT])

    def policy(self, obs):
        return (self.actor(obs), self.log_std.exp()) if self.continuous else self.actor(obs)

    def value(self, obs):
        return self.critic(obs)


class Recurrent(compat.Model):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(OBS, 8), nn.Linear(8, ACT)

    def init_hidden(self):
        return paddle.zeros([1, 8])

    def forward(self, obs, hidden):
        hidden = self.cell(obs, hidden.reshape([-1, 8]))[1]
        return self.head(hidden), hidden


class Mixer(compat.Model):
    def __init__(self):
        super().__init__()
        self.n_agents, self.weights = 2, nn.Linear(OBS, 2)

    def forward(self, q, state):
        return (q * self.weights(state).abs()).sum(-1, keepdim=True)


def normal(*shape):
    return paddle.randn([N, *shape])


def flags(*shape, share=0.3):
    return (paddle.rand([N, *shape]) < share).astype("float32")


def choices(*shape):
    return paddle.randint(0, ACT, [N, *shape])


def transitions(action):
    return lambda: (normal(OBS), action(), normal(1), normal(OBS), flags(1))


discrete, continuous = (
    transitions(lambda: choices(1).astype("int32")),
    transitions(lambda: normal(ACT).tanh()),
)


def same(ours, expected, tolerance=2e-4):
    for one, other in zip(leaves(ours), leaves(expected), strict=True):
        assert isinstance(one, type(other)) and np.shape(one) == np.shape(other)
        np.testing.assert_allclose(np.array(one), np.array(other), rtol=tolerance, atol=tolerance)


def seeded_call(seed, function, *arguments):
    paddle.seed(seed)
    return function(*arguments)


def agree(theirs, name, models, arguments, batch, calls=(), between=None, tolerance=3e-5):
    """Six updates, and then each of the `calls` on observations."""
    start = [model.get_weights() for model in models]
    both = [getattr(home, name)(*copy.deepcopy(models), *arguments) for home in (compat, theirs)]
    for seed in range(1, 7):
        data = batch()
        same(*(seeded_call(seed, alg.learn, *data) for alg in both))
        for alg in both if between and seed == 3 else ():
            between(alg)
    for attribute, model in vars(both[1]).items():
        if isinstance(model, nn.Layer) and model.parameters():
            same(
                *([np.array(one) for one in getattr(alg, attribute).parameters()] for alg in both), tolerance
            )
    first = both[0].agent_model if name == "QMIX" else both[0].model
    assert max(np.abs(array - start[0][key]).max() for key, array in first.get_weights().items()) > 1e-3
    obs = normal(OBS)
    for call in calls:
        same(*(seeded_call(9, getattr(alg, call), obs) for alg in both))
    return both


def test_policy_gradient(theirs):
    def batch():
        return normal(OBS), choices(1).astype("int32"), normal(1)

    agree(theirs, "PolicyGradient", [Flat(F.softmax)], [1e-2], batch, ["predict"])


@pytest.mark.parametrize("name", ["DQN", "DDQN"])
def test_q_learning(theirs, name, fast_paths):
    def between(alg):
        alg.sync_target()
        alg.optimizer.set_lr(3e-2)
        alg.gamma, alg.mse_loss = 0.5, nn.SmoothL1Loss()

    both = agree(theirs, name, [Flat()], [0.9, 0.1], discrete, ["predict"], between)
    same(*(sorted(float(one.sum()) for one in alg.optimizer.state_dict().values()) for alg in both))
    assert fast_paths["graphs"] >= 6


@pytest.mark.parametrize(
    ("name", "model", "arguments", "calls"),
    [
        ("DDPG", (1, False), [], []),
        ("TD3", (2, False), [], []),
        ("SAC", (), [0.2], ["sample"]),
        ("OAC", (), [0.2, 4.66, 2.0], []),
    ],
)
def test_continuous_control(theirs, name, model, arguments, calls, fast_paths, warned):
    agree(
        theirs, name, [Control(*model)], [0.9, 0.1, *arguments, 1e-2, 2e-2], continuous, ["predict", *calls]
    )
    assert fast_paths["graphs"] >= 9 and not warned()


def test_oac_shifts_each_mean_by_its_own_kl_and_keeps_the_variance():
    alg, obs = compat.OAC(Control(), 0.9, 0.1, 0.2, 4.66, 0.08, 1e-2, 1e-2), paddle.zeros([4000, OBS])
    drawn = alg.get_optimistic_exploration_action(obs).atanh().clip(-9, 9).numpy()
    loc, log_scale = (one.numpy() for one in alg.model.policy(obs))
    noise = (drawn - loc) / np.exp(log_scale)
    np.testing.assert_allclose(noise.var(0), 1, atol=0.1)
    assert np.square(noise.mean(0)).sum() / 2 == pytest.approx(0.08, abs=0.02)


@pytest.mark.parametrize("options", [(True, False, 10.0, 3), (False, True, 1.0, 2), (False, False, 1.0, 2)])
def test_cql(theirs, options):
    arguments = [0.9, 0.1, 1e-2, 2e-2, 3, *options]
    agree(theirs, "CQL", [Control()], arguments, transitions(lambda: 0.9 * normal(ACT).tanh()), ["predict"])


def test_cql_keeps_its_importance_weights_under_a_lagrange_multiplier():
    model, batch = Control(), transitions(lambda: 0.9 * normal(ACT).tanh())()
    both = [
        compat.CQL(copy.deepcopy(model), 0.9, 0.1, 0.1, 0.1, 3, True, flag, 0.0) for flag in (False, True)
    ]
    same(*(seeded_call(1, alg.learn, *batch)[0].flatten() for alg in both))


def test_ppo_stands_still_at_a_rate_of_zero():
    alg = compat.PPO(ActorCritic(False))
    before = alg.get_weights()
    alg.learn(normal(OBS), choices(), normal(), normal(), normal(), normal(), 0.0)
    same(alg.get_weights(), before, 0)


@pytest.mark.parametrize("is_continuous", [False, True])
def test_ppo(theirs, is_continuous):
    def batch():
        action = normal(ACT) if is_continuous else choices().astype("float32")
        return normal(OBS), action, normal(), normal(), 0.3 * normal() - 1 - 3 * is_continuous, normal(), 1e-2

    arguments = [0.2, 0.5, 0.01, 1e-3, 1e-5, 0.05, is_continuous, True, is_continuous]
    both = agree(theirs, "PPO", [ActorCritic(is_continuous)], arguments, batch, ["predict", "value"])
    obs = normal(OBS)
    ours, expected = (seeded_call(1, alg.sample, obs) for alg in both)
    assert [one.shape for one in ours] == [one.shape for one in expected]
    same(*((one if is_continuous else one[::3]) for one in (ours, expected)))


@pytest.mark.parametrize("double", [False, True])
def test_qmix(theirs, double):
    def batch():
        allowed = flags(5, 2, ACT, share=0.6)
        allowed[..., 0] = 1
        return (
            normal(5, OBS),
            choices(5, 2),
            normal(5, 1),
            paddle.zeros([N, 5, 1]),  # PARL leaves out the step that ends an episode.
            normal(5, 2, OBS),
            allowed,
            flags(5, 1),
        )

    arguments = [double, 0.9, 1e-2, 0.5]
    agree(theirs, "QMIX", [Recurrent(), Mixer()], arguments, batch, between=lambda alg: alg.sync_target())


@pytest.mark.parametrize("length", [2, 3], ids=["padded", "full"])
def test_qmix_learns_the_reward_of_the_last_step(length):
    alg, steps = compat.QMIX(Recurrent(), Mixer(), gamma=0.5, lr=1e-3), paddle.arange(3.0).reshape([1, 3, 1])
    padding, is_last = (steps >= length).astype("float32"), (steps == length - 1).astype("float32")
    state, obs, allowed = paddle.ones([1, 3, OBS]), paddle.zeros([1, 3, 2, OBS]), paddle.ones([1, 3, 2, ACT])
    allowed, action = allowed * (1 - padding[..., None]), paddle.zeros([1, 3, 2], "int64")
    # With weights of zero, every value is 0 and the TD error is the reward.
    for model in (alg.agent_model, alg.target_agent_model):
        model.set_weights({name: 0 * array for name, array in model.get_weights().items()})
    loss, error = alg.learn(state, action, 6 * is_last, is_last + padding, obs, allowed, padding)
    assert (loss, error) == pytest.approx((36 / length, 6 / length))
    assert alg.agent_model.head.bias[0] > 0


@pytest.mark.parametrize("space", [gymnasium.spaces.Discrete(ACT), gymnasium.spaces.Box(-1, 1, (ACT,))])
def test_maddpg(theirs, space):
    def batch():
        return [normal(OBS), normal(OBS)], [normal(ACT), normal(ACT)], normal(1)

    model = Control(1, hasattr(space, "high"), agents=2)
    agree(theirs, "MADDPG", [model], [1, [space, space], 0.9, 0.1, 1e-2, 2e-2], batch, ["predict", "sample"])


@pytest.mark.filterwarnings("ignore:.*scale keeps changing")
@pytest.mark.parametrize("values", [[1.0] * 4 + [2.0] * 2, range(1, 7)], ids=["late", "always"])
def test_a_variable_that_a_model_reads_is_followed_at_once(theirs, values):
    scale, coming = None, iter(values)

    def batch():
        nonlocal scale
        scale = next(coming)
        return discrete()

    agree(theirs, "DQN", [Flat(lambda q: q * scale)], [0.9, 0.1], batch)


def test_an_optimizer_may_be_replaced_and_an_algorithm_copied(theirs):
    def between(alg):
        alg.optimizer = paddle.optimizer.Momentum(0.1, parameters=alg.model.parameters())

    agree(theirs, "DQN", [Flat()], [0.9, 0.1], discrete, between=between)
    alg, data = compat.DQN(Flat(), 0.9, 0.1), discrete()
    alg.learn(*data)
    twin, before = copy.deepcopy(alg), alg.get_weights()
    twin.learn(*data)
    same(alg.get_weights(), before, 0)
    assert np.abs(twin.get_weights()["net.0.weight"] - before["net.0.weight"]).max() > 0.01


def test_wide_layers_give_the_same_in_a_graph(theirs, fast_paths):
    model = Flat()
    model.net = nn.Sequential(
        nn.Linear(OBS, 600), nn.ReLU(), nn.Linear(600, 600), nn.ReLU(), nn.Linear(600, ACT)
    )
    agree(theirs, "DDQN", [model], [0.9, 1e-3], discrete, tolerance=5e-4)
    assert fast_paths["graphs"] >= 3


def test_bad_arguments_are_named():
    with pytest.raises(pa.InputError, match="DQN needs a number as lr, not None"):
        compat.DQN(Flat(), 0.9)
    with pytest.raises(pa.InputError, match="SAC needs a model with policy"):
        compat.SAC(Flat(), 0.9, 0.1, 0.2, 1e-3, 1e-3)


def test_the_replay_memory_keeps_the_newest(tmp_path):
    memory, smaller = compat.ReplayMemory(5, 1, 0), compat.ReplayMemory(3, 1, 0)
    for i in range(7):
        memory.append([i], i, i, [i + 1], i == 6)
    memory.save(tmp_path / "memory.npz")
    smaller.load(tmp_path / "memory.npz")
    smaller.append([7], 7, 7, [8], False)
    obs, action, reward, next_obs, terminal = smaller.sample_batch(100)
    assert len(memory) == 5 and set(action) == {5, 6, 7}
    assert (obs[:, 0] == reward).all() and (next_obs == obs + 1).all() and (terminal == (action == 6)).all()


def test_wrappers_have_the_old_calls():
    env = compat.ActionMappingWrapper(
        compat.CompatWrapper(gymnasium.make("Pendulum-v1", max_episode_steps=2))
    )
    env.seed(1)
    first, second = env.reset(), env.reset()
    assert (first == gymnasium.make("Pendulum-v1").reset(seed=1)[0]).all() and (first != second).any()
    assert [env.step(np.array([0.5]))[2] for _ in range(env._max_episode_steps)] == [False, True]
    assert env.last_u == 1.0
    assert type(compat.CompatWrapper(gymnasium.make("CartPole-v1")).action_space.n) is int

    train = compat.wrap_rms(gymnasium.make("Pendulum-v1", max_episode_steps=50), 0.9)
    train.reset()
    info = [train.step(np.ones(1))[3] for _ in range(50)][-1]
    assert info["episode"]["l"] == 50 and info["bad_transition"]
    test = compat.wrap_rms(gymnasium.make("Pendulum-v1"), 0.9, test=True, ob_rms=train.get_ob_rms())
    moments, raw = train.get_ob_rms(), gymnasium.make("Pendulum-v1").reset(seed=0)[0]
    same(test.reset(seed=0), ((raw - moments.mean) / moments.var**0.5).clip(-10, 10).astype("float32"))
    assert round(moments.count) == 51


class Old:
    """Has Gym's old calls."""

    observation_space, action_space = gymnasium.spaces.Box(0, 9, (1,)), gymnasium.spaces.Discrete(2)
    start = 0

    def seed(self, seed):
        self.start = seed

    def reset(self):
        return np.float32([self.start])

    def step(self, action):
        return np.float32([action]), 2.0, action == 1, {"own": True}


@pytest.mark.parametrize(
    "make", [Old, type("Env", (Old, gymnasium.Env), {}), lambda: compat.CompatWrapper(Old())]
)
def test_an_environment_with_the_old_calls_is_passed_through(make):
    env = compat.CompatWrapper(make())
    env.seed(7)
    assert env.reset() == [7] and env.start == 7
    assert [env.step(action)[1:] for action in (0, 1)] == [(2, done, {"own": True}) for done in (False, True)]
    normalized = compat.wrap_rms(make(), 0.9)
    assert normalized.reset().shape == (1,) and normalized.step(1)[3]["episode"]["r"] == 2


@pytest.mark.slow
def test_the_manuals_sed_gives_imports_that_work(tmp_path):
    utils = pytest.importorskip("parl.utils")
    (tmp_path / "train.py").write_text(
        "import parl\nfrom parl import Model\nfrom parl.utils.rl_utils import calc_discount_sum_rewards\n"
        "from parl.utils import logger, tensorboard, machine_info, calc_gae, CSVLogger, np_softmax\n"
        "from parl.utils.window_stat import WindowStat\nfrom parl.utils.time_stat import TimeStat\n"
        "import numpy as np\nshape = None\nscalar = np.zeros(shape)\n"
    )
    manual = (ROOT / "docs/guides/parl.md").read_text()
    subprocess.run(
        re.search(r"^sed -E.*?\*\.py$", manual, re.M | re.S)[0], shell=True, cwd=tmp_path, check=True
    )
    names = runpy.run_path(str(tmp_path / "train.py"))
    assert names["Model"] is pa.Model and names["parl"].utils.logger.INFO == logging.INFO
    assert (names["WindowStat"], names["TimeStat"]) == (compat.WindowStat, compat.TimeStat)
    assert names["scalar"].shape == ()
    assert names["tensorboard"] is compat.summary and names["np_softmax"] is utils.np_softmax
    assert names["machine_info"].is_gpu_available() == (paddle.device.cuda.device_count() > 0)
    arguments = np.random.randn(5), np.random.randn(5), 0.3, 0.9, 0.8
    np.testing.assert_allclose(names["calc_gae"](*arguments), utils.calc_gae(*arguments))
    log = names["CSVLogger"](tmp_path / "log.csv")
    log.log_dict({"a": 1, "b": 2})
    log.log_dict({"b": 4, "a": 3})
    log.close()
    assert (tmp_path / "log.csv").read_text().split() == ["a,b", "1,2", "3,4"]


def test_paddles_loader_takes_a_generator_as_in_paddle_2():
    loader = paddle.io.DataLoader.from_generator(capacity=2)
    loader.set_batch_generator(lambda: ([np.float32([step]), np.array([step == 1])] for step in range(2)))
    assert [(obs.item(), done.item()) for obs, done in loader()] == [(0, False), (1, True)]


def test_atari_lives_are_episodes_and_games_are_scored():
    env = compat.wrap_deepmind(gymnasium.make("BreakoutNoFrameskip-v4"), 42, test=True, test_episodes=1)
    env.seed(0)
    lives = 0
    assert env.reset().shape == (42, 42, 4)
    while not env.get_real_done():
        if env.step(0)[2]:
            lives += 1
            env.reset()
    monitor = compat.get_wrapper_by_cls(env, compat.MonitorEnv)
    assert lives == 5 and env.get_eval_rewards() == [score for score, _ in monitor.next_episode_results()]


@pytest.mark.slow
def test_it_works_without_parl(tmp_path):
    program = """
import sys; sys.modules["parl"] = None
import paddle, parl_agents.compat as parl
from parl_agents.compat import CSVLogger, calc_gae, logger, machine_info, summary, tensorboard
@parl.remote_class(wait=False)
class Remote: ...
model = paddle.nn.Sequential(paddle.nn.Linear(1, 2), paddle.nn.Softmax())
alg = parl.algorithms.PolicyGradient(model, lr=0.1)
loss = alg.learn(paddle.ones([1, 1]), paddle.zeros([1], "int64"), paddle.ones([1]))
logger.set_dir("logs")
summary.add_scalar("loss", float(loss), 0)
logger.info("learned")
Remote()
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert "A cluster needs PARL" in result.stderr and "learned" in (tmp_path / "logs/log.log").read_text()
    assert b"loss" in next(tmp_path.glob("logs/events*")).read_bytes()
