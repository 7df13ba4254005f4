"""SAC goes on from a run that learned from a dataset."""

import gymnasium
import numpy as np
import paddle
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import parl_agents as pa
from parl_agents.agents import ReplayAgent
from parl_agents.algorithms import SAC
from parl_agents.backend.tensors import to_tensor
from parl_agents.errors import InputError
from parl_agents.models import SACModel

pytestmark = pytest.mark.slow
SMALL = {"quiet": True, "compile": False, "eval_every": None, "minibatch_size": 16}
VECTOR, ACTIONS = Box(-9, 9, (3,)), Box(np.float32([-1, 2]), np.float32([3, 12]))


class Plant(gymnasium.Env):
    def __init__(self, observation_space=VECTOR, action_space=ACTIONS):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 50.0, False, False, {}


def samples(space, count=200):
    space.seed(0)
    drawn = [space.sample() for _ in range(count)]
    return (
        {key: np.array([one[key] for one in drawn]) for key in space}
        if isinstance(space, Dict)
        else np.array(drawn)
    )


def logs(observed=VECTOR, acted=ACTIONS):
    ends = {"terminals": np.arange(200) % 20 == 19, "timeouts": np.zeros(200, bool)}
    return {
        "observations": samples(observed),
        "actions": samples(acted),
        "rewards": np.linspace(0, 9, 200),
        **ends,
    }


def learned(out, algorithm="iql", env=Plant, data=None, **settings):
    settings = {"steps": 10, "hidden_sizes": [8, 8], "learning_rate": 0.03, **SMALL, **settings}
    return pa.train(algorithm, env, dataset=data or logs(), out=out, **settings)


def inputs(agent, obs):
    obs = agent.preprocessing.observations(obs)
    return {key: to_tensor(obs[key]) for key in obs} if isinstance(obs, dict) else to_tensor(obs)


def at_step_0(source, env, out, **settings):
    """Return SAC's agent as the run begins."""
    from parl_agents.training.spec import RunSpec
    from parl_agents.training.start import _agent, _checked_factory

    spec = RunSpec.new("sac", env, None, out, False, {"init_from": source.dir, **settings})
    return _agent(spec, *_checked_factory(spec))


@pytest.mark.parametrize(
    "space, settings",
    [
        (VECTOR, {"gamma": 0.9}),
        (VECTOR, {"distribution": "squashed", "state_dependent_scale": True, "shared_encoder": True}),
        (
            Dict(image=Box(0, 255, (1, 12, 12), np.uint8), own=VECTOR, secret=VECTOR),
            {"critic_only": ["secret"]},
        ),
        (Dict(things=Box(-1, 1, (4, 2)), own=VECTOR), {"encoder": "attention"}),
    ],
)
def test_sac_begins_with_the_policy_and_the_values_of_iql(tmp_path, space, settings):
    source = learned(tmp_path / "iql", env=lambda: Plant(space), data=logs(space), **settings)
    iql, sac = source.agent, at_step_0(source, lambda: Plant(space), tmp_path / "sac")
    obs, action = samples(space, 30), samples(ACTIONS, 30)
    assert np.allclose(sac.predict(obs), iql.predict(obs), atol=1e-5)
    sac.eval(), iql.eval()
    expected = iql.alg.model.q(inputs(iql, obs), to_tensor(action))
    for model in (sac.alg.model, sac.alg.target):
        with sac.alg.inference():
            found = model.value(inputs(sac, obs), sac.alg.unit_action(to_tensor(action)))
        assert np.allclose(paddle.stack(found), paddle.stack(expected), atol=0.03)
    assert sac.preprocessing.rewards.unit == iql.preprocessing.rewards.unit
    assert sac.alg.settings.gamma == iql.alg.settings.gamma
    assert np.abs(sac.act(obs).action - sac.predict(obs)).mean() < 0.5  # It takes no random actions.


def test_networks_that_knew_only_the_bounds_of_the_data_are_converted(tmp_path):
    narrow = Box(np.float32([0, 3]), np.float32([1, 6]))
    source = learned(
        tmp_path / "iql", env=None, data=logs(acted=narrow), precision="float32", learning_rate=1e-3
    )
    iql, sac = source.agent, at_step_0(source, Plant, tmp_path / "sac", precision="float32")
    obs, action = samples(VECTOR, 30), to_tensor(samples(narrow, 30))
    assert iql.action_space != ACTIONS and np.allclose(sac.predict(obs), iql.predict(obs), atol=1e-5)
    found = sac.alg.model.value(inputs(sac, obs), sac.alg.unit_action(action))
    assert np.allclose(
        paddle.stack(found), paddle.stack(iql.alg.model.q(inputs(iql, obs), action)), atol=1e-4
    )


@pytest.mark.parametrize("algorithm", ["iql", "bc", "cql"])
def test_the_critics_adapt_before_the_actor_moves_and_a_resume_is_exact(tmp_path, algorithm):
    source = learned(tmp_path / "source", algorithm)
    settings = {
        "init_from": source.dir,
        "dataset": logs(),
        "learning_starts": 200,
        "critic_warmup": 4,
        **SMALL,
    }
    settings |= {"num_envs": 1, "rollout_steps": 8}
    first = at_step_0(source, Plant, tmp_path / "unused").get_weights()

    def moved(run):
        weights = run.agent.alg.model.get_weights()
        return {name.partition(".")[0] for name in weights if (weights[name] != first[name]).any()}

    assert moved(pa.train("sac", Plant, steps=8, out=tmp_path / "warm", **settings)) == {"critics"}
    pa.resume(tmp_path / "warm", steps=16, dataset=logs(), quiet=True)
    resumed = pa.resume(tmp_path / "warm", steps=32, dataset=logs(), quiet=True)
    assert moved(resumed) == {"actor", "critics"}
    whole = pa.train("sac", Plant, steps=32, out=tmp_path / "whole", **settings)
    assert np.array_equal(*(run.agent.predict(samples(VECTOR)) for run in (resumed, whole)))
    if algorithm != "bc":
        assert whole.agent.preprocessing.rewards.unit == pytest.approx(
            source.agent.preprocessing.rewards.unit
        )


def test_the_anchor_penalises_the_distance_from_the_first_actions():
    both = VECTOR, Box(-1, 1, (2,))
    alg = ReplayAgent(
        SAC(SACModel(*both, hidden_sizes=[8], cloned_actor="gaussian"), anchor_coeff=0.5), *both
    ).alg
    alg.target_networks()
    obs = to_tensor(samples(VECTOR, 9) / 9)
    before = alg.predict(obs)
    size = np.abs(np.min([q.numpy() for q in alg.model.value(obs, before)], 0)).mean()
    alg.model.actor.head.bias.set_value(np.float32([0.3, 5, 0, 0]))
    distance = (0.3**2 + np.mean((1 - before.numpy()[:, 1]) ** 2)) / 2
    assert alg.anchor_loss(obs).item() == pytest.approx(0.5 * size * distance, rel=1e-4)
    for alg.updates, coeff in ((9_000, 0.125), (12_000, 0), (50_000, 0)):
        assert alg.anchor_loss(obs).item() == pytest.approx(coeff * size * distance, rel=1e-4)


def test_what_cannot_go_on_from_iql_is_refused(tmp_path):
    gaussian, beta = learned(tmp_path / "gaussian"), learned(tmp_path / "beta", distribution="beta")
    for algorithm, source, env, settings, cause in [
        ("td3", gaussian, Plant, {}, "with sac"),
        ("dqn", gaussian, lambda: Plant(action_space=Discrete(2)), {}, "learn with cql"),
        ("sac", beta, Plant, {}, "needs a Gaussian"),
        ("sac", gaussian, Plant, {"memory": "gru"}, "not recurrent"),
        ("sac", gaussian, Plant, {"cloned_actor": "squashed"}, "another policy"),
    ]:
        with pytest.raises(InputError, match=cause):
            pa.train(algorithm, env, init_from=source.dir, out=tmp_path / "new", **settings)
    assert not (tmp_path / "new").exists()
