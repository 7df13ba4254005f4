"""The static graph against the eager code that it records."""

from unittest import mock

import gymnasium
import numpy as np
import paddle
import psutil
import pytest
from gymnasium import spaces

import parl_agents as pa
from parl_agents.backend.graphs import Traced, flat_gradient
from parl_agents.backend.onednn import dnnl
from parl_agents.backend.optimizer import FlatOptimizer
from parl_agents.backend.tensors import to_tensor
from parl_agents.models import DefaultModel
from parl_agents.models.layers import MLP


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
        return obs, float(action["b"][0] + action["a"]), self.np_random.random() < 0.2, False, info


@pytest.mark.parametrize(
    "settings",
    [
        {"entropy_coeff": 0.0},
        {"distribution": "squashed", "state_dependent_scale": True, "value_clip_range": 0.1},
        {"distribution": "beta", "shared_encoder": True, "recompute_advantages": True},
    ],
)
def test_a_traced_run_ends_with_the_weights_of_an_eager_one(train, monkeypatch, settings):
    def run():
        common = {"entropy_coeff": 0.1, "entropy_schedule": "linear", "minibatch_size": 10, "epochs": 2}
        return train("ppo", Mixed, steps=96, num_envs=4, rollout_steps=8, **common | settings).agent

    traced = run()
    monkeypatch.setattr(DefaultModel, "_traceable", False)
    eager = run()
    assert traced.alg._traced_update and not eager.alg._traced_update
    for name, array in eager.get_weights().items():
        np.testing.assert_allclose(traced.get_weights()[name], array, atol=2e-5)


def test_a_graph_follows_new_weights_and_shapes_and_leaves_its_inputs_alone(capfd):
    layer = paddle.nn.Linear(3, 2)
    traced = Traced(lambda x: {"y": layer(x.exp())}, layer)
    for x in (paddle.rand([4, 3]), paddle.rand([3, 4]).T, paddle.rand([5, 3])):
        layer.weight.set_value(paddle.rand([3, 2]))
        np.testing.assert_allclose(traced(x)["y"], layer(x.exp()), rtol=1e-6)
    assert paddle.in_dynamic_mode() and not capfd.readouterr().err


def test_arrays_and_tensors_through_one_function_leave_each_other_alone():
    layer, tensor = paddle.nn.Linear(3, 2), paddle.ones([4, 3])
    traced, arrays = Traced(layer, layer), np.random.randn(2, 3, 4).astype(np.float32).transpose(0, 2, 1)
    traced(tensor)
    results = [traced.on_arrays(array) for array in arrays]
    np.testing.assert_allclose(results, layer(paddle.to_tensor(arrays)), atol=1e-6)
    assert (tensor.numpy() == 1).all()


def test_gradients_cross_the_steps_that_python_computes():
    networks = paddle.nn.LayerList([MLP(128, [128, 128], "relu") for _ in range(4)])
    learned = [*networks[0].parameters(), *networks[2].parameters()[:3], *networks[3].parameters()]

    def loss(x):
        shared = networks[0](x)
        left, right = MLP.each(networks[1:3], [shared, shared.sin()])
        return (left * right + networks[0](right) * shared).square().mean()

    traced = Traced(lambda x: flat_gradient(loss(x), learned), networks)
    for x in paddle.randn([2, 64, 128]):
        found = traced(x).numpy()
        with mock.patch.object(dnnl, "library", lambda: None):
            expected = FlatOptimizer([(learned, 1.0)], "adam", 1e-8, None).gradient(loss(x)).numpy()
        assert np.abs(expected).max() > 0.01
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


def test_ctrl_c_in_a_step_that_python_computes_stays_ctrl_c():
    network, x = MLP(128, [128, 128], "relu"), paddle.ones([64, 128])
    (traced := Traced(network, network))(x)
    with (
        mock.patch.object(dnnl.Program, "run", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        traced(x)
    np.testing.assert_allclose(traced(x), network(x), atol=1e-5)


def test_a_graph_does_not_write_over_a_detached_weight():
    layer = paddle.nn.Linear(3, 2)
    before = layer.weight.numpy()
    Traced(lambda x: x @ layer.weight.detach().exp(), layer)(paddle.rand([4, 3]))
    np.testing.assert_array_equal(layer.weight, before)


def test_a_subclass_is_not_traced_as_it_may_keep_state_in_python(train):
    class Counting(DefaultModel):
        calls = 0

        def policy_and_value(self, obs):
            self.calls += 1
            return super().policy_and_value(obs)

    run = train("ppo", "CartPole-v1", model=Counting, steps=64, num_envs=1, rollout_steps=64)
    assert isinstance(run.agent.alg.model, pa.Model) and run.agent.alg.model.calls > 64


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_small_arrays_become_tensors_whole_and_without_a_leak(dtype):
    for array in (np.ones((), dtype), np.arange(6).astype(dtype).reshape(1, 2, 3).T):
        np.testing.assert_array_equal(to_tensor(array).clone().numpy(), array, strict=True)
    before = psutil.Process().memory_info().rss
    for _ in range(50_000):
        to_tensor(array)
    assert psutil.Process().memory_info().rss - before < 1e6
