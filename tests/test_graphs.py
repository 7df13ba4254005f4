"""The static graph against the eager code that it records."""

from unittest import mock

import gymnasium
import numpy as np
import paddle
import psutil
import pytest
from gymnasium import spaces

from parl_agents.backend import modes
from parl_agents.backend.gradients import value_and_grad
from parl_agents.backend.graphs import Compiled
from parl_agents.backend.onednn import dnnl
from parl_agents.backend.tensors import to_tensor
from parl_agents.models import DefaultModel
from parl_agents.models.layers import MLP

PPO_ONLY = ("value_clip_range", "recompute_advantages")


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


@pytest.mark.parametrize(
    "settings",
    [
        {"entropy_coeff": 0.0},
        {"distribution": "squashed", "state_dependent_scale": True, "value_clip_range": 0.1},
        {"distribution": "beta", "shared_encoder": True, "recompute_advantages": True},
    ],
)
@pytest.mark.parametrize("algorithm", ["ppo", "impala", "a2c"])
@pytest.mark.filterwarnings("error:.*eagerly")
def test_a_compiled_run_ends_with_the_weights_of_a_stock_one(train, fast_paths, algorithm, settings):
    if algorithm != "ppo":
        settings = {key: value for key, value in settings.items() if key not in PPO_ONLY}
    common = {
        "entropy_coeff": 0.1,
        "entropy_schedule": "linear",
        "steps": 96,
        "num_envs": 4,
        "rollout_steps": 8,
    }
    common |= {} if algorithm == "a2c" else {"minibatch_size": 10, "epochs": 2}
    compiled = train(algorithm, Mixed, **common | settings).agent
    assert fast_paths["graphs"] > 3 * 8 + fast_paths["flat optimizer"] > 3 * 8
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
def test_gradients_cross_the_steps_that_python_computes(fast_paths):
    networks = paddle.nn.LayerList([MLP(128, [128, 128], "relu") for _ in range(4)])
    learned = [*networks[0].parameters(), *networks[2].parameters()[:3], *networks[3].parameters()]

    def loss(x):
        shared = networks[0](x)
        left, right = MLP.each(networks[1:3], [shared, shared.sin()])
        return (left * right + networks[0](right) * shared).square().mean()

    fast = value_and_grad(loss, learned, owner=Owner(networks=networks))
    for x in paddle.randn([2, 64, 128]):
        with modes.running(modes.Mode(stock=True)):
            expected = value_and_grad(loss, learned)(x)[1].numpy()
        assert np.abs(expected).max() > 0.01
        np.testing.assert_allclose(fast(x)[1], expected, atol=1e-5 * np.abs(expected).max())
    assert fast_paths["graphs"] and fast_paths["oneDNN"]


def test_ctrl_c_in_a_step_that_python_computes_stays_ctrl_c():
    network, x = MLP(128, [128, 128], "relu"), paddle.ones([64, 128])
    (function := compiled(network, Owner(network=network)))(x)
    with (
        mock.patch.object(dnnl.Program, "run", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        function(x)
    np.testing.assert_allclose(function(x), network(x), atol=1e-5)


def test_a_graph_does_not_write_over_a_detached_weight():
    layer = paddle.nn.Linear(3, 2)
    before = layer.weight.numpy()
    compiled(lambda x: x @ layer.weight.detach().exp(), Owner(layer=layer))(paddle.rand([4, 3]))
    np.testing.assert_array_equal(layer.weight, before)


def test_a_subclass_of_a_model_is_compiled_only_if_it_says_so(train, fast_paths):
    class Counting(DefaultModel):
        calls = 0

        def policy_and_value(self, obs):
            Counting.calls += 1
            return super().policy_and_value(obs)

    class Declared(Counting):
        compilable = True

    train("ppo", "CartPole-v1", model=Counting, steps=64, num_envs=1, rollout_steps=64)
    assert Counting.calls > 64 and not fast_paths["graphs"]
    Counting.calls = 0
    train("ppo", "CartPole-v1", model=Declared, steps=64, num_envs=1, rollout_steps=64)
    assert Counting.calls < 8 and fast_paths["graphs"] > 64


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_small_arrays_become_tensors_whole_and_without_a_leak(dtype):
    for array in (np.ones((), dtype), np.arange(6).astype(dtype).reshape(1, 2, 3).T):
        np.testing.assert_array_equal(to_tensor(array).clone().numpy(), array, strict=True)
    before = psutil.Process().memory_info().rss
    for _ in range(50_000):
        to_tensor(array)
    assert psutil.Process().memory_info().rss - before < 1e6


def test_two_draws_of_one_shape_stay_two():
    one, other, again = compiled(lambda: (x := paddle.randn([9]), paddle.randn([9]), x), Owner())()
    assert (one != other).all() and (one == again).all()
