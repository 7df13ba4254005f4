"""Tiny PettingZoo environments whose right answers are known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Shifts(ParallelEnv):
    """Each agent is there for a span of steps, sees the step's number, and is paid 1 for each step."""

    metadata = {"name": "shifts"}  # noqa: RUF012
    state_space = spaces.Box(-100, 100, (1,))

    def __init__(self):
        # early is terminated, late is cut off by a time limit, and guest goes without a word.
        self.spans = {"early": (0, 2), "late": (1, 5), "guest": (2, 3), "never": (9, 9)}
        self.possible_agents = list(self.spans)

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def state(self):
        return np.float32([10 * self.time])

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["early"]
        return {"early": np.zeros(1, np.float32)}, {"early": {}}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.time += 1
        self.agents = [agent for agent, (start, end) in self.spans.items() if start <= self.time < end]
        told = [agent for agent in {*actions, *self.agents} if agent in self.agents or agent != "guest"]
        gone = {agent: agent not in self.agents for agent in told}
        return (
            {agent: np.float32([self.time]) for agent in told},
            dict.fromkeys(actions, 1.0),
            {agent: gone[agent] and agent == "early" for agent in told},
            {agent: gone[agent] and agent == "late" for agent in told},
            {agent: {} for agent in told},
        )


class Legacy(Shifts):
    """The agent early leaves after two steps. Three steps later it is paid 1 if its last action was 1."""

    def __init__(self):
        self.spans = {"early": (0, 2), "late": (0, 5)}
        self.possible_agents = list(self.spans)

    def reset(self, seed=None, options=None):
        self.time, self.agents, self.choice = 0, list(self.spans), None
        return dict.fromkeys(self.agents, np.zeros(1, np.float32)), {}

    def step(self, actions):
        self.choice = actions.get("early", self.choice)
        obs, _, *rest = super().step(actions)
        return obs, {"early": float(self.time == 5 and self.choice == 1)}, *rest


class Signs(ParallelEnv):
    """One step. Pickers are paid for naming their sign, and a mover with mixed actions for going its way."""

    metadata = {"name": "signs"}  # noqa: RUF012
    possible_agents = ("picker_0", "picker_1", "mover")

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,)) if agent == "mover" else spaces.Discrete(2, start=3)

    def action_space(self, agent):
        return (
            spaces.Dict(go=spaces.Box(-1, 1, (1,)), say=spaces.Discrete(2))
            if agent == "mover"
            else spaces.Discrete(3)
        )

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.signs = dict(zip(self.agents, self.random.integers(2, size=3), strict=True))
        obs = {
            agent: np.float32([2 * sign - 1]) if agent == "mover" else sign + 3
            for agent, sign in self.signs.items()
        }
        return obs, {agent: {} if agent == "mover" else {"action_mask": np.array([0, 1, 1])} for agent in obs}

    def step(self, actions):
        rewards = {}
        for agent, action in actions.items():
            assert self.action_space(agent).contains(action) and (agent == "mover" or action != 0)
            rewards[agent] = float(
                (action["go"][0] > 0 if agent == "mover" else action - 1) == self.signs[agent]
            )
        self.agents = []
        return {}, rewards, dict.fromkeys(actions, True), dict.fromkeys(actions, False), {}


def right_pick(obs):
    return obs - 2
