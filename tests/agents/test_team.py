"""Several agents."""

import csv
import dataclasses
import json
import shutil

import numpy as np
import pytest
from teams import Legacy, Shifts, Signs, right_pick
from toys import ValueIsObservation, same_weights, totals

import parl_agents as pa
from parl_agents import _nests as nests
from parl_agents.actors import start_actors
from parl_agents.cli import main
from parl_agents.envs import Environment

TINY = {"num_envs": 2, "rollout_steps": 5, "steps": 10}
ONE_UPDATE = {"steps": 16, "num_envs": 2, "rollout_steps": 8}


QUICK = {"num_envs": 32, "rollout_steps": 2, "hidden_sizes": [16], "learning_rate": 5e-3}


OBS = {"picker_0": [3, 4], "picker_1": [4, 3], "mover": [[1.0], [-1.0]]}


def collect(agent, env, **settings):
    with start_actors(agent, None, Environment(env, **settings), num_envs=1, rollout_steps=10) as actors:
        return actors.next()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {"actors": 2}),
        ("a2c", {"policies": "separate", "central_critic": True}),
        ("impala", {"memory": "gru", "observe_others": True, "encoder": "attention"}),
        ("a3c", {"policies": {"picker_0": "p", "picker_1": "p", "mover": "m"}}),
        ("reinforce", {}),
    ],
)
@pytest.mark.usefixtures("inline_workers")
def test_unlike_agents_learn_and_are_reported_each(train, algorithm, settings):
    run = train(algorithm, Signs, steps=1000, **QUICK | settings)
    assert len(run.agent.policies) == 2 + (settings.get("policies") == "separate")
    assert pa.evaluate(run.dir, 20).agent_returns == {agent: [1.0] * 20 for agent in Signs.possible_agents}
    each = [run.summary[f"mean_return/{agent}"] for agent in Signs.possible_agents]
    assert run.summary["mean_return"] == pytest.approx(np.mean(each))
    masks = {agent: [[0, 1, 1]] * 2 for agent in ("picker_0", "picker_1")}
    action = pa.load(run.dir).act(OBS, greedy=True, action_mask=masks).action
    assert action["picker_1"].tolist() == [2, 1] and (action["mover"]["go"][:, 0] > 0).tolist() == [
        True,
        False,
    ]


@pytest.fixture
def shifts(train):
    raw = {"normalize_observations": False, "scale_rewards": False}
    return train("a2c", Shifts, model=ValueIsObservation, gamma=0.5, **TINY | raw)


def test_agents_come_and_go_and_each_has_its_own_targets(shifts):
    experience = collect(shifts.agent, Shifts)
    [rollout] = experience.by_policy["early"].rollouts
    policy = shifts.agent.policies["early"]
    targets = policy.alg.loss(policy.as_tensors(rollout)).targets.numpy()
    found = [targets[rollout.valid[:, k], k].tolist() for k in range(4)]
    # late's last step bootstraps from the value 5 of its true last observation.
    assert found == [[1.5, 1] * 2, [2.1875, 2.375, 2.75, 3.5] * 2, [1] * 2, []]
    assert rollout.first[:5, 1].tolist() == [True, True, False, False, False]
    assert experience.steps == 10 and totals(experience.episodes) == [(7 / 3, 5)] * 2
    with (shifts.dir / "episodes.csv").open() as file:
        row = next(csv.DictReader(file))
    assert [row[f"return/{agent}"] for agent in ("early", "late", "guest", "never")] == [
        "2.0",
        "4.0",
        "1.0",
        "",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("rollout_steps", [1, 3, 7])
def test_what_an_agent_is_paid_after_it_has_left_goes_to_its_last_step(train, rollout_steps):
    agent = train("a2c", Legacy, policies="separate", memory="gru", **TINY).agent
    with start_actors(agent, None, Environment(Legacy), num_envs=4, rollout_steps=rollout_steps) as actors:
        rollouts = [actors.next().by_policy["early"].rollouts[0] for _ in range(45 // rollout_steps)]
    last_steps = 0
    for rollout in rollouts[10 // rollout_steps :]:
        is_last = rollout.valid & (rollout.obs[:-1, :, 0] == 1)
        np.testing.assert_array_equal(rollout.reward, is_last * rollout.action)
        assert rollout.terminated[is_last].all() and not rollout.first[:-1][is_last].any()
        assert nests.leaves(rollout.state)[0][is_last[0]].any(-1).all()
        assert rollout.final_obs is None or rollout.final_obs.tolist() == [[1]] * rollout.truncated.sum()
        last_steps += is_last.sum()
    assert last_steps >= 4 * 6


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "a2c", "impala"])
def test_an_absent_agent_adds_nothing_to_any_loss(train, algorithm):
    agent = train(algorithm, Shifts, memory="latent", compile=False, **TINY).agent
    [rollout], policy = collect(agent, Shifts).by_policy["early"].rollouts, agent.policies["early"]
    absent = ~rollout.valid
    obs = rollout.obs.copy()
    obs[:-1][absent] = 7
    scrambled = dataclasses.replace(
        rollout, obs=obs, action=rollout.action ^ absent, reward=rollout.reward + 5 * absent
    )

    def gradient(one):
        return policy.alg.rollout_gradient(next(iter(policy.alg.batches(policy.as_tensors(one)))))[0]

    np.testing.assert_allclose(gradient(scrambled), gradient(rollout), atol=1e-6)
    assert np.abs(gradient(rollout)).max() > 1e-3


@pytest.mark.slow
def test_a_policy_whose_agent_never_comes_stays_finite(train):
    weights = train("ppo", Shifts, policies="separate", **TINY).agent.get_weights()
    assert (
        weights["policy/never/preprocessing/obs/samples"]
        == 0
        < weights["policy/late/preprocessing/obs/samples"]
    )


def test_a_central_critic_sees_the_global_state_also_at_a_time_limit(train):
    agent = train("ppo", Shifts, central_critic=True, observe_others=True, **TINY).agent
    [rollout] = collect(agent, Shifts, central_critic=True, observe_others=True).by_policy["early"].rollouts
    assert rollout.obs["global_state"][:6, 0, 0].tolist() == [0, 10, 20, 30, 40, 0]
    assert rollout.final_obs["global_state"].tolist() == [[50], [50]]
    assert rollout.obs["others_mask"][:3, 1].tolist() == [[1, 0, 0], [1, 0, 0], [0, 1, 0]]
    one, other = (agent.act({"late": [[1]]}, global_state=[[state]]).info["late"] for state in (0, 40))
    assert one["value"] != other["value"] and same_weights(one["dist_params"], other["dist_params"])
    assert "value" not in agent.act({"late": [[1]]}).info["late"]


@pytest.mark.slow
def test_fixed_agents_act_and_never_learn(train):
    earlier = train("a2c", Signs, steps=1600, central_critic=True, memory="gru", **QUICK)
    roles = {"mover": {"run": earlier.dir}, "picker_1": right_pick}
    run = train("ppo", Signs, fixed_agents=roles, actors=1, **TINY)
    shutil.rmtree(earlier.dir)
    agent = pa.resume(run.dir, 20, quiet=True, actors=0).agent
    assert list(agent.policies) == ["picker"]
    frozen = {
        key.removeprefix("fixed/mover/"): array
        for key, array in agent.get_weights().items()
        if "fixed/" in key
    }
    assert same_weights(frozen, earlier.agent.policies["mover"].get_weights())
    returns = pa.evaluate(run.dir, 20).agent_returns
    assert returns["mover"] == returns["picker_1"] == [1.0] * 20
    assert collect(agent, Signs).by_policy["picker"].rollouts[0].valid.shape == (10, 1)
    info = agent.act(OBS, action_mask={"picker_0": [[0, 1, 1]] * 2}).info
    assert info["picker_1"].keys() == info["picker_0"].keys()
    assert nests.map_leaves(np.ndarray.tolist, info["mover"]["dist_params"]) == {
        "go": {"loc": [[0]] * 2, "scale": [[0]] * 2},
        "say": {"logits": [[0, 0]] * 2},
    }


def test_an_inactive_agent_takes_the_first_allowed_action_and_a_lambda_is_asked_for_again(train):
    roles = {"picker_0": "inactive", "picker_1": lambda obs: 2}
    run = train("a2c", Signs, fixed_agents=roles, **TINY)
    action = run.agent.predict(OBS, action_mask={"picker_0": [[0, 1, 1], [0, 0, 1]]})
    assert (action["picker_0"].tolist(), action["picker_1"].tolist()) == ([1, 2], [2, 2])
    with pytest.raises(pa.InputError, match="pass it again in fixed_agents="):
        pa.evaluate(run.dir)
    assert pa.evaluate(run.dir, 3, fixed_agents=roles).lengths == [1] * 3


class WrongState(Shifts):
    def state(self):
        return np.zeros(3)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Signs, {"policies": {"pickr_0": "a"}}, "Unknown agent 'pickr_0'. Did you mean 'picker_0'"),
        (Signs, {"policies": {"picker_0": "a"}}, "no policy to picker_1, mover"),
        (Signs, {"policies": "shared"}, "picker_0 and mover cannot share"),
        (Signs, {"fixed_agents": dict.fromkeys(Signs.possible_agents, "inactive")}, "nothing to train"),
        (Signs, {"fixed_agents": {"mover": "idle"}}, "expected inactive, random, module:function"),
        (Signs, {"fixed_agents": {"mover": {"run": "nowhere"}}}, "not a run folder"),
        (Signs, {"frame_stack": 2}, "for one agent"),
        (WrongState, {"central_critic": True}, r"global state has shape \(3,\)"),
        (Signs, {"opponent_pool": 3}, "opponent_pool can be used only in turn-based games"),
        ("CartPole-v1", {"policies": "shared"}, "only with several agents"),
        ("CartPole-v1", {"critic_only": ["speed"]}, "critic_only: 'speed'"),
        ("CartPole-v1", {"memory_for": "actor"}, "but memory is none"),
    ],
)
def test_bad_input_is_named_before_training(train, tmp_path, env, settings, message):
    with pytest.raises(pa.InputError, match=message):
        train("ppo", env, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "env", ["mpe2:mpe/simple_speaker_listener_v4", "mpe2.simple_speaker_listener_v4:env"]
)
def test_a_registered_or_a_turn_by_turn_environment_from_the_command_line(
    env, tmp_path, capsys, skip_without_particle_ids
):
    if env.startswith("mpe2:"):
        skip_without_particle_ids()
    assert main(["train", "ppo", env, "--steps", "1", "--set", "num_envs=2", "--out", str(tmp_path)]) == 0
    assert main(["eval", str(tmp_path), "--json", "--episodes", "2"]) == 0
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert result["lengths"] == [25, 25] and list(result["agent_returns"]) == ["speaker_0", "listener_0"]


def test_a_script_that_chooses_a_fraction_is_refused(train):
    with pytest.raises(pa.InputError, match=r"chose 1\.7"):
        train(
            "a2c",
            "mpe2.simple_spread_v4:parallel_env",
            fixed_agents={"agent_0": lambda obs: 1.7},
            **ONE_UPDATE,
        )
