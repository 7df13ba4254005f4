"""From the environment's last step to the loss."""

import dataclasses
import functools

import numpy as np
import paddle
import pytest
from toys import ALGORITHMS, Counter, CountingMemory, ValueIsObservation, wire

from parl_agents.algorithms import A2C, IMPALA, PPO, REINFORCE
from parl_agents.algorithms import batches as cutting
from parl_agents.data.rollout import Rollout
from parl_agents.models import DefaultModel


def first_rollout(algorithm, model, env, **settings):
    agent, actors = wire(algorithm, model, env, **settings)
    with actors:
        return agent, Rollout.join(actors.next().rollouts)


def targets(agent, rollout):
    return agent.alg.loss(next(iter(agent.alg.batches(agent.as_tensors(rollout))))).targets.numpy()


def test_a_three_step_episode_gives_three_transitions():
    _, rollout = first_rollout(
        A2C, ValueIsObservation, lambda: Counter(3, False, True), num_envs=1, rollout_steps=7
    )
    assert rollout.obs[:, 0, 0].tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
    assert rollout.first[:, 0].tolist() == [1, 0, 0, 1, 0, 0, 1, 0]
    assert rollout.truncated[:, 0].tolist() == [0, 0, 1, 0, 0, 1, 0]
    assert rollout.final_obs.tolist() == [[3], [3]]
    assert rollout.reward.sum() == 7


@pytest.mark.parametrize("algorithm", [A2C, IMPALA, PPO, functools.partial(REINFORCE, baseline=True)])
@pytest.mark.parametrize(("ending", "target"), [((False, True), 10), ((True, False), 1), ((True, True), 1)])
def test_the_last_step_bootstraps_from_the_true_final_observation(algorithm, ending, target):
    algorithm = functools.partial(algorithm, gamma=0.9)
    agent, rollout = first_rollout(
        algorithm, ValueIsObservation, lambda: Counter(10, *ending), num_envs=2, rollout_steps=10
    )
    assert targets(agent, rollout)[-1].tolist() == pytest.approx([target, target])


@pytest.mark.parametrize("algorithm", [A2C, IMPALA, PPO])
def test_a_reward_on_the_last_step_of_a_rollout_reaches_the_loss(algorithm):
    agent, rollout = first_rollout(
        algorithm, ValueIsObservation, lambda: Counter(99), num_envs=1, rollout_steps=4
    )
    paid = dataclasses.replace(rollout, reward=rollout.reward + np.float32([[0], [0], [0], [5]]))
    assert (targets(agent, paid) - targets(agent, rollout))[-1, 0] == pytest.approx(5)


def test_final_observations_stay_with_their_steps_through_joins_and_minibatches():
    def env():
        return Counter(None, False, True)

    parts = [
        first_rollout(IMPALA, ValueIsObservation, env, num_envs=3, rollout_steps=20, seed=seed)
        for seed in (0, 1)
    ]
    agent, joined = parts[0][0], Rollout.join([rollout for _, rollout in parts])
    pieces = list(cutting.sequences(agent.as_tensors(joined), 40))
    assert len(pieces) == 3
    for piece in pieces:
        steps = agent.alg.transitions(piece, agent.alg.evaluate_actions(piece).values, ())
        assert paddle.equal_all(steps.v_t, steps.v_tm1 + 1)


def test_acting_and_learning_see_the_same_memory():
    algorithm = functools.partial(PPO, minibatch_size=14, epochs=1)
    agent, actors = wire(
        algorithm, CountingMemory, lambda: Counter(None, False, True), num_envs=4, rollout_steps=7
    )
    with actors:
        actors.next()
        rollout = agent.as_tensors(actors.next().rollouts[0])
    replay = agent.alg.evaluate_actions(rollout)
    steps = agent.alg.transitions(rollout, replay.values, replay.state)
    assert paddle.allclose(replay.log_prob, rollout.extras["log_prob"])
    assert paddle.equal_all(steps.v_t, rollout.obs[:-1, :, 0] + 2)
    for batch in agent.alg.batches(rollout):
        assert batch.valid.shape == [7, 2]
        assert paddle.equal_all(agent.alg.evaluate_actions(batch).values, batch.obs[..., 0] + 1)


def test_reinforce_takes_whole_episodes_and_discounts_within_each():
    agent, actors = wire(
        functools.partial(REINFORCE, gamma=0.5),
        ValueIsObservation,
        lambda: Counter(None),
        num_envs=6,
        rollout_steps=6,
    )
    with actors:
        experiences = [actors.next(), actors.next()]
    for experience in experiences:
        [rollout] = experience.rollouts
        lengths = rollout.valid.sum(0)
        assert sorted(lengths) == sorted(episode.length for episode in experience.episodes)
        assert lengths.min() < lengths.max() <= 6 and experience.steps == lengths.sum()
        assert not rollout.obs[0].any()
        assert targets(agent, rollout)[0] == pytest.approx(2 * (1 - 0.5**lengths))


def test_padding_adds_nothing_to_the_gradient():
    agent, rollout = first_rollout(
        REINFORCE, ValueIsObservation, lambda: Counter(None), num_envs=4, rollout_steps=20
    )
    padded = rollout.padded(15)
    padded = dataclasses.replace(padded, reward=np.where(padded.valid, padded.reward, np.float32(1e3)))
    gradients = [agent.alg.rollout_gradient(agent.as_tensors(one))[0] for one in (rollout, padded)]
    assert np.abs(gradients[0]).max() > 1e-3
    np.testing.assert_allclose(*gradients, atol=1e-6)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_batch_of_one_sample_gives_finite_weights(train, algorithm):
    run = train(algorithm, "CartPole-v1", steps=3, num_envs=1, rollout_steps=1)
    assert run.summary["updates"] == 3
    assert all(np.isfinite(array).all() for array in run.agent.get_weights().values())


@pytest.mark.parametrize("large", [0, 1000])
def test_minibatches_hold_each_step_once_with_its_own_target(large, monkeypatch):
    monkeypatch.setattr(cutting, "_LARGE", large)
    algorithm = functools.partial(PPO, minibatch_size=4, epochs=1, gamma=0.0)
    agent, rollout = first_rollout(
        algorithm, ValueIsObservation, lambda: Counter(99), num_envs=1, rollout_steps=10
    )
    rollout = dataclasses.replace(rollout, reward=2 * rollout.obs[:-1, :, 0])
    batches = list(agent.alg.batches(agent.as_tensors(rollout)))
    assert [batch.valid.shape for batch in batches] == [[1, 4], [1, 3], [1, 3]]
    seen = paddle.concat([batch.obs[0, :, 0] for batch in batches])
    assert sorted(seen.tolist()) == list(range(10)) != seen.tolist()
    assert paddle.equal_all(paddle.concat([batch.targets[0] for batch in batches]), 2 * seen)


def test_ppo_gets_the_same_targets_from_the_actors_values_as_from_its_own():
    agent, rollout = first_rollout(
        PPO, DefaultModel, lambda: Counter(None, False, True), num_envs=3, rollout_steps=12
    )
    current = dataclasses.replace(rollout, is_current=True)
    np.testing.assert_allclose(targets(agent, current), targets(agent, rollout), atol=1e-5)
