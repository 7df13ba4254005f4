import numpy as np
import pytest
from toys import same_weights, wire

import parl_agents as pa
from parl_agents.algorithms import A2C
from parl_agents.data.rollout import Rollout
from parl_agents.models import DefaultModel
from parl_agents.preprocessors.moments import Moments


def test_merged_moments_are_those_of_all_samples():
    samples = 1e6 + np.random.randn(100, 3)
    merged = Moments.empty((3,))
    for part in np.split(samples, [1, 40, 41]):
        merged = merged.merge(Moments.of(part))
    np.testing.assert_allclose(merged.mean, samples.mean(0), rtol=1e-12)
    np.testing.assert_allclose(merged.variance, samples.var(0), rtol=1e-8)


def test_statistics_cover_each_step_of_each_actor_once():
    preprocessing = {"normalize_observations": True, "scale_rewards": True}
    agent, actors = wire(
        A2C, DefaultModel, "CartPole-v1", num_envs=3, rollout_steps=15, actors=2, preprocessing=preprocessing
    )
    observations, returns, running = [], [], np.zeros(3)
    with actors:
        for _ in range(3):
            experience = actors.next()
            rollout = Rollout.join(experience.rollouts)
            replayed = agent.alg.replay(agent.as_tensors(rollout)).log_prob.numpy()
            np.testing.assert_allclose(replayed, rollout.extras["log_prob"], atol=1e-6)
            agent.update(experience)
            actors.publish(agent.get_weights())
            observations.append(rollout.obs[:-1].reshape(-1, 4).astype(float))
            for reward, first in zip(rollout.reward, rollout.first[:-1], strict=True):
                returns.append(running := reward + 0.99 * running * ~first)
    weights, observations = agent.get_weights(), np.concatenate(observations)
    assert weights["preprocessing/obs/samples"] == 135
    np.testing.assert_allclose(weights["preprocessing/obs/mean"], observations.mean(0), atol=1e-12)
    np.testing.assert_allclose(weights["preprocessing/obs/variance"], observations.var(0), rtol=1e-9)
    assert weights["preprocessing/return/variance"] == pytest.approx(np.var(returns), rel=1e-9)


def test_statistics_are_saved_and_stay_frozen_in_use(train):
    run = train("a2c", "Pendulum-v1", steps=512)
    agent, obs = pa.load(run.dir), np.random.randn(5, 3)
    before = agent.get_weights()
    assert before["preprocessing/obs/variance"][2] > 2
    np.testing.assert_array_equal(agent.predict(obs), run.agent.predict(obs))
    agent.act(obs)
    assert same_weights(before, agent.get_weights())
    with pytest.raises(pa.InputError, match="other preprocessing"):
        train("a2c", "Pendulum-v1", steps=1, normalize_observations=False).agent.set_weights(before)
