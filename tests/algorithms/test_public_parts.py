"""A subclass outside the package can replace an algorithm's return estimator, and a model's encoder."""

import numpy as np
import paddle
import pytest
from gymnasium.spaces import Box, Discrete
from paddle import nn

import parl_agents as pa
from parl_agents import algorithms, models
from parl_agents.algorithms import returns

TINY = {"steps": 32, "num_envs": 2, "rollout_steps": 16, "compile": False}
ESTIMATORS = {"IMPALA": "vtrace", "PPO": "gae", "A2C": "gae", "A3C": "gae", "REINFORCE": "discounted_returns"}


@pytest.mark.parametrize(("name", "method"), ESTIMATORS.items())
def test_the_value_loss_follows_an_overridden_estimator(train, name, method):
    def estimate(self, steps, *log_rho):
        return returns.Estimate(steps.r_t, steps.v_tm1 + 1000)

    seen, mine = [], type("Mine", (getattr(algorithms, name),), {method: estimate})
    settings = TINY | {"steps": 1} | ({"baseline": True} if name == "REINFORCE" else {})
    train(mine, "CartPole-v1", callback=lambda update: seen.append(update.metrics["vf_loss"]), **settings)
    assert seen[0] == pytest.approx(0.5 * 1000**2, rel=0.01)


@pytest.mark.parametrize(("name", "method"), ESTIMATORS.items())
@pytest.mark.parametrize(
    "mistake",
    [
        lambda steps: returns.Estimate(steps.r_t[-1], steps.v_tm1),
        lambda steps: returns.Estimate(steps.r_t, steps.v_tm1[:1]),
        lambda steps: steps.r_t,
        lambda steps: None,
    ],
    ids=["one row of advantages", "one row of targets", "no targets", "no return"],
)
def test_an_estimate_of_the_wrong_form_is_refused(train, name, method, mistake):
    mine = type("Mine", (getattr(algorithms, name),), {method: lambda self, steps, *log_rho: mistake(steps)})
    with pytest.raises(pa.InputError, match=r"shape \[T, B\], here \[\d+, \d+\]"):
        train(mine, "CartPole-v1", **TINY | {"steps": 1})


def test_reading_an_undeclared_setting_names_the_cure(train):
    class Mine(algorithms.IMPALA):
        def vtrace(self, steps, log_rho):
            return super().vtrace(steps, self.settings.beta * log_rho)

    with pytest.raises(AttributeError, match=r"no setting 'beta'.*settings_class"):
        train(Mine, "CartPole-v1", **TINY)


@pytest.mark.parametrize(
    ("name", "env"), [("DQN", "CartPole-v1"), ("SAC", "Pendulum-v1"), ("TD3", "Pendulum-v1")]
)
def test_the_critics_learn_toward_an_overridden_target(train, name, env):
    seen = []
    mine = type("Mine", (getattr(algorithms, name),), {"td_target": lambda self, batch: 0 * batch.reward + 5})
    train(mine, env, learning_starts=24, callback=lambda update: seen.append(update.metrics), **TINY)
    assert seen[-1]["mean_value"] == 5


class Flat(nn.Sequential):
    width = 5

    def __init__(self, space):
        super().__init__(nn.Flatten(), nn.Linear(int(np.prod(space.shape)), 5))


@pytest.mark.parametrize(
    ("name", "base", "env", "encoders"),
    [
        ("PPO", models.DefaultModel, "CartPole-v1", 2),
        ("DQN", models.QModel, "CartPole-v1", 1),
        ("SAC", models.SACModel, "Pendulum-v1", 3),
    ],
)
@pytest.mark.parametrize("memory", ["none", "gru"])
def test_a_users_encoder_learns_under_the_built_in_heads(train, name, base, env, encoders, memory):
    made = []

    def encoder(space):
        made.append((layer := Flat(space), layer[1].weight.numpy().copy()))
        return layer

    model = type("Model", (base,), {"encoder_class": encoder})
    mine = type("Mine", (getattr(algorithms, name),), {"model_class": model})
    replay = {} if name == "PPO" else {"learning_starts": 24, "minibatch_size": 8}
    replay |= {"sequence_length": 4, "burn_in": 0} if replay and memory == "gru" else {}
    train(mine, env, memory=memory, **TINY | replay | ({} if replay else {"epochs": 1}))
    assert len(made) == (1 if replay and memory == "gru" else encoders)
    assert all((layer[1].weight.numpy() != before).any() for layer, before in made)


def test_actor_and_critic_share_a_users_encoder_of_images_and_one_without_a_width_is_refused():
    spaces = Box(0, 255, (4, 42, 42), np.uint8), Discrete(3)
    model = type("Model", (models.DefaultModel,), {"encoder_class": Flat})(*spaces)
    assert sum(isinstance(layer, Flat) for layer in model.sublayers()) == 1
    assert model.value(paddle.zeros([2, 4, 42, 42])).shape == [2]
    with pytest.raises(pa.InputError, match="attribute width"):
        type("Model", (models.DefaultModel,), {"encoder_class": lambda space: nn.Flatten()})(*spaces)
