"""The built-in model, chosen from the spaces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from parl_agents._nests import Nest
from parl_agents.errors import InputError
from parl_agents.models.attention import AttentionEncoder
from parl_agents.models.built_in import BuiltIn
from parl_agents.models.distributions import Distribution
from parl_agents.models.distributions.base import OverTime
from parl_agents.models.encoders import Encoder, divided, has_images, public_part
from parl_agents.models.heads import PolicyHead
from parl_agents.models.layers import MLP, linear, merge_time, over_time, side_by_side
from parl_agents.models.memory import MEMORIES
from parl_agents.models.memory.latent import Belief, LearnedFilter
from parl_agents.models.towers import Pass, Recall, Tower
from parl_agents.settings.models import ModelSettings


class DefaultModel(BuiltIn):
    """What actor and critic share, and then a tower for each. Keywords are model settings.

    `filter` is a user's own for `memory="latent"`, which it implies.
    """

    settings_class = ModelSettings
    compilable = True

    def __init__(
        self, observation_space: Any, action_space: Any, *, filter: Any = None, **settings: Any
    ) -> None:
        super().__init__()
        s = self.settings_class.parse(settings if filter is None else {"memory": "latent"} | settings)
        self.critic_only = tuple(s.critic_only)
        public, private = divided(observation_space, self.critic_only)
        self._has_memory = s.memory != "none"
        self.belief: Any = None
        self.trunk: Any = None
        self.memory: Any = None
        self.privileged: Any = None

        # What is shared gives `width` features. Where nothing is, each tower has an encoder.
        encoder: Any = None
        if s.memory == "latent":
            self.belief = Belief(LearnedFilter(public, action_space, s) if filter is None else filter, public)
            self.noise_size, width = self.belief.noise_size, self.belief.width
            encoder = MLP(width, s.hidden_sizes[-1:], s.activation)
        elif filter is not None:
            raise InputError(f"A filter is for memory=latent, not memory={s.memory}.")
        elif _is_shared(encoder := _encoder(public, s), s):
            self.trunk, encoder = encoder, None
            self.memory = Recall(self.trunk.width, s) if s.memory_for == "shared" else None
            width = (self.memory or self.trunk).width
        else:
            width = 0
        self.actor = _tower("actor", encoder, width, s, lambda inputs: PolicyHead(inputs, action_space, s))

        if not width:
            encoder = _encoder(observation_space, s)
        elif private or self.belief is not None:
            if private:
                self.privileged = Encoder(private, s.model_copy(update={"encoder": "auto"}))
                width += self.privileged.width
            encoder = MLP(width, s.hidden_sizes[-1:], s.activation)
        gain = 1.0 if self.trunk is None else 0.1
        self.critic = _tower("critic", encoder, width, s, lambda inputs: linear(inputs, 1, gain))
        self._complete(s, filter)

    def initial_state(self, batch: int) -> Nest:
        memories = {
            "latent": self.belief,
            "shared": self.memory,
            "actor": self.actor.memory,
            "critic": self.critic.memory,
        }
        return {name: one.initial_state(batch) for name, one in memories.items() if one is not None} or ()

    def unroll(self, obs: Nest, first: Tensor, state: Nest) -> tuple[Any, ...]:
        run = Pass(first, state)
        features, obs = self._shared(obs, run)
        policy, values = self._policy(features, run), self._values(features, obs, run)
        return policy, values, run.state or (), *([run.info] if run.info else [])

    def unroll_policy(self, obs: Nest, first: Tensor, state: Nest) -> tuple[Any, ...]:
        """`unroll` without the critic, whose memory stands still."""
        run = Pass(first, state)
        policy = self._policy(self._shared(obs, run)[0], run)
        return policy, run.state or (), run.info

    def auxiliary_losses(self, steps: Any, info: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.belief is None or not isinstance(self.belief.filter, LearnedFilter):
            return {}
        before = (
            paddle.concat([steps.state["latent"].unsqueeze(0), info["latent"]])[:-1],
            steps.obs["last_action"],
        )
        given = (
            self._public(steps.obs["obs"]),
            steps.first,
            steps.action,
            steps.reward,
            info["latent"],
            before,
        )
        return over_time(lambda flat: self.belief.filter.losses(*flat), given)

    # Without memory, PARL's calls on a flat batch work too.

    def policy(self, obs: Nest) -> Distribution:
        run = self._flat_pass()
        return self._policy(self._shared(obs, run)[0], run)

    def value(self, obs: Nest) -> Tensor:
        run = self._flat_pass()
        return self._values(*self._shared(obs, run), run)

    def policy_and_value(self, obs: Nest) -> tuple[Distribution, Tensor]:
        run = self._flat_pass()
        features, obs = self._shared(obs, run)
        return self._policy(features, run), self._values(features, obs, run)

    @paddle.jit.not_to_static  # Traced as it runs: Paddle cannot rewrite this source, and need not.
    def forward(self, obs: Nest) -> Nest:
        """The greedy actions."""
        return self.policy(obs).mode()

    def _flat_pass(self) -> Pass:
        if self._has_memory:
            raise InputError("A model with memory has no policy(obs) or value(obs). Call unroll.")
        return Pass(None, ())

    def _shared(self, obs: Nest, run: Pass) -> tuple[Nest, Nest]:
        """What both towers start from, and the whole observation. Both are flat."""
        if self.belief is not None:
            latents, run.state["latent"] = self.belief(
                self._public(obs["obs"]), run.first, run.state["latent"], obs["last_action"], obs.get("noise")
            )
            run.info["latent"] = latents
            return merge_time((latents, obs["obs"]))
        obs = obs if run.first is None else merge_time(obs)
        return run.recall("shared", self.memory, run.encode(self.trunk, self._public(obs))), obs

    def _policy(self, features: Nest, run: Pass) -> Distribution:
        policy = self.actor.head(
            run.recall("actor", self.actor.memory, run.encode(self.actor.encoder, features))
        )
        return policy if run.first is None else OverTime(policy, run.first.shape)

    def _values(self, features: Nest, obs: Nest, run: Pass) -> Tensor:
        if self.privileged is not None:
            features = side_by_side([features, self.privileged({key: obs[key] for key in self.critic_only})])
        elif self.trunk is None and self.belief is None:
            features = obs
        values = self.critic.head(
            run.recall("critic", self.critic.memory, run.encode(self.critic.encoder, features))
        )
        return values.squeeze(-1) if run.first is None else values.reshape(run.first.shape)

    def _public(self, obs: Nest) -> Nest:
        return public_part(obs, self.critic_only)

    @property
    def skip_unroll(self) -> bool:
        """Whether `policy` and `value` say all, so that those of a subclass are what counts."""
        attends = any(isinstance(layer, AttentionEncoder) for layer in self.sublayers())
        return type(self).unroll is DefaultModel.unroll and not self._has_memory and not attends


def _is_shared(encoder: Any, settings: ModelSettings) -> bool:
    if settings.shared_encoder is not None:
        return settings.shared_encoder
    return settings.memory_for == "shared" or has_images(encoder)


def _tower(role: str, encoder: Any, width: int, settings: ModelSettings, head: Callable[[int], Any]) -> Tower:
    width = width if encoder is None else encoder.width
    has_memory = settings.memory in MEMORIES and settings.memory_for in (role, "separate")
    memory = Recall(width, settings) if has_memory else None
    return Tower(encoder, memory, head(width if memory is None else memory.width))


def _encoder(space: Any, settings: ModelSettings) -> Any:
    return (AttentionEncoder if settings.encoder == "attention" else Encoder)(space, settings)
