"""What actors, the trainer and the tools may ask of an agent."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from parl_agents._nests import Nest
from parl_agents._references import resolve, resolved
from parl_agents.agents.preprocessing import PREFIX
from parl_agents.core.bases import Agent
from parl_agents.core.weights import Weights
from parl_agents.data.rollout import Experience, Step
from parl_agents.errors import InputError
from parl_agents.settings.models import SETTINGS, check_alike, policy_settings


class LearningAgent(Agent):
    """An agent with one policy or several. A lone agent and its policy both have the name `""`."""

    observation_space: Any
    action_space: Any
    rating: float | None = None
    """A measure of its strength that says more than the mean return, such as Elo's in self-play."""
    sides: int = 1
    """In a turn-based game, how many players it moves for: in each game the next one."""
    config: Any = None
    """That of the run which it comes from, if any. An evaluation takes the environment from it."""

    @property
    def family(self) -> Any:
        """The `Family` of the algorithm that learns."""
        return resolved(self.alg.family)()

    @property
    def policies(self) -> Mapping[str, Any]:
        """The `ActingAgent` of each policy that learns, by the policy's name."""
        raise NotImplementedError

    @property
    def policy_of(self) -> Mapping[str, str]:
        """The name of the policy that each agent follows."""
        raise NotImplementedError

    @property
    def fixed(self) -> Mapping[str, Any]:
        """The agents that do not learn, by name."""
        return {}

    @property
    def buffers(self) -> list[Any]:
        """The replay buffers that it fills, which a run saves beside its checkpoints."""
        return [buffer for policy in self.policies.values() for buffer in policy.buffers]

    def act(
        self,
        obs: Nest,
        state: Nest = None,
        first: Any = None,
        greedy: bool = False,
        action_mask: Any = None,
        *,
        value: bool = True,
    ) -> Step:
        """Choose actions for a batch of raw observations."""
        raise NotImplementedError

    def predict(self, obs: Nest, action_mask: Any = None) -> Nest:
        """Return greedy actions for a batch of raw observations. A recurrent model needs `act`."""
        if any(policy.has_memory for policy in self.policies.values()):
            raise InputError(
                "This policy is recurrent, so predict would treat every step as an episode's first. Use "
                "step = agent.act(obs, state, greedy=True), and pass step.state on to the next call."
            )
        return self.act(obs, greedy=True, action_mask=action_mask).action

    def save(self, save_path: str | os.PathLike[str], model: paddle.nn.Layer | None = None) -> None:
        """Write the weights, or those of `model`. A run's agent adds the settings that `init_from` needs."""
        weights = self.get_weights()
        if model is not None or not (self.config or any(PREFIX in name for name in weights)):
            return super().save(save_path, model)
        settings = json.dumps(policy_settings(self.config.flat()) if self.config else {})
        paddle.save(weights | {SETTINGS: np.frombuffer(settings.encode(), np.uint8)}, os.fspath(save_path))

    def _from_saved(self, weights: Weights, path: str) -> Weights:
        """Refuse weights that were learned with settings that make them another policy here."""
        if self.config and SETTINGS in weights:
            check_alike(json.loads(weights[SETTINGS].tobytes()), self.config.flat(), path)
        # In earlier releases, an agent that was wired by hand was not unit-invariant.
        migrate = resolve("parl_agents.storage.migrations:saved_weights")
        return migrate(weights, path, None if self.config else False)

    def update(self, experience: Experience) -> dict[str, float]:
        """Learn from what actors collected, and return the metrics."""
        raise NotImplementedError

    def actor_weights(self) -> dict[str, np.ndarray]:
        """Return what an actor's `set_weights` needs to collect for this agent."""
        return self.get_weights()

    def get_state(self) -> dict[str, np.ndarray]:
        """Return what learning needs beside the weights to go on as if it had never stopped."""
        return {
            _prefix(name) + key: array
            for name, policy in self.policies.items()
            for key, array in policy.get_state().items()
        }

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Take what `get_state` gave."""
        for name, policy in self.policies.items():
            prefix = _prefix(name)
            policy.set_state({key[len(prefix) :]: state[key] for key in state if key.startswith(prefix)})


def _prefix(policy: str) -> str:
    return policy and f"{policy}/"
