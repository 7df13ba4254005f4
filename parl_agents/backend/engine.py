"""Takes an algorithm's gradients, and keeps its optimisers and graphs in step with its layers."""

from __future__ import annotations

import contextlib
import gc
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.backend import modes, process, recording
from parl_agents.backend.graphs import Compiled, Graph
from parl_agents.backend.optimizer import Optimizer, State, memory_of
from parl_agents.backend.python_values import machinery
from parl_agents.backend.tensors import to_array

_WEIGHTS_BETWEEN_COLLECTIONS = 600_000
_new_weights = 0


@machinery
class GraphCache:
    """Keeps the compiled functions of `owner`, and drops them when its layers change.

    `owner` has a `model`, and may hold further layers and tensors as attributes.
    """

    _fingerprint: list[Any]

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._clear()
        process.tune_process()

    def refresh(self) -> bool:
        """Return whether the layers have changed since the last call. If so, decide anew on compiling."""
        roots = modes.layers_of(self._owner).values()
        fingerprint = modes.fingerprint(roots)
        if fingerprint == self._fingerprint:
            return False
        self._clear()
        self._fingerprint = fingerprint
        self.compiles = self._wants_graphs() and not modes.obstacle(roots)
        return True

    def _wants_graphs(self) -> bool:
        return modes.is_small(self._owner.model)

    def _clear(self) -> None:
        self._fingerprint = []
        self._functions: dict[Any, Any] = {}
        self.compiles = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy records graphs of its own."""
        return vars(self) | {"_fingerprint": [], "_functions": {}, "compiles": False}


class Engine(GraphCache):
    """Holds an algorithm's optimisers and compiled functions, and can undo a failed update.

    Args:
        owner: The algorithm.
        compile: The setting of that name: `auto`, True or False.
        declared: Returns whether the algorithm and its model allow `auto` to compile.
        make_optimizers: Builds the optimisers from their states, both by name.
    """

    def __init__(
        self,
        owner: Any,
        compile: bool | str,
        declared: Callable[[], bool],
        make_optimizers: Callable[[Mapping[str, State]], dict[str, Optimizer]],
    ) -> None:
        super().__init__(owner)
        self._compile, self._declared, self._make_optimizers = compile, declared, make_optimizers
        self._states: dict[str, State] = {}
        self._optimizers: dict[str, Optimizer] | None = None
        self._undo: list[tuple[Tensor, Tensor]] | None = None
        """None outside a transaction. Within one, it pairs each tensor of the snapshot with its copy."""
        self.depends_on_mode = self.keeps_statistics = False
        _make_room(sum(math.prod(one.shape) for one in owner.model.parameters()))

    def refresh(self) -> bool:
        """Rebuild the optimisers too if the layers have changed. Within a transaction, do nothing."""
        if self._undo is not None or not super().refresh():
            return False
        self._drop_optimizers()
        training = modes.in_train_mode(self._owner.model)
        self.depends_on_mode = any(map(modes.depends_on_mode, training))
        self.keeps_statistics = any(map(modes.keeps_statistics, training))
        if self._compile is True and not self.compiles:
            obstacle = modes.obstacle(modes.layers_of(self._owner).values())
            warnings.warn(f"compile=true, but {obstacle}, so it runs eagerly.", stacklevel=2)
        return True

    def _wants_graphs(self) -> bool:
        if self._compile == "auto":
            return self._declared() and super()._wants_graphs()
        return bool(self._compile)

    def _drop_optimizers(self) -> None:
        """Keep only their state, and not that of a parameter which has been replaced."""
        present = set(map(id, self.tensors()))
        replaced = {
            name
            for optimizer in (self._optimizers or {}).values()
            for name, parameter in optimizer.names.items()
            if id(parameter) not in present
        }
        self._states = {
            key: {name: state[name] for name in state if name not in replaced}
            for key, state in self.get_state(make=False).items()
        }
        self._optimizers = None

    def running(self, training: bool) -> contextlib.AbstractContextManager[None]:
        """Return a context with this algorithm's fast paths. Only `training` allows mixed precision."""
        return modes.running(modes.Mode(stock=self._compile is False, mixed=training))

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """The optimisers by name. They are made when first needed, which in most actors is never."""
        if self._optimizers is None:
            with self.running(True):
                self._optimizers = self._make_optimizers(self._states)
        return self._optimizers

    def value_and_grad(
        self,
        loss: Callable[[Any], Any],
        optimizer: str,
        read: Callable[[Any], Any],
        prepare: Callable[[Any], Any] | None = None,
        suits_a_graph: bool = True,
    ) -> value_and_grad:
        """Differentiate `loss` by the parameters of the named optimiser.

        Only a method of the owner is kept and compiled, since any other function may be new at each call.
        """
        key = loss, optimizer, prepare
        if (function := self._functions.get(key)) is None:
            parameters = self.optimizers[optimizer].parameters
            own = set(map(id, parameters))
            others = [one for one in self.tensors() if not one.stop_gradient and id(one) not in own]
            is_method = getattr(loss, "__self__", None) is self._owner
            owner = self._owner if self.compiles and is_method and suits_a_graph else None
            function = value_and_grad(loss, parameters, others, owner, prepare, read)
            if is_method:
                self._functions[key] = function
        return function

    def graph(self, function: Callable[..., Any], name: str, *arguments: Any) -> Graph | None:
        """Return a graph of `function`, which is kept under `name`, or None if it has to run eagerly."""
        if not self.compiles:
            return None
        if name not in self._functions:
            self._functions[name] = Compiled(function, self._owner, name)
        return self._functions[name].fed(*arguments)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """After an error in this context, restore the owner's attributes and all that `snapshot` copied."""
        if self._undo is not None:  # Within another.
            yield
            return
        attributes, self._undo = dict(vars(self._owner)), []
        try:
            with self.running(True):
                yield
        except BaseException:
            vars(self._owner).update(attributes)
            with paddle.no_grad():
                for tensor, earlier in self._undo:
                    paddle.assign(earlier, tensor)
            raise
        finally:
            self._undo = None

    def snapshot(self) -> None:
        """Copy the weights and the optimisers' state, once in a transaction. A single step needs no copy."""
        if not self._undo:
            accumulators = [tensor for one in self.optimizers.values() for tensor in one.accumulators()]
            self._undo = [(one, one.detach().clone()) for one in memory_of(self.tensors()) + accumulators]

    def tensors(self) -> list[Tensor]:
        """Return all the owner's parameters, buffers and loose tensors."""
        loose = [one for one in vars(self._owner).values() if isinstance(one, Tensor)]
        return modes.tensors_in(modes.layers_of(self._owner).values()) + loose

    def get_state(self, make: bool = True) -> dict[str, State]:
        """Return each optimiser's state. That of a frozen parameter waits until it learns again.

        Unless `make` is true, optimisers that have not been built yet stay so.
        """
        live = self.optimizers if make else self._optimizers or {}
        return self._states | {
            key: {**self._states.get(key, {}), **one.get_state()} for key, one in live.items()
        }

    def set_state(self, states: Mapping[str, State]) -> None:
        """Start the optimisers anew from these states."""
        self._states, self._optimizers, self._undo = dict(states), None, None
        self._clear()

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes flat buffers of its own."""
        return super().__getstate__() | {
            "_states": self.get_state(make=False),
            "_optimizers": None,
            "_undo": None,
        }


def _make_room(weights: int) -> None:
    """Collect garbage now and then.

    Dropped engines lie in reference cycles, with megabytes that Python's collector does not count.
    """
    global _new_weights
    if (_new_weights := _new_weights + weights) > _WEIGHTS_BETWEEN_COLLECTIONS + weights:
        _new_weights = weights
        gc.collect()


class value_and_grad:
    """Turns a loss into a function of a batch that returns the loss's outputs, as arrays, and the gradient.

    Args:
        loss_fn: Takes a batch. The first tensor that it returns is the loss.
        parameters: The gradient is one flat vector for these. It has zeros where the loss ignores one.
        others: Parameters for which an eager call should not waste time on a gradient.
        owner: The object that holds the layers. If it is given, the loss is compiled.
        prepare: Is applied to the batch before `loss_fn`, as part of the differentiated function.
        read: Is applied to what `loss_fn` returns.
    """

    def __init__(
        self,
        loss_fn: Callable[[Any], Nest],
        parameters: Sequence[Tensor],
        others: Sequence[Tensor] = (),
        owner: Any = None,
        prepare: Callable[[Any], Any] | None = None,
        read: Callable[[Any], Nest] | None = None,
    ) -> None:
        self._loss_fn, self._parameters, self._others = loss_fn, parameters, others
        self._prepare, self._read = prepare or _unchanged, read or _unchanged
        self._compiled = None
        if owner is not None:
            name = getattr(loss_fn, "__qualname__", "The loss")
            self._compiled = Compiled(self._record, owner, name, 1, lambda batch: self.eagerly(batch)[::-1])

    def __call__(self, batch: Any) -> tuple[Nest, Tensor]:
        return finish([self.graph(batch) or self.eagerly(batch)])[0]

    def graph(self, batch: Any) -> Graph | None:
        """Return a graph that is ready to run on this batch, or None if the loss has to run eagerly."""
        return self._compiled.fed(batch) if self._compiled else None

    def eagerly(self, batch: Any) -> tuple[Nest, Tensor]:
        """Return the outputs and the gradient, without a graph."""
        for parameter in self._parameters:
            parameter.clear_gradient(False)
        with _frozen(self._others):
            outputs = self._read(self._loss_fn(self._prepare(batch)))
            nests.leaves(outputs)[0].backward()
        gradient = self._flat([_dense(parameter) for parameter in self._parameters])
        return nests.map_leaves(to_array, outputs), gradient

    def _record(self, batch: Any) -> tuple[Tensor, Nest]:
        active = recording.current()
        assert active
        active.watcher.follow((self._loss_fn, self._prepare), "the loss")
        outputs = self._read(self._loss_fn(self._prepare(batch)))
        return self._flat(active.differentiate(nests.leaves(outputs)[0], self._parameters)), outputs

    def _flat(self, gradients: Sequence[Tensor | None]) -> Tensor:
        pairs = zip(self._parameters, gradients, strict=True)
        parts = [paddle.zeros(one.shape) if part is None else part for one, part in pairs]
        return paddle.concat([part if part.ndim == 1 else part.flatten() for part in parts])


def finish(results: Sequence[Graph | tuple[Nest, Tensor]]) -> list[tuple[Nest, Tensor]]:
    """Run the graphs among the results of `value_and_grad`, and return each loss's outputs and gradient.

    Graphs run side by side on the cores, unless the order of their random draws would then vary.
    """
    graphs = [one for one in results if isinstance(one, Graph)]
    if len(graphs) > 1 and sum(graph.draws_late for graph in graphs) < 2:
        process.share(Graph.run, graphs)
    else:
        for graph in graphs:
            graph.run()
    return [one.results()[::-1] if isinstance(one, Graph) else one for one in results]


def _unchanged(value: Any) -> Any:
    return value


def _dense(parameter: Tensor) -> Tensor | None:
    """Return a parameter's gradient. That of a sparse embedding has only the rows that were looked up."""
    if (gradient := parameter._grad_ivar()) is None or not gradient.is_selected_rows():
        return gradient
    whole = np.zeros(parameter.shape, np.float32)
    np.add.at(whole, gradient.rows(), gradient.numpy())
    return paddle.to_tensor(whole)


@contextlib.contextmanager
def _frozen(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Let a gradient pass through these parameters' layers without computing it for them."""
    for parameter in parameters:
        parameter.stop_gradient = True
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.stop_gradient = False
