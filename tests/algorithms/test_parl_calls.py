"""PARL's calls, which work whether or not PARL is installed."""

import subprocess
import sys

import numpy as np
import paddle
import pytest
from gymnasium import spaces
from toys import ValueIsObservation, same_weights

import parl_agents as pa
from parl_agents.agents import AtariAgent
from parl_agents.algorithms import IMPALA
from parl_agents.models import Conv2D, DefaultModel
from parl_agents.schedules import LinearDecayScheduler, PiecewiseScheduler

FRAMES = np.random.default_rng(0).integers(256, size=(8, 4, 12, 12), dtype=np.uint8)


def model(actions=3):
    return DefaultModel(spaces.Box(0, 255, FRAMES.shape[1:], np.uint8), spaces.Discrete(actions))


def agent():
    return AtariAgent(IMPALA(model(), 4, 0.99, 0.5, 1.0, 1.0))


def test_sample_and_learn():
    learner = agent()
    before = learner.get_weights()
    actions, logits = learner.sample(FRAMES)
    assert (actions.dtype, actions.shape, logits.dtype, logits.shape) == (np.int64, (8,), np.float32, (8, 3))
    total, pi, vf, entropy, kl = learner.learn(FRAMES, actions, logits, np.ones(8), np.zeros(8), 1e-3, -0.01)
    assert total == pytest.approx(pi + 0.5 * vf - 0.01 * entropy, rel=1e-5)
    assert kl == pytest.approx(0, abs=1e-6)
    assert not same_weights(before, learner.get_weights())
    with pytest.raises(pa.InputError, match="whole sequences"):
        learner.learn(FRAMES[:7], actions, logits, np.ones(8), np.zeros(8), 1e-3, -0.01)


def test_sync_weights_to_blends():
    source, target = model(), model()
    ours, theirs = source.get_weights(), target.get_weights()
    source.sync_weights_to(target, decay=0.75)
    for name, blended in target.get_weights().items():
        np.testing.assert_allclose(blended, 0.75 * theirs[name] + 0.25 * ours[name], atol=1e-6)


def test_weights_of_another_model_change_nothing():
    target = model()
    before = target.get_weights()
    for other in (model(actions=4), ValueIsObservation()):
        with pytest.raises(pa.InputError, match="weight"):
            target.set_weights(other.get_weights())
    assert same_weights(before, target.get_weights())


def test_save_restore_and_modes(tmp_path):
    one, other = agent(), agent()
    one.save(tmp_path / "new" / "weights")
    other.restore(tmp_path / "new" / "weights")
    assert same_weights(one.get_weights(), other.get_weights())
    one.eval()
    assert not one.training and not one.alg.model.training
    one.train()
    assert one.training and one.alg.model.training


@pytest.mark.slow
def test_an_inference_model_agrees_in_a_fresh_process(tmp_path):
    saved = agent()
    saved.save_inference_model(tmp_path / "policy", [[None, 4, 12, 12]], ["float32"])
    np.save(tmp_path / "frames.npy", FRAMES.astype(np.float32))
    program = (
        "import numpy, paddle; frames = paddle.to_tensor(numpy.load('frames.npy')); "
        "print(paddle.jit.load('policy')(frames).tolist())"
    )
    output = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert output.stdout.strip() == str(saved.predict(FRAMES).tolist()), output.stderr
    assert paddle.in_dynamic_mode()


def test_schedulers():
    piecewise = PiecewiseScheduler([(0, 1.0), (10, 0.5), (20, 0.2), (30, 0.1)])
    assert [piecewise.step(n) for n in (9, 1, 25)] == [1.0, 0.5, 0.1]
    linear = LinearDecayScheduler(2.0, 100)
    assert [linear.step(n) for n in (25, 50, 500)] == [1.5, 0.5, 0.0]
    with pytest.raises(pa.InputError, match="rising"):
        PiecewiseScheduler([(5, 1.0), (5, 2.0)])


def test_a_users_model_with_the_fast_convolution_can_be_saved_for_inference(tmp_path):
    class Own(pa.Model):
        def __init__(self):
            super().__init__()
            self.convolution = Conv2D(4, 2, 3, relu=True)

        def forward(self, x):
            return self.convolution(x)

    own, frames = Own(), paddle.to_tensor(FRAMES, "float32")
    pa.Agent(pa.Algorithm(own)).save_inference_model(tmp_path / "own", [[None, 4, 12, 12]], ["float32"])
    np.testing.assert_allclose(paddle.jit.load(str(tmp_path / "own"))(frames), own(frames), atol=1e-3)
