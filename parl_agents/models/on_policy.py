"""The models of the on-policy algorithms: the default one, and those of a separate actor and critic."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from gymnasium.spaces import Box
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.backend.layers import Linear
from parl_agents.core.bases import Hooks, Model
from parl_agents.core.weights import Weights, get_weights, set_weights
from parl_agents.errors import InputError, unknown
from parl_agents.models.built_in import BuiltIn, entity_sets
from parl_agents.models.distributions import Categorical, Distribution, Gaussian, OverTime
from parl_agents.models.encoders import (
    Encoder,
    split_critic_only,
    without_keys,
)
from parl_agents.models.heads import PolicyHead, middle_and_radius, require_bounds
from parl_agents.models.layers import MLP, linear, merge_time, side_by_side, split_time
from parl_agents.models.memory import MEMORIES, Belief, LearnedFilter
from parl_agents.models.sets import AttentionEncoder, Pointer
from parl_agents.settings.models import ModelSettings


class DefaultModel(BuiltIn):
    """The default model: layers that actor and critic share, if any, and then a tower for each.

    What they share is a `trunk` that encodes, perhaps with a `memory`, or else the `belief` of
    `memory="latent"`. `filter` is a user's own for that belief, and implies it. Other keywords are model
    settings. Without a memory, PARL's `policy(obs)` and `value(obs)` work on a flat batch too.
    """

    settings_class = ModelSettings
    compilable = True

    def __init__(
        self, observation_space: Any, action_space: Any, *, filter: Any = None, **settings: Any
    ) -> None:
        super().__init__()
        s = self.settings_class.parse(settings if filter is None else {"memory": "latent"} | settings)
        self.critic_only, self._has_memory = tuple(s.critic_only), s.memory != "none"
        public, private = split_critic_only(observation_space, self.critic_only)
        self.belief: Any = None
        self.trunk: Any = None
        self.memory: Any = None
        self.privileged: Any = None

        encoder: Any
        width = 0  # Of the shared features.
        if s.memory == "latent":
            if type(self).encoder_class is not None:
                raise InputError("memory=latent encodes in its filter, so it cannot take an encoder_class.")
            self.belief = Belief(LearnedFilter(public, action_space, s) if filter is None else filter, public)
            self.noise_size, width = self.belief.noise_size, self.belief.width
            encoder = _hidden_layer(width, s)
        elif filter is not None:
            raise InputError(f"A filter is for memory=latent, not memory={s.memory}. Leave out one of them.")
        else:
            encoder = self._encoder(public, s)
            if _is_shared(encoder, public, s):
                self.trunk, encoder = encoder, None
                self.memory = Recall(self.trunk.width, s) if s.memory_for == "shared" else None
                width = (self.memory or self.trunk).width

        def make_head(inputs: int) -> nn.Layer:
            if s.pointer is None:
                return PolicyHead(inputs, action_space, s)
            return Pointer(public, action_space, inputs, s)

        self.actor = Tower("actor", encoder, width, s, make_head)

        if not width:
            encoder = self._encoder(observation_space, s)
        elif private:
            self.privileged = Encoder(private, s.model_copy(update={"encoder": "auto"}))
            encoder = _hidden_layer(width + self.privileged.width, s)
        elif self.belief is not None:
            encoder = _hidden_layer(width, s)
        gain = 1.0 if self.trunk is None else 0.1
        self.critic = Tower("critic", encoder, width, s, lambda inputs: linear(inputs, 1, gain))
        self._finish(s, has_user_layers=filter is not None)

    @property
    def skip_unroll(self) -> bool:
        """Whether `policy` and `value` do all that `unroll` does, so that a subclass may override them."""
        return type(self).unroll is DefaultModel.unroll and not self._has_memory and not entity_sets(self)

    def initial_state(self, batch: int) -> Nest:
        memories = {
            "latent": self.belief,
            "shared": self.memory,
            "actor": self.actor.memory,
            "critic": self.critic.memory,
        }
        return {name: one.initial_state(batch) for name, one in memories.items() if one is not None} or ()

    def unroll(self, obs: Nest, first: Tensor, state: Nest) -> tuple[Any, ...]:
        run = _ForwardPass(first, state)
        features, obs = self._shared(obs, run)
        policy, values = self._policy(features, obs, run), self._values(features, obs, run)
        return policy, values, run.state or (), *([run.info] if run.info else [])

    def unroll_policy(self, obs: Nest, first: Tensor, state: Nest) -> tuple[Any, ...]:
        """Do `unroll` without the critic, whose recurrent state stays as it is."""
        run = _ForwardPass(first, state)
        policy = self._policy(*self._shared(obs, run), run)
        return policy, run.state or (), run.info

    def auxiliary_losses(self, steps: Any, info: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the losses of the built-in latent filter, if the model has it."""
        if self.belief is None or not isinstance(self.belief.filter, LearnedFilter):
            return {}
        return self.belief.filter.losses(
            steps, without_keys(steps.obs["obs"], self.critic_only), info["latent"]
        )

    def policy(self, obs: Nest) -> Distribution:
        """Return the action distribution for a flat batch."""
        run = self._flat_pass()
        return self._policy(*self._shared(obs, run), run)

    def value(self, obs: Nest) -> Tensor:
        """Return the values of a flat batch."""
        run = self._flat_pass()
        return self._values(*self._shared(obs, run), run)

    def policy_and_value(self, obs: Nest) -> tuple[Distribution, Tensor]:
        """Return both, with one pass through the shared layers."""
        run = self._flat_pass()
        features, obs = self._shared(obs, run)
        return self._policy(features, obs, run), self._values(features, obs, run)

    @paddle.jit.not_to_static  # It is traced as it runs: Paddle cannot rewrite this source, and need not.
    def forward(self, obs: Nest) -> Nest:
        """Return the greedy actions."""
        return self.policy(obs).mode()

    def _flat_pass(self) -> _ForwardPass:
        if self._has_memory:
            raise InputError("A recurrent model has no policy(obs) or value(obs). Call unroll.")
        return _ForwardPass(None, ())

    def _shared(self, obs: Nest, run: _ForwardPass) -> tuple[Nest, Nest]:
        """Return the input of both towers, and the whole observation, as flat batches."""
        if self.belief is not None:
            public = without_keys(obs["obs"], self.critic_only)
            run.info["latent"], run.state["latent"] = self.belief(
                public, run.first, run.state["latent"], obs["last_action"], obs.get("noise")
            )
            return merge_time((run.info["latent"], obs["obs"]))
        obs = obs if run.first is None else merge_time(obs)
        return run.apply("shared", self.trunk, self.memory, without_keys(obs, self.critic_only)), obs

    def _policy(self, features: Nest, obs: Nest, run: _ForwardPass) -> Distribution:
        head, features = self.actor.head, run.apply("actor", self.actor.encoder, self.actor.memory, features)
        policy = Categorical(head(features, obs).squeeze(2)) if isinstance(head, Pointer) else head(features)
        return policy if run.first is None else OverTime(policy, run.first.shape)

    def _values(self, features: Nest, obs: Nest, run: _ForwardPass) -> Tensor:
        if self.privileged is not None:
            features = side_by_side([features, self.privileged({key: obs[key] for key in self.critic_only})])
        elif self.trunk is None and self.belief is None:
            features = obs
        values = self.critic.head(run.apply("critic", self.critic.encoder, self.critic.memory, features))
        return (values if run.first is None else split_time(values, run.first.shape)).squeeze(-1)


class Tower(Model):
    """The layers of the actor or the critic alone, as `role` says: an encoder, a memory and a head.

    Without an `encoder` its input is `width` shared features. `make_head` takes the head's input width.
    """

    def __init__(
        self, role: str, encoder: Any, width: int, settings: ModelSettings, make_head: Callable[[int], Any]
    ) -> None:
        super().__init__()
        self.encoder = encoder
        width = width if encoder is None else encoder.width
        has_memory = settings.memory in MEMORIES and settings.memory_for in (role, "separate")
        self.memory = Recall(width, settings) if has_memory else None
        self.head = make_head(width if self.memory is None else self.memory.width)

    def forward(self, x: Nest) -> Any:
        return self.head(x if self.encoder is None else self.encoder(x))


class Recall(Model):
    """A memory, and a layer that joins its output with the present features. Features are flat batches."""

    def __init__(self, inputs: int, settings: ModelSettings) -> None:
        super().__init__()
        self.core = MEMORIES[settings.memory](inputs, settings)
        self.join = _hidden_layer(inputs + self.core.width, settings)
        self.width = self.join.width

    def initial_state(self, batch: int) -> Nest:
        return self.core.initial_state(batch)

    def forward(self, x: Tensor, first: Tensor, state: Nest) -> tuple[Tensor, Nest]:
        recalled, state = self.core(split_time(x, first.shape), first, state)
        return self.join(side_by_side([x, merge_time(recalled)])), state


class _ForwardPass:
    """Collects the next recurrent state and the `info` of one call. `first` is None for a flat batch."""

    def __init__(self, first: Tensor | None, state: Nest) -> None:
        self.first, self.state = first, dict(state)
        self.info: dict[str, Tensor] = {}

    def apply(self, state_key: str, encoder: Any, memory: Recall | None, x: Nest) -> Nest:
        """Apply an encoder and then a memory, either of which may be None."""
        # Only the first attention weights are shown, which are the actor's.
        if isinstance(encoder, AttentionEncoder) and self.first is not None and "attention" not in self.info:
            x, weights = encoder(x, return_weights=True)
            self.info["attention"] = split_time(weights, self.first.shape)
        elif encoder is not None:
            x = encoder(x)
        if memory is not None:
            x, self.state[state_key] = memory(x, self.first, self.state[state_key])
        return x


def _is_shared(encoder: Any, space: Any, settings: ModelSettings) -> bool:
    if settings.shared_encoder is not None:
        return settings.shared_encoder
    if settings.memory_for == "shared":
        return True
    if isinstance(encoder, (Encoder, AttentionEncoder)):
        return len(getattr(encoder, "pictures", ())) > 0
    return any(map(spaces.image_shape, nests.leaves(spaces.as_nest(space))))


def _hidden_layer(inputs: int, settings: ModelSettings) -> MLP:
    return MLP(inputs, settings.hidden_sizes[-1:], settings.activation)


class ActorCritic(Model):
    """A model of two plain Paddle layers: `actor(obs)` is the policy, and `critic(obs)` the value."""

    def __init__(self, actor: nn.Layer, critic: nn.Layer) -> None:
        super().__init__()
        if not (isinstance(actor, nn.Layer) and isinstance(critic, nn.Layer)):
            found = f"{type(actor).__name__} and {type(critic).__name__}"
            raise InputError(f"The actor and the critic must be Paddle layers, not {found}.")
        self.actor, self.critic = actor, critic
        self.policy_output = Hooks(actor).policy_output

    def policy(self, obs: Nest) -> Any:
        """Return the actor's output."""
        return self.actor(obs)

    def value(self, obs: Nest) -> Tensor:
        """Return the critic's output."""
        return self.critic(obs)

    def forward(self, obs: Nest) -> Any:
        return self.actor(obs)

    def get_weights(self, network: str | None = None) -> Weights:
        """Copy the weights of both networks, or of the `"actor"` or the `"critic"` alone."""
        return get_weights(self._network(network))

    def set_weights(self, weights: Mapping[str, np.ndarray], network: str | None = None) -> None:
        """Load what `get_weights` returned for the same `network`."""
        set_weights(self._network(network), weights)

    def _network(self, name: str | None) -> nn.Layer:
        if name is not None and name not in ("actor", "critic"):
            raise unknown("network", name, ("actor", "critic"))
        return self if name is None else getattr(self, name)


class ClassicA3CModel(ActorCritic):
    """The classic A3C model for continuous control: two 512-256 ReLU6 networks with Xavier weights."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        require_bounds(action_space, "ClassicA3CModel", "Use the built-in model.")
        if not isinstance(observation_space, Box):
            raise InputError(
                f"ClassicA3CModel needs Box observations, not {observation_space}. Use the built-in model."
            )
        inputs = spaces.size(observation_space)
        super().__init__(_ClassicActor(inputs, action_space), _classic_network(inputs, 1))


class _ClassicActor(nn.Layer):
    def __init__(self, inputs: int, space: Box) -> None:
        super().__init__()
        self.network = _classic_network(inputs, 2 * spaces.size(space))
        self._middle, self._radius = map(paddle.to_tensor, middle_and_radius(space))

    def forward(self, obs: Tensor) -> Gaussian:
        loc, scale = self.network(obs).chunk(2, -1)
        return Gaussian(self._middle + self._radius * loc.tanh(), F.softplus(scale) + 1e-5)


def _classic_network(inputs: int, outputs: int) -> nn.Layer:
    def xavier(inputs: int, outputs: int) -> Linear:
        return Linear(inputs, outputs, weight_attr=nn.initializer.XavierUniform())

    return nn.Sequential(
        _Flatten(), xavier(inputs, 512), nn.ReLU6(), xavier(512, 256), nn.ReLU6(), xavier(256, outputs)
    )


class _Flatten(nn.Layer):
    def forward(self, x: Tensor) -> Tensor:
        return x if x.ndim == 2 else x.reshape([x.shape[0], -1])
