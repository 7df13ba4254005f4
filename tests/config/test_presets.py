"""Presets: what they set, what wins over them, and that their update is the published one."""

import functools

import gymnasium
import numpy as np
import paddle
import pytest
from gymnasium.spaces import Box, Discrete
from scipy.special import log_softmax
from toys import Cue, same_weights

import parl_agents as pa
from parl_agents.agents import PolicyAgent
from parl_agents.algorithms import A2C, IMPALA, PPO
from parl_agents.config import config_file, presets, recipes
from parl_agents.config.config import Config
from parl_agents.data.rollout import Experience, Rollout
from parl_agents.preprocessors.rewards import RETURN, StdScaler
from parl_agents.settings import PPOSettings
from parl_agents.settings.groups import PRESETS
from parl_agents.training.planning import check_effects, plan

PONG = "ALE/Pong-v5"
KINDS = {"pixels": ["pixels", "atari"], "continuous": ["continuous"], "discrete": []}
SECTIONS = [
    (name, algorithm, kind)
    for name, preset in recipes.presets().items()
    for algorithm in preset
    for kind in preset[algorithm]
    if algorithm != "any" and kind != "atari"
]


def planned(algorithm, env, model=None, **settings):
    config, environment = plan(algorithm, env, model, settings)
    check_effects(config, environment, settings)
    return config.flat()


def published(algorithm, kind, name):
    return presets.settings_for([name], recipes.of(algorithm), KINDS[kind], has_own_model=False)


class Linear(pa.Model):
    def __init__(self, observation_space=None, action_space=None):
        super().__init__()
        self.actor, self.critic = paddle.nn.Linear(2, 3), paddle.nn.Linear(2, 1)

    def policy(self, obs):
        return self.actor(obs)

    def value(self, obs):
        return self.critic(obs)


def agent_of(algorithm, kind, name, **changes):
    settings = published(algorithm.__name__.lower(), kind, name) | changes
    own = {key: one for key, one in settings.items() if key in algorithm.settings_class.model_fields}
    return PolicyAgent(algorithm(Linear(), **own), Box(-9, 9, (2,)), Discrete(3))


def random_rollout(steps, columns, reward=1.0):
    shape = steps, columns
    ended = np.random.rand(*shape) < 0.1
    return Rollout(
        np.random.randn(steps + 1, columns, 2).astype(np.float32),
        np.concatenate([np.ones((1, columns), bool), ended]),
        np.random.randint(3, size=shape),
        reward * np.random.randint(-1, 2, shape).astype(np.float32),
        ended,
        np.zeros(shape, bool),
        np.ones(shape, bool),
        {"log_prob": np.log(np.random.uniform(0.1, 0.9, shape)).astype(np.float32)},
    )


def weights_of(agent):
    return {name: np.asarray(one, float) for name, one in agent.alg.model.state_dict().items()}


def impalas_gradient(w, r):
    """The gradient of the summed loss of Espeholt et al. (2018), sections 4.1 and 4.2, for linear models."""
    x, taken = r.obs[:-1].astype(float), np.eye(3)[r.action]
    values = (r.obs @ w["critic.weight"] + w["critic.bias"])[..., 0]
    log_pi = log_softmax(x @ w["actor.weight"] + w["actor.bias"], -1)
    pi, discount = np.exp(log_pi), 0.99 * ~r.terminated
    rho = np.minimum(1, np.exp((log_pi * taken).sum(-1) - r.extras["log_prob"]))
    vs = values.copy()
    for t in reversed(range(len(x))):
        delta = rho[t] * (r.reward[t] + discount[t] * values[t + 1] - values[t])
        vs[t] = values[t] + delta + discount[t] * rho[t] * (vs[t + 1] - values[t + 1])
    advantages = rho * (r.reward + discount * vs[1:] - values[:-1])
    entropy = -(pi * log_pi).sum(-1, keepdims=True)
    of_outputs = {
        "actor": advantages[..., None] * (pi - taken) + 0.01 * pi * (log_pi + entropy),
        "critic": 0.5 * (values - vs)[:-1, :, None],
    }
    weights = {f"{name}.weight": np.einsum("tbi,tbo->io", x, one) for name, one in of_outputs.items()}
    return weights | {f"{name}.bias": one.sum((0, 1)) for name, one in of_outputs.items()}


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("size", [1.0, 0.01])
def test_an_update_of_impala_is_the_papers(compile, size):
    """Large gradients are clipped. For small ones, ε and the first mean square decide the step."""
    agent = agent_of(IMPALA, "pixels", "paper", compile=compile)
    agent.alg.model.critic.weight.set_value(size * agent.alg.model.critic.weight)
    squares = {name: np.ones_like(one) for name, one in weights_of(agent).items()}
    for progress in (0.0, 0.25, 0.5):
        rollout, before = random_rollout(20, 32, size), weights_of(agent)
        agent.alg.set_progress(progress)
        agent.update(Experience(640, [], lag=1, rollouts=[rollout]))

        gradient = impalas_gradient(before, rollout)
        norm = np.sqrt(sum(np.square(one).sum() for one in gradient.values()))
        assert (norm > 40) == (size == 1)
        for name, after in weights_of(agent).items():
            clipped = gradient[name] * min(1, 40 / norm)
            squares[name] = 0.99 * squares[name] + 0.01 * clipped**2
            step = 6e-4 * (1 - progress) * clipped / np.sqrt(squares[name] + 0.01)
            np.testing.assert_allclose(before[name] - after, step, rtol=1e-4, atol=1.2e-7, err_msg=name)


@pytest.mark.parametrize("compile", [False, True])
def test_dqns_rmsprop_on_a_mean_is_the_papers_on_a_sum_and_resumes(compile):
    s = published("dqn", "pixels", "paper")
    own = {key: s[key] for key in ("optimizer", "optimizer_epsilon", "learning_rate")}
    model, state, mean, square = Linear(), None, 0, 0
    for _ in range(3):
        algorithm = A2C(model, **own, max_grad_norm=None, compile=compile)
        if state:
            algorithm.set_state(state)
        before, summed = np.concatenate(list(model.get_weights().values()), None), np.random.randn(12)
        with algorithm.updating():
            algorithm.apply(paddle.to_tensor(summed / 32, "float32"))
        state, mean, square = (
            algorithm.get_state(),
            0.95 * mean + 0.05 * summed,
            0.95 * square + 0.05 * summed**2,
        )
        step = before - np.concatenate(list(model.get_weights().values()), None)
        np.testing.assert_allclose(step, 2.5e-4 * summed / np.sqrt(square - mean**2 + 0.01), atol=2e-7)


@pytest.mark.filterwarnings("error:.*eagerly")
def test_ppos_clipping_range_falls_and_its_advantages_keep_no_history():
    changes = {"epochs": 3, "minibatch_size": None, "learning_rate": 0.05}
    falling = agent_of(PPO, "pixels", "paper", **changes, compile=True)
    for progress in (0.0, 0.3, 0.6, 0.9):
        given = {"clip_range": 0.1 * (1 - progress), "clip_schedule": "constant", "compile": False}
        fixed = agent_of(PPO, "pixels", "paper", **changes, **given)
        fixed.set_weights(falling.get_weights())
        fixed.alg.set_state(falling.alg.get_state())
        fixed.alg.advantage_spread = -1.0
        experience = Experience(64, [], lag=1, rollouts=[random_rollout(8, 8, 10**progress)])
        for agent in (falling, fixed):
            agent.alg.set_progress(progress)
            metrics = agent.update(experience)
        assert metrics["clip_fraction"] > 0
        for name, array in weights_of(fixed).items():
            np.testing.assert_allclose(weights_of(falling)[name], array, atol=1e-5)


def test_rewards_are_scaled_as_by_gymnasium():
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("Pendulum-v1"))
    env = gymnasium.wrappers.NormalizeReward(env, gamma=0.9)
    env.reset(seed=0)
    totals = [0.0]
    for _ in range(100):
        theirs = env.step(np.ones(1, np.float32))[1]
        totals.append(env.env.episode_returns)
    ours, rewards = StdScaler(0.9), np.diff(totals)[:, None]
    ours.moments = ours.measure(rewards, np.zeros((100, 1), bool), np.ones((100, 1), bool))[RETURN]
    assert ours(rewards)[-1, 0] == pytest.approx(theirs, rel=1e-3)
    assert ours(np.array([1e9])) == 10


def test_the_file_has_the_presets_that_the_setting_takes():
    assert tuple(recipes.presets()) == PRESETS


@pytest.mark.parametrize(("name", "algorithm", "kind"), SECTIONS)
def test_each_value_of_a_preset_is_a_setting_and_arrives(name, algorithm, kind):
    values = published(algorithm, kind, name)
    assert recipes.presets()[name][algorithm][kind].items() <= values.items()
    assert values.items() <= Config.parse(values | {"algorithm": algorithm, "env": "any"}).flat().items()


@pytest.mark.parametrize(("name", "algorithm", "kind"), [one for one in SECTIONS if one[2] != "pixels"])
def test_a_configuration_takes_nothing_from_the_recipe_and_repeats_itself(name, algorithm, kind):
    env = "Pendulum-v1" if kind == "continuous" else "CartPole-v1"
    flat, names = planned(algorithm, env, preset=name), {"algorithm": algorithm, "env": env, "preset": name}
    assert flat == Config.parse(published(algorithm, kind, name) | names).flat()
    assert planned(**flat) == flat


@pytest.mark.slow
def test_protocols_combine_in_any_order_and_the_user_wins():
    def game(**settings):
        flat = planned("ppo", PONG, **settings)
        keys = "steps", "sticky_actions", "terminal_on_life_loss", "frame_size", "env_kwargs"
        return [flat[key] for key in keys]

    full = {"full_action_space": True}
    assert game(preset="paper") == [10_000_000, 0, True, 84, {}]
    assert game(preset="machado") == [1_500_000, 0.25, False, 42, full]
    assert game(preset="atari100k", data_parallel=True) == [100_000, 0, True, 42, {}]
    for given in (["machado", "atari100k", "cleanrl"], " CleanRL, machado,atari100k"):
        assert game(preset=given) == [100_000, 0.25, False, 84, full]
    own = {"repeat_action_probability": 0.5}
    assert game(preset="machado", steps=7, env_kwargs=own) == [7, 0.5, False, 42, full | own]
    with pytest.raises(pa.InputError, match="all 18 actions, and this game has 6"):
        planned("ppo", lambda: gymnasium.make(PONG), preset="machado")
    assert not planned("ppo", lambda: gymnasium.make(PONG, **full), preset="machado")["env_kwargs"]


class WiderSettings(PPOSettings):
    clip_range: float = 0.4


class Wider(PPO):
    settings_class = WiderSettings


def test_a_subclass_and_a_users_model_take_what_is_not_their_own():
    flat = planned(Wider, "Pendulum-v1", Linear, preset="cleanrl")
    assert (flat["clip_range"], flat["rollout_steps"], flat["normalize_observations"]) == (0.4, 2048, True)
    assert (
        presets.settings_for(["paper"], recipes.of("a2c"), KINDS["pixels"], True)["frame_normalization"]
        == "none"
    )


@pytest.mark.parametrize(
    ("algorithm", "preset", "message"),
    [
        ("a2c", "cleanrl", "(?s)no settings for a2c.*paper on Atari and other images: impala, a2c, ppo, dqn"),
        ("impala", "paper", "no settings for impala on this environment"),
        ("ppo", "machado", "protocol for Atari games"),
        ("ppo", "paper,cleanrl", "Choose one"),
        ("ppo", "papers", "Did you mean 'paper'"),
        ("ppo", True, "Choose from"),
    ],
)
def test_a_preset_that_does_not_apply_is_refused(algorithm, preset, message):
    with pytest.raises(pa.InputError, match=message):
        planned(algorithm, Cue, preset=preset)


@pytest.mark.slow
def test_a_run_with_a_preset_resumes_and_its_config_repeats_it(train):
    env = functools.partial(Cue, True)
    run = train("ppo", env, preset=["cleanrl"], steps=64, rollout_steps=32, epochs=1)
    stored = config_file.read(run.dir / "config.yaml")
    assert stored["preset"] == "cleanrl"
    assert isinstance(run.agent.preprocessing.rewards, StdScaler)
    assert same_weights(train(**stored | {"env": env}).agent.get_weights(), run.agent.get_weights())
    with pytest.raises(pa.InputError, match="preset cannot change"):
        pa.resume(run.dir, env=env, preset="paper")
    pa.resume(run.dir, env=env, steps=96, quiet=True)
    assert config_file.read(run.dir / "config.yaml") == stored | {"steps": 96}
