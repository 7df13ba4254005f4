"""Tiny turn-based games whose right answers are known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv


class Game(AECEnv):
    metadata = {"name": "game", "render_fps": 2}  # noqa: RUF012
    possible_agents = ("a", "b")

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents, self.agent_selection = list(self.possible_agents), self.possible_agents[0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}
        self.begin()

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self._cumulative_rewards[agent] = 0
        self._clear_rewards()
        self.move(agent, action)
        self._accumulate_rewards()

    def close(self):
        pass


class Nim(Game):
    """Take one to three. Who takes the last wins, so the right move leaves a multiple of four."""

    def observation_space(self, agent):
        return spaces.Discrete(12)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return self.heap

    def render(self):
        return np.full((16, 16, 3), 20 * self.heap, np.uint8)

    def begin(self):
        self.heap = int(self.random.integers(4, 12))
        self.infos["a"] = {"action_mask": np.ones(3, np.int8)}

    def move(self, agent, action):
        assert action < self.heap, "a forbidden move"
        self.heap -= int(action) + 1
        other = self.agent_selection = "b" if agent == "a" else "a"
        self.infos[other] = {"action_mask": np.arange(3) < self.heap}
        if not self.heap:
            self.rewards, self.terminations = {agent: 1.0, other: -1.0}, {agent: True, other: True}
            self.infos = {name: {"is_success": name == agent} for name in self.agents}


def perfect_nim(heap, action_mask):
    return (heap % 4 or np.random.randint(action_mask.sum()) + 1) - 1


class Scheduled(Game):
    """The players move in a fixed `order`, and see the move's number. Move k pays 10**k, 2 * 10**k, ..."""

    possible_agents = ("a", "b", "c")

    def __init__(self, order="abbcaca", truncates=False, widths=(1, 1, 1)):
        self.order, self.truncates, self.widths = order, truncates, widths

    def observation_space(self, agent):
        return spaces.Box(0, 99, (self.widths[self.possible_agents.index(agent)],))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.full(self.observation_space(agent).shape, self.moves, np.float32)

    def begin(self):
        self.moves = 0

    def move(self, agent, action):
        self.rewards = {name: (k + 1) * 10.0**self.moves for k, name in enumerate(self.agents)}
        self.moves += 1
        if self.moves < len(self.order):
            self.agent_selection = self.order[self.moves]
        else:
            (self.truncations if self.truncates else self.terminations).update(
                dict.fromkeys(self.agents, True)
            )


class NeverLeaves(Nim):
    def _was_dead_step(self, action):
        pass
