"""The optimiser against Paddle's own, its state, and the schedules."""

import copy
import functools
import json

import numpy as np
import paddle
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn
from toys import same_weights

import parl_agents as pa
from parl_agents.agents import PolicyAgent
from parl_agents.algorithms import A2C
from parl_agents.backend import optimizer

OBS, ACTIONS = Box(-1, 1, (4,)), Discrete(2)
TINY = {"num_envs": 2, "rollout_steps": 8, "learning_rate_schedule": "constant"}
ATTRIBUTES = st.fixed_dictionaries(
    {
        "learning_rate": st.sampled_from([0.0, 0.5, 1.0]),
        "trainable": st.booleans(),
        "need_clip": st.booleans(),
    }
)


class Small(pa.Model):
    def __init__(self, attributes=({}, {}), strided=False):
        super().__init__()
        first, second = (paddle.ParamAttr(**one) for one in attributes)
        self.trunk, self.head = nn.Linear(4, 3, first), nn.Linear(3, 3, second)
        if strided:
            transposed = paddle.randn([3, 4]).T
            self.trunk.weight.get_tensor()._share_data_with(transposed.get_tensor())

    def policy(self, obs):
        return self.head(self.trunk(obs).tanh())[:, :2]

    def value(self, obs):
        return self.head(self.trunk(obs).tanh())[:, 2]


def loss_of(model):
    return lambda x: (model.policy(x) - 1).square().sum() + model.value(x).sum()


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.tuples(ATTRIBUTES, ATTRIBUTES),
    st.sampled_from(["adam", "adamw", "rmsprop"]),
    st.sampled_from([None, 0.3]),
    *[st.booleans()] * 4,
)
@pytest.mark.slow
def test_the_optimizer_is_paddles_under_any_attributes(
    attributes, kind, decay, strided, regularized, thaws, compile
):
    paddle.seed(0)
    if regularized:
        attributes = attributes[0] | {"regularizer": paddle.regularizer.L2Decay(0.2)}, attributes[1]
    ours, theirs = Small(attributes, strided), Small(attributes)
    theirs.set_weights(ours.get_weights())
    options = {"learning_rate": 0.05, "weight_decay": decay}
    algorithm = A2C(
        ours, optimizer=kind, optimizer_epsilon=1e-3, max_grad_norm=0.5, compile=compile, **options
    )
    options |= {"parameters": theirs.parameters(), "grad_clip": nn.ClipGradByGlobalNorm(0.5), "epsilon": 1e-3}
    stock = {
        "adam": lambda: paddle.optimizer.Adam(**options),
        "adamw": lambda: paddle.optimizer.AdamW(**options | {"weight_decay": decay or 0.01}),
        "rmsprop": lambda: paddle.optimizer.RMSProp(rho=0.99, **options | {"epsilon": 1e-6}),
    }[kind]()
    for step in range(6):
        for model in (ours, theirs) if thaws and step in (2, 4) else ():
            model.trunk.weight.stop_gradient = not model.trunk.weight.stop_gradient
        x = paddle.randn([5, 4])
        with algorithm.updating():
            algorithm.apply(algorithm.gradients(x, model=loss_of(ours))[0][1])
        loss_of(theirs)(x).backward()
        stock.step()
        theirs.clear_gradients(set_to_zero=False)
        for name, array in theirs.get_weights().items():
            np.testing.assert_allclose(
                ours.get_weights()[name], array, atol=2e-5, err_msg=f"{name}, step {step}"
            )
    is_flat = isinstance(algorithm.engine.optimizers["model"]._runs[0], optimizer._Flat)
    assert is_flat == compile or (compile and regularized)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    algorithm = A2C(Small())
    before = algorithm.get_weights()
    with pytest.raises(pa.TrainingError, match="not finite"):
        algorithm.apply(paddle.full([27], np.nan))
    assert same_weights(before, algorithm.get_weights())


def test_a_sparse_embedding_learns_as_a_dense_one():
    def learned(sparse):
        paddle.seed(1)
        model = Small()
        model.table = nn.Embedding(5, 4, sparse=sparse)
        algorithm, rows = A2C(model), paddle.to_tensor([1, 3, 1])
        return algorithm.gradients(rows, model=lambda rows: loss_of(model)(model.table(rows)))[0][1].numpy()

    assert np.count_nonzero(learned(True)[-20:]) == 8
    np.testing.assert_allclose(learned(True), learned(False), atol=1e-6)


def momentum(parameters, learning_rate):
    return paddle.optimizer.Momentum(learning_rate, 0.5, parameters)


def falling(progress):
    return 1 / (1 + progress)


SMALL = TINY | {"hidden_sizes": [8]}
CASES = {
    "ppo": SMALL | {"env": "CartPole-v1", "epochs": 2},
    "sac": SMALL
    | {"env": "Pendulum-v1", "learning_starts": 16, "updates_per_step": 0.125, "correlated_noise": 0},
}


@pytest.fixture(scope="module")
def weights_by_adam(tmp_path_factory):
    """Gives an algorithm's weights after 48 steps with the usual optimiser."""

    @functools.cache
    def weights(algorithm):
        out = tmp_path_factory.mktemp(algorithm) / "run"
        return pa.train(
            algorithm, steps=48, actors=0, out=out, quiet=True, **CASES[algorithm]
        ).agent.get_weights()

    return weights


@pytest.mark.parametrize(
    ("algorithm", "kind"),
    [
        ("ppo", momentum),
        ("ppo", "paddle.optimizer:SGD"),
        ("sac", "adamw"),
        ("ppo", "soap"),
        ("sac", "soap"),
        ("sac", "paddle.optimizer:NAdam"),
    ],
)
@pytest.mark.slow
def test_any_optimizer_resumes_exactly(train, weights_by_adam, algorithm, kind):
    run = functools.partial(train, algorithm, optimizer=kind, **CASES[algorithm])
    whole = run(steps=48).agent.get_weights()
    assert same_weights(whole, pa.resume(run(steps=32).dir, 48, quiet=True).agent.get_weights())
    assert not same_weights(whole, weights_by_adam(algorithm))


def test_a_resume_may_switch_compile_and_keeps_the_moments(train, weights_by_adam):
    whole, half = weights_by_adam("ppo"), train("ppo", steps=32, **CASES["ppo"]).dir
    for name, array in pa.resume(half, 48, compile=False, quiet=True).agent.get_weights().items():
        np.testing.assert_allclose(array, whole[name], atol=1e-5)


def test_another_optimizer_in_the_config_begins_anew_and_says_so(train):
    config = train("ppo", steps=32, compile=False, **CASES["ppo"]).dir / "config.yaml"
    config.write_text(config.read_text().replace("optimizer: adam\n", "optimizer: rmsprop\n"))
    with pytest.warns(UserWarning, match="another optimizer"):
        assert pa.resume(config.parent, 64, quiet=True).summary["steps"] == 64


def test_lambdas_are_asked_for_again_only_to_go_on(train):
    given = {"optimizer": lambda **options: momentum(**options), "entropy_schedule": lambda progress: 0.5}
    whole, half = (
        train("a2c", "CartPole-v1", steps=steps, compile=False, **SMALL, **given) for steps in (64, 32)
    )
    assert same_weights(pa.load(half.dir).get_weights(), half.agent.get_weights())
    with pytest.raises(pa.InputError, match="pass that setting again"):
        pa.resume(half.dir, 64)
    assert same_weights(
        pa.resume(half.dir, 64, quiet=True, **given).agent.get_weights(), whole.agent.get_weights()
    )


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"learning_rate_schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"learning_rate_schedule": "cosine"}, [1, 0.5 + 0.5**1.5, 0.5, 0.5 - 0.5**1.5]),
        ({"learning_rate_schedule": [[0.5, 0.25]]}, [1, 1, 0.25, 0.25]),
        ({"learning_rate_schedule": "test_optimizer:falling"}, [1, 0.8, 2 / 3, 4 / 7]),
        ({"learning_rate_schedule": "linear", "learning_rate_warmup": 0.5}, [0, 0.375, 0.5, 0.25]),
    ],
)
def test_each_step_is_as_long_as_the_schedule_says(train, settings, factors):
    seen = []

    def model(*spaces):
        seen.append(((made := Small()).get_weights(), None))
        return made

    def note(update):
        seen.append((update.agent.alg.model.get_weights(), update.metrics))

    settings = (
        TINY | settings | {"optimizer": "paddle.optimizer:SGD", "learning_rate": 0.1, "max_grad_norm": None}
    )
    train("a2c", "CartPole-v1", model=model, steps=64, callback=note, **settings)
    for (before, _), (after, metrics), factor in zip(seen[:-1], seen[1:], factors, strict=True):
        moved = np.sqrt(sum(((after[name] - before[name]) ** 2).sum() for name in after))
        assert moved == pytest.approx(0.1 * factor * metrics["grad_norm"], rel=1e-3)
        assert metrics["learning_rate"] == pytest.approx(0.1 * factor)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rate_schedule": [[0, 0], [0.5, 1], [1, 0]]}, "ambiguous.*learning_rate_warmup"),
        ({"learning_rate_schedule": [[0, 0], [0.1, 1]]}, "ambiguous"),
        ({"entropy_schedule": [[0, 1], [1, 0]]}, "entropy_schedule is ambiguous"),
        ({"learning_rate_schedule": lambda progress: None}, "gave None"),
        ({"optimizer": "sgd"}, "'adamw'.*module:name"),
        ({"optimizer": "paddle.optimizer:Sgd"}, "Did you mean"),
        ({"optimizer": lambda parameters: None}, "keywords parameters, learning_rate"),
        ({"optimizer": lambda **_: "adam"}, "must make a Paddle optimiser"),
        ({"optimizer": lambda parameters, **_: momentum(parameters, 0.1)}, "pass on the learning_rate"),
        ({"optimizer": momentum, "weight_decay": 0.1}, "weight_decay"),
    ],
)
def test_a_bad_optimizer_or_schedule_is_named_before_there_is_a_run(train, tmp_path, settings, message):
    with pytest.raises(pa.InputError, match=message):
        train("ppo", "CartPole-v1", **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("env", ["CartPole-v1", "mpe2.simple_speaker_listener_v4:parallel_env"])
def test_a_rate_that_a_callback_sets_holds_even_after_a_resume(train, env):
    def halt(update):
        if update.steps == 16:
            update.agent.alg.learning_rate = 0.0
            seen.append(update.agent.get_weights())

    seen = []
    run = train("ppo", env, steps=48, num_envs=2, rollout_steps=8, epochs=1, compile=False, callback=halt)
    agent = pa.resume(run.dir, 80, quiet=True).agent
    assert all(
        (array == seen[0][name]).all()
        for name, array in agent.get_weights().items()
        if "preprocessing" not in name
    )
    assert json.loads((run.dir / "metrics.jsonl").read_text().splitlines()[-1])["learning_rate"] == 0
    del agent.alg.learning_rate
    assert agent.alg.learning_rate > 0


@pytest.mark.slow
def test_an_entropy_coefficient_that_is_set_reaches_a3cs_actors(train):
    def raise_it(update):
        update.agent.alg.entropy_coeff, seen[:] = 5.0, [update.metrics]

    seen = []
    train("a3c", "CartPole-v1", steps=64, actors=1, num_envs=2, callback=raise_it)
    [last] = seen
    assert last["total_loss"] == pytest.approx(
        last["pi_loss"] + 0.5 * last["vf_loss"] - 5 * last["entropy"], abs=1e-4
    )


def test_a_copy_has_moments_of_its_own():
    agent, batch = PolicyAgent(A2C(Small()), OBS, ACTIONS), (np.ones((3, 4)), [0, 1, 1], [1, 2, 3], [0, 0, 0])
    agent.learn(*batch)
    twin, state = copy.deepcopy(agent), agent.get_state()
    twin.learn(*batch)
    assert same_weights(state, agent.get_state()) and not same_weights(state, twin.get_state())
