"""The bases of the algorithms that learn from minibatches of stored transitions."""

from __future__ import annotations

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import paddle
from gymnasium.spaces import Tuple
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.algorithms import losses
from parl_agents.algorithms.learner import Learner, Loss, LossOutput, built_in, computed
from parl_agents.backend.optimizer import TargetNetwork
from parl_agents.backend.tensors import constant
from parl_agents.core.weights import ATTRIBUTES, Weights
from parl_agents.data.ring_storage import Fields
from parl_agents.data.transitions import SequenceBatch, TransitionBatch
from parl_agents.errors import InputError
from parl_agents.models import noise
from parl_agents.models.built_in import declares_compilable, is_compilable
from parl_agents.models.heads import is_unit, middle_and_radius
from parl_agents.models.joint import JointModel, MemberModel
from parl_agents.models.layers import merge_time
from parl_agents.models.outputs import check_shape
from parl_agents.settings.algorithms import AlgorithmSettings
from parl_agents.settings.off_policy import ControlSettings, JointSettings, OffPolicySettings

_Settings = TypeVar("_Settings", bound=OffPolicySettings)
_AnySettings = TypeVar("_AnySettings", bound=AlgorithmSettings)
_JointSettings = TypeVar("_JointSettings", bound=JointSettings)
_ControlSettings = TypeVar("_ControlSettings", bound=ControlSettings)
_STEPS = "exploration/steps"
_LONGEST_IN_A_GRAPH = 48


@built_in
class TransitionLearner(Learner[_AnySettings]):
    """The base of `OffPolicy` and `Offline`, which take gradient steps on minibatches of transitions."""

    acting_methods = ("act", "select_action", "predict", "explore", "sample_action", "epsilon")
    model_methods: ClassVar[Sequence[str]] = ()
    """The methods that it calls on a model, such as `policy(obs)`. A model that lacks one is refused."""

    def __init__(self, model: paddle.nn.Layer, **settings: Any) -> None:
        super().__init__(model, **settings)
        self._check_memory(bool(nests.leaves(_initial_state(model, 1))))
        if method := missing_method(model, self.model_methods):
            raise InputError(
                f"{type(self).__name__} needs a model with {method}, which {type(model).__name__} lacks."
            )
        self.updates = 0
        """The number of calls of `train_step` so far, the present one included."""
        self._outputs: tuple[LossOutput, ...] = ()

    # What a subclass defines.

    def select_action(self, obs: Nest, action_mask: Tensor | None, greedy: bool) -> Tensor:
        """Return the actions for a flat batch: [N] discrete ones counted from 0, or [N, size] in a Box."""
        raise InputError(f"{type(self).__name__} needs a method select_action(obs, action_mask, greedy).")

    def train_step(self, batch: TransitionBatch) -> None:
        """Learn from one minibatch, by calling `minimize`."""
        raise InputError(f"{type(self).__name__} needs a method train_step(batch).")

    def check_model(self, obs: Nest, batch: int) -> None:
        """Refuse a model whose outputs for a flat batch do not fit `action_space`."""

    # What it can use.

    @functools.cached_property
    def target(self) -> TargetNetwork:
        """The target network. It begins as a copy of the model at the first update."""
        return TargetNetwork(self.model)

    def target_networks(self) -> list[TargetNetwork]:
        """Return all copies of the model, and make those that do not exist yet."""
        return [self.target]

    def minimize(self, batch: Any, **losses: Loss) -> None:
        """Step each named optimiser on its loss. All gradients are taken before any weight moves."""
        optimizers = self.engine.optimizers
        losses = {
            name: loss
            for name, loss in losses.items()
            if name not in optimizers or optimizers[name].parameters
        }
        for name, (output, gradient) in zip(losses, self.gradients(batch, **losses), strict=True):
            output.metrics[f"{name}/grad_norm"] = self.apply(gradient, name)
            self._outputs += (output,)

    # What the agent calls.

    def initial_state(self, batch: int) -> Nest:
        return _initial_state(self.model, batch)

    def setup(self, action_space: Any, obs: Nest, first: Tensor, state: Nest) -> None:
        if not self.settings.takes(action_space):
            raise InputError(f"{type(self).__name__} needs {self.settings.action_kind}, not {action_space}.")
        self.action_space = action_space
        with self.inference():
            obs = self._recall(obs, first, state)[0]
            batch = first.shape[1]
            self.check_model(obs, batch)
            action = self.select_action(obs, None, True)
        shape = [batch] if spaces.options(action_space) else [batch, spaces.size(action_space)]
        found = list(action.shape) if paddle.is_tensor(action) else f"a {type(action).__name__}"
        if found != shape:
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
        """Run one `train_step`, and return the outputs of its losses."""
        self.updates, self._outputs = self.updates + 1, ()
        self.train_step(batch)
        return self._outputs

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        self.target_networks()
        with super().updating():
            yield

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.target_networks()
        super().set_state(state)

    def set_weights(self, params: Mapping[str, np.ndarray]) -> None:
        if any(name.startswith(f"{ATTRIBUTES}target/") for name in params):
            self.target_networks()
        # An offline algorithm may start from the weights of an off-policy one, which count its steps.
        super().set_weights({name: array for name, array in params.items() if name != _STEPS})

    def _recall(self, obs: Nest, first: Tensor, state: Nest) -> tuple[Nest, Nest]:
        """Return a flat batch for the model's other methods, and the next recurrent state."""
        if nests.leaves(state):
            obs, state = self.model.recall(obs, first, state)
        return merge_time(obs), state

    def _check_memory(self, has_memory: bool) -> None:
        """Refuse a model whose memory, or lack of one, does not fit the algorithm."""
        raise NotImplementedError


@built_in
class OffPolicy(TransitionLearner[_Settings]):
    """The base of algorithms with a replay buffer. A subclass defines `select_action` and `train_step`."""

    settings_class: type[Any] = OffPolicySettings
    family = "parl_agents.families:ReplayFamily"
    acts_compiled = True

    def __init__(self, model: paddle.nn.Layer, **settings: Any) -> None:
        super().__init__(model, **settings)
        self.steps = 0
        """The number of environment steps so far. Exploration goes by it, so it travels with the weights."""

    def suits_a_graph(self, batch: Any) -> bool:
        """Recording a memory takes time that grows with the square of a sequence's length."""
        is_long = isinstance(batch, SequenceBatch) and batch.first.shape[0] > _LONGEST_IN_A_GRAPH
        return self.settings.compile is True or not is_long

    def recalled(self, batch: SequenceBatch) -> TransitionBatch:
        """Return the transitions of these sequences.

        Their `obs` are the features that the model's memory gives, and `next_obs` are those of the target's.
        """
        burn_in = self.settings.burn_in

        def recall(model: Any, places: Tensor) -> Nest:
            obs, first = nests.index((batch.obs, batch.first), slice(burn_in, None))
            state = self._burned_in(model, batch) if burn_in else batch.state
            features = merge_time(model.recall(obs, first, state)[0])
            places = places - burn_in * first.shape[1]
            return nests.map_leaves(lambda leaf: paddle.index_select(leaf, places), features)

        with self.inference():
            next_obs = recall(self.target, batch.transitions.next_obs)
        return batch.transitions._replace(obs=recall(self.model, batch.transitions.obs), next_obs=next_obs)

    def get_weights(self) -> Weights:
        return super().get_weights() | {_STEPS: np.array(self.steps, np.int64)}

    def set_weights(self, params: Mapping[str, np.ndarray]) -> None:
        super().set_weights(params)
        self.steps = int(params.get(_STEPS, self.steps))

    def _preparation(self, batch: Any) -> Callable[[Any], Any] | None:
        return self.recalled if isinstance(batch, SequenceBatch) else None

    def _burned_in(self, model: Any, batch: SequenceBatch) -> Nest:
        """Bring the stored recurrent state up to date, without a gradient (Kapturowski et al., 2019)."""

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


@built_in
class Joint(OffPolicy[_JointSettings]):
    """The base of centralised training with decentralised execution: one learner for a team's policies.

    It learns from transitions of the whole team, and never acts. A subclass names its `member_class`, and
    defines `central_network` and `train_step`. In a batch, `obs` is as `JointModel` describes it, `reward` is
    [B, N], and `action` has an entry for each agent. Continuous actions lie between -1 and 1.

    Args:
        model: The policies' models.
        central_space: The space of what the central network sees.
        action_space: The action space of each agent.
    """

    family = "parl_agents.families:JointFamily"
    model_class = MemberModel
    member_class: ClassVar[type[OffPolicy[Any]]]
    """The algorithm that each policy acts by, on its own observation."""

    def __init__(self, model: JointModel, central_space: Any, action_space: Tuple, **settings: Any) -> None:
        super().__init__(model, **settings)
        self.action_space = action_space
        model.central = self.central_network(central_space)

    @classmethod
    def member(cls, model: nn.Layer, **settings: Any) -> OffPolicy[Any]:
        """Build the algorithm that one policy acts by, from those of the settings that it has."""
        known = cls.member_class.settings_class.model_fields
        return cls.member_class(model, **{name: settings[name] for name in settings.keys() & known})

    def central_network(self, space: Any) -> nn.Layer:
        """Build the network that only training needs. It takes elements of `space`."""
        raise NotImplementedError

    def buffer_fields(self) -> Fields:
        """Return the extras of the team's rollout that the replay buffer stores with each step."""
        return {}

    def _is_compilable(self) -> bool:
        return declares_compilable(self) and all(map(is_compilable, self.model.members))


@built_in
class ContinuousActorCritic(OffPolicy[_ControlSettings]):
    """The base of SAC and TD3, which have an actor and Q-networks.

    For the model, actions lie between -1 and 1, as in PARL. This class maps them to the space's bounds.
    """

    model_methods = ("policy(obs)", "value(obs, action)", "get_actor_params()", "get_critic_params()")
    optimizer_names = ("actor", "critic")

    @computed
    def acts_at_random(self) -> Any:
        """Whether the actions are still uniformly random, as learning has yet to start."""
        return self.steps < self.settings.learning_starts

    def predict(self, obs: Nest) -> Tensor:
        """Return the greedy actions."""
        raise NotImplementedError

    def explore(self, obs: Nest) -> Tensor:
        """Return the actions of the exploring policy."""
        raise NotImplementedError

    def select_action(self, obs: Nest, action_mask: Tensor | None, greedy: bool) -> Tensor:
        if greedy:
            action = self.predict(obs)
        elif self.acts_at_random:
            action = noise.uniform([nests.leaves(obs)[0].shape[0], self.action_size], -1.0, 1.0)
        else:
            action = self.explore(obs)
        if self._bounds is None:
            return action
        middle, radius = map(constant, self._bounds)
        return middle + radius * action

    def unit_action(self, action: Tensor) -> Tensor:
        """Map actions from the space's bounds, which a batch has, to the model's -1 and 1."""
        if self._bounds is None:
            return action
        middle, radius = map(constant, self._bounds)
        return (action - middle) / radius

    def bellman_error(self, batch: TransitionBatch, y: Tensor) -> LossOutput:
        """Return the sum over the critics of half their mean squared errors against the targets `y`."""
        if list(y.shape) != list(batch.reward.shape):
            raise InputError(
                f"The targets y have shape {list(y.shape)}; expected {list(batch.reward.shape)}."
            )
        values = q_values(self.model, batch.obs, self.unit_action(batch.action))
        loss = batch.mean(functools.reduce(operator.add, [losses.value_error(q, y) for q in values]))
        return LossOutput(loss, {"vf_loss": loss, "mean_value": y}, values[0] - y)

    def parameter_groups(self) -> dict[str, list[Any]]:
        s, critic = self.settings, list(self.model.get_critic_params())
        shared = set(map(id, critic))  # A layer that both use learns with the critics.
        actor = [one for one in self.model.get_actor_params() if id(one) not in shared]
        factor = (s.critic_learning_rate or s.learning_rate) / s.learning_rate
        return {"actor": actor, "critic": [{"params": critic, "learning_rate": factor}]}

    def check_model(self, obs: Nest, batch: int) -> None:
        self._bounds = None if is_unit(self.action_space) else middle_and_radius(self.action_space)
        self.action_size = spaces.size(self.action_space)
        self.check_policy(self.model.policy(obs), [batch, self.action_size])
        for value in nests.leaves(self.model.value(obs, self.predict(obs))) or [None]:
            check_shape("values", value, [batch, 1], [batch])

    def check_policy(self, output: Any, shape: list[int]) -> None:
        """Refuse an output of the model's `policy` that does not fit actions of this shape."""
        check_shape("actions", output, shape)


def q_values(model: Any, obs: Nest, action: Tensor) -> list[Tensor]:
    """Return each critic's values, as [N]."""
    return [value.flatten() for value in nests.leaves(model.value(obs, action))]


def min_q(model: Any, obs: Nest, action: Tensor) -> Tensor:
    """Return the lowest of the critics' values, which counters overestimation (clipped double Q-learning)."""
    return functools.reduce(paddle.minimum, q_values(model, obs, action))


def missing_method(model: paddle.nn.Layer, methods: Sequence[str]) -> str | None:
    """Return the first of these methods, each written as in `policy(obs)`, that the model lacks."""
    for method in methods:
        if getattr(type(model), method.partition("(")[0], None) in (None, paddle.nn.Layer.forward):
            return method
    return None


def _initial_state(model: paddle.nn.Layer, batch: int) -> Nest:
    initial_state = getattr(model, "initial_state", None)
    return initial_state(batch) if initial_state else ()
