"""`critic_only` among several agents."""

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

import parl_agents as pa
from parl_agents.config import config_file
from parl_agents.storage.run_folder import RunFolder

ONE_UPDATE = {"steps": 12, "num_envs": 2, "rollout_steps": 6}
BOX = spaces.Box(-1, 1, (2,))


class Secrets(ParallelEnv):
    metadata = {"name": "secrets"}  # noqa: RUF012
    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return spaces.Dict(secret=BOX, seen=BOX)

    def action_space(self, agent):
        return BOX

    def reset(self, seed=None, options=None):
        self.agents, draw = list(self.possible_agents), np.random.default_rng(seed).random
        obs = {agent: {key: draw(2, np.float32) for key in ("seen", "secret")} for agent in self.agents}
        return obs, {agent: {} for agent in obs}

    def step(self, actions):
        self.agents = []
        return (
            {},
            {agent: float(one[0]) for agent, one in actions.items()},
            dict.fromkeys(actions, True),
            {},
            {},
        )


def acted(agent, seen, secret):
    obs = {"seen": np.full((1, 2), seen), "secret": np.full((1, 2), secret)}
    return agent.act({"a": obs, "b": obs}, greedy=True).action["a"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {"central_critic": True}),
        ("ppo", {"observe_others": True}),
        ("a2c", {"central_critic": True, "observe_others": True}),
        ("sac", {"central_critic": True, "learning_starts": 6}),
        ("ppo", {}),
    ],
)
def test_no_actor_sees_a_secret_of_its_own_or_of_another(train, algorithm, settings):
    run = train(algorithm, Secrets, critic_only=["secret"], **settings | ONE_UPDATE)
    agent = pa.load(run.dir)
    assert acted(agent, 0.5, 0.1) == acted(agent, 0.5, 0.9) != acted(agent, 0.1, 0.9)
    assert len(pa.evaluate(run.dir, 2).returns) == 2
    with pytest.raises(pa.InputError, match="Did you mean 'secret'"):
        train(algorithm, Secrets, critic_only=["secert"], **settings | ONE_UPDATE)


@pytest.mark.slow
def test_the_critic_sees_the_secret_and_the_policy_can_be_frozen(train):
    run = train("ppo", Secrets, critic_only=["secret"], central_critic=True, **ONE_UPDATE)
    obs = [{"seen": np.zeros((1, 2)), "secret": np.full((1, 2), secret)} for secret in (0.1, 0.9)]
    values = [run.agent.act({"a": one}).info["a"]["value"] for one in obs]
    assert values[0] != values[1]
    later = train("ppo", Secrets, fixed_agents={"a": {"run": run.dir}}, **ONE_UPDATE)
    assert np.allclose(acted(pa.load(later.dir), 0.5, 0.1), acted(run.agent, 0.5, 0.9), atol=1e-6)


def test_a_run_whose_actor_saw_the_secret_opens_as_it_was_trained(train, warned):
    run = train("ppo", Secrets, central_critic=True, **ONE_UPDATE)
    folder = RunFolder(run.dir)
    checkpoint = folder.checkpoints.read()
    del checkpoint.state["critic_only"]
    folder.checkpoints.write("step", 12, checkpoint, keep=1)
    folder.config.write_text(config_file.dumps(config_file.read(folder.config) | {"critic_only": ["secret"]}))
    assert acted(pa.load(run.dir), 0.5, 0.1) == acted(run.agent, 0.5, 0.1)
    assert pa.resume(run.dir, 24, quiet=True).summary["steps"] == 24
    assert "actors see secret" in warned()
