"""What all off-policy algorithms share: exploration by steps, a target network, and gradient steps."""

from __future__ import annotations

import contextlib
import functools
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import paddle
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.algorithms.learner import Learner, Loss
from parl_agents.algorithms.metrics import LossOutput
from parl_agents.algorithms.target import TargetNetwork
from parl_agents.core.weights import ATTRIBUTES, Weights
from parl_agents.data.transitions import SequenceBatch, TransitionBatch
from parl_agents.errors import InputError
from parl_agents.models.layers import merge_time
from parl_agents.settings.off_policy import OffPolicySettings

_Settings = TypeVar("_Settings", bound=OffPolicySettings)
_STEPS = "exploration/steps"
_LONGEST_IN_A_GRAPH = 48


class OffPolicy(Learner[_Settings]):
    """A subclass defines `select_action` and `train_step`."""

    settings_class: type[Any] = OffPolicySettings
    family = "parl_agents.families:ReplayFamily"
    acting_methods = ("act", "select_action", "predict", "explore", "sample_action", "epsilon")
    model_methods: ClassVar[Sequence[str]] = ()
    """What it calls on a model, such as `policy(obs)`. A model that lacks one is refused."""

    def __init__(self, model: paddle.nn.Layer, **settings: Any) -> None:
        super().__init__(model, **settings)
        name = type(self).__name__
        self._check_memory(bool(nests.leaves(self.initial_state(1))))
        for method in self.model_methods:
            found = getattr(type(model), method.partition("(")[0], None)
            if found is None or found is paddle.nn.Layer.forward:
                raise InputError(f"{name} needs a model with {method}, which {type(model).__name__} lacks.")
        self.steps = 0
        """Of the environments, so far. Exploration goes by them, so they travel with the weights."""
        self.updates = 0
        """Calls of `train_step` so far, the present one included."""
        self._outputs: tuple[LossOutput, ...] = ()

    # What a subclass defines.

    def select_action(self, obs: Nest, action_mask: Tensor | None, greedy: bool) -> Tensor:
        """The actions for a flat batch."""
        raise InputError(f"{type(self).__name__} needs a method select_action(obs, action_mask, greedy).")

    def train_step(self, batch: TransitionBatch) -> None:
        """Learn from one minibatch, by `minimize`."""
        raise InputError(f"{type(self).__name__} needs a method train_step(batch).")

    def check_model(self, obs: Nest, batch: int) -> None:
        """Refuse a model whose outputs for a flat batch do not fit `action_space`."""

    # What it can use.

    @functools.cached_property
    def target(self) -> TargetNetwork:
        """It begins as the model is at the first update."""
        return TargetNetwork(self.model)

    def minimize(self, batch: Any, **losses: Loss) -> None:
        """A step of each optimiser on its loss. All gradients are taken before any weight moves."""
        optimizers = self.engine.optimizers
        losses = {
            name: loss
            for name, loss in losses.items()
            if name not in optimizers or optimizers[name].parameters
        }
        if isinstance(batch, SequenceBatch):
            losses = {name: _on_sequences(self, loss) for name, loss in losses.items()}
        for name, (output, gradient) in zip(losses, self.gradients(batch, **losses), strict=True):
            output.metrics[f"{name}/grad_norm"] = self.apply(gradient, name)
            self._outputs += (output,)

    def suits_a_graph(self, batch: Any) -> bool:
        """Recording a memory takes time that grows with the square of a sequence's length."""
        is_long = isinstance(batch, SequenceBatch) and batch.first.shape[0] > _LONGEST_IN_A_GRAPH
        return self.settings.compile is True or not is_long

    def recalled(self, batch: SequenceBatch) -> TransitionBatch:
        """Its transitions, with `obs` as the model's memory gives it and `next_obs` as the target's does."""
        burn_in = self.settings.burn_in

        def recall(model: Any, places: Tensor) -> Nest:
            obs, first = nests.index((batch.obs, batch.first), slice(burn_in, None))
            state = self._burned_in(model, batch) if burn_in else batch.state
            features, places = (
                merge_time(model.recall(obs, first, state)[0]),
                places - burn_in * first.shape[1],
            )
            return nests.map_leaves(lambda leaf: paddle.index_select(leaf, places), features)

        with self.inference():
            next_obs = recall(self.target, batch.transitions.next_obs)
        return batch.transitions._replace(obs=recall(self.model, batch.transitions.obs), next_obs=next_obs)

    # What the agent calls.

    def initial_state(self, batch: int) -> Nest:
        initial_state = getattr(self.model, "initial_state", None)
        return initial_state(batch) if initial_state else ()

    def setup(self, action_space: Any, obs: Nest, first: Tensor, state: Nest) -> None:
        if not self.settings.takes(action_space):
            raise InputError(f"{type(self).__name__} needs {self.settings.action_kind}, not {action_space}.")
        self.action_space = action_space
        with self.inference():
            obs = self._recall(obs, first, state)[0]
            self.check_model(obs, batch := first.shape[1])
            action = self.select_action(obs, None, True)
        shape = [batch] if spaces.options(action_space) else [batch, spaces.size(action_space)]
        if (
            found := list(action.shape) if paddle.is_tensor(action) else f"a {type(action).__name__}"
        ) != shape:
            raise InputError(
                f"For {action_space}, select_action must give a tensor of shape {shape}, not {found}."
            )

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
        with self.inference():
            obs, state = self._recall(obs, first, state)
            return self.select_action(obs, merge_time(action_mask), greedy).unsqueeze(0), state, {}

    def update(self, batch: Any) -> tuple[LossOutput, ...]:
        """One `train_step`. Returns what its losses gave."""
        self.updates, self._outputs = self.updates + 1, ()
        self.train_step(batch)
        return self._outputs

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        _ = self.target
        with super().updating():
            yield

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        _ = self.target
        super().set_state(state)

    def get_weights(self) -> Weights:
        return super().get_weights() | {_STEPS: np.array(self.steps, np.int64)}

    def set_weights(self, params: Mapping[str, np.ndarray]) -> None:
        if any(name.startswith(f"{ATTRIBUTES}target/") for name in params):
            _ = self.target
        super().set_weights({name: array for name, array in params.items() if name != _STEPS})
        self.steps = int(params.get(_STEPS, self.steps))

    def _recall(self, obs: Nest, first: Tensor, state: Nest) -> tuple[Nest, Nest]:
        """A flat batch for the model's other methods, and the next state."""
        if nests.leaves(state):
            obs, state = self.model.recall(obs, first, state)
        return merge_time(obs), state

    def _burned_in(self, model: Any, batch: SequenceBatch) -> Nest:
        """The stored state, brought up to date without a gradient (Kapturowski et al., 2019)."""

        def chosen(new: Tensor, stored: Tensor) -> Tensor:
            burns_in = batch.burns_in.reshape([-1] + [1] * (new.ndim - 1)).expand(new.shape)
            return paddle.where(burns_in, new.detach(), stored)

        obs, first = nests.index((batch.obs, batch.first), slice(self.settings.burn_in))
        with self.inference():
            return nests.map_leaves(chosen, model.recall(obs, first, batch.state)[1], batch.state)

    def _check_memory(self, has_memory: bool) -> None:
        s, fields = self.settings, self.settings_class.model_fields
        if has_memory and not hasattr(self.model, "recall"):
            raise InputError(
                f"{type(self).__name__} needs a model with memory to have recall(obs, first, state), which "
                "gives features and the next state. unroll is for a2c, a3c, impala, ppo and reinforce."
            )
        if has_memory and s.hindsight:
            raise InputError("hindsight cannot go with a memory, whose stored state holds the true goal.")
        for name in () if has_memory else ("sequence_length", "burn_in"):
            if getattr(s, name) != fields[name].default:
                warnings.warn(f"{name} has no effect, as the model has no memory.", stacklevel=3)


def _on_sequences(algorithm: OffPolicy[Any], loss: Loss) -> Loss:
    """`loss` of the recalled transitions. A method stays one, and the same, so that it can be compiled."""
    if getattr(loss, "__self__", None) is algorithm:
        return types.MethodType(_recalling(loss.__func__), algorithm)  # type: ignore[attr-defined]
    return (lambda batch: loss(algorithm.recalled(batch))) if callable(loss) else loss


@functools.cache
def _recalling(method: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(method)(lambda self, batch: method(self, self.recalled(batch)))
