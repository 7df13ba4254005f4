"""Evolution strategies."""

from types import SimpleNamespace

import numpy as np
import pytest
from games import Nim
from scipy.stats import rankdata
from teams import Signs
from toys import Counter, Target, ValueIsObservation, same_weights

import parl_agents as pa
from parl_agents.algorithms.es import ES, centered_ranks
from parl_agents.data.rollout import Trial
from parl_agents.training.planning import plan, replan
from parl_agents.workers.processes import WorkerProcess


def test_ranks_are_centred_and_ties_share_theirs():
    returns = np.array([[3.0, -7.0], [3.0, 1e9], [0.0, 3.0]])
    np.testing.assert_allclose(centered_ranks(returns).ravel(), (rankdata(returns) - 1) / 5 - 0.5)


def test_the_step_is_the_papers_sum_over_the_perturbed_weights():
    alg = ES(ValueIsObservation(), noise_scale=0.3, learning_rate=0.5, optimizer="paddle.optimizer:SGD")
    theta, trials = alg.model.logits.numpy(), [Trial(1, 5.0, 2.0), Trial(2, -1.0, 9.0)]
    gradient = np.zeros(2)
    for (seed, sign), rank in {(1, 1): 2, (1, -1): 1, (2, 1): 0, (2, -1): 3}.items():
        with alg.perturbed(seed, sign):
            gradient += (rank / 3 - 0.5) * (alg.model.logits.numpy() - theta) / 0.3 / (4 * 0.3)
    np.testing.assert_array_equal(alg.model.logits.numpy(), theta)
    alg.update(trials)
    np.testing.assert_allclose(alg.model.logits.numpy(), theta + 0.5 * gradient, rtol=1e-5)
    assert np.abs(gradient).min() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "learns"), [(0.1, True), (1e-9, False)])
def test_it_learns_a_deterministic_policy(train, rate, learns):
    run = train("es", Target, steps=240, population=8, learning_rate=rate, hidden_sizes=[2])
    assert (pa.evaluate(run.dir, 1).mean_return > -0.1) == learns


def test_a_team_learns(train):
    run = train("es", Signs, steps=32, population=8, hidden_sizes=[2])
    assert run.summary["updates"] == 4 and "mean_return/mover" in run.summary


@pytest.mark.parametrize("algorithm", ["es", "reinforce"])
def test_a_central_critic_is_refused_where_there_is_no_critic_but_a_stored_run_has_it(
    train, monkeypatch, algorithm
):
    settings = {"central_critic": True, "steps": 1, "hidden_sizes": [2], "compile": False}
    settings |= {"baseline": False} if algorithm == "reinforce" else {}
    with pytest.raises(pa.InputError, match="central_critic has no effect"):
        train(algorithm, Signs, **settings)
    with monkeypatch.context() as as_in_0_4:
        as_in_0_4.setattr("parl_agents.training.spec.check_effects", lambda *_: None)
        stored = train(algorithm, Signs, **settings)
    assert pa.load(stored.dir).config.environment.central_critic
    assert pa.resume(stored.dir, stored.summary["steps"] + 1, quiet=True).summary["updates"] == 2
    assert train(algorithm, Signs, init_from=stored.dir, **settings).summary["updates"] == 1


def test_an_absent_agent_is_not_ranked():
    alg, valid = ES(ValueIsObservation()), np.array([[True, False]] * 3)
    assert alg.fitness(SimpleNamespace(reward=-np.ones((3, 2)), valid=valid)) == -3
    assert np.isnan(alg.fitness(SimpleNamespace(reward=-np.ones((3, 2)), valid=valid & False)))


def test_a_cut_and_a_wish_for_noise_are_named(train, tmp_path):
    with pytest.warns(UserWarning, match="Episodes end at rollout_steps=5"):
        run = train("es", "Pendulum-v1", steps=1, population=2, rollout_steps=5)
    with pytest.warns(UserWarning, match="plays greedily"):
        pa.evaluate(run, 1, stochastic=True)
    with pytest.warns(UserWarning, match="plays greedily"):
        pa.record(run, steps=5, out=tmp_path / "steps.npz", stochastic=True)


def test_each_actor_keeps_one_environment_on_resume():
    config = plan("es", Target, None, {"actors": 4})[0]
    assert replan(config, {"actors": 2}, 0, 0.0, None).actors.num_envs == 2


def test_a_resumed_run_ends_as_an_unbroken_one(train):
    settings = {"population": 4, "learning_rate_schedule": "constant"}
    whole = train("es", "CartPole-v1", steps=300, **settings)
    resumed = pa.resume(train("es", "CartPole-v1", steps=1, **settings).dir, 300, quiet=True)
    assert whole.summary["updates"] > 1 and same_weights(
        whole.agent.get_weights(), resumed.agent.get_weights()
    )


@pytest.mark.slow
def test_a_worker_gets_the_weights_once_and_learns_what_this_process_does(train, monkeypatch):
    sent, request = [], WorkerProcess.request
    monkeypatch.setattr(WorkerProcess, "request", lambda link, one: sent.append(one) or request(link, one))
    here, there = (train("es", Target, steps=16, population=4, actors=count) for count in (0, 1))
    assert same_weights(here.agent.get_weights(), there.agent.get_weights())
    assert [bool(one.arguments["learner"]) for one in sent if one.method == "collect"] == [True, *[False] * 3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"population": 5}, "even"),
        ({"population": 2, "actors": 2}, "a population of 4"),
        ({"overlap": True}, "overlap=false"),
        ({"data_parallel": True}, "on-policy gradients"),
    ],
)
def test_bad_settings_are_named(train, settings, message):
    with pytest.raises(pa.InputError, match=message):
        train("es", Counter, **settings)


@pytest.mark.parametrize("policies", ["shared", "separate"])
def test_both_of_a_pair_play_every_side(train, policies):
    updates = []
    run = train("es", Nim, steps=1, population=4, policies=policies, callback=updates.append)
    assert [next(iter(episode.scores)) for episode in updates[0].episodes] == ["a", "b"] * 4
    assert len([name for name in updates[0].metrics if name.endswith("return_spread")]) == len(
        run.agent.policies
    )
