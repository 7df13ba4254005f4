import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from parl_agents.algorithms import losses
from parl_agents.algorithms.returns import Transitions, gae, vtrace

examples = settings(max_examples=30, deadline=None, derandomize=True, database=None)
fractions = st.floats(0, 1)


@st.composite
def columns(draw):
    """v_tm1, v_t, r, terminated, truncated and log rho of one column, with any episode boundaries."""
    length = draw(st.integers(1, 9))
    v_tm1, v_t, r, log_rho = (draw(arrays(float, length, elements=st.floats(-2, 2))) for _ in range(4))
    terminated, truncated = (draw(arrays(bool, length)) for _ in range(2))
    goes_on = ~(terminated | truncated)[:-1]
    v_t[:-1][goes_on] = v_tm1[1:][goes_on]
    return v_tm1, v_t, r, terminated, truncated, log_rho


def tensors(column):
    *steps, log_rho = (paddle.to_tensor(np.asarray(part)[:, None]) for part in column)
    return Transitions(*steps), log_rho


def flat(estimate):
    return np.array([part.numpy()[:, 0] for part in estimate])


def naive_vtrace(column, gamma, lambda_, rho_bar, pg_rho_bar):
    """Equation 1 of the paper, term by term, within each episode."""
    v, v_next, r, terminated, truncated, log_rho = column
    rho, v_next = np.exp(log_rho), v_next * ~terminated
    ends = terminated | truncated
    ends[-1] = True
    vs = v.copy()
    for s in range(len(v)):
        for t in range(s, s + ends[s:].argmax() + 1):
            traces = np.prod([lambda_ * min(1, rho[i]) for i in range(s, t)])
            vs[s] += gamma ** (t - s) * traces * min(rho_bar, rho[t]) * (r[t] + gamma * v_next[t] - v[t])
    vs_next = np.where(ends, v_next, lambda_ * np.roll(vs, -1) + (1 - lambda_) * v_next)
    return np.minimum(pg_rho_bar, rho) * (r + gamma * vs_next - v), vs


@examples
@given(columns(), fractions, fractions, st.floats(0.5, 3), st.floats(0.5, 3))
@pytest.mark.slow
def test_vtrace_is_the_sum_in_the_paper(column, gamma, lambda_, rho_bar, pg_rho_bar):
    estimate = vtrace(*tensors(column), gamma, lambda_, rho_bar, pg_rho_bar)
    np.testing.assert_allclose(
        flat(estimate), naive_vtrace(column, gamma, lambda_, rho_bar, pg_rho_bar), atol=1e-4
    )


@examples
@given(columns(), fractions, fractions)
def test_vtrace_on_policy_is_gae(column, gamma, lambda_):
    steps, log_rho = tensors(column)
    np.testing.assert_allclose(
        flat(vtrace(steps, 0 * log_rho, gamma, lambda_)), flat(gae(steps, gamma, lambda_)), atol=1e-9
    )


@examples
@given(columns(), columns(), columns(), st.booleans())
def test_nothing_after_a_boundary_reaches_back(before, after, other, by_truncation):
    before[4 if by_truncation else 3][-1] = True
    results = []
    for rest in (after, other):
        steps, log_rho = tensors([np.concatenate(pair) for pair in zip(before, rest, strict=True)])
        both = np.concatenate([flat(vtrace(steps, log_rho, 0.9)), flat(gae(steps, 0.9, 0.8))])
        results.append(both[:, : len(before[0])])
    np.testing.assert_allclose(*results, atol=1e-12)


@pytest.mark.parametrize(
    ("terminated", "truncated", "target"), [(False, True, 10), (True, False, 1), (True, True, 1)]
)
def test_only_termination_zeroes_the_bootstrap(terminated, truncated, target):
    steps, log_rho = tensors(([3.0], [10.0], [1.0], [terminated], [truncated], [0.0]))
    for estimate in (gae(steps, 0.9, 0.5), vtrace(steps, log_rho, 0.9)):
        assert flat(estimate)[:, 0] == pytest.approx([target - 3, target])


def test_clipped_surrogate_stops_earning_only_in_the_favoured_direction():
    log_ratio = paddle.to_tensor([2.0, 0.5, 2.0, 0.5]).log()
    loss = losses.clipped_surrogate(log_ratio, paddle.to_tensor([1.0, 1.0, -1.0, -1.0]), 0.2)
    assert loss.tolist() == pytest.approx([-1.2, -0.5, 2.0, 0.8])


def test_clipped_value_error_takes_the_worse_of_two():
    values, old, targets = paddle.to_tensor([[1.0, -1.0], [0.0, 0.0], [1.0, 1.0]])
    assert losses.clipped_value_error(values, old, targets, 0.5).tolist() == pytest.approx([0.125, 2.0])


@pytest.mark.parametrize(
    ("x", "valid", "expected"),
    [([1, 3, 99], [1, 1, 0], [-1, 1]), ([5], [1], [0]), ([77.7] * 7, [1] * 7, [0] * 7)],
)
def test_standardize_ignores_padding_and_survives_no_spread(x, valid, expected):
    weights = losses.mean_weights(paddle.to_tensor(valid, "bool"))
    result = losses.standardize(paddle.to_tensor(x, "float32"), weights)
    assert result.tolist()[: len(expected)] == pytest.approx(expected, abs=1e-4)
