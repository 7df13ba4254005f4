"""A policy acts as it was trained when the user calls, saves or restores it."""

import gymnasium
import numpy as np
import paddle
import pytest
from teams import Shifts
from toys import Counter

import parl_agents as pa


@pytest.mark.parametrize("algorithm", ["a2c", "dqn"])
@pytest.mark.filterwarnings("ignore:The run ends before")
def test_predict_refuses_a_memory(train, algorithm):
    agent = pa.load(train(algorithm, Counter, steps=1, memory="gru", compile=False).dir)
    with pytest.raises(pa.InputError, match=r"agent\.act\(obs, state"):
        agent.predict([[0.0]])


def test_restore_refuses_another_activation_and_predict_a_missing_reading(train, tmp_path):
    relu, tanh = (train("a2c", Counter, steps=1, activation=one).agent for one in ("relu", "tanh"))
    relu.save(tmp_path / "relu")
    with pytest.raises(pa.InputError, match="it learned with activation=relu"):
        tanh.restore(tmp_path / "relu")
    with pytest.raises(pa.InputError, match="obs has NaN"):
        tanh.predict([[np.nan]])


def test_a_mask_that_allows_nothing_is_refused(train):
    def with_mask(action):
        env = Counter()
        space = gymnasium.spaces.Dict(x=env.observation_space, action_mask=gymnasium.spaces.MultiBinary(2))
        return gymnasium.wrappers.TransformObservation(env, lambda x: {"x": x, "action_mask": action}, space)

    plain, team = (train("a2c", env, steps=1, compile=False).agent for env in (Counter, Shifts))
    observing = train("a2c", lambda: with_mask(np.int8([1, 1])), steps=1, compile=False).agent
    obs, only_last, nothing = [[0.0]] * 2, [[0, 1], [0, 1]], [[0, 1], [0, 0]]
    for act in (
        lambda mask: plain.predict(obs, mask),
        lambda mask: plain.act(obs, action_mask=mask).action,
        lambda mask: observing.predict({"x": obs, "action_mask": mask}),
        lambda mask: observing.predict({"x": obs, "action_mask": only_last}, mask),
        lambda mask: team.predict({"early": obs}, {"early": mask})["early"],
    ):
        assert act(np.array(only_last)).tolist() == [1, 1]
        with pytest.raises(pa.InputError, match="is all zeros"):
            act(np.array(nothing))


def test_a_recorded_function_sees_the_mask(tmp_path):
    masks = []

    def last_allowed(obs, action_mask):
        masks.append(action_mask)
        return np.flatnonzero(action_mask)[-1]

    pa.record(last_allowed, "Taxi-v4", steps=5, out=tmp_path / "data")
    assert np.shape(masks) == (5, 6) and not np.all(masks)


class Tilted(pa.Model):
    def __init__(self, *_):
        super().__init__()
        self.layer, self.tilt, self.shift = paddle.nn.Linear(1, 2), paddle.ones([2]), paddle.zeros([2])

    def policy(self, obs):
        return self.layer(obs) * self.tilt + self.shift

    def value(self, obs):
        return self.layer(obs)[:, 0]


def test_a_tensor_that_a_callback_changes_is_saved_with_the_weights(train):
    def tilt(update):
        model = update.agent.alg.model
        model.tilt = 3 * model.tilt
        model.shift.set_value(model.shift + 1)

    run = train("a2c", Counter, model=Tilted, steps=1, callback=tilt)
    for model in (pa.load(run.dir).alg.model, pa.resume(run.dir, 128, quiet=True).agent.alg.model):
        assert (model.tilt.tolist(), model.shift.tolist()) == ([3, 3], [1, 1])
