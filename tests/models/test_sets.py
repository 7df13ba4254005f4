"""A pointer picks an entity of a set, and a policy on sets takes any number of entities."""

import json

import gymnasium
import numpy as np
import paddle
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from pettingzoo import ParallelEnv

import parl_agents as pa
from parl_agents import _spaces as spaces
from parl_agents.agents import PolicyAgent, ReplayAgent
from parl_agents.algorithms import DQN, PPO
from parl_agents.data.rollout import PolicyInput
from parl_agents.errors import InputError
from parl_agents.models import DefaultModel, QModel
from parl_agents.tools.export import export
from parl_agents.training.build import AgentFactory
from parl_agents.training.planning import plan

POINTER = {"encoder": "attention", "pointer": "jobs", "hidden_sizes": [16, 16]}
SHORT = {
    "steps": 32,
    "num_envs": 2,
    "rollout_steps": 16,
    "minibatch_size": 16,
    "quiet": True,
    "compile": False,
}


class Jobs(gymnasium.Env):
    """Pays the worth of the job that is picked. The last action waits. A forbidden pick raises."""

    def __init__(self, slots=4, mask="obs", picks=True):
        self.slots, self.mask, self.picks = slots, mask, picks
        fields = {"jobs": Box(0, 200, (slots, 2)), "jobs_mask": MultiBinary(slots), "own": Box(0, 1, (4,))}
        self.observation_space = Dict(
            fields | ({"action_mask": MultiBinary(slots + 1)} if mask == "obs" else {})
        )
        self.action_space = Discrete(slots + 1 if picks else 3, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        random = self.np_random
        self.jobs = random.uniform(100, 200, (self.slots, 2)).astype(np.float32)
        present, allowed = (np.int8(random.random(self.slots) < 0.7) for _ in range(2))
        allowed = np.append(allowed | (self.mask is None), np.int8(1))
        self.legal = allowed & np.append(present, 1)
        obs = {"jobs": self.jobs, "jobs_mask": present, "own": random.random(4, np.float32)}
        masks = {"action_mask": allowed}
        return obs | (masks if self.mask == "obs" else {}), masks if self.mask == "info" else {}

    def step(self, action):
        assert not self.picks or self.legal[action - 1]
        reward = np.append(self.jobs[:, 0] - 150, 0)[action - 1] / 50
        obs, info = self.reset()
        return obs, reward, True, False, info


def batch(env, count=40):
    drawn = [env.reset(seed=seed)[0] for seed in range(count)]
    return {key: np.array([one[key] for one in drawn]) for key in drawn[0]}


def scores(agent, obs):
    inputs = {key: paddle.to_tensor(one) for key, one in agent.preprocessing.observations(obs).items()}
    model = agent.alg.model
    return (model(inputs) if isinstance(model, QModel) else model.policy(inputs).logits).numpy()


def new_agent(kind, **settings):
    both = Jobs().observation_space, Jobs().action_space
    if kind == "dqn":
        return ReplayAgent(DQN(QModel(*both, **POINTER, **settings)), *both)
    return PolicyAgent(PPO(DefaultModel(*both, **POINTER, **settings)), *both)


@pytest.mark.parametrize(
    "kind, settings",
    [("ppo", {}), ("ppo", {"shared_encoder": True}), ("dqn", {}), ("dqn", {"dueling": True, "quantiles": 3})],
)
@pytest.mark.parametrize("slots", [4, 9])
def test_scores_follow_the_entities_and_absent_ones_count_for_nothing(kind, settings, slots):
    agent, obs = new_agent(kind, **settings), batch(Jobs(slots))
    obs["jobs"] = obs["jobs"] / 50 - 3
    order = np.roll(np.arange(slots), 1)
    with_wait = np.append(order, slots)
    moved = obs | {key: obs[key][:, order] for key in ("jobs", "jobs_mask")}
    moved["action_mask"] = obs["action_mask"][:, with_wait]
    moved["jobs"] = np.where(moved["jobs_mask"][..., None], moved["jobs"], np.float32(7))
    expected = scores(agent, obs)
    assert not np.allclose(expected, expected[:, with_wait], atol=1e-4)
    np.testing.assert_allclose(scores(agent, moved), expected[:, with_wait], atol=1e-6)
    legal = obs["action_mask"] & np.pad(obs["jobs_mask"], [(0, 0), (0, 1)], constant_values=1)
    for actions in (agent.predict(obs), agent.act(obs).action):
        assert legal[np.arange(40), actions - 1].all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm, settings", [("ppo", {}), ("dqn", {"learning_starts": 200, "dueling": True})]
)
def test_what_is_learned_on_few_entities_holds_for_many(tmp_path, algorithm, settings):
    settings = POINTER | settings | {"steps": 1500, "num_envs": 4, "rollout_steps": 32, "learning_rate": 0.01}
    run = pa.train(algorithm, Jobs, out=tmp_path / "few", quiet=True, **settings)
    assert pa.evaluate(run.dir, 50, env_kwargs={"slots": 12}).mean_return > 0.5  # Random play gets 0.

    from parl_agents.training.spec import RunSpec
    from parl_agents.training.start import _agent, _checked_factory

    given = {"init_from": run.dir, "env_kwargs": {"slots": 12}}
    spec, obs = RunSpec.new(algorithm, Jobs, None, tmp_path / "many", False, given), batch(Jobs(12))
    np.testing.assert_array_equal(scores(_agent(spec, *_checked_factory(spec)), obs), scores(run.agent, obs))


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm, ending, env_kwargs, settings",
    [
        ("ppo", "onnx", {}, {"memory": "gru"}),
        ("dqn", "json", {"mask": "info"}, {"dueling": True, "learning_starts": 16}),
        ("ppo", "json", {"mask": None, "picks": False}, {"pointer": None}),
    ],
)
def test_an_export_and_a_held_out_evaluation_take_more_entities(
    tmp_path, algorithm, ending, env_kwargs, settings
):
    settings = POINTER | SHORT | settings | {"eval_every": 32, "eval_env_kwargs": {"slots": 6}}
    run = pa.train(algorithm, Jobs, env_kwargs=env_kwargs, out=tmp_path / "run", **settings)
    export(str(run.dir), str(tmp_path / f"policy.{ending}"), False, None)
    inputs = json.loads((tmp_path / f"policy.{ending}.about.json").read_text())["inputs"]
    assert inputs["obs/jobs"]["shape"] == ["batch", "entities", 2] and inputs["obs/own"]["shape"] == [
        "batch",
        4,
    ]
    obs, mask = batch(Jobs(11, **env_kwargs)), np.ones((40, 12), bool) if "action_mask" in inputs else None
    arrays = {f"obs/{key}": one.astype(np.float32) for key, one in obs.items()} | {"action_mask": mask}
    if ending == "onnx":
        import onnxruntime

        arrays |= {"first": np.ones(40, bool), "state/actor/hidden": np.zeros((40, 64), np.float32)}
        session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
        [found] = session.run(["action"], {name: arrays[name] for name in inputs})
    else:
        found = paddle.jit.load(str(tmp_path / "policy"))(
            *(paddle.to_tensor(arrays[name]) for name in inputs)
        )
    np.testing.assert_array_equal(found, run.agent.act(obs, greedy=True, action_mask=mask).action)


class Crew(ParallelEnv):
    possible_agents, metadata = ["a", "b"], {}

    def __init__(self, slots=4):
        self.jobs = {name: Jobs(slots) for name in self.possible_agents}

    def observation_space(self, agent):
        return self.jobs[agent].observation_space

    def action_space(self, agent):
        return self.jobs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {name: one.reset(seed=seed)[0] for name, one in self.jobs.items()}, {"a": {}, "b": {}}

    def step(self, actions):
        self.agents, steps = [], [self.jobs[name].step(actions[name]) for name in self.jobs]
        return tuple(dict(zip(self.jobs, field, strict=True)) for field in zip(*steps, strict=True))


@pytest.mark.slow
def test_each_agent_of_a_team_points_into_its_own_set(tmp_path):
    run = pa.train("ppo", Crew, out=tmp_path, **POINTER, **SHORT)
    assert len(pa.evaluate(run, 5, env_kwargs={"slots": 7}).returns) == 5


@pytest.mark.parametrize("role", ["random", "inactive"])
@pytest.mark.parametrize("central_critic", [False, True])
def test_a_fixed_teammate_picks_only_entities_that_are_present(role, central_critic):
    settings = POINTER | {"fixed_agents": {"b": role}, "central_critic": central_critic}
    config, environment = plan("ppo", Crew, None, settings)
    factory = AgentFactory(config, None, environment.observation_space, environment.action_space)
    obs = spaces.blank(environment.observation_space["b"], 50)
    own = obs["own"] if central_critic else obs
    own["jobs_mask"][:, [1, 3]] = own["action_mask"][:] = obs["action_mask"][:] = 1
    given = PolicyInput(obs, np.ones(50, bool), (), None)
    picked = set(factory.fixed("b", role).act(given, greedy=True).action.tolist())
    assert picked == ({2, 4, 5} if role == "random" else {2})  # Actions count from 1, and the last one waits.


def test_misfits_are_refused(tmp_path):
    for algorithm, settings, cause in [
        ("ppo", {"encoder": "auto"}, "needs encoder=attention"),
        ("ppo", {"pointer": "own"}, "these are: jobs"),
        ("ppo", {"env_kwargs": {"mask": None, "picks": False}}, "each of the 4 entities"),
        ("dqn", {"memory": "gru"}, "both a pointer and a recurrent model"),
        ("sac", {}, "no setting 'pointer'"),
    ]:
        with pytest.raises(InputError, match=cause):
            pa.train(algorithm, Jobs, out=tmp_path / "run", **POINTER | settings)
    assert not (tmp_path / "run").exists()
    with pytest.raises(InputError, match=r"obs/jobs_mask of shape \('batch', 6\)"):
        new_agent("ppo").predict(batch(Jobs(6)) | {"jobs_mask": np.ones((40, 4))})
    with pytest.raises(InputError, match="The run's observation_space"):
        pa.evaluate(new_agent("ppo"), env=lambda: Jobs(6, mask=None))
