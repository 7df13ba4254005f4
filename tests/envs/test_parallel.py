"""Environments with several agents that act at once."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from teams import Shifts
from test_vector import FIELDS, play
from toys import Strict

import parl_agents as pa
from parl_agents.envs import Environment


def team(**changes):
    """Shifts, with functions that change what `step` returns."""

    class Changed(Shifts):
        def reset(self, seed=None, options=None):
            obs, infos = super().reset(seed)
            return obs, changes.get("opening", dict)(infos)

        def step(self, actions):
            results = zip(FIELDS, super().step(actions), strict=True)
            return tuple(changes.get(name, dict)(result) for name, result in results)

    return Changed


def each(value):
    return lambda by_agent: dict.fromkeys(by_agent, value)


def test_a_flag_for_all_ends_each_agent_s_episode():
    [step], said = play(team(terminated=lambda ended: ended | {"__all__": True}), 1)
    assert step["early"].terminated.all() and step["early"].over.all() and not said


def test_a_team_s_masks_that_would_go_unread_are_refused():
    with pytest.raises(pa.InputError, match="not called with several agents"):
        Environment(type("Asked", (Shifts,), {"action_masks": lambda self: {}}))


def test_agents_that_come_and_go_get_no_warning():
    mask = each({"action_mask": [1, 0]})
    assert not play(team(opening=mask, info=mask, reward=each(np.ones(1))), 12)[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": each(np.ones(2))}, "reward must be one number"),
        ({"reward": lambda paid: {name.upper(): 1.0 for name in paid}}, "rewards have the key 'EARLY'"),
        ({"terminated": lambda ended: {"all": True}}, "terminations have the key 'all'"),
        ({"opening": each({"action_mask": [0, 0]})}, "of early is all zeros"),
        ({"opening": each({"action_mask": [0, 1]})}, "missing at some steps"),
        ({"reward": lambda paid: 1.0}, "rewards must be a dict"),
        ({"info": lambda infos: None}, "infos must be a dict"),
        ({"info": each(None)}, "info of an agent must be a dict"),
        ({"truncated": each([False, False])}, "must be one boolean"),
    ],
)
def test_an_unusable_result_of_a_team_is_named(changes, message):
    with pytest.raises(pa.InputError, match=message):
        play(team(**changes))


class Relay(gymnasium.Env):
    """Two agents in lists. Agent k is paid k + 1 a step, and ends after k + 2 steps."""

    observation_space = spaces.Tuple([spaces.Discrete(9)] * 2)
    action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return (0, 0), {"action_mask": [np.array([1, 0]), np.array([1, 1])]}

    def step(self, action):
        assert action[0] == 0
        self.t += 1
        info = {"action_mask": [np.array([1, 0]), np.array([1, 1])], "t": self.t, "own": [10, 20]}
        return (self.t, self.t), [1.0 * (self.t <= 2), 2.0], [self.t >= 2, self.t >= 3], False, info

    def greet(self, name):
        return f"hello {name}"


def test_lists_by_agent_become_a_team():
    environment = Environment(Relay, log_info=["t", "own"], wrappers=["gymnasium.wrappers:OrderEnforcing"])
    assert environment.agents == environment.masked_agents == ["agent_0", "agent_1"]
    envs = environment.make_vector([0])
    assert envs.reset_all()["agent_0"].action_mask.tolist() == [[True, False]]
    steps = [envs.step_all(dict.fromkeys(environment.agents, np.zeros(1, int))) for _ in range(3)]
    assert [[step[name].reward[0] for step in steps] for name in environment.agents] == [[1, 1, 0], [2, 2, 2]]
    assert [step["agent_1"].info for step in steps] == [{}, {}, {0: {"t": 2.5, "own": 15}}]
    assert envs.call("greet", "you") == ["hello you"]
    assert not Environment(lambda: Strict(Relay.observation_space, Relay.action_space)).agents


def test_level_based_foraging_trains_by_its_id(train):
    run = train(
        "ppo", "Foraging-5x5-2p-1f-v3", steps=64, num_envs=2, rollout_steps=16, epochs=1, compile=False
    )
    assert pa.evaluate(run.dir, 1).agent_returns.keys() == {"agent_0", "agent_1"}
