"""`cost_limits`: costs are read right, limits hold, and every other combination is right or refused."""

import functools

import gymnasium
import numpy as np
import paddle
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from run_files import episode_rows, metrics
from toys import same_weights

import parl_agents as pa
from parl_agents.actors.collector import ActorSpec, Collector
from parl_agents.algorithms import PPO
from parl_agents.algorithms.multipliers import Controller, Sizes
from parl_agents.envs.environment import Environment

LIMIT = {"cost_limits": {"fuel": 1.0}}
TINY = {
    "steps": 96,
    "num_envs": 2,
    "rollout_steps": 8,
    "eval_every": 48,
    "eval_episodes": 2,
    "compile": False,
}
SETTINGS = {
    "ppo": TINY | {"epochs": 2},
    "sac": TINY | {"learning_starts": 32, "minibatch_size": 16, "updates_per_step": 0.25},
}


class Throttle(gymnasium.Env):
    """It pays each action a, for a² of fuel. Fuel is reported only where some is used."""

    observation_space, action_space = Box(-1, 1, (1,)), Box(0, 1, (2,))

    def __init__(self, unit=1.0, length=10, report=None):
        self.unit, self.length, self.report = unit, length, report

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._obs(), {}

    def step(self, action):
        self.t += 1
        fuel, wear = np.square(action, dtype=float)
        info = {"parts": {"wear": wear}} | ({"fuel": self.unit * fuel} if fuel else {})
        return self._obs(), float(action.sum()), False, self.t == self.length, self.report or info

    def _obs(self):
        return self.np_random.uniform(-1, 1, 1).astype(np.float32)


class Tolls(Throttle):
    """Every even step costs what it pays, and the others report nothing. Episodes differ in length."""

    action_space = Discrete(2)

    def step(self, action):
        self.t += 1
        toll, ends = self.t * (self.t % 2 == 0), self.np_random.random(2) < 0.15
        return self._obs(), float(toll), *map(bool, ends), {"fuel": toll, "a": {"b": -toll}} if toll else {}


def tolls(mode):
    return lambda num_envs: SyncVectorEnv([Tolls] * num_envs, autoreset_mode=mode)


@pytest.mark.parametrize(
    ("env", "settings"),
    [(Tolls, {}), (Tolls, {"frame_skip": 3}), *((tolls(mode), {}) for mode in AutoresetMode)],
)
def test_each_step_and_each_episode_has_its_own_costs(env, settings):
    environment = Environment(env, cost_limits={"fuel": 1, "a/b": 1}, **settings)
    both = environment.observation_space, environment.action_space
    agent = pa.agents.PolicyAgent(PPO(pa.models.DefaultModel(*both), compile=False), *both)
    experience = Collector(agent, ActorSpec(None, environment, [0, 1, 2], 30, 1)).collect(0)
    [rollout] = experience.rollouts
    np.testing.assert_array_equal(rollout.extras["cost"], np.stack([-rollout.reward, rollout.reward], -1))
    assert rollout.reward[rollout.terminated | rollout.truncated].any()
    assert all(one.costs == {"a/b": -one.score, "fuel": one.score} for one in experience.episodes)


@pytest.mark.slow
def test_the_greedy_policy_keeps_two_limits_near_their_optimum(train):
    run = train("ppo", Throttle, steps=30_000, cost_limits={"fuel": 0.9, "parts/wear": 4.9}, eval_episodes=4)
    for best in (False, True):
        played = pa.evaluate(run.dir, episodes=10, best=best)
        assert np.mean(played.costs["fuel"]) < 0.9 * 1.05 and np.mean(played.costs["parts/wear"]) < 4.9 * 1.05
        assert played.mean_return > 9  # The actions 0.3 and 0.7 give 10.
    assert {"cost/fuel", "eval_cost/fuel", "multiplier/parts/wear"} <= metrics(run.dir)[-1].keys()
    assert float(episode_rows(run.dir)[-1]["cost/fuel"]) > 0


@pytest.mark.slow
def test_sac_keeps_a_limit_and_ignores_one_that_never_binds(train):
    small = {"learning_starts": 200, "hidden_sizes": [16], "minibatch_size": 32, "learning_rate": 3e-3}
    limits = {"fuel": 0.9, "parts/wear": 100}
    run = train("sac", Throttle, steps=4000, cost_limits=limits, eval_episodes=4, gamma=0.5, **small)
    played = pa.evaluate(run.dir, episodes=10)
    assert np.mean(played.costs["fuel"]) < 0.9 * 1.05 and played.mean_return > 10.5  # The best is 13.
    assert not any(line["multiplier/parts/wear"] for line in metrics(run.dir))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", SETTINGS)
def test_units_do_not_matter_and_a_resume_is_exact(train, algorithm):
    def run(unit, **more):
        limits = {"cost_limits": {"fuel": 0.5 * unit}, "env_kwargs": {"unit": unit}}
        return train(algorithm, Throttle, hidden_sizes=[8], **SETTINGS[algorithm], **limits, **more)

    plain, large = run(1.0), run(1000.0)
    assert metrics(plain.dir)[-1]["multiplier/fuel"] > 0
    theirs = large.agent.get_weights()
    for name, array in plain.agent.get_weights().items():
        assert name.endswith(("sizes", "controller")) or np.allclose(array, theirs[name], atol=1e-6), name
    resumed = pa.resume(run(1.0, callback=lambda update: update.steps >= 64).dir, quiet=True)
    assert same_weights(resumed.agent.get_weights(), plain.agent.get_weights())
    assert same_weights(resumed.agent.get_state(), plain.agent.get_state())
    with pytest.raises(pa.InputError, match="only their values can change"):
        pa.resume(plain.dir, 200, cost_limits={"parts/wear": 1})


def test_the_controller_rests_below_its_limit_and_answers_a_greedy_policy_above_it():
    sizes = Sizes().added(np.ones(10), np.ones(10), 1)

    def multiplier(cost, limit, greedy=None, rounds=5):
        controller = Controller().measured([cost], 1.0)
        controller = controller if greedy is None else controller.corrected(greedy, limit, sizes)
        for _ in range(rounds):
            controller = controller.stepped(limit, sizes, 1.0)
        return controller.multiplier(sizes)

    assert multiplier(9, 10) == multiplier(0, 0) == multiplier(-12, -10) == 0
    assert 0 < multiplier(11, 10) < multiplier(11, 10, rounds=9) and multiplier(-9, -10) > 0
    assert multiplier(9, 10, greedy=20) > 0 and multiplier(0.1, 0) > 0


@pytest.mark.slow
def test_a_datasets_steps_have_no_known_cost_and_a_run_starts_from_one_without_limits(train, tmp_path):
    settings = SETTINGS["sac"] | {"hidden_sizes": [8]}
    free = train("sac", Throttle, **settings)
    pa.record(free.dir, out=tmp_path / "steps.npz", steps=100)
    run = train("sac", Throttle, dataset=tmp_path / "steps.npz", init_from=free.dir, **settings, **LIMIT)
    rows, batch = run.agent.buffer.sample(count=20)
    batch = run.agent._preprocessed(batch)
    np.testing.assert_array_equal(batch.has_cost, rows >= 110)
    unknown = batch._replace(has_cost=0 * batch.has_cost).map(paddle.to_tensor)
    assert run.agent.alg.critic_loss(unknown).metrics["cost_loss"] == 0


@pytest.mark.slow
def test_a_users_model_learns_under_limits_in_workers(train, inline_workers):
    def model(observation_space, action_space):
        return paddle.nn.Linear(1, 2), paddle.nn.Linear(1, 1)

    run = train("ppo", Tolls, model=model, actors=2, cost_limits={"fuel": 0}, **SETTINGS["ppo"])
    assert metrics(run.dir)[-1]["multiplier/fuel"] > 0 and metrics(run.dir)[-1]["cost_loss"] > 0


class Mine(PPO):
    pass


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("ppo", Throttle, {"cost_limits": {"Fuel": 1}}, "never had .* It had: fuel, parts/wear"),
        ("ppo", Throttle, {"cost_limits": {"parts": 1}}, "such as parts/wear"),
        ("ppo", functools.partial(Throttle, report={"fuel": "3"}), {}, "not one finite number"),
        ("ppo", functools.partial(Throttle, report={"fuel": np.nan}), {}, "not one finite number"),
        ("ppo", Throttle, {"eval_env_kwargs": {"report": {"oil": 1}}}, "with eval_env_kwargs. It had: oil"),
        ("ppo", Throttle, {"cost_limits": 25}, "a limit for each key"),
        ("td3", Throttle, {}, "These algorithms would work: ppo, sac"),
        (Mine, Throttle, {}, "derives from .*LagrangianPPO"),
        ("ppo", Throttle, {"memory": "gru"}, "cannot go with a memory"),
        ("ppo", Throttle, {"data_parallel": True, "actors": 2}, "cannot go with data_parallel"),
        ("ppo", [Throttle, functools.partial(Throttle, 2)], {}, "several tasks"),
    ],
)
def test_bad_limits_are_refused_before_there_is_a_folder(
    train, tmp_path, monkeypatch, algorithm, env, settings, message
):
    monkeypatch.setattr("parl_agents.envs.costs._TRIAL_STEPS", 50)
    with pytest.raises(pa.InputError, match=message):
        train(algorithm, env, **LIMIT | settings)
    assert not list(tmp_path.iterdir())
