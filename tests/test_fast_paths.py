"""Each fast path against Paddle's stock way."""

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from paddle import nn

import parl_agents as pa
from parl_agents._runtime import mkl_kernels
from parl_agents.algorithms.optimizer import FlatOptimizer
from parl_agents.models import Conv2D, DefaultModel, linear, patches, threads
from parl_agents.models.linear import Linear


def assert_same_values_and_gradients(fast, stock, x):
    results = []
    for layer in (fast, stock):
        leaf = paddle.to_tensor(x, stop_gradient=False)
        y = layer(leaf)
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
    ],
)
def test_convolution(shape, kernel, stride, padding, relu):
    fast = Conv2D(shape[1], 6, kernel, stride, padding, relu=relu)
    fast.bias.set_value(paddle.randn([6]))
    stock = nn.Conv2D(shape[1], 6, kernel, stride, padding)
    stock.set_state_dict(fast.state_dict())
    x = np.random.randn(*shape).astype(np.float32)
    assert_same_values_and_gradients(fast, nn.Sequential(stock, nn.ReLU()) if relu else stock, x)


@pytest.mark.parametrize("encoder", ["small", "nature", "resnet"])
def test_whole_encoders_agree_with_the_stock_layers(encoder, monkeypatch):
    space = spaces.Box(0, 255, (4, 40, 44), np.uint8)
    fast, stock = (DefaultModel(space, spaces.Discrete(3), encoder=encoder).trunk for _ in range(2))
    stock.set_state_dict(fast.state_dict())
    for layer in stock.sublayers():
        if isinstance(layer, Conv2D):
            activation = nn.functional.relu if layer._relu else paddle.assign
            monkeypatch.setattr(
                layer, "forward", lambda x, layer=layer, f=activation: f(nn.Conv2D.forward(layer, x))
            )
    assert_same_values_and_gradients(fast, stock, np.random.randn(3, 4, 40, 44).astype(np.float32))


def test_threads_do_not_change_the_result(monkeypatch):
    x, kernel, dy = (
        np.random.randn(*shape).astype(np.float32) for shape in [(99, 8, 8, 2), (4, 4, 2, 3), (99, 3, 3, 3)]
    )
    alone = patches.backward(x, kernel, (2, 2), dy, None, True)
    monkeypatch.setattr(threads, "_LEAST_COST", 0)
    monkeypatch.setattr(threads, "cores", lambda: 3)
    for got, expected in zip(patches.backward(x, kernel, (2, 2), dy, None, True), alone, strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("batch", [1, 3, 7, 300])
def test_linear(batch, monkeypatch):
    monkeypatch.setattr(linear, "_LARGE", 100)
    fast, stock = Linear(5, 3), nn.Linear(5, 3)
    fast.bias.set_value(paddle.randn([3]))
    stock.set_state_dict(fast.state_dict())
    assert_same_values_and_gradients(fast, stock, np.random.randn(batch, 5).astype(np.float32))


@pytest.mark.parametrize("kind", ["adam", "rmsprop"])
def test_flat_optimizer_follows_the_stock_one_even_when_weights_are_set(kind):
    fast, stock = (nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)) for _ in range(2))
    flat = FlatOptimizer([(fast.parameters(), 1.0)], kind, 1e-5, 0.5)
    options = {"parameters": stock.parameters(), "grad_clip": nn.ClipGradByGlobalNorm(0.5)}
    plain = (
        paddle.optimizer.Adam(0.01, epsilon=1e-5, **options)
        if kind == "adam"
        else paddle.optimizer.RMSProp(0.01, 0.99, 1e-10, **options)
    )
    for step in range(6):
        if step % 3 == 0:
            stock[0].weight.set_value(paddle.randn([4, 8]))
            fast.set_state_dict(stock.state_dict())
        x = paddle.randn([5, 4])
        flat.step(flat.gradient(fast(x).square().sum()), 0.01)
        stock(x).square().sum().backward()
        plain.step()
        plain.clear_grad()
        for got, expected in zip(fast.parameters(), stock.parameters(), strict=True):
            np.testing.assert_allclose(got.numpy(), expected.numpy(), atol=1e-5)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    layer = nn.Linear(2, 2)
    before, flat = layer.weight.numpy(), FlatOptimizer([(layer.parameters(), 1.0)], "adam", 1e-8, None)
    with pytest.raises(pa.TrainingError, match="not finite"):
        flat.step(flat.gradient(layer(paddle.full([1, 2], np.nan)).sum()), 0.1)
    np.testing.assert_array_equal(layer.weight.numpy(), before)


@pytest.mark.parametrize(
    ("vendor", "flags", "kernels"),
    [
        ("AuthenticAMD", "avx2 fma avx512f avx512cd avx512bw avx512dq avx512vl", "7"),
        ("AuthenticAMD", "avx2 fma avx512f", "5"),
        ("AuthenticAMD", "avx fma", None),
        ("GenuineIntel", "avx2 fma", None),
    ],
)
def test_mkl_kernels_are_only_those_that_an_amd_cpu_has(vendor, flags, kernels):
    assert mkl_kernels(f"vendor_id\t: {vendor}\nflags\t\t: {flags}\n\n") == kernels
