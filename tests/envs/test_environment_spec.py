"""What is known of an environment without stepping it."""

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from toys import Counter, Strict

import parl_agents as pa
from parl_agents import _spaces
from parl_agents.envs import Environment, EnvironmentSpec
from parl_agents.models.encoders import Encoder
from parl_agents.settings.models import NetworkSettings
from parl_agents.training.planning import plan

VECTOR, BOARD = spaces.Box(0, 1, (2,)), spaces.Box(0, 1, (6, 7, 2), np.int8)


@pytest.mark.parametrize(
    ("shape", "read_as"),
    [
        ((7, 7, 3), (3, 7, 7)),
        ((10, 10, 10), (10, 10, 10)),
        ((8, 8, 111), (111, 8, 8)),
        ((6, 7, 2), (2, 6, 7)),
        ((2, 6, 7), (2, 6, 7)),
        ((9, 5, 5), (9, 5, 5)),
        ((3, 3), (1, 3, 3)),
    ],
)
def test_a_grid_is_read_in_either_channel_order(shape, read_as):
    space = spaces.Dict(grid=spaces.Box(0, 1, shape, np.int8), history=spaces.Box(0, 1, (4, 5)))
    encoder = Encoder(space, NetworkSettings(encoder="grid"))
    assert _spaces.grid_shape(space["grid"]) == read_as
    assert [name is not None for name in encoder._network_names] == [True, False]  # The history is a vector.
    assert encoder({key: paddle.ones([2, *part.shape]) for key, part in space.items()}).shape == [2, 128 + 64]


def test_the_kind_grid_needs_one_that_the_actor_sees():
    def kinds(space, **settings):
        return plan("ppo", lambda: Strict(space, spaces.Discrete(2)), None, settings)[1].kinds

    both = spaces.Dict(board=BOARD, hand=VECTOR)
    assert "grid" in kinds(both) and "grid" not in kinds(both, critic_only=["board"])
    assert "grid" not in kinds(spaces.Box(0, 1, (4, 17))) + kinds(spaces.Box(0, 255, (16, 16, 3), np.uint8))
    with pytest.raises(pa.InputError, match="encoder=grid is for"):
        Encoder(Counter.observation_space, NetworkSettings(encoder="grid"))


@pytest.mark.parametrize(
    ("observed", "acted", "settings"),
    [
        (spaces.Box(0, 1, (70,)), spaces.Box(0, 1, (3,)), {}),
        (spaces.Discrete(3), spaces.Discrete(2), {}),
        (spaces.Dict(board=BOARD, hand=VECTOR), spaces.Discrete(2), {"critic_only": ["board"]}),
        (spaces.Dict(board=BOARD, hand=VECTOR), spaces.Discrete(2), {"observation_keys": ["board"]}),
        (spaces.Box(0, 255, (20, 20, 3), np.uint8), spaces.Discrete(2), {"frame_size": 12, "frame_stack": 2}),
    ],
)
def test_two_spaces_give_the_spec_of_an_environment_that_has_them(observed, acted, settings):
    spec = EnvironmentSpec.of_spaces(observed, acted, **settings)
    environment = Environment(lambda: Strict(observed, acted), **settings)
    for name in ("observation_space", "source_space", "action_space", "settings", "kinds", "masked_agents"):
        assert getattr(spec, name) == getattr(environment, name)


@pytest.mark.parametrize(
    "setting", [{"wrappers": ["a:b"]}, {"vectorize": True}, {"sticky_actions": 0.1}, {"central_critic": True}]
)
def test_spaces_alone_refuse_the_settings_that_need_an_environment(setting):
    with pytest.raises(pa.InputError, match=next(iter(setting))):
        EnvironmentSpec.of_spaces(VECTOR, VECTOR, **setting)
