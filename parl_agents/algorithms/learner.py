"""The base of all algorithms: settings, schedules, and the way from a loss to a step of the weights."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import paddle
from paddle import Tensor

from parl_agents import schedules
from parl_agents._nests import Nest
from parl_agents.algorithms.state import Attributes, optimizer_arrays, restore_optimizers, under
from parl_agents.backend import modes
from parl_agents.backend.engine import Engine, finish
from parl_agents.backend.mesh import Mesh
from parl_agents.backend.optimizer import Optimizer, Rule, State, TargetNetwork, ids_of_parameters
from parl_agents.backend.python_values import machinery, names_in, texts_in
from parl_agents.backend.tensors import Parameter, writable
from parl_agents.core.bases import Algorithm
from parl_agents.core.weights import ATTRIBUTES, Weights
from parl_agents.errors import InputError, TrainingError, unknown
from parl_agents.models.built_in import declares_compilable, is_compilable
from parl_agents.settings.algorithms import OPTIMIZERS, AlgorithmSettings

_Settings = TypeVar("_Settings", bound=AlgorithmSettings)
_Class = TypeVar("_Class", bound=type)
Loss = Callable[[Any], Any]
_ADAMW_DECAY = 0.01
_COUNTERS = ("steps", "seconds", "episodes", "updates", "mean_return")
_BUILT_IN: set[type] = set()


def built_in(kind: _Class) -> _Class:
    """Mark one of this library's algorithms or bases.

    Such a class acts by the weights and settings alone, and declares its `optimizer_names`. For an unmarked
    subclass, `Learner` finds out what else its methods need.
    """
    _BUILT_IN.add(kind)
    return kind


class scheduled:
    """A property that follows a schedule. Setting it overrides the schedule, until it is deleted."""

    def __init__(self, compute: Callable[[Any], float]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, algorithm: Any, kind: type | None = None) -> Any:
        return self if algorithm is None else self._compute(algorithm)


class computed(scheduled):
    """A read-only property whose value a graph follows. Of a plain one, it would follow all that it reads."""

    def __set__(self, algorithm: Any, value: Any) -> None:
        raise AttributeError("This follows from the settings and the steps, so it cannot be set.")


@built_in
class Learner(Algorithm, Generic[_Settings]):
    """The base of all algorithms. A new family's algorithms derive from it, and define `setup` and `act`.

    Args:
        model: The networks that it trains.
        settings: Values for the fields of the `settings_class` that a subclass names.
    """

    settings_class: type[_Settings]
    """The class whose fields are the algorithm's settings, with their defaults."""
    family: ClassVar[type | str] = "parl_agents.families:Family"
    """The `Family` that wires it into a run, or that class's `module:name`."""
    model_class: ClassVar[Any] = None
    """Builds the model unless a run is given one. It is a built-in model, or any factory of two spaces."""
    agent_class: ClassVar[Any] = None
    """A subclass of the family's agent, if the algorithm needs one of its own."""
    compilable: ClassVar[bool] = False
    """Whether its losses are pure Paddle, and may run as static graphs. A subclass has to say so anew."""
    acting_methods: ClassVar[tuple[str, ...]] = ("act",)
    acts_compiled: ClassVar[bool] = False
    """Whether `act` is compiled along with the losses."""
    optimizer_names: Collection[str] = ()
    """The optimisers that its steps name. Any other group of `parameter_groups` joins `model`."""
    can_sample: ClassVar[bool] = True
    """Whether `act` can give other actions than the greedy ones."""
    records_values: ClassVar[bool] = False
    """Whether actors put the critic's values into the rollout."""
    peers: Peers | None = None
    """The other workers, in data-parallel learning."""

    def __init__(self, model: paddle.nn.Layer, **settings: Any) -> None:
        super().__init__(model)
        self.settings = self.settings_class.parse(settings)
        """The validated settings, as a read-only instance of `settings_class`."""
        self.progress = 0.0
        """The fraction of the run that is done."""
        self.engine = Engine(self, self.settings.compile, self._is_compilable, self._optimizers)

    @scheduled
    def learning_rate(self) -> float:
        """The learning rate now, after its warm-up and its schedule."""
        s = self.settings
        warmup = min(1.0, self.progress / s.learning_rate_warmup) if s.learning_rate_warmup else 1.0
        return s.learning_rate * warmup * schedules.factor(s.learning_rate_schedule, self.progress)

    def set_progress(self, progress: float) -> None:
        """Move the schedules to this fraction of the run."""
        self.progress = float(progress)
        self.refresh()

    def scheduled(self) -> dict[str, float]:
        """Return the present value of each schedule, for the metrics."""
        return {"learning_rate": self.learning_rate}

    # Acting.

    def initial_state(self, batch: int) -> Nest:
        """Return the recurrent state at the start of `batch` episodes."""
        return ()

    def setup(self, action_space: Any, obs: Nest, first: Tensor, state: Nest) -> None:
        """Take note of the action space, and try the model on one step, so that a misfit raises now."""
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
        """Return the actions for one step, the next recurrent state, and the model's info.

        Args:
            obs: Preprocessed observations, as [1, B, ...].
            first: Marks the observations that open an episode, as [1, B].
            state: The recurrent state after the previous step.
            action_mask: The allowed values of the discrete actions, if the environment has masks.
            greedy: Take the best action. Otherwise it explores, and the info has what learning needs.
            value: Add the critic's prediction to the info, if the algorithm trains one.
        """
        raise NotImplementedError

    def inference(self) -> contextlib.AbstractContextManager[None]:
        """Return a context without gradients and with the model in eval mode, for acting and for targets."""
        return modes.inference(self.model)

    # Learning.

    def parameter_groups(self) -> dict[str, list[Any]]:
        """Return the parameters of each optimiser, by its name.

        As in Paddle, an item of a list may be a dict of `params`, a `learning_rate` factor and a
        `weight_decay`.
        """
        return {"model": list(self._named_parameters().values())}

    def gradients(self, batch: Any, **losses: Loss) -> list[tuple[LossOutput, Tensor]]:
        """Return the output and the flat gradient of each loss. No weight moves.

        Args:
            batch: What each loss is called with.
            losses: Functions of the batch, each under the name of the optimiser that is to follow it.
        """
        if odd := losses.keys() - self.engine.optimizers.keys():
            error = unknown("optimiser in parameter_groups:", odd.pop(), self.engine.optimizers)
            raise InputError(f"{error} A group whose name a step computes must be listed in optimizer_names.")
        if not all(map(callable, losses.values())):
            raise InputError(
                "Pass each loss as a function of the batch, such as model=self.loss, not its result."
            )
        prepare, suits_a_graph = self._preparation(batch), self.suits_a_graph(batch)
        started = []
        for name, loss in losses.items():
            function = self.engine.value_and_grad(loss, name, LossOutput.of, prepare, suits_a_graph)
            started.append(function.graph(batch) or function.eagerly(batch))
        own = [(LossOutput(*output).checked(), gradient) for output, gradient in finish(started)]
        return [self.peers.average(*pair, batch) for pair in own] if self.peers else own

    def suits_a_graph(self, batch: Any) -> bool:
        """Return whether recording a graph pays off for batches like this one."""
        return True

    def apply(self, gradient: Tensor, optimizer: str = "model") -> float:
        """Take one step of the named optimiser, and return the gradient's norm before clipping."""
        if not 0 <= (rate := self.learning_rate) < math.inf:
            raise InputError(f"learning_rate was set to {rate}; expected 0 or more.")
        return self.engine.optimizers[optimizer].step(gradient, float(rate))

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Wrap an update, so that an error undoes it."""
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

    def parameters_by_optimizer(self) -> dict[str, dict[str, Tensor]]:
        """Return each optimiser's parameters by name, with the frozen ones."""
        return {optimizer: parameters for optimizer, (parameters, _) in self._grouped().items()}

    # Weights and checkpoints.

    def get_weights(self) -> Weights:
        """Return the model's weights, and the algorithm's attributes if an actor may need them."""
        acts_itself = self._acts_itself()
        is_read = acts_itself or self._actors_compute_losses()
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
        """Return what learning needs, beside the weights, to go on as if it had never stopped."""
        self.refresh()
        own = self._attributes.arrays() | self._attributes.others(self._mentioned("get_state"))
        return optimizer_arrays(self, self._attributes.frozen_at_first) | own | self._attributes.changes()

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Restore what `get_state` returned."""
        self._attributes.take(state, resuming=True)
        restore_optimizers(self, state)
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

    def _preparation(self, batch: Any) -> Callable[[Any], Any] | None:
        """Return what turns this batch into the argument of a loss, if that is part of the gradient."""
        return None

    def _actors_compute_losses(self) -> bool:
        return False

    def _acts_itself(self) -> bool:
        return any(name in vars(kind) for kind in self._subclasses() for name in self.acting_methods)

    def _subclasses(self) -> list[type]:
        """Return the user's classes, from this object's own up to the first built-in one."""
        return list(itertools.takewhile(lambda kind: kind not in _BUILT_IN, type(self).__mro__))

    def _users_methods(self) -> list[tuple[str, Any]]:
        found = [
            (name, inspect.unwrap(value))
            for kind in self._subclasses()
            for name, value in vars(kind).items()
            if inspect.isfunction(value)
        ]
        return [(name, method) for name, method in found if inspect.isfunction(method)]

    def _mentioned(self, method: str | None = None) -> set[str]:
        """Return the names in all the user's methods, or only in this one and in those that it calls."""
        methods = self._users_methods()
        names = {method} if method else {name for name, _ in methods}
        while called := [one for name, one in methods if name in names]:
            methods = [(name, one) for name, one in methods if name not in names]
            names = names.union(*(names_in(one.__code__) for one in called))
        return names

    def _is_compilable(self) -> bool:
        return declares_compilable(self) and is_compilable(self.model)

    def _optimizers(self, states: Mapping[str, State]) -> dict[str, Optimizer]:
        optimizers = {}
        for name, (parameters, rules) in self._grouped().items():
            learned = {key: one for key, one in parameters.items() if not one.stop_gradient}
            optimizers[name] = Optimizer(learned, rules, self.settings.max_grad_norm, states.get(name, {}))
        if not (moved := {name for one in optimizers.values() for name in one.names}):
            raise InputError("The model has no parameters to learn.")
        by_user = ids_of_parameters(vars(self).values())
        if idle := [
            name
            for name, one in self._named_parameters().items()
            if not one.stop_gradient and name not in moved and id(one) not in by_user
        ]:
            raise InputError(
                f"No optimiser has the parameter {idle[0]}, so it would never learn. "
                "Add it to the model's lists or to parameter_groups, or set its stop_gradient."
            )
        return optimizers

    def _named_parameters(self) -> dict[str, Tensor]:
        """Return the model's parameters under their own names, and the algorithm's as `self.NAME`."""
        found = dict(self.model.named_parameters())
        for name, value in vars(self).items():
            if isinstance(value, paddle.nn.Layer) and name != "model":
                found |= dict(value.named_parameters(f"self.{name}"))
            elif isinstance(value, Parameter):
                found[f"self.{name}"] = value
        first_name = {id(one): name for name, one in reversed(found.items())}
        return {name: one for name, one in found.items() if first_name[id(one)] == name}

    def _grouped(self) -> dict[str, tuple[dict[str, Tensor], dict[str, Rule]]]:
        """Return each optimiser's parameters by name, with the frozen ones, and the rule for each."""
        if not isinstance(by_key := self.parameter_groups(), Mapping):
            raise InputError('parameter_groups must give lists by name, such as {"model": [...]}.')
        names = {id(one): name for name, one in self._named_parameters().items()}
        usual = _usual_rule(self.settings)
        found: dict[str, tuple[dict[str, Tensor], dict[str, Rule]]] = {}
        for key, optimizer in self._optimizer_by_group(by_key).items():
            parameters, rules = found.setdefault(optimizer, ({}, {}))
            for given in by_key[key]:
                group = given if isinstance(given, dict) else {"params": [given]}
                rule = _rule_of_group(group, usual)
                for parameter in group["params"]:
                    if (name := names.get(id(parameter))) is None:
                        raise InputError(
                            f"A parameter of the optimiser {optimizer} would not be saved. "
                            "Make it part of the model, or an attribute of the algorithm."
                        )
                    parameters[name], rules[name] = parameter, rule
        return found

    def _optimizer_by_group(self, groups: Collection[str]) -> dict[str, str]:
        """Give each group its own optimiser if a step names it, and otherwise the optimiser `model`."""
        named = set(self.optimizer_names)
        for _, method in self._users_methods():  # A user need not declare what a call spells out.
            if {"minimize", "gradients"} & names_in(method.__code__):
                named |= texts_in(method.__code__)
        if not named & {"model", *groups}:
            named = set(groups)
        if "model" not in named and (idle := [group for group in groups if group not in named]):
            raise InputError(
                f"No loss of {type(self).__name__} moves the group {idle[0]!r} of parameter_groups. Add its "
                f"parameters to another group, or call minimize(batch, {idle[0]}=LOSS) in train_step. If "
                "train_step computes that name, list it in the class's optimizer_names."
            )
        return {group: group if group in named else "model" for group in groups}


def _usual_rule(s: AlgorithmSettings) -> Rule:
    if s.optimizer not in OPTIMIZERS:
        return Rule(schedules.function_of("The optimizer", s.optimizer), s.optimizer_epsilon, s.weight_decay)
    usual_decay = _ADAMW_DECAY if s.optimizer == "adamw" else 0.0
    return Rule(s.optimizer, s.optimizer_epsilon, usual_decay if s.weight_decay is None else s.weight_decay)


def _rule_of_group(group: Mapping[str, Any], usual: Rule) -> Rule:
    if unknown_keys := group.keys() - {"params", "learning_rate", "weight_decay"}:
        raise InputError(
            f"A parameter group has params, learning_rate and weight_decay, not {unknown_keys.pop()}."
        )
    decay = group.get("weight_decay", usual.weight_decay)
    if usual.weight_decay is None:  # The user's factory may not take that keyword, so 0 is not passed.
        decay = decay or None
    return usual._replace(weight_decay=decay, factor=group.get("learning_rate", 1.0))


@machinery
class LossOutput(NamedTuple):
    """The result of a loss. It holds tensors at first, and arrays once the gradient has been taken."""

    loss: Any
    """The scalar to minimise."""
    metrics: dict[str, Any] = {}  # noqa: RUF012 (never changed)
    """Each metric is a scalar, or one number for each step. An update reports their means."""
    td_error: Any = None
    """Each step's value minus its target. Prioritised replay takes its priorities from this."""
    targets: Any = None
    """The value targets. With `td_error`, they give the explained variance."""

    @staticmethod
    def of(given: Any) -> LossOutput:
        """Check what a loss returned, which may also be a bare scalar, or a scalar and its metrics."""
        output = LossOutput(*given) if isinstance(given, tuple) else LossOutput(given)
        if not paddle.is_tensor(output.loss) or math.prod(output.loss.shape) != 1:
            found = list(output.loss.shape) if paddle.is_tensor(output.loss) else repr(output.loss)
            raise InputError(
                f"A loss must be a scalar tensor, or a LossOutput that begins with one, not {found}."
            )
        if taken := output.metrics.keys() & _COUNTERS:
            raise InputError(f"A loss has a metric {taken.pop()}, which is one of the run's own. Rename it.")
        if output.loss.stop_gradient:
            raise InputError("The loss depends on none of the parameters that its optimiser moves.")
        return output

    def checked(self) -> LossOutput:
        """Return this output, or raise an error if the loss is not finite."""
        if math.isfinite(self.loss.item()):
            return self
        terms = [name for name, value in self.metrics.items() if not np.isfinite(value).all()]
        raise TrainingError(
            f"The loss is not finite, in {', '.join(terms) or 'its total'}. It did not reach the weights."
        )


def means(outputs: Sequence[LossOutput], valid: Sequence[np.ndarray] = ()) -> dict[str, float]:
    """Average the metrics over an update's gradient steps. `valid` masks the steps of each that count."""
    mask = np.concatenate(valid, axis=None) if valid else None

    def joined(parts: list[Any]) -> np.ndarray:
        numbers = np.concatenate(parts, axis=None)
        return (
            numbers[mask]
            if mask is not None and np.shape(parts[0]) == valid[0].shape and len(numbers) == len(mask)
            else numbers
        )

    by_name: dict[str, list[Any]] = {}
    for output in outputs:
        for name, value in output.metrics.items():
            by_name.setdefault(name, []).append(value)
    metrics = {name: float(one.mean()) for name, parts in by_name.items() if (one := joined(parts)).size}
    if critics := [one for one in outputs if one.targets is not None and one.td_error is not None]:
        errors, targets = joined([one.td_error for one in critics]), joined([one.targets for one in critics])
        if targets.size and (variance := targets.var(dtype=float)) > 0:
            metrics["explained_variance"] = float(1 - errors.var(dtype=float) / variance)
    return metrics


@machinery
class Peers:
    """The other workers of a data-parallel run, with which a learner averages its gradients.

    Each worker then computes what one learner would on the steps of all. All workers have to make the same
    calls, in the same order.
    """

    mesh: Mesh
    """The connections of the group that this worker is in now."""

    def average(self, output: LossOutput, gradient: Tensor, batch: Any) -> tuple[LossOutput, Tensor]:
        """Return the output and the gradient g = Σ nᵢ gᵢ / Σ nᵢ, where worker i has nᵢ valid steps.

        The metrics are averaged too, so all workers agree on when to stop early.
        """
        valid = [batch.valid.numpy()] if hasattr(batch, "valid") else []
        own, names = means([LossOutput(output.loss, output.metrics)], valid), sorted(output.metrics)
        count = int(valid[0].sum()) if valid else 1
        rows = self.mesh.all_gather(np.array([count, *(own.get(name, 0.0) for name in names)], np.float64))
        shares = rows[:, 0] / max(rows[:, 0].sum(), 1)
        self.mesh.all_reduce(writable(gradient.detach().scale_(float(shares[self.mesh.rank]))))
        metrics = (shares[:, None] * rows[:, 1:]).sum(0)
        return output._replace(metrics=dict(zip(names, metrics, strict=True))), gradient

    def standardize(self, x: Tensor, valid: Tensor, spread: float) -> Tensor:
        """Do what `losses.standardize` does, with the moments of all workers' valid steps."""
        own = x.numpy()[valid.numpy()].astype(np.float64)
        sums = np.array([own.size, own.sum(), np.square(own).sum()])
        count, total, squares = self.mesh.all_gather(sums).sum(0)
        mean = float(total / max(count, 1))
        found = math.sqrt(max(squares / max(count, 1) - mean**2, 0))
        return (x - mean) / (spread if spread > 0 else found if found > 1e-8 + 1e-5 * abs(mean) else 1.0)
