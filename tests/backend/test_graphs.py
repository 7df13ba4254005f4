"""The static graph against the eager code that it records."""

import dataclasses
import random
import sys
import types
from typing import Any, NamedTuple
from unittest import mock

import gymnasium
import numpy as np
import paddle
import pytest
from gymnasium import spaces

from parl_agents._runtime import seed_everything
from parl_agents.backend.engine import value_and_grad
from parl_agents.backend.graphs import Compiled
from parl_agents.backend.recording import Recording, in_numpy
from parl_agents.backend.tensors import to_tensor
from parl_agents.errors import InputError
from parl_agents.models import DefaultModel


class Mixed(gymnasium.Env):
    observation_space = spaces.Dict(x=spaces.Box(-1, 1, (2, 2)), k=spaces.Discrete(3, start=1))
    action_space = spaces.Dict(
        a=spaces.Discrete(3),
        b=spaces.Box(0, 5, (2,)),
        c=spaces.MultiBinary(2),
        d=spaces.MultiDiscrete([2, 2]),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        obs = {"x": self.np_random.uniform(-1, 1, (2, 2)), "k": self.np_random.integers(1, 4)}
        return obs, {"action_mask": {"a": np.array([1, 0, 1])}}

    def step(self, action):
        obs, info = self.reset()
        return obs, float(action["b"][0] + action["a"]), *(self.np_random.random(2) < 0.1), info


SQUASHED = {"distribution": "squashed", "state_dependent_scale": True}
BETA = {"distribution": "beta", "shared_encoder": True}


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", SQUASHED | {"value_clip_range": 0.1}),
        ("ppo", BETA | {"recompute_advantages": True}),
        ("impala", {"entropy_coeff": 0.0}),
        ("a2c", BETA),
    ],
)
@pytest.mark.filterwarnings("error:.*eagerly")
@pytest.mark.slow
def test_a_compiled_run_ends_with_the_weights_of_a_stock_one(train, fast_paths, algorithm, settings):
    common = {
        "entropy_coeff": 0.1,
        "entropy_schedule": "linear",
        "hidden_sizes": [16],
        "steps": 96,
        "num_envs": 4,
        "rollout_steps": 8,
    }
    common |= {} if algorithm == "a2c" else {"minibatch_size": 12, "epochs": 2}
    compiled = train(algorithm, Mixed, **common | settings).agent
    assert fast_paths["graphs"] >= 3 * 8 + fast_paths["flat optimizer"] > 3 * 8
    fast_paths.clear()
    stock = train(algorithm, Mixed, compile=False, **common | settings).agent
    assert not fast_paths
    for name, array in stock.get_weights().items():
        np.testing.assert_allclose(compiled.get_weights()[name], array, atol=2e-5)


class Owner:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def compiled(function, owner):
    def call(*arguments):
        graph = graphs.fed(*arguments)
        graph.run()
        return graph.results()

    graphs = Compiled(function, owner, "f")
    return call


def test_a_graph_follows_new_weights_and_shapes_and_leaves_its_inputs_alone(capfd):
    layer = paddle.nn.Linear(3, 2)
    function = compiled(lambda x: {"y": layer(x.exp())}, Owner(layer=layer))
    for x in (paddle.rand([4, 3]), paddle.rand([3, 4]).T, paddle.rand([5, 3])):
        layer.weight.set_value(paddle.rand([3, 2]))
        np.testing.assert_allclose(function(x)["y"], layer(x.exp()), rtol=1e-6)
    assert paddle.in_dynamic_mode() and not capfd.readouterr().err


def test_a_graph_follows_the_attributes_that_it_reads():
    def function(x):
        return owner.scale * (x + owner.shift) ** owner.power * (-1 if owner.flips else 1)

    owner, x = Owner(scale=0.0, shift=paddle.ones([2]), power=1, flips=False), paddle.to_tensor([1.0, 2.0])
    graph = compiled(function, owner)
    for change in ({}, {"scale": 2.0}, {"scale": 0.5}, {"shift": x * 3}, {"power": 2}, {"flips": True}):
        vars(owner).update(change)
        np.testing.assert_allclose(graph(x), function(x), rtol=1e-6)
    assert type(owner) is Owner


def test_arrays_and_tensors_through_one_function_leave_each_other_alone():
    layer, tensor = paddle.nn.Linear(3, 2), paddle.ones([4, 3])
    function = compiled(layer, Owner(layer=layer))
    arrays = np.random.randn(2, 3, 4).astype(np.float32).transpose(0, 2, 1)
    function(tensor)
    np.testing.assert_allclose(list(map(function, arrays)), layer(paddle.to_tensor(arrays)), atol=1e-6)
    assert (tensor.numpy() == 1).all()


@pytest.mark.filterwarnings("error:.*eagerly")
def test_a_step_that_python_computes_runs_between_its_operands_and_its_uses():
    step = mock.Mock(side_effect=lambda x, y: x.cumsum() + y)
    function = compiled(lambda x: x + in_numpy(step, 2 * x, in_numpy(step, x, x)), Owner())
    np.testing.assert_array_equal(function(paddle.to_tensor([1.0, 2.0])), [5, 13])
    step.side_effect = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        function(paddle.ones([2]))


def test_a_graph_never_reads_a_tensor_that_has_another_shape():
    owner = Owner(shift=paddle.ones([2]), layer=paddle.nn.Linear(2, 2))
    function, x = compiled(lambda x: owner.layer(x) * 0 + owner.shift, owner), paddle.ones([1, 2])
    np.testing.assert_array_equal(function(x), [[1, 1]])
    owner.shift = paddle.full([1], 3.0)
    np.testing.assert_array_equal(function(x), [[3, 3]])
    owner.layer.bias = paddle.create_parameter([1], "float32")
    with pytest.raises(InputError, match=r"was float32 \[2\], and has become"):
        function(x)


def test_a_graph_does_not_write_over_a_detached_weight():
    layer = paddle.nn.Linear(3, 2)
    before = layer.weight.numpy()
    compiled(lambda x: x @ layer.weight.detach().exp(), Owner(layer=layer))(paddle.rand([4, 3]))
    np.testing.assert_array_equal(layer.weight, before)


def test_a_subclass_of_a_model_is_compiled_only_if_it_says_so(train, fast_paths):
    class Own(DefaultModel):
        def policy_and_value(self, obs):
            return super().policy_and_value(2 * obs)

    class Declared(Own):
        compilable = True

    train("ppo", "CartPole-v1", model=Own, steps=64, num_envs=1, rollout_steps=64, epochs=1)
    assert not fast_paths["graphs"]
    train("ppo", "CartPole-v1", model=Declared, steps=64, num_envs=1, rollout_steps=64, epochs=1)
    assert fast_paths["graphs"] > 64


@pytest.mark.parametrize(("steps", "is_recorded"), [(4, True), (257, False)])
def test_ppo_does_not_record_a_memory_over_a_long_rollout(train, steps, is_recorded):
    sizes = {"steps": steps, "num_envs": 1, "rollout_steps": steps, "epochs": 1}
    spy = mock.patch.object(Recording, "differentiate", autospec=True, side_effect=Recording.differentiate)
    with spy as differentiate:
        train("ppo", "CartPole-v1", memory="gru", **sizes)
    assert differentiate.called == is_recorded


@dataclasses.dataclass
class Options:
    nested: dict


class Pair(NamedTuple):
    left: Any
    right: Any


FACTOR, SETTINGS = 1.0, types.ModuleType("settings")


class Reading(paddle.nn.Layer):
    of_class = 1.0

    def __init__(self, function):
        super().__init__()
        self.function, self.linear, self.leaky = function, paddle.nn.Linear(3, 2), paddle.nn.LeakyReLU(0.5)
        self.pair, self.array, self.options = (1.0, [1.0]), np.ones(2, np.float32), Options({"a": 1.0})
        self.calls, self.seen, self.rng = 0, [], np.random.default_rng(0)
        self.register_buffer("count", paddle.zeros([1]))

    def forward(self, x):
        return self.function(self, self.linear(x))

    def _factor(self):
        return FACTOR


def both_ways(function, change=lambda layer, i: None):
    """The losses and gradients of three calls, and the layer's counters: compiled, and eager."""
    results = []
    for is_compiled in (True, False):
        seed_everything(0)
        layer, found = Reading(function), []
        owner = Owner(layer=layer) if is_compiled else None
        step = value_and_grad(lambda batch, layer=layer: layer(*batch).sum(), layer.parameters(), (), owner)
        for i in range(3):
            change(layer, 1.0 + i)
            loss, gradient = step([paddle.to_tensor([[1.0, 2, 3], [-1, -2, -3]])])
            found += [loss, *gradient.numpy()]
        results.append([*found, layer.calls, len(layer.seen), layer.count.item(), layer.array[0]])
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-6)


@pytest.mark.filterwarnings("error:.*eagerly")
@pytest.mark.parametrize(
    ("function", "change"),
    [
        (lambda m, y: y * m.pair[0], lambda m, i: setattr(m, "pair", (i, []))),
        (lambda m, y: y * Pair(*m.pair).right[0], lambda m, i: m.pair[1].insert(0, i)),
        (lambda m, y: y * paddle.to_tensor(m.array), lambda m, i: m.array.fill(i)),
        (lambda m, y: y * m.options.nested["a"], lambda m, i: m.options.nested.update(a=i)),
        (lambda m, y: y * m.of_class, lambda m, i: setattr(Reading, "of_class", i)),
        (lambda m, y: y * getattr(m, "late", 1.0), lambda m, i: i > 1 and setattr(m, "late", i)),
        (lambda m, y: y * m._factor(), lambda m, i: globals().update(FACTOR=i)),
        (lambda m, y: y * SETTINGS.factor, lambda m, i: setattr(SETTINGS, "factor", i)),
        (lambda m, y: m.leaky(y), lambda m, i: setattr(m.leaky, "_negative_slope", i)),
        (lambda m, y: y * m.count, lambda m, i: setattr(m, "count", paddle.to_tensor([i]))),
    ],
)
def test_a_graph_follows_the_python_values_that_a_model_reads(fast_paths, function, change):
    both_ways(function, change)
    assert fast_paths["graphs"] >= 3


@pytest.mark.parametrize(
    "effect",
    [
        lambda m, y: setattr(m, "count", m.count + 1),
        lambda m, y: m.count.add_(paddle.ones([1])),
        lambda m, y: m.count.__setitem__(0, m.count[0] + 1),
        lambda m, y: setattr(m, "calls", m.calls + 1),
        lambda m, y: m.seen.append(y),
        lambda m, y: np.add(m.array, 1, out=m.array),
        lambda m, y: y.scale_(2.0),
    ],
)
def test_a_model_that_changes_something_runs_eagerly_as_often_as_it_is_called(effect):
    with pytest.warns(UserWarning, match="runs eagerly"):
        both_ways(lambda m, y: (effect(m, y), y)[1])


@pytest.mark.parametrize(
    "factor",
    [
        lambda m, y: np.random.rand(),
        lambda m, y: m.rng.random(),
        lambda m, y: random.random(),
        lambda m, y: 2.0 if isinstance(y, paddle.Tensor) else 1.0,
    ],
)
def test_a_model_that_reads_what_a_graph_cannot_follow_runs_eagerly(factor):
    with pytest.warns(UserWarning, match="runs eagerly"):
        both_ways(lambda m, y: y * factor(m, y))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_small_arrays_become_tensors_whole(dtype):
    for array in (np.ones((), dtype), np.arange(6).astype(dtype).reshape(1, 2, 3).T):
        np.testing.assert_array_equal(to_tensor(array).clone().numpy(), array, strict=True)


def test_small_tensors_do_not_leak_as_paddles_own_do():
    def objects_left_per_call(convert, calls=5000):
        array, before = np.ones(3), sys.getallocatedblocks()
        for _ in range(calls):
            convert(array)
        return (sys.getallocatedblocks() - before) / calls

    assert objects_left_per_call(to_tensor) < 0.1 < objects_left_per_call(paddle.from_dlpack)


def test_two_draws_of_one_shape_stay_two():
    one, other, again = compiled(lambda: (x := paddle.randn([9]), paddle.randn([9]), x), Owner())()
    assert (one != other).all() and (one == again).all()
