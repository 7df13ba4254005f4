"""The one interface through which actors step environments."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from parl_agents._nests import Nest
from parl_agents.errors import InputError

SOLO = ""
"""The name of the agent of a Gymnasium environment."""


class Observed(NamedTuple):
    obs: Nest
    action_mask: np.ndarray | None = None
    """[B, options], if the environments give one apart from `obs`."""
    present: np.ndarray | None = None
    """[B], with several agents: this one is there to act."""


class EnvStep(NamedTuple):
    """One step of B environments. Those that ended have already been reset."""

    observed: Observed
    reward: np.ndarray
    """Raw."""
    terminated: np.ndarray
    truncated: np.ndarray
    """Never together with `terminated`, which wins."""
    over: np.ndarray
    """The episode is over for the score as well. A lost life terminates without that."""
    final_obs: Nest = None
    """The true last observations of the truncated environments, if there are any."""
    final_mask: np.ndarray | None = None
    info: dict[int, dict[str, float]] | None = None
    """By environment that is `over`: the `Figures` of its last info. The same for all agents."""
    terminal_obs: Nest = None
    """With goals: the true last observations of the terminated environments, if there are any."""
    infos: Sequence[Mapping[str, Any]] = ()
    """With goals: each environment's `info` of this step, not of the reset after it."""


class MultiAgentVectorEnv(abc.ABC):
    """B environments that reset in the same step in which they end. All comes and goes by agent."""

    @abc.abstractmethod
    def reset_all(self) -> dict[str, Observed]:
        """Seed the environments and open their first episodes."""

    @abc.abstractmethod
    def step_all(self, actions: Mapping[str, Nest], active: np.ndarray | None = None) -> dict[str, EnvStep]:
        """Take batches of actions. Environments that are not `active` stand still, if they can."""

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each copy or of its wrappers. A snapshot holds nothing of what that changes."""
        raise InputError(f"The environment has no method {name!r} that can be called. Add it in a wrapper.")

    def snapshot(self) -> Any:
        """What `replay` needs, or None. Functions in it stand for what they give."""
        return None

    def replay(self, snapshot: Any) -> dict[str, Observed] | None:
        """Go the way that led to a snapshot, and give what is seen there; None if that cannot be done."""
        return None

    @abc.abstractmethod
    def close(self) -> None: ...


class VectorEnv(MultiAgentVectorEnv):
    """Of environments with one agent."""

    @abc.abstractmethod
    def reset(self) -> Observed: ...

    @abc.abstractmethod
    def step(self, actions: Nest, active: np.ndarray | None = None) -> EnvStep: ...

    def reset_all(self) -> dict[str, Observed]:
        return {SOLO: self.reset()}

    def step_all(self, actions: Mapping[str, Nest], active: np.ndarray | None = None) -> dict[str, EnvStep]:
        return {SOLO: self.step(actions[SOLO], active)}
