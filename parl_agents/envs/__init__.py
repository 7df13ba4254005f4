"""Puts Gymnasium, ALE and PettingZoo behind one vector interface. It needs NumPy, and no Paddle."""

import gymnasium

from parl_agents.envs.environment import Environment
from parl_agents.envs.spec import EnvironmentSpec

__all__ = ["Environment", "EnvironmentSpec"]

gymnasium.register("GridNavigation-v0", "parl_agents.envs.grid:GridNavigation", max_episode_steps=200)
