"""Each fast path against Paddle's stock way."""

import copy
import functools
from unittest import mock

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from paddle import nn
from toys import Strict

import parl_agents as pa
from parl_agents.backend import dnnl, layers, modes, tensors
from parl_agents.backend.layers import Linear
from parl_agents.models import Conv2D, DefaultModel
from parl_agents.models.layers import MLP


def assert_same_values_and_gradients(fast, stock, x, fused=True):
    results = []
    for layer in (fast, stock):
        leaf = paddle.to_tensor(x, stop_gradient=False)
        with mock.patch.object(dnnl.Program, "run", autospec=True, side_effect=dnnl.Program.run) as run:
            y = layer(leaf)
        assert run.called == (fused and layer is fast)
        (y * paddle.sin(paddle.arange(y.size, dtype="float32")).reshape(y.shape)).sum().backward()
        results.append([y, leaf.grad, *(parameter.grad for parameter in layer.parameters())])
    for got, expected in zip(*results, strict=True):
        np.testing.assert_allclose(
            got.numpy(), expected.numpy(), atol=1e-4 * max(1, float(expected.abs().max()))
        )


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "padding"),
    [
        ((70, 4, 42, 42), 4, 2, 0),
        ((3, 4, 84, 84), 8, 4, 0),
        ((2, 5, 9, 9), 3, 1, 1),
        ((1, 1, 11, 14), 3, 2, 0),
        ((33, 2, 13, 10), (5, 2), (3, 1), 2),
        ((2, 3, 10, 10), 1, 3, 0),
        ((2, 3, 4, 4), 4, 2, 0),
        ((3, 1, 7, 12), (2, 6), (1, 3), 0),
        ((1, 1, 5, 2), (1, 2), 2, 0),
    ],
)
@pytest.mark.parametrize("folding", [False, True])
def test_convolution(shape, kernel, stride, padding, relu, folding, monkeypatch):
    monkeypatch.setattr(dnnl, "has_avx512", lambda: folding)
    monkeypatch.setattr(
        layers.FusedPass, "_plans", layers._PlanCache()
    )  # No plan of the other kind is reused.
    fast = Conv2D(shape[1], 6, kernel, stride, padding, relu=relu)
    fast.bias.set_value(paddle.randn([6]))
    stock = nn.Conv2D(shape[1], 6, kernel, stride, padding)
    stock.set_state_dict(fast.state_dict())
    x = np.random.randn(*shape).astype(np.float32)
    assert_same_values_and_gradients(fast, nn.Sequential(stock, nn.ReLU()) if relu else stock, x)


class WithoutOneDNN(nn.Layer):
    def __init__(self, layer):
        super().__init__()
        self.layer = copy.deepcopy(layer)

    def forward(self, x):
        with modes.running(modes.Mode(stock=True)):
            return self.layer(x)


def trunk(encoder, **settings):
    space = spaces.Box(0, 255, (4, 40, 44), np.uint8)
    return DefaultModel(space, spaces.Discrete(3), encoder=encoder, **settings).trunk


@pytest.mark.parametrize("cores", [1, 3])
@pytest.mark.parametrize("encoder", ["small", "nature", "resnet"])
def test_whole_encoders_agree_with_the_stock_layers_on_any_number_of_cores(encoder, cores, monkeypatch):
    monkeypatch.setattr(layers, "cores", lambda: cores)
    monkeypatch.setattr(layers, "_LEAST_FOR_A_THREAD", 1)
    monkeypatch.setattr(layers, "_MOST_ROWS", 2)
    fast, x = trunk(encoder), np.random.randn(5, 4, 40, 44).astype(np.float32)
    assert_same_values_and_gradients(fast, stock := WithoutOneDNN(fast), x)
    with paddle.no_grad():
        np.testing.assert_allclose(fast(paddle.to_tensor(x)), stock(paddle.to_tensor(x)), atol=1e-4)


def test_batches_of_many_sizes_do_not_pile_up_memory(monkeypatch):
    monkeypatch.setattr(layers, "_MOST_IDLE_BYTES", 20e6)
    fast = trunk("small")
    for batch in range(100, 112):
        fast(paddle.zeros([batch, 4, 40, 44])).sum().backward()
    assert 0 < sum(plan.size for _, plan in layers.FusedPass._plans._plans) <= 20e6


def test_weights_on_another_device_never_reach_onednn(fast_paths):
    layer, x = Conv2D(2, 3, 3), paddle.ones([1, 2, 5, 5])
    on_gpu = mock.Mock(is_cpu_place=lambda: False)
    with mock.patch.object(type(layer.weight), "place", on_gpu, create=True):
        stock = layer(x)
    assert not fast_paths["oneDNN"]
    np.testing.assert_allclose(layer(x), stock, atol=1e-5)
    assert fast_paths["oneDNN"]


@pytest.mark.parametrize(("layer", "device"), [(nn.Linear(4, 64), "cpu"), (nn.Conv2D(1, 1, 3), "gpu")])
def test_auto_takes_a_gpu_only_for_a_large_model(monkeypatch, layer, device):
    chosen = []
    monkeypatch.setattr(tensors, "gpu_count", lambda: 1)
    monkeypatch.setattr(paddle, "set_device", chosen.append)
    tensors.choose_device("auto", lambda: [layer])
    assert chosen[-1] == device


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [("a2c", {}), ("dqn", {"learning_starts": 8, "minibatch_size": 4, "buffer_size": 100})],
)
@pytest.mark.slow
def test_frames_go_to_a_gpu_as_uint8(train, monkeypatch, algorithm, settings):
    def run():
        env = functools.partial(Strict, spaces.Box(0, 255, (1, 42, 42), np.uint8, 0), spaces.Discrete(2))
        tiny = {"steps": 16, "num_envs": 2, "rollout_steps": 4, "compile": False, "encoder": "small"}
        return train(algorithm, env, **tiny, **settings).agent.get_weights()

    def to_tensor(data, *arguments, **keywords):
        if isinstance(data, np.ndarray) and data.shape[-2:] == (42, 42) and data.ndim > 3:
            uploads.add(data.dtype.name)
        return stock(data, *arguments, **keywords)

    on_cpu, uploads, stock = run(), set(), paddle.to_tensor
    monkeypatch.setattr(tensors, "uses_gpu", lambda: True)
    monkeypatch.setattr(paddle, "to_tensor", to_tensor)
    for name, array in run().items():
        np.testing.assert_allclose(array, on_cpu[name], atol=1e-5)
    assert uploads == {"uint8"}


def test_two_passes_that_wait_for_their_gradients_keep_their_own_activations():
    class Twice(nn.Sequential):
        def forward(self, x):
            return self[0](self[0](x)) + self[0](x.T.contiguous().T * 2)

    fast = Twice(MLP(200, [200, 200], "relu"))
    assert_same_values_and_gradients(fast, WithoutOneDNN(fast), np.random.randn(64, 200).astype(np.float32))


def test_mixed_precision_is_close_in_training_and_exact_afterwards():
    fast, x = trunk("nature", precision="mixed"), paddle.randn([8, 4, 40, 44])
    stock, results = WithoutOneDNN(fast), []
    for layer in (fast, stock):
        with modes.running(modes.Mode(mixed=True)):
            (y := layer(x)).square().sum().backward()
        results.append([y, *(parameter.grad for parameter in layer.parameters())])
    errors = [float((got - wanted).norm() / wanted.norm()) for got, wanted in zip(*results, strict=True)]
    assert max(errors) < 0.1 and (errors[0] > 1e-4) == dnnl.has_bfloat16()
    np.testing.assert_allclose(fast(x), stock(x), atol=1e-4)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: Conv2D(3, 4, 5), [1, 2, 9, 9]),
        (lambda: Conv2D(3, 4, 5), [1, 3, 4, 9]),
        (lambda: Linear(999, 999), [4, 9]),
    ],
)
def test_a_wrong_shape_never_reaches_the_library(layer, shape):
    with pytest.raises(pa.InputError, match="takes"):
        layer()(paddle.zeros(shape))


@pytest.mark.parametrize("batch", [1, 7, 300])
@pytest.mark.parametrize("inputs", [5, 900])
def test_linear(batch, inputs):
    fast, stock = Linear(inputs, 300), nn.Linear(inputs, 300)
    fast.bias.set_value(paddle.randn([300]))
    stock.set_state_dict(fast.state_dict())
    assert_same_values_and_gradients(
        fast, stock, np.random.randn(batch, inputs).astype(np.float32), fused=inputs > 5 and batch > 1
    )


@pytest.mark.parametrize("batch", [1, 33, 256])
@pytest.mark.parametrize("widths", [(1, 40, 1), (4, 256, 1), (7, 1, 70)])
def test_layers_with_a_single_row_or_column(batch, widths, monkeypatch):
    monkeypatch.setattr("parl_agents.backend.layers._LEAST_FOR_A_CALL", 0)
    fast = MLP(widths[0], widths[1:2], "relu", Linear(*widths[1:]))
    fast.layers[0].bias.set_value(paddle.ones([widths[1]]))
    assert_same_values_and_gradients(
        fast, WithoutOneDNN(fast), np.random.randn(batch, widths[0]).astype(np.float32)
    )


def test_a_convolution_whose_weights_were_replaced_uses_them():
    layer, x = Conv2D(2, 3, 3), paddle.randn([2, 2, 5, 5])
    layer.weight, layer.bias = layer.create_parameter([1, 2, 3, 3]), None
    np.testing.assert_allclose(layer(x), nn.functional.conv2d(x, layer.weight), atol=1e-5)


def test_a_gradient_passes_through_a_frozen_linear_layer():
    layer, x = Linear(3, 2), paddle.to_tensor(np.ones((1, 3), np.float32), stop_gradient=False)
    layer.weight.stop_gradient = layer.bias.stop_gradient = True
    layer(x).sum().backward()
    np.testing.assert_allclose(x.grad[0], layer.weight.sum(1), rtol=1e-6)
