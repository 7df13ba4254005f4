"""SOAP against a naive version from its paper."""

import numpy as np
import paddle
import pytest
from toys import same_weights

from parl_agents.backend.optimizer import Optimizer, Rule
from parl_agents.backend.soap import LONGEST_SIDE

RATE, EPSILON = 0.01, 1e-3


def optimizer_of(weights, kind="soap", state=None, regularizer=None, **rule):
    attributes = paddle.ParamAttr(regularizer=regularizer)
    parameter = paddle.create_parameter(list(weights.shape), "float32", attr=attributes)
    parameter.set_value(weights.astype(np.float32))
    return parameter, Optimizer({"w": parameter}, {"w": Rule(kind, EPSILON, **rule)}, None, state or {})


def stepped(weights, gradients, **options):
    parameter, optimizer = optimizer_of(weights, **options)
    for gradient in gradients:
        optimizer.step(paddle.to_tensor(gradient.ravel(), "float32"), RATE)
    return parameter.numpy(), optimizer.get_state()


def naive_soap(w, gradients, rotates_rows, decay):
    """SOAP with M in the original basis. When the bases change, and how V follows them, is our choice."""
    rows, columns = w.shape
    left, right, q_left, q_right = (
        np.zeros((rows, rows)),
        np.zeros((columns, columns)),
        np.eye(rows),
        np.eye(columns),
    )
    m, v = np.zeros_like(w), np.zeros_like(w)
    for t, g in enumerate(gradients):
        if t % 4 == 0:
            left, right = 0.96 * left + 0.04 * g @ g.T, 0.96 * right + 0.04 * g.T @ g
        if t in (0, 4, 8, 16, 32) or t % 64 == 0:
            new_left = np.linalg.eigh(left)[1] if rotates_rows else q_left
            new_right = np.linalg.eigh(right)[1]
            v = (new_left.T @ q_left) ** 2 @ v @ (q_right.T @ new_right) ** 2
            q_left, q_right = new_left, new_right
        m = 0.9 * m + 0.1 * g
        v = 0.999 * v + 0.001 * (q_left.T @ g @ q_right) ** 2
        n = q_left.T @ m @ q_right / (1 - 0.9 ** (t + 1)) / (np.sqrt(v / (1 - 0.999 ** (t + 1))) + EPSILON)
        w = (1 - RATE * decay) * w - RATE * q_left @ n @ q_right.T
    return w


@pytest.mark.parametrize(
    ("shape", "decay"), [((4, 4), 0.0), ((5, 1, 2, 2), 0.1), ((LONGEST_SIDE + 1, 3), 0.0)]
)
def test_soap_is_the_papers(shape, decay):
    rng = np.random.default_rng(0)
    weights, gradients = rng.normal(size=shape), rng.normal(size=(200, *shape))
    matrices = weights.reshape(shape[0], -1), gradients.reshape(200, shape[0], -1)
    expected = naive_soap(*matrices, shape[0] <= LONGEST_SIDE, decay)
    np.testing.assert_allclose(
        stepped(weights, gradients, weight_decay=decay)[0].ravel(), expected.ravel(), atol=1e-4
    )


@pytest.mark.parametrize("shape", [(), (5,), (5, 1)])
@pytest.mark.parametrize(
    "regularizer", [None, paddle.regularizer.L1Decay(0.5), paddle.regularizer.L2Decay(0.5)]
)
def test_a_vector_moves_as_with_adam(shape, regularizer):
    rng = np.random.default_rng(0)
    weights, gradients = np.asarray(rng.normal(size=shape)), rng.normal(size=(20, *shape))
    options = {"factor": 0.5, "regularizer": regularizer}
    ours, adams = (stepped(weights, gradients, kind=kind, **options)[0] for kind in ("soap", "adam"))
    np.testing.assert_allclose(ours, adams, atol=1e-6)


def test_weights_without_a_gradient_stay():
    assert (stepped(np.ones((3, 4)), np.zeros((10, 3, 4)))[0] == 1).all()


def test_its_state_continues_exactly():
    rng = np.random.default_rng(0)
    weights, gradients = rng.normal(size=(3, 7)), rng.normal(size=(70, 3, 7))
    half, state = stepped(weights, gradients[:21])
    whole = stepped(weights, gradients)[0]
    assert same_weights({"w": whole}, {"w": stepped(half, gradients[21:], state=state)[0]})
