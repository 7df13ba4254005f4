"""A recipe's defaults adapt to a short run and to Atari."""

import functools

import pytest
from toys import Cue

from parl_agents.training.planning import plan


def test_a_short_run_gets_to_the_end_of_its_exploration():
    assert plan("dqn", Cue, None, {"steps": 8000})[0].learner.exploration_steps == 2000
    assert plan("dqn", Cue, None, {})[0].learner.exploration_steps == 15_000


@pytest.mark.parametrize(
    ("settings", "starts"),
    [({}, 5000), ({"steps": "10k"}, 2000), ({"steps": 500}, 1000), ({"buffer_size": 3000}, 3000)],
)
def test_a_recipes_learning_starts_is_capped(settings, starts):
    assert plan("sac", functools.partial(Cue, True), None, settings)[0].learner.learning_starts == starts


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_atari_rewards_are_scaled_and_clipped_only_on_request(algorithm):
    def clips_and_scales(**settings):
        config = plan(algorithm, "ALE/Qbert-v5", None, settings)[0]
        return config.environment.clip_rewards, config.agent.scale_rewards

    assert clips_and_scales() == (False, True)
    assert clips_and_scales(scale_rewards=False) == (False, False)
    assert clips_and_scales(scale_rewards=False, clip_rewards=True) == (True, False)


def test_a_grid_gets_a_longer_horizon_with_a_bonus():
    def horizon(**settings):
        learner = plan("ppo", "MiniGrid-DoorKey-5x5-v0", None, settings)[0].learner
        return learner.gamma, learner.gae_lambda, learner.epochs

    assert horizon() == horizon(intrinsic_reward=False) == (0.99, 0.9, 3)
    assert horizon(intrinsic_reward=True) == (0.995, 0.95, 3)
