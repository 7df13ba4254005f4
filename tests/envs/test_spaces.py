"""Every kind of space, as observation and as action, and action masks."""

import json
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from gymnasium.vector.utils import batch_space
from toys import ALGORITHMS, Strict, Target

import parl_agents as pa
from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents.preprocessors.actions import flat_mask, from_env, to_env

SIMPLE = [
    Discrete(3, start=-1),
    MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [0, -5]]),
    MultiBinary([2, 2]),
    Box(np.float32([0, -2]), np.float32([1, 10])),
    Box(-np.inf, np.inf, (2, 2), np.float64),
    Box(-3, 3, (), np.int32),
]
NESTED = Dict(z=Tuple(SIMPLE[:3]), a=Dict(b=Tuple(SIMPLE[3:])))
IMAGES = [Box(0, 255, shape, np.uint8) for shape in [(16, 20, 3), (3, 16, 20), (16, 20)]]
TINY = {"steps": 24, "num_envs": 2, "rollout_steps": 6}


def check_run(train, algorithm, observation_space, action_space, **settings):
    run = train(algorithm, lambda: Strict(observation_space, action_space), **TINY | settings)
    agent, obs = pa.load(run.dir), batch_space(observation_space, 3).sample()
    assert (agent.observation_space, agent.action_space) == (observation_space, action_space)
    for action in (agent.predict(obs), agent.act(obs).action):
        assert batch_space(action_space, 3).contains(action)
        assert [part.dtype for part in nests.leaves(action)] == [
            part.dtype for part in nests.leaves(spaces.as_nest(action_space))
        ]
    np.testing.assert_equal(agent.predict(obs), run.agent.predict(obs))
    return run


@pytest.mark.parametrize("space", SIMPLE, ids=str)
def test_simple_spaces(train, space):
    check_run(train, "ppo", space, space, minibatch_size=4, epochs=1, compile=False)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.slow
def test_nested_spaces(train, algorithm):
    cut = {"minibatch_size": 6} if algorithm in ("ppo", "impala") else {}
    check_run(train, algorithm, Dict(rest=NESTED, camera=IMAGES[0]), NESTED, **cut)


@pytest.mark.parametrize("space", [*IMAGES, Box(0, 1, (16, 20, 3))], ids=str)
def test_images_get_convolutions_in_either_channel_order(train, space):
    weights = check_run(train, "a2c", space, Discrete(2)).agent.get_weights()
    assert weights["trunk.pictures.0.network.convolutions.0.weight"].shape[1] == (
        3 if len(space.shape) == 3 else 1
    )


def test_an_agent_resizes_raw_images_as_its_environment_did(train):
    run = train("a2c", lambda: Strict(IMAGES[0], Discrete(2)), frame_size=12, grayscale=True, **TINY)
    agent = pa.load(run.dir)
    assert agent.observation_space.shape == (1, 12, 12)
    raw, resized = np.full((2, 16, 20, 3), 90, np.uint8), np.full((2, 1, 12, 12), 90, np.uint8)
    np.testing.assert_array_equal(agent.act(raw).info["value"], agent.act(resized).info["value"])


def test_spaces_survive_json():
    assert spaces.from_json(json.loads(json.dumps(spaces.to_json(NESTED), allow_nan=False))) == NESTED


def test_actions_convert_there_and_back():
    action = batch_space(NESTED, 5).sample()
    back = to_env(NESTED, from_env(NESTED, action))
    nests.map_leaves(lambda got, expected: np.testing.assert_allclose(got, expected, rtol=1e-6), back, action)


@pytest.mark.parametrize(
    "settings",
    [{}, {"state_dependent_scale": True}, {"distribution": "squashed"}, {"distribution": "beta"}],
    ids=str,
)
@pytest.mark.slow
def test_both_ends_of_lopsided_bounds_are_within_reach(train, settings):
    run = train("a2c", Target, steps=1600, rollout_steps=1, num_envs=32, learning_rate=0.015, **settings)
    assert (np.abs(run.agent.predict([[0.0]])[0] - Target.best) / [1, 12]).max() < 0.05


@pytest.mark.parametrize("space", [Text(5), Graph(Discrete(2), None), Sequence(Discrete(2))], ids=str)
def test_a_space_without_a_fixed_size_is_refused_by_name(train, space):
    for observed, acted, path in [
        (Dict(a=space), Discrete(2), "obs.*/a"),
        (Discrete(2), space, "action"),
    ]:
        with pytest.raises(pa.InputError, match=f"{path} .*is a {type(space).__name__}.*[Ww]rap"):
            train("ppo", lambda pair=(observed, acted): Strict(*pair))


@pytest.mark.parametrize("distribution", ["beta", "squashed"])
def test_a_bounded_distribution_refuses_unbounded_actions(train, distribution):
    with pytest.raises(pa.InputError, match=r"finite bounds.*distribution=gaussian"):
        train("ppo", lambda: Strict(Discrete(2), Box(0, np.inf, (2,))), distribution=distribution)


class Masked(gymnasium.Env):
    """Allows a random few of its options, and fails on any other."""

    action_space = Tuple([Discrete(4), Box(-1, 1, (1,)), MultiDiscrete([2, 3])])
    mask_in_obs: ClassVar = False
    observation_space = Discrete(2)

    def observe(self):
        self.mask = self.np_random.random(9) < 0.2
        self.mask[self.np_random.integers([0, 4, 6], [4, 6, 9])] = True
        mask = self.mask.astype(np.int8)
        return ({"action_mask": mask, "x": 0}, {}) if self.mask_in_obs else (0, {"action_mask": mask})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe()

    def step(self, action):
        assert self.mask[[action[0], 4 + action[2][0], 6 + action[2][1]]].all()
        obs, info = self.observe()
        return obs, float(action[0]), self.np_random.random() < 0.1, self.np_random.random() < 0.1, info


class MaskedInObs(Masked):
    mask_in_obs = True
    observation_space = Dict(action_mask=MultiBinary(9), x=Discrete(2))


@pytest.mark.parametrize("env", [Masked, MaskedInObs])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_masks_hold_in_training_and_evaluation(train, algorithm, env):
    run = train(algorithm, env, **TINY | {"steps": 24, "compile": "auto" if algorithm == "a2c" else False})
    metrics = json.loads((run.dir / "metrics.jsonl").read_text().splitlines()[0])
    assert metrics["total_loss"] is not None
    assert metrics["entropy"] < np.log(4 * 2 * 3) + 0.92 - 1  # Well below that of the unmasked policy.
    for stochastic in (False, True):
        assert len(pa.evaluate(run.dir, episodes=2, stochastic=stochastic).returns) == 2


def test_masks_may_be_nested_like_the_space():
    space = Dict(a=Discrete(2), b=MultiDiscrete([2, 1]), c=Box(0, 1))
    assert flat_mask(space, {"b": (np.int8([0, 1]), np.int8([1]))}).tolist() == [1, 1, 0, 1, 1]
    with pytest.raises(pa.InputError, match=r"3 entries.*5 values"):
        flat_mask(space, np.ones(3))
