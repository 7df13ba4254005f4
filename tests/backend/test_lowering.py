"""Graphs against stock eager Paddle: each operation, and drawn models and batches."""

import math
from unittest import mock

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from paddle import nn

from parl_agents.backend import modes, process, sessions
from parl_agents.backend.engine import finish, value_and_grad
from parl_agents.errors import TrainingError
from parl_agents.models.layers import linear

pytestmark = pytest.mark.filterwarnings("error:.*eagerly")
WIDTH = 6


class Residual(nn.Layer):
    def __init__(self):
        super().__init__()
        self.inner = linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.inner(x).tanh()


class Gate(nn.Layer):
    def __init__(self):
        super().__init__()
        self.both = nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x):
        value, gate = self.both(x).reshape([-1, 2, WIDTH]).unbind(1)
        return value * F.sigmoid(gate)


class Masked(nn.Layer):
    def forward(self, x):
        return paddle.where(x > 0.3, x, paddle.zeros_like(x)) * paddle.ones([WIDTH]).cumsum()


LAYERS = {
    "ours": lambda: linear(WIDTH, WIDTH),
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "no bias": lambda: nn.Linear(WIDTH, WIDTH, bias_attr=False),
    "norm": lambda: nn.LayerNorm(WIDTH, epsilon=1e-3),
    "tanh": nn.Tanh,
    "gelu": nn.GELU,
    "softmax": nn.Softmax,
    "residual": Residual,
    "gate": Gate,
    "masked": Masked,
}
LOSSES = {
    "sum": lambda a, b, y: (a - y).square().mean() + 0.5 * (b * y).sum(),
    "weighted": lambda a, b, y: (y.abs() * (F.log_softmax(a) - (b - y).square())).sum(),
    "detached": lambda a, b, y: (a * b.detach()).mean() - (b * y).flatten().unsqueeze(0).mean(),
    "product": lambda a, b, y: (a * b).mean() + paddle.minimum(a, y).mean(),
    "first only": lambda a, b, y: (a * paddle.arange(WIDTH, dtype="float32")).mean(),
}


class Owner:
    def __init__(self, shared, actor, critic, loss):
        def chain(names):
            return nn.Sequential(*[LAYERS[name]() for name in names])

        self.shared, self.actor, self.critic = map(chain, (shared, ["ours", *actor], [*critic, "ours"]))
        self.combine = LOSSES[loss]
        self.parameters = [*self.shared.parameters(), *self.actor.parameters(), *self.critic.parameters()]

    def loss(self, batch):
        features = self.shared(batch["x"])
        a, b = self.actor(features), self.critic(features)
        return self.combine(a, b, batch["y"]), {
            "a": a,
            "b": b.mean(),
            "y": batch["y"],
            "one": paddle.ones([]),
        }


@pytest.fixture
def branches_always(monkeypatch):
    monkeypatch.setattr(sessions, "_LEAST_FOR_A_BRANCH", 0.0)


def compare(owner, rows):
    """Hold the graph against stock Paddle on new batches and weights, and return its number of sessions."""
    compiled = value_and_grad(owner.loss, owner.parameters, owner=owner)
    for _ in range(3):
        batch = {"x": paddle.randn([rows, WIDTH]), "y": paddle.randn([rows, WIDTH])}
        [((loss, metrics), gradient)] = finish([graph := compiled.graph(batch)])
        with modes.running(modes.Mode(stock=True)):
            (stock_loss, stock_metrics), expected = value_and_grad(owner.loss, owner.parameters)(batch)
        np.testing.assert_allclose(gradient, expected, atol=1e-5 * (1 + np.abs(expected.numpy()).max()))
        for name, value in (stock_metrics | {"loss": stock_loss}).items():
            np.testing.assert_allclose((metrics | {"loss": loss})[name], value, rtol=1e-4, atol=1e-4)
        for parameter in owner.parameters:
            parameter.set_value(parameter + 0.1 * paddle.randn(parameter.shape))
    return len(graph._program._sessions)


@pytest.mark.slow
def test_a_compiled_step_equals_an_eager_one(branches_always):
    chains = st.lists(st.sampled_from(list(LAYERS)), max_size=3)

    @settings(max_examples=60, deadline=None, derandomize=True, phases=[Phase.generate])
    @given(
        st.just([]) | chains,
        chains,
        chains,
        st.sampled_from(list(LOSSES)),
        st.sampled_from([1, 2, WIDTH, 17]),
    )
    def check(shared, actor, critic, loss, rows):
        paddle.seed(rows)
        compare(Owner(shared, actor, critic, loss), rows)

    check()


@pytest.mark.parametrize(
    ("shared", "loss", "count"),
    [([], "sum", 3), (["tanh"], "weighted", 4), (["ours"], "detached", 1), ([], "product", 1)],
)
def test_only_networks_whose_gradients_are_independent_run_side_by_side(branches_always, shared, loss, count):
    assert compare(Owner(shared, ["tanh", "gate"], ["residual"], loss), 5) == count


@pytest.mark.slow
def test_a_run_ends_with_the_same_weights_on_one_core_and_on_two(train, monkeypatch, branches_always):
    options = {"steps": 128, "num_envs": 4, "rollout_steps": 4, "epochs": 2, "memory": "gru"}
    weights = []
    for cores in (2, 1):
        monkeypatch.setattr(process, "cores", asked := mock.Mock(return_value=cores))
        weights.append(train("ppo", "CartPole-v1", **options).agent.get_weights())
        assert asked.called
    np.testing.assert_equal(*weights)


def rows(x):
    return x.argmax(-1)


def unit(x):
    return x / 4 + 0.5


ACTIVATIONS = "relu tanh sigmoid gelu silu elu selu leaky_relu softplus softmax log_softmax mish hardswish"
ACTIVATIONS += " relu6 hardtanh log_sigmoid softsign normalize hardsigmoid"
OF_ANY = "exp square abs expm1 erf sin cos sum mean max min amax amin std var logsumexp cumsum norm sign tril"
OF_ANY += " triu flatten t"
OF_A_SHARE = "log sqrt rsqrt log1p lgamma digamma logit reciprocal atanh"
ALONG_AN_AXIS = "sum mean max min amax logsumexp cumsum"
OF_TWO = "add subtract multiply minimum maximum"
COMPARISONS = "equal not_equal less_than less_equal greater_than greater_equal"
OPERATIONS = {
    **{name: lambda x, w, f=name: getattr(F, f)(x) for name in ACTIVATIONS.split()},
    **{name: lambda x, w, f=name: getattr(paddle, f)(x) for name in OF_ANY.split()},
    **{name: lambda x, w, f=name: getattr(paddle, f)(unit(x)) for name in OF_A_SHARE.split()},
    **{
        f"{name} along {axis}": lambda x, w, f=name, axis=axis: getattr(paddle, f)(x.reshape([2, 4, 6]), axis)
        for name in ALONG_AN_AXIS.split()
        for axis in (0, -1)
    },
    **{name: lambda x, w, f=name: getattr(paddle, f)(x, w[0]) for name in OF_TWO.split()},
    **{
        name: lambda x, w, f=name: x * getattr(paddle, f)(x, w[0]).astype("float32")
        for name in COMPARISONS.split()
    },
    "divide": lambda x, w: x[:, :1] / unit(w[0]),
    "power": lambda x, w: x**2 + x**3 + unit(x) ** w[0] + paddle.pow(unit(x), 0.3),
    "round": lambda x, w: x * ((1.3 * x).floor() + (1.3 * x).ceil()).detach(),
    "clip": lambda x, w: x.clip(-1, 1) + x.clip(max=0.5) + x.clip(min=w[0, 0].detach()),
    "where": lambda x, w: paddle.where(((x > 0) & (x < 1)) | ~(x > -1), x, w[0]),
    "where of flags": lambda x, w: x * paddle.where(x > 0, x > 1, x < -1).astype("float32"),
    "any and all": lambda x, w: x[:, 0] * ((x > 1).any(1) ^ (x > -1.5).all(1)).astype("float32"),
    "is finite": lambda x, w: paddle.where((1 / x).isfinite() & ~x.isnan() & ~x.isinf(), x, w[0]),
    "integers": lambda x, w: x[:, 0] * (2 * x.argmin(1) - rows(x) + 1).astype("float32"),
    "softplus with a beta": lambda x, w: F.softplus(30 * x, beta=2),
    "small numbers": lambda x, w: 1e6 * ((1e-6 * x).expm1() + (1e-6 * x).log1p()),
    "addmm": lambda x, w: paddle.addmm(w[0], x, w, beta=0.5, alpha=2.0) + paddle.addmm(x, x, w),
    "matmul": lambda x, w: paddle.matmul(x, w, transpose_y=True) + paddle.matmul(x.T, w, transpose_x=True),
    "vectors": lambda x, w: (x @ w[0]).sum() + w[1] @ w + w[2] @ w[3],
    "batched": lambda x, w: paddle.matmul(y := x.reshape([2, 4, 6]) @ w, y, transpose_y=True),
    "bmm": lambda x, w: paddle.bmm(x.unsqueeze(0), w.unsqueeze(0)).squeeze(0),
    "layer norm": lambda x, w: F.layer_norm(x, 6, w[0], w[1]),
    "dropout": lambda x, w: (
        F.dropout(x, training=False) + F.dropout(x, 0.3, training=False, mode="downscale_in_infer")
    ),
    "huber": lambda x, w: F.smooth_l1_loss(x[:6], w, reduction="none"),
    "losses": lambda x, w: F.mse_loss(x[:6], w) + F.l1_loss(x[:6], w),
    "embedding": lambda x, w: F.embedding(rows(x).reshape([2, 4]), w) + F.embedding(rows(x)[:4], w, 1),
    "gather": lambda x, w: paddle.gather(w, rows(x)) + paddle.index_select(w, rows(x), 1).T + w[rows(x)],
    "take along": lambda x, w: paddle.take_along_axis(x, rows(x).unsqueeze(1), 1),
    "pairs": lambda x, w: x[paddle.arange(8), rows(x)],
    "scatter": lambda x, w: paddle.put_along_axis(x * 2, rows(x).unsqueeze(1), x[:, :1], 1, "add"),
    "index add": lambda x, w: paddle.index_add(w * 2, rows(x), 0, x),
    "masked fill": lambda x, w: x.masked_fill(w[0] > 0, -3.0),
    "far logits": lambda x, w: F.log_softmax(paddle.where(w[0] > 1, paddle.full([6], -math.inf), 100 * x)),
    "cross-entropy": lambda x, w: F.cross_entropy(x, x.argmin(1), ignore_index=1, reduction="none"),
    "soft labels": lambda x, w: F.cross_entropy(x[:6], F.softmax(w).detach(), soft_label=True),
    "normal": lambda x, w: paddle.distribution.Normal(0.0, 1.0).log_prob(x),
    "one hot": lambda x, w: F.one_hot(rows(x), 6) * x,
    "split": lambda x, w: x.split(3, -1)[1] * x.split([1, -1, 3], 1)[1] + x.chunk(3, 1)[2],
    "stack": lambda x, w: paddle.stack(x.unbind(0)[::-1]) + paddle.stack(x.unbind(1), -1),
    "concat": lambda x, w: paddle.concat([paddle.concat([x, w]), paddle.ones([14, 1])], -1),
    "slices": lambda x, w: x[1:-1, 2] + x[-6:, :1].flatten() + w[::-1, 0] + x[::3, 1::3].flatten(),
    "tile": lambda x, w: x.tile([2, 1, 2]) + w[:1, :1].expand([2, 8, 12]) + w[0, 0].expand_as(x)[:, :1],
    "transpose": lambda x, w: x.reshape([2, -1, 6]).transpose([2, 0, 1]),
    "pad": lambda x, w: F.pad(x, [0, 1, 2, 0], value=3.0),
    "constants": lambda x, w: w * paddle.eye(6) + paddle.arange(1, 13, 2.0) * paddle.to_tensor([2.0]),
    "noise": lambda x, w: (
        x * paddle.randn([6])
        + paddle.uniform([8, 1], min=2, max=3)
        + paddle.randint(0, 9, [6]).astype(x.dtype)
    ),
    "noise in between": lambda x, w: x * paddle.standard_gamma(unit(w[0]).detach()) + paddle.rand([6]),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_and_its_gradient_equal_eager_paddles(name):
    """The inputs are halves, so that there are ties, zeros, and numbers on the edges of a clip."""
    owner = Holder(np.random.default_rng(0).integers(-3, 4, (14, 6)) / 2, OPERATIONS[name])
    parameters = owner.layer.parameters()
    graph, eager = (value_and_grad(owner.loss, parameters, owner=one) for one in (owner, None))
    results = []
    for function in (graph, eager):
        paddle.seed(1)
        (_, y), gradient = function(())
        results.append((y, gradient.numpy(), paddle.rand([2]).numpy()))
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-5, strict=True)


class Holder:
    def __init__(self, numbers, function):
        made = [
            paddle.create_parameter(
                list(part.shape), "float32", default_initializer=nn.initializer.Assign(part)
            )
            for part in (numbers[:8], numbers[8:])
        ]
        self.layer, self.function = nn.ParameterList(made), function

    def loss(self, batch):
        y = self.function(*self.layer.parameters())
        return (y.flatten() * paddle.arange(math.prod(y.shape), dtype="float32").cos()).sum(), y


@pytest.mark.parametrize("index", [-1, 6])
@pytest.mark.parametrize("look_up", [F.embedding, lambda index, w: F.one_hot(index, 6) @ w])
def test_an_index_out_of_range_raises_in_a_graph(look_up, index):
    owner = Holder(np.ones((14, 6)), None)
    step = value_and_grad(
        lambda at: look_up(*at, owner.layer[1]).sum(), owner.layer.parameters(), owner=owner
    )
    assert step([paddle.to_tensor([5])])[0] == 6
    with pytest.raises(TrainingError, match="negative or too large"):
        step([paddle.to_tensor([index])])


def test_an_operation_that_graphs_lack_runs_eagerly():
    owner = Holder(np.random.default_rng(0).normal(size=(14, 6)), lambda x, w: x.sort())
    with pytest.warns(UserWarning, match="runs eagerly: graphs lack Paddle's operation argsort"):
        (_, y), _ = value_and_grad(owner.loss, owner.layer.parameters(), owner=owner)(())
    np.testing.assert_array_equal(y, np.sort(owner.layer[0].numpy()))
