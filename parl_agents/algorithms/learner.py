"""What all algorithms share: settings, schedules, and the way from a loss to a step of the weights."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import paddle
from paddle import Tensor

from parl_agents import schedules
from parl_agents._nests import Nest
from parl_agents.algorithms import learner_state
from parl_agents.algorithms.attributes import Attributes, under
from parl_agents.algorithms.metrics import LossOutput
from parl_agents.algorithms.peers import Peers
from parl_agents.algorithms.target import TargetNetwork
from parl_agents.backend import modes
from parl_agents.backend.engine import Engine
from parl_agents.backend.gradients import value_and_grad
from parl_agents.backend.optimizer import Optimizer, State, ids_of_parameters
from parl_agents.backend.python_state import names_in
from parl_agents.core.bases import Algorithm
from parl_agents.core.weights import ATTRIBUTES, Weights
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
    family: ClassVar[type | str] = "parl_agents.families:Family"
    """The `Family` that wires it into a run, or that class's `module:name`."""
    model_class: ClassVar[Any] = None
    """What makes the model unless a run is given one: a built-in model, or any factory of two spaces."""
    agent_class: ClassVar[Any] = None
    """A subclass of `PolicyAgent` or `ReplayAgent`, where that one will not do."""
    compilable: ClassVar[bool] = False
    """Its losses are pure Paddle, so they may run as static graphs. A subclass has to say so anew."""
    acting_methods: ClassVar[tuple[str, ...]] = ("act",)
    acts_compiled: ClassVar[bool] = False
    """If it is compiled, so is `act`."""
    asynchronous: ClassVar[bool] = False
    """Actors compute the gradients, and the learner applies each as it comes."""
    perturbs_weights: ClassVar[bool] = False
    """Actors play episodes with `perturbed` weights, and give their `fitness` in place of rollouts."""
    can_sample: ClassVar[bool] = True
    """Whether `act` gives other actions than the greedy ones unless it is asked for those."""
    records_values: ClassVar[bool] = False
    """Whether actors put the critic's values into the rollout."""
    peers: Peers | None = None
    """In data-parallel learning, those with which it averages its gradients."""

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

    def inference(self) -> contextlib.AbstractContextManager[None]:
        """No gradient, and the model in eval mode: for acting and for targets."""
        return paddle.no_grad() if self.engine.ignores_mode else modes.inference(self.model)

    # Learning.

    def parameter_groups(self) -> dict[str, list[Any]]:
        """By optimiser, its parameters; or, as in Paddle, dicts of `params` and a `learning_rate` factor."""
        return {"model": list(learner_state.parameters(self).values())}

    def gradients(self, batch: Any, **losses: Loss) -> list[tuple[LossOutput, Tensor]]:
        """Each loss, with its flat gradient for the optimiser that its keyword names. No weight moves."""
        if odd := losses.keys() - self.engine.optimizers.keys():
            raise unknown("optimiser in parameter_groups:", odd.pop(), self.engine.optimizers)
        if not all(map(callable, losses.values())):
            raise InputError(
                "Pass each loss as a function of the batch, such as model=self.loss, not its result."
            )
        # This loss talks to the peers, and a new worker would run it once more than they to check a graph.
        talks = self.peers is not None and getattr(self.settings, "normalize_advantages", False)
        functions = [
            self.engine.value_and_grad(loss, name, LossOutput.of, self.suits_a_graph(batch) and not talks)
            for name, loss in losses.items()
        ]
        own = [
            (LossOutput(*output).checked(), flat) for output, flat in value_and_grad.each(functions, batch)
        ]
        return [self.peers.average(*pair, batch) for pair in own] if self.peers else own

    def suits_a_graph(self, batch: Any) -> bool:
        """Whether batches like this one repay the recording."""
        return True

    def apply(self, gradient: Tensor, optimizer: str = "model") -> float:
        """Take one step. Returns the gradient's norm before clipping."""
        if not 0 <= (rate := self.learning_rate) < math.inf:
            raise InputError(f"learning_rate was set to {rate}; expected 0 or more.")
        return self.engine.optimizers[optimizer].step(gradient, float(rate))

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """An update, which an error undoes."""
        self.refresh()
        with self.engine.transaction():
            yield

    def refresh(self) -> None:
        """Take note of layers that have been frozen, unfrozen, replaced or given a hook."""
        if not self.engine.refresh():
            return
        for target in vars(self).values():
            if isinstance(target, TargetNetwork):
                target.rebuild()
        self.engine.refresh()
        _ = self._attributes

    def get_weights(self) -> Weights:
        """With the algorithm's own attributes, where a subclass's acting or an actor's loss may read them."""
        acts_itself = any(name in vars(kind) for kind in self._subclasses() for name in self.acting_methods)
        is_read = acts_itself or self.asynchronous
        own = self._attributes.changes(is_read, self._mentioned("get_state") if is_read else ())
        own |= self._attributes.arrays() if is_read else {}
        own |= {"progress": np.array(self.progress)} if acts_itself else {}
        return super().get_weights() | {ATTRIBUTES + name: array for name, array in own.items()}

    def set_weights(self, params: Mapping[str, np.ndarray]) -> None:
        self._attributes.check_layers(own := under(params, ATTRIBUTES))
        super().set_weights(
            {name: array for name, array in params.items() if not name.startswith(ATTRIBUTES)}
        )
        self._attributes.take(own, resuming=False)

    def get_state(self) -> dict[str, np.ndarray]:
        """What learning needs beside the weights to go on as if it had never stopped."""
        self.refresh()
        own = self._attributes.arrays() | self._attributes.others(self._mentioned("get_state"))
        return learner_state.gather(self, self._attributes.frozen_at_first) | own | self._attributes.changes()

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Take what `get_state` gave."""
        self._attributes.take(state, resuming=True)
        learner_state.restore(self, state)
        self.refresh()

    def __setattr__(self, name: str, value: Any) -> None:
        is_new = name not in self.__dict__ and not hasattr(type(self), name)
        is_setting = is_new and "_attributes" in self.__dict__ and name in self.settings_class.model_fields
        if is_setting and name not in self._mentioned():
            raise InputError(
                f"Setting alg.{name} would have no effect, since the algorithm reads alg.settings, which are "
                f"fixed. Give {name} to train."
            )
        super().__setattr__(name, value)

    @functools.cached_property
    def _attributes(self) -> Attributes:
        return Attributes(self)

    def _mentioned(self, method: str | None = None) -> set[str]:
        """The names in the user's methods; or only in this one, and in those that it calls."""
        methods = learner_state.methods_of(self._subclasses())
        names = {method} if method else {name for name, _ in methods}
        while called := [one for name, one in methods if name in names]:
            methods = [(name, one) for name, one in methods if name not in names]
            names = names.union(*(names_in(one.__code__) for one in called))
        return names

    def _subclasses(self) -> list[type]:
        """The user's, down to this object's own."""
        return list(
            itertools.takewhile(
                lambda kind: not kind.__module__.startswith(f"{__package__}."), type(self).__mro__
            )
        )

    def _is_compilable(self) -> bool:
        return declares_compilable(self) and is_compilable(self.model)

    def _optimizers(self, states: Mapping[str, State]) -> dict[str, Optimizer]:
        optimizers = {}
        for name, (parameters, rules) in learner_state.grouped(self).items():
            learned = {key: one for key, one in parameters.items() if not one.stop_gradient}
            optimizers[name] = Optimizer(learned, rules, self.settings.max_grad_norm, states.get(name, {}))
        if not (moved := {name for one in optimizers.values() for name in one.names}):
            raise InputError("The model has no parameters to learn.")
        by_user = ids_of_parameters(vars(self).values())
        if idle := [
            name
            for name, one in learner_state.parameters(self).items()
            if not one.stop_gradient and name not in moved and id(one) not in by_user
        ]:
            raise InputError(
                f"No optimiser has the parameter {idle[0]}, so it would never learn. "
                "Add it to the model's lists or to parameter_groups, or set its stop_gradient."
            )
        return optimizers
