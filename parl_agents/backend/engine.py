"""An algorithm's optimisers and compiled functions, which are made anew whenever its layers change."""

from __future__ import annotations

import contextlib
import gc
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import paddle
from paddle import Tensor

from parl_agents.backend import graphs, modes, process
from parl_agents.backend.flat import memory_of
from parl_agents.backend.gradients import value_and_grad
from parl_agents.backend.optimizer import Optimizer, State
from parl_agents.backend.recording import layers_of

_WEIGHTS_BETWEEN_COLLECTIONS = 600_000
_new_weights = 0


def _make_room(weights: int) -> None:
    """Dropped engines lie in reference cycles, with megabytes that Python's collector does not count."""
    global _new_weights
    if (_new_weights := _new_weights + weights) > _WEIGHTS_BETWEEN_COLLECTIONS + weights:
        _new_weights = weights
        gc.collect()


class Engine:
    """`owner` holds layers and tensors as attributes. `compile` is `auto`, or a bool.

    `make_optimizers` takes the state of each by name. `declared` says whether `auto` may compile.
    """

    def __init__(
        self,
        owner: Any,
        compile: bool | str,
        declared: Callable[[], bool],
        make_optimizers: Callable[[Mapping[str, State]], dict[str, Optimizer]],
    ) -> None:
        self._owner, self._compile, self._declared, self._make_optimizers = (
            owner,
            compile,
            declared,
            make_optimizers,
        )
        self._states: dict[str, State] = {}
        self._forget()
        process.tune_process()
        _make_room(sum(math.prod(one.shape) for one in owner.model.parameters()))

    def _forget(self) -> None:
        self._fingerprint: list[Any] = []
        self._optimizers: dict[str, Optimizer] | None = None
        self._functions: dict[Any, Any] = {}
        self._undo: list[tuple[Tensor, Tensor]] | None = None
        self.compiles = self.depends_on_mode = self.keeps_statistics = self.ignores_mode = False

    def refresh(self) -> bool:
        """Whether the layers have changed since the last call. Not within an update."""
        roots = layers_of(self._owner).values()
        if self._undo is not None:
            return False
        if (fingerprint := modes.fingerprint(roots)) == self._fingerprint:
            return False
        present = set(map(id, self.tensors()))  # A parameter that was replaced takes its state with it.
        gone = {
            name
            for one in (self._optimizers or {}).values()
            for name in one.names
            if id(one.names[name]) not in present
        }
        self._states = {
            key: {name: own[name] for name in own if name not in gone}
            for key, own in self.get_state(False).items()
        }
        self._forget()
        self._fingerprint, training = fingerprint, modes.in_train_mode(self._owner.model)
        self.depends_on_mode = any(map(modes.depends_on_mode, training))
        self.ignores_mode = all(map(modes.ignores_mode, modes.layers_in([self._owner.model])))
        self.keeps_statistics = any(map(modes.keeps_statistics, training))
        is_wanted = (
            self._compile
            if self._compile != "auto"
            else self._declared() and graphs.is_small(self._owner.model)
        )
        if (obstacle := is_wanted and graphs.obstacle(roots)) and self._compile is True:
            warnings.warn(f"compile=true, but {obstacle}, so it runs eagerly.", stacklevel=2)
        self.compiles = bool(is_wanted) and not obstacle
        return True

    def running(self, training: bool) -> contextlib.AbstractContextManager[None]:
        return modes.running(modes.Mode(stock=self._compile is False, mixed=training))

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """Made when they are first needed, which in most actors is never."""
        if self._optimizers is None:
            with self.running(True):
                self._optimizers = self._make_optimizers(self._states)
        return self._optimizers

    def value_and_grad(
        self,
        loss: Callable[[Any], Any],
        optimizer: str,
        read: Callable[[Any], Any],
        suits_a_graph: bool = True,
    ) -> value_and_grad:
        """For one optimiser's parameters. Only a method of the owner is known to stay the same function."""
        if (function := self._functions.get((loss, optimizer))) is None:
            parameters, is_method = (
                self.optimizers[optimizer].parameters,
                getattr(loss, "__self__", None) is self._owner,
            )
            own = set(map(id, parameters))
            others = [one for one in self.tensors() if not one.stop_gradient and id(one) not in own]
            owner = self._owner if self.compiles and is_method and suits_a_graph else None
            name = getattr(loss, "__qualname__", "The loss")
            function = value_and_grad(lambda batch: read(loss(batch)), parameters, others, owner, name)
            if is_method:
                self._functions[loss, optimizer] = function
        return function

    def graph(self, function: Callable[..., Any], name: str, *arguments: Any) -> graphs.Graph | None:
        """`function`, which goes by `name`, ready to run on these. None if it is to run eagerly."""
        if not self.compiles:
            return None
        if name not in self._functions:
            self._functions[name] = graphs.Compiled(function, self._owner, name)
        return self._functions[name].fed(*arguments)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """After an error, the owner's attributes are as before, and so is all that `snapshot` has seen."""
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
        loose = [one for one in vars(self._owner).values() if isinstance(one, Tensor)]
        return modes.tensors_in(layers_of(self._owner).values()) + loose

    def get_state(self, make: bool = True) -> dict[str, State]:
        """By optimiser. That of a frozen parameter waits until it learns again."""
        live = self.optimizers if make else self._optimizers or {}
        return self._states | {
            key: {**self._states.get(key, {}), **one.get_state()} for key, one in live.items()
        }

    def set_state(self, states: Mapping[str, State]) -> None:
        self._states = dict(states)
        self._forget()

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes graphs and flat buffers of its own."""
        kept = ("_owner", "_compile", "_declared", "_make_optimizers")
        return {name: getattr(self, name) for name in kept} | {"_states": self.get_state(False)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()
