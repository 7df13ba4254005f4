"""What all off-policy algorithms share: exploring, a target network, and one update on a sample."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import paddle
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.algorithms.learner import Learner
from parl_agents.algorithms.target import Target
from parl_agents.backend.gradients import Gradient, Loss, Outcome
from parl_agents.backend.optimizer import FlatOptimizer, Group
from parl_agents.core.model import Weights, get_weights, set_weights
from parl_agents.data.transitions import TransitionBatch
from parl_agents.errors import InputError
from parl_agents.models.layers import merge_time
from parl_agents.settings.off_policy import OffPolicySettings

_Settings = TypeVar("_Settings", bound=OffPolicySettings)
_STEPS = "exploration/steps"


class OffPolicy(Learner[_Settings]):
    """A subclass defines `choose`, `improve` and `_learned`, and says what it needs of a model."""

    model_methods: ClassVar[Sequence[str]]

    def __init__(self, model: paddle.nn.Layer, **settings: Any) -> None:
        super().__init__(model, **settings)
        name = type(self).__name__
        if hasattr(model, "initial_state") and nests.leaves(model.initial_state(1)):
            raise InputError(
                f"{name} replays single steps, so its model cannot have a memory. "
                "These algorithms can: a2c, a3c, impala, ppo, reinforce."
            )
        for method in self.model_methods:
            found = getattr(type(model), method.partition("(")[0], None)
            if found is None or found is paddle.nn.Layer.forward:
                raise InputError(f"{name} needs a model with {method}, which {type(model).__name__} lacks.")
        self.steps = 0
        """Of the environments, so far. Exploration goes by them, so they travel with the weights."""
        self.updates = 0
        self._gradients: dict[str, Gradient] = {}

    @property
    def acts_traced(self) -> bool:
        return False  # Python decides how to explore.

    def meet(self, action_space: Any, obs: Nest, first: Tensor, state: Nest) -> None:
        if not self.settings.takes(action_space):
            raise InputError(f"{type(self).__name__} needs {self.settings.action_kind}, not {action_space}.")
        with paddle.no_grad():
            self._check_model(action_space, merge_time(obs), first.shape[1])

    @paddle.no_grad()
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
        return self.choose(merge_time(obs), merge_time(action_mask), greedy).unsqueeze(0), state, {}

    def choose(self, obs: Nest, action_mask: Tensor | None, greedy: bool) -> Tensor:
        """The actions for a flat batch."""
        raise NotImplementedError

    def update(self, sample: TransitionBatch) -> Outcome:
        """Learn from one minibatch."""
        self.updates += 1
        return self.improve(sample)

    def improve(self, sample: TransitionBatch) -> Outcome:
        raise NotImplementedError

    def minimize(self, name: str, loss: Loss, sample: TransitionBatch) -> Outcome:
        """One step of the optimiser of this name."""
        return self._minimize_together({name: loss}, sample)

    def _minimize_together(self, losses: Mapping[str, Loss], sample: TransitionBatch) -> Outcome:
        """All gradients are taken before any weight moves. The errors are those of the first loss."""
        for name in losses.keys() - self._gradients.keys():
            whole = nn.LayerList([self.model, self.target.model, *self._own_layers()])
            self._gradients[name] = Gradient(losses[name], self.optimizers[name], whole, self._traceable)
        found = Gradient.each([self._gradients[name] for name in losses], sample)
        metrics: dict[str, Tensor | float] = {}
        for name, (gradient, outcome) in zip(losses, found, strict=True):
            metrics |= outcome.metrics
            metrics[f"{name}/grad_norm"] = self.optimizers[name].step(gradient, self.learning_rate)
        return Outcome(found[0][1].errors, metrics)

    @functools.cached_property
    def optimizers(self) -> dict[str, FlatOptimizer]:
        """Made when they are first needed, which in an actor is never."""
        s = self.settings
        return {
            name: FlatOptimizer([group], s.optimizer, s.optimizer_epsilon, s.max_grad_norm)
            for name, group in self._learned().items()
        }

    @functools.cached_property
    def target(self) -> Target:
        """It begins as the model is at the first update."""
        return Target(
            self.model, [flat for name in self._followed() for flat in self.optimizers[name].weights]
        )

    def get_weights(self) -> Weights:
        return super().get_weights() | {_STEPS: np.array(self.steps, np.int64)}

    def set_weights(self, params: Mapping[str, np.ndarray]) -> None:
        super().set_weights({name: array for name, array in params.items() if name != _STEPS})
        self.steps = int(params.get(_STEPS, self.steps))

    def get_state(self) -> dict[str, np.ndarray]:
        parts = {name: one.get_state() for name, one in self.optimizers.items()}
        parts["target"] = get_weights(self.target.model)
        state = {f"{name}/{key}": array for name, part in parts.items() for key, array in part.items()}
        return state | {"updates": np.array(self.updates, np.int64)}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        def part(name: str) -> dict[str, np.ndarray]:
            return {key.partition("/")[2]: state[key] for key in state if key.startswith(f"{name}/")}

        for name, optimizer in self.optimizers.items():
            optimizer.set_state(part(name))
        set_weights(self.target.model, part("target"))
        self.updates = int(state["updates"])

    def _learned(self) -> dict[str, Group]:
        """By optimiser, its parameters and what their learning rate is multiplied by."""
        raise NotImplementedError

    def _own_layers(self) -> Sequence[nn.Layer]:
        """What a loss reads beside the model and its target."""
        return ()

    def _followed(self) -> Sequence[str]:
        """The optimisers whose parameters the target network follows."""
        return list(self.optimizers)

    def _check_model(self, action_space: Any, obs: Nest, batch: int) -> None:
        raise NotImplementedError
