"""What all algorithms share: settings, schedules, and the way from a loss to a step of the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import paddle
from paddle import Tensor

from parl_agents import schedules
from parl_agents._nests import Nest
from parl_agents.algorithms import learner_state
from parl_agents.algorithms.metrics import LossOutput
from parl_agents.algorithms.target import TargetNetwork
from parl_agents.backend import modes
from parl_agents.backend.engine import Engine
from parl_agents.backend.gradients import value_and_grad
from parl_agents.backend.optimizer import Optimizer, State
from parl_agents.core.algorithm import Algorithm
from parl_agents.errors import InputError, unknown
from parl_agents.models.built_in import declares_compilable, is_compilable
from parl_agents.settings.algorithms import AlgorithmSettings

_Settings = TypeVar("_Settings", bound=AlgorithmSettings)
Loss = Callable[[Any], Any]


class scheduled:
    """A property that can be set. It then holds that value, until it is deleted."""

    def __init__(self, compute: Callable[[Any], float]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, algorithm: Any, kind: type | None = None) -> Any:
        return self if algorithm is None else self._compute(algorithm)


class Learner(Algorithm, Generic[_Settings]):
    """Keywords are settings, of the `settings_class` that a subclass names."""

    settings_class: type[_Settings]
    model_class: ClassVar[Any] = None
    """What makes the model unless a run is given one: a built-in model, or any factory of two spaces."""
    agent_class: ClassVar[Any] = None
    """A subclass of `PolicyAgent` or `ReplayAgent`, where that one will not do."""
    compilable: ClassVar[bool] = False
    """Its losses are pure Paddle, so they may run as static graphs. A subclass has to say so anew."""
    acts_compiled: ClassVar[bool] = False
    """If it is compiled, so is `act`."""
    asynchronous: ClassVar[bool] = False
    """Actors compute the gradients, and the learner applies each as it comes."""

    def __init__(self, model: paddle.nn.Layer, **settings: Any) -> None:
        super().__init__(model)
        self.settings = self.settings_class.parse(settings)
        self.progress = 0.0
        """The fraction of the run that is done."""
        self.engine = Engine(self, self.settings.compile, self._is_compilable, self._optimizers)

    @property
    def whole_episodes(self) -> bool:
        """Whether each column of a rollout is one episode, from its start."""
        return self.settings.whole_episodes

    @property
    def records_values(self) -> bool:
        """Whether actors put their values into the rollout."""
        return False

    @scheduled
    def learning_rate(self) -> float:
        s = self.settings
        warmup = min(1.0, self.progress / s.learning_rate_warmup) if s.learning_rate_warmup else 1.0
        return s.learning_rate * warmup * schedules.factor(s.learning_rate_schedule, self.progress)

    def set_progress(self, progress: float) -> None:
        """Move the schedules to this fraction of the run."""
        self.progress = float(progress)
        self.refresh()

    def scheduled(self) -> dict[str, float]:
        """Where the schedules stand, for the metrics."""
        return {"learning_rate": self.learning_rate}

    # Acting.

    def initial_state(self, batch: int) -> Nest:
        """The model's memory of episodes that have not begun."""
        return ()

    def setup(self, action_space: Any, obs: Nest, first: Tensor, state: Nest) -> None:
        """Take note of the action space, and try the model on one step, so that a misfit is named now."""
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

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        """No gradient, and the model in eval mode: for acting and for targets."""
        with paddle.no_grad(), modes.evaluating(self.model):
            yield

    # Learning.

    def parameter_groups(self) -> dict[str, list[Any]]:
        """By optimiser, its parameters; or, as in Paddle, dicts of `params` and a `learning_rate` factor."""
        return {"model": list(learner_state.parameters(self).values())}

    def gradients(self, batch: Any, **losses: Loss) -> list[tuple[LossOutput, Tensor]]:
        """Each loss, with its flat gradient for the optimiser that its keyword names. No weight moves."""
        if odd := losses.keys() - self.engine.optimizers.keys():
            raise unknown("optimiser in parameter_groups:", odd.pop(), self.engine.optimizers)
        functions = [
            self.engine.value_and_grad(loss, name, LossOutput.of, not self.whole_episodes)
            for name, loss in losses.items()
        ]
        return [
            (LossOutput(*output).checked(), flat) for output, flat in value_and_grad.each(functions, batch)
        ]

    def apply(self, gradient: Tensor, optimizer: str = "model") -> float:
        """Take one step. Returns the gradient's norm before clipping."""
        return self.engine.optimizers[optimizer].step(gradient, self.learning_rate)

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """An update, which an error undoes."""
        self.refresh()
        with self.engine.transaction():
            yield

    def refresh(self) -> None:
        """Take note of layers that have been frozen, unfrozen, replaced or given a hook."""
        if self.engine.refresh():
            for target in vars(self).values():
                if isinstance(target, TargetNetwork):
                    target.rebuild()
            self.engine.refresh()

    def get_state(self) -> dict[str, np.ndarray]:
        """What learning needs beside the weights to go on as if it had never stopped."""
        self.refresh()
        return learner_state.gather(self, warn=type(self).get_state.__module__.startswith(f"{__package__}."))

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Take what `get_state` gave."""
        learner_state.restore(self, state)
        self.refresh()

    def _is_compilable(self) -> bool:
        return declares_compilable(self) and is_compilable(self.model)

    def _optimizers(self, states: Mapping[str, State]) -> dict[str, Optimizer]:
        optimizers = {}
        for name, (parameters, rules) in learner_state.grouped(self).items():
            learned = {key: one for key, one in parameters.items() if not one.stop_gradient}
            optimizers[name] = Optimizer(learned, rules, self.settings.max_grad_norm, states.get(name, {}))
        if not any(one.parameters for one in optimizers.values()):
            raise InputError("The model has no parameters to learn.")
        return optimizers
