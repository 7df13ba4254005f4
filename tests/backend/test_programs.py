"""Rewritten graphs against stock eager Paddle, on drawn models and batches."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from paddle import nn

from parl_agents.backend import graphs, modes, programs
from parl_agents.backend.engine import finish, value_and_grad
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
    monkeypatch.setattr(programs, "_LEAST_FOR_A_BRANCH", 0.0)
    monkeypatch.setattr(graphs, "cores", lambda: 2)


def compare(owner, rows):
    """Hold the graph against stock Paddle on new batches and weights, and return its number of branches."""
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
    return len(graph._branches)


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
    ("shared", "loss", "branches"),
    [([], "sum", 2), (["tanh"], "weighted", 2), (["ours"], "sum", 0), ([], "product", 0)],
)
def test_only_networks_whose_gradients_are_independent_run_side_by_side(
    branches_always, shared, loss, branches
):
    assert compare(Owner(shared, ["tanh", "gate"], ["residual"], loss), 5) == branches


@pytest.mark.slow
def test_a_run_ends_with_the_same_weights_with_branches_and_without(train, monkeypatch, branches_always):
    options = {"steps": 128, "num_envs": 4, "rollout_steps": 4, "epochs": 2, "memory": "gru"}
    cut, original = [], programs.optimized
    monkeypatch.setattr(programs, "optimized", lambda *given: cut.append(original(*given)) or cut[-1])
    two = train("ppo", "CartPole-v1", **options).agent.get_weights()
    assert any(1 in parts for parts in cut)
    monkeypatch.setattr(graphs, "cores", lambda: 1)
    np.testing.assert_equal(train("ppo", "CartPole-v1", **options).agent.get_weights(), two)
