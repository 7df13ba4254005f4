"""An agent's normalisers make units irrelevant, and their statistics travel with its weights."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from toys import Cue, same_weights, wire

import parl_agents as pa
from parl_agents.agents.preprocessing import Preprocessing
from parl_agents.algorithms import A2C
from parl_agents.data.rollout import Rollout
from parl_agents.models import DefaultModel
from parl_agents.preprocessors.moments import Moments, ObservationMoments
from parl_agents.settings.groups import AgentSettings

SMALL = {"num_envs": 4, "rollout_steps": 16, "hidden_sizes": [16], "minibatch_size": 32, "compile": False}


REPLAY = {"learning_starts": 64, "updates_per_step": 0.1}


def model_weights(run):
    weights = run.agent.alg.model.get_weights()
    return np.concatenate([weights[name].ravel() for name in sorted(weights)])


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "sac", "td3", "dqn"])
def test_a_recipe_learns_the_same_weights_in_other_units(train, algorithm):
    def weights(settings, **units):
        env = functools.partial(Cue, algorithm in ("sac", "td3"), **units)
        settings = SMALL | ({"epochs": 1} if algorithm == "ppo" else REPLAY) | settings
        return model_weights(train(algorithm, env, steps=192, **settings))

    usual = weights({})
    np.testing.assert_allclose(weights({}, factor=100, shift=1000, pay=1000), usual, atol=1e-4)
    np.testing.assert_allclose(weights({}, factor=1e-9, pay=1e-9), usual, atol=1e-4)
    plain = {"normalize_observations": False, "scale_rewards": False}
    assert np.abs(weights(plain, factor=1e-9, pay=1e-9) - weights(plain)).max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("normalizes", "learns"), [(True, True), (False, False)])
def test_ppo_tells_1000_from_1001(train, normalizes, learns):
    env = functools.partial(Cue, shift=1000.0)
    run = train("ppo", env, steps=640, normalize_observations=normalizes, **SMALL | {"epochs": 4})
    assert (pa.evaluate(run.dir, 20, env=env).mean_return == 0) == learns


def test_observations_get_the_standard_deviation_that_is_asked_for():
    settings = AgentSettings(normalize_observations=True, observation_scale=0.3)
    preprocessing = Preprocessing(Cue.observation_space, settings, 0.99, ())
    obs = np.random.randn(100, 2) * [1, 50] + 7
    preprocessing.absorb({"obs": ObservationMoments.of(obs)})
    np.testing.assert_allclose(
        preprocessing.observations(obs), 0.3 * (obs - obs.mean(0)) / obs.std(0), atol=1e-5
    )


@pytest.mark.parametrize(("old", "new"), [(1.0, 0.3), (0.3, 1.0), (0.3, 0.5)])
def test_weights_that_were_learned_with_another_scale_are_refused(train, old, new):
    settings = SMALL | {"steps": 64, "epochs": 1}
    first, second = (train("ppo", Cue, observation_scale=scale, **settings) for scale in (old, new))
    with pytest.raises(pa.InputError, match=f"it learned with observation_scale={old}"):
        train("ppo", Cue, observation_scale=new, init_from=first.dir, **settings)
    with pytest.raises(ValueError, match=r"observation_scale=0\.3"):
        second.agent.set_weights(first.agent.get_weights())


def test_a_failed_update_leaves_the_statistics():
    settings = AgentSettings(normalize_observations=True, scale_rewards=True)
    preprocessing = Preprocessing(Cue.observation_space, settings, 0.99, ())
    measured = {"obs": ObservationMoments.of(np.random.randn(8, 2)), "return": Moments.of(np.ones(8))}
    with pytest.raises(KeyError), preprocessing.absorbing([measured]):
        assert preprocessing.rewards.moments.samples == 8
        raise KeyError
    assert not preprocessing.rewards.moments.samples
    assert not preprocessing.observations(np.ones((1, 2))).any()


def test_weights_without_a_scale_of_rewards_load_into_an_agent_that_has_one(train):
    unscaled, scaled = (train("ppo", Cue, steps=64, scale_rewards=one, **SMALL) for one in (False, True))
    with pytest.raises(pa.InputError, match="other preprocessing"):
        unscaled.agent.set_weights(scaled.agent.get_weights())
    scaled.agent.set_weights(unscaled.agent.get_weights())
    np.testing.assert_array_equal(model_weights(scaled), model_weights(unscaled))
    assert scaled.agent.preprocessing.rewards.moments.samples == 64


@pytest.mark.usefixtures("inline_workers")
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
            replayed = agent.alg.evaluate_actions(agent.as_tensors(rollout)).log_prob.numpy()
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
    assert weights["preprocessing/return/variance"] == pytest.approx(np.var(np.abs(returns)), rel=1e-9)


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


NUMBERS = Box(-np.inf, np.inf, (2,))


class Sign(gymnasium.Env):
    """One step, which pays for the sign of the first number. Its twentieth has a wild reading and reward."""

    observation_space, action_space, steps = NUMBERS, Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.obs = self.steps + 1, self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.obs * (1e9 if self.steps == 20 else 1), {}

    def step(self, action):
        return self.obs, -1e5 if self.steps == 20 else float(action == (self.obs[0] > 0)), True, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "actors"), [("ppo", 2), ("a2c", 0), ("dqn", 0), ("bc", 0)])
@pytest.mark.usefixtures("inline_workers")
def test_a_task_is_learned_in_spite_of_a_bad_reading(train, algorithm, actors):
    obs = np.random.uniform(-1, 1, (1000, 2)).astype(np.float32)
    data = {"observations": np.where(np.arange(1000)[:, None] == 7, -9999, obs), "actions": obs[:, 0] > 0}
    own = {"dataset": data, "steps": 100} if algorithm == "bc" else {"steps": 4000, "actors": actors}
    assert np.mean(train(algorithm, Sign, **own).agent.predict(obs) == data["actions"]) > 0.9
