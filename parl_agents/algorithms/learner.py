"""What agents, actors and the training loop know of an algorithm."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import paddle
from paddle import Tensor

from parl_agents import schedules
from parl_agents._nests import Nest
from parl_agents.core.algorithm import Algorithm
from parl_agents.settings.algorithms import AlgorithmSettings

_Settings = TypeVar("_Settings", bound=AlgorithmSettings)


class Learner(Algorithm, Generic[_Settings]):
    """Keywords are settings, of the `settings_class` that a subclass names."""

    settings_class: type[_Settings]
    model_class: ClassVar[Any] = None
    """What makes the model unless a run is given one: a built-in model, or any factory of two spaces."""
    agent_class: ClassVar[Any] = None
    """A subclass of `PolicyAgent` or `ReplayAgent`, where that one will not do."""
    asynchronous: ClassVar[bool] = False
    """Actors compute the gradients, and the learner applies each as it comes."""

    def __init__(self, model: paddle.nn.Layer, **settings: Any) -> None:
        super().__init__(model)
        self.settings = self.settings_class.parse(settings)
        self.set_progress(0.0)

    @property
    def whole_episodes(self) -> bool:
        """Whether each column of a rollout is one episode, from its start."""
        return self.settings.whole_episodes

    @property
    def records_values(self) -> bool:
        """Whether actors put their values into the rollout."""
        return False

    @property
    def acts_traced(self) -> bool:
        """Whether a collector may record `act` as a static graph."""
        return self._traceable

    @property
    def _traceable(self) -> bool:
        """Whether only our own code runs, which is known to do the same as a static graph."""
        return type(self).__module__.startswith("parl_agents.") and getattr(self.model, "_traceable", False)

    def set_progress(self, progress: float) -> None:
        """Move the schedules to this fraction of the run."""
        s = self.settings
        self.progress = progress
        self.learning_rate = s.learning_rate * schedules.factor(s.learning_rate_schedule, progress)

    def scheduled(self) -> dict[str, float]:
        """Where the schedules stand, for the metrics."""
        return {"learning_rate": self.learning_rate}

    def initial_state(self, batch: int) -> Nest:
        """The model's memory of episodes that have not begun."""
        return ()

    def meet(self, action_space: Any, obs: Nest, first: Tensor, state: Nest) -> None:
        """Learn the action space, and try the model on one step, so that a misfit is named now."""
        raise NotImplementedError

    def act(
        self,
        obs: Nest,
        first: Tensor,
        state: Nest,
        action_mask: Tensor | None = None,
        *,
        greedy: bool = False,
        value: bool = False,
    ) -> tuple[Nest, Nest, dict[str, Nest]]:
        """Actions for `obs` [1, B, ...], the next state, and the model's info.

        Unless greedy, that has what learning needs, and with `value` the critic's prediction.
        """
        raise NotImplementedError

    def get_state(self) -> dict[str, np.ndarray]:
        """What learning needs beside the weights to go on as if it had never stopped."""
        raise NotImplementedError

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Take what `get_state` gave."""
        raise NotImplementedError
