"""Each distribution against SciPy."""

import numpy as np
import paddle
import pytest
from scipy import integrate, special, stats

from parl_agents.models import distributions as d


def tensor(values, dtype="float32"):
    return paddle.to_tensor([values], dtype)


class SquashedReference(stats.rv_continuous):
    """4 + 6 tanh(x) for a Gaussian x."""

    def _argcheck(self, mean, spread):
        return spread > 0

    def _pdf(self, y, mean, spread):
        unit = (y - 4) / 6
        return stats.norm.pdf(np.arctanh(unit), mean, spread) / (6 * (1 - unit**2))

    def _cdf(self, y, mean, spread):
        return stats.norm.cdf(np.arctanh((y - 4) / 6), mean, spread)


CONTINUOUS = {
    "gaussian": (lambda a, b: d.Gaussian(a, b), stats.norm, (0.3, 0.7), (-0.2, 1.1), 0.3),
    "squashed": (
        lambda a, b: d.SquashedGaussian(a, b, -2.0, 10.0),
        SquashedReference(a=-2, b=10),
        (0.3, 0.7),
        (-0.2, 0.9),
        4 + 6 * np.tanh(0.3),
    ),
    "beta": (
        lambda a, b: d.Beta(a, b, -2.0, 10.0),
        lambda a, b: stats.beta(a, b, -2, 12),
        (2.0, 4.0),
        (3.0, 1.5),
        1.0,
    ),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous(name):
    make, reference, ours, theirs, mode = CONTINUOUS[name]
    p, q = (make(*(tensor([value] * 2) for value in pair)) for pair in (ours, theirs))
    rp, rq = reference(*ours), reference(*theirs)
    ends = rp.ppf([1e-9, 1 - 1e-9])
    assert p.log_prob(tensor([0.5, 1.5])).item() == pytest.approx(rp.logpdf([0.5, 1.5]).sum(), abs=1e-4)
    assert p.entropy().item() == pytest.approx(2 * rp.entropy(), abs=1e-4)
    assert p.kl(q).item() == pytest.approx(
        2 * integrate.quad(lambda x: rp.pdf(x) * (rp.logpdf(x) - rq.logpdf(x)), *ends)[0], abs=1e-3
    )
    assert p.mode()[0].tolist() == pytest.approx([mode] * 2, abs=1e-5)

    parameters = [paddle.full([3000, 1], value) for value in ours]
    parameters[0].stop_gradient = False
    samples = make(*parameters).sample()
    assert samples.stop_gradient
    assert stats.kstest(samples.numpy()[:, 0], rp.cdf).pvalue > 0.001


@pytest.mark.parametrize("name", ["squashed", "beta"])
def test_an_action_on_its_bound_has_a_finite_density(name):
    make, _, ours, *_ = CONTINUOUS[name]
    assert np.isfinite(make(*(tensor([value] * 2) for value in ours)).log_prob(tensor([-2.0, 10.0])).item())


def test_a_free_scale_is_the_same_as_one_for_each_state():
    loc, scale, action = paddle.randn([3, 4, 2]), paddle.to_tensor([0.5, 2.0]), paddle.randn([3, 4, 2])
    free, full = d.Gaussian(loc, scale), d.Gaussian(loc, scale.tile([3, 4, 1]))
    assert paddle.allclose(free.log_prob(action), full.log_prob(action))
    assert paddle.allclose(free.entropy(), full.entropy())
    assert paddle.equal_all(free.parameters()["scale"], full.parameters()["scale"])


def test_logits_are_not_weights():
    assert d.Categorical(tensor([0.0, np.log(3)])).probs()[0].tolist() == pytest.approx([0.25, 0.75])


@pytest.mark.parametrize(
    ("make", "choices", "action"),
    [
        (d.Categorical, lambda x: [special.softmax(x)], 2),
        (
            lambda x: d.MultiCategorical(x, [2, 3]),
            lambda x: [special.softmax(x[:2]), special.softmax(x[2:])],
            [1, 2],
        ),
        (d.Bernoulli, lambda x: [[1 - p, p] for p in special.expit(x)], [1.0, 0.0, 0.0, 1.0, 1.0]),
    ],
)
def test_discrete(make, choices, action):
    ours, theirs = np.random.randn(2, 5)
    p, rp, rq = make(tensor(ours)), choices(ours), choices(theirs)
    chosen = [probs[int(i)] for probs, i in zip(rp, np.ravel(action), strict=True)]
    assert p.log_prob(paddle.to_tensor([action])).item() == pytest.approx(np.log(chosen).sum(), abs=1e-5)
    assert p.entropy().item() == pytest.approx(sum(map(stats.entropy, rp)), abs=1e-5)
    assert p.kl(make(tensor(theirs))).item() == pytest.approx(sum(map(stats.entropy, rp, rq)), abs=1e-5)
    assert p.mode().flatten().tolist() == list(map(np.argmax, rp))
    samples = make(tensor(ours).tile([4000, 1])).sample().numpy().reshape(4000, -1).astype(int)
    for column, probs in zip(samples.T, rp, strict=True):
        assert (
            stats.chisquare(np.bincount(column, minlength=len(probs)), 4000 * np.array(probs)).pvalue > 0.001
        )


def test_deterministic():
    p = d.Deterministic(tensor([1.0, 2.0]))
    assert p.sample().tolist() == p.mode().tolist() == p.parameters()["loc"].tolist() == [[1.0, 2.0]]
    assert [p.log_prob(tensor(action)).item() for action in ([1.0, 2.0], [1.0, 3.0])] == [0.0, -np.inf]
    assert p.entropy().tolist() == p.kl(p).tolist() == [0.0]


def test_a_nest_is_the_product_of_its_parts():
    def nest():
        parts = (
            d.Categorical(paddle.randn([4, 3])),
            d.Gaussian(paddle.randn([4, 2]), paddle.rand([4, 2]) + 0.1),
        )
        return d.Nested({"a": parts[0], "b": (parts[1],)}), parts

    (p, (p0, p1)), (q, (q0, q1)) = nest(), nest()
    action = p.sample()
    assert paddle.allclose(p.log_prob(action), p0.log_prob(action["a"]) + p1.log_prob(action["b"][0]))
    assert paddle.allclose(p.entropy(), p0.entropy() + p1.entropy())
    assert paddle.allclose(p.kl(q), p0.kl(q0) + p1.kl(q1))
    assert paddle.equal_all(p.mode()["b"][0], p1.loc)
    assert (list(p.parameters()["a"]), list(p.parameters()["b"][0])) == (["logits"], ["loc", "scale"])


def test_a_mask_renormalises_and_keeps_gradients_finite():
    logits = paddle.to_tensor([[50.0, 0.0, 0.0], [1.0, 2.0, 3.0]], stop_gradient=False)
    p = d.Categorical(logits).masked(paddle.to_tensor([[False, True, True], [False, False, False]]))
    assert p.probs()[0].tolist() == pytest.approx([0, 0.5, 0.5])
    assert p.entropy()[0].item() == pytest.approx(np.log(2))
    (p.entropy() + p.log_prob(p.sample())).sum().backward()
    assert np.isfinite(logits.grad.numpy()).all()
