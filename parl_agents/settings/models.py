"""The settings of the built-in models, and those that decide what a policy's weights mean."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from parl_agents import _spaces as spaces
from parl_agents.errors import InputError
from parl_agents.settings.base import Count, Ineffective, Integer, NonNegative, Number, RunContext, Settings
from parl_agents.settings.groups import AgentSettings

_EncoderName = Literal["auto", "mlp", "small", "compact", "a3c", "nature", "resnet", "grid", "attention"]


class NetworkSettings(Settings):
    """The settings of every built-in model."""

    encoder: _EncoderName = "auto"
    """The network that encodes observations. `auto` is `mlp` for vectors, `nature` for images of 64 pixels or
    more, and `small` for smaller ones. `grid` is for boards, and `attention` for sets of entities."""
    hidden_sizes: Annotated[list[Count], Field(min_length=1)] = Field(default_factory=lambda: [64, 64])
    """Widths of the MLP's hidden layers."""
    activation: Literal["tanh", "relu"] = "tanh"
    """Activation function of the MLP."""
    precision: Literal["float32", "mixed"] = "float32"
    """Floating-point precision of training. `mixed` computes the matrix products of convolutions and ReLU
    networks in bfloat16, if the CPU supports it. Small networks, which run as graphs, stay in float32."""


def _unused_by(memory: str) -> Ineffective:
    if memory == "none":
        yield "memory_size", "without a recurrent model"
    if memory != "transformer":
        yield "memory_window", "without memory=transformer"
    if memory != "latent":
        yield "latent_size latent_loss_coeff latent_kl_coeff", "without memory=latent"


class _TwoPartSettings(NetworkSettings):
    critic_only: list[str] = Field(default_factory=list)
    """Keys of a Dict observation that only the critic sees, and the actor does not."""


class _PointerSettings(NetworkSettings):
    pointer: str | None = None
    """Key of the observed [set of entities](../guides/sets.md) from which a Discrete action picks one. It
    needs `encoder=attention`."""

    @field_validator("pointer")
    @classmethod
    def _has_attention(cls, key: str | None, others: ValidationInfo) -> str | None:
        if key is not None and others.data.get("encoder") != "attention":
            raise ValueError("A pointer needs encoder=attention")
        return key


class ModelSettings(_TwoPartSettings, _PointerSettings):
    """The settings of the built-in model of the on-policy algorithms."""

    shared_encoder: bool | None = None
    """Whether the actor and the critic share one encoder. If unset, they do when there are images."""
    distribution: Literal["gaussian", "squashed", "beta"] = "gaussian"
    """Distribution of continuous actions: a clipped Gaussian, a tanh-squashed Gaussian or a Beta."""
    state_dependent_scale: bool = False
    """Whether the Gaussian's standard deviation σ depends on the observation, or is a free parameter."""
    initial_log_scale: Annotated[Number, Field(ge=-10, le=2)] = -0.5
    """Initial log σ of the Gaussian, for actions that are rescaled to [-1, 1]."""
    memory: Literal["none", "lstm", "gru", "transformer", "latent"] = "none"
    """The kind of [recurrent network](../guides/recurrent.md), for partially observable tasks."""
    memory_for: Literal["separate", "shared", "actor", "critic"] = "separate"
    """Which networks are recurrent: both, with `separate` states or with a `shared` state and encoder, or
    only the `actor` or the `critic`. With `memory=latent`, the state is always shared."""
    memory_size: Count = 64
    """Size of the recurrent state."""
    memory_window: Annotated[Integer, Field(ge=2)] = 16
    """Number of steps that `memory=transformer` attends to, including the current one."""
    latent_size: Count = 8
    """Size of the stochastic part of the state of `memory=latent`."""
    latent_loss_coeff: NonNegative = 0.2
    """Coefficient of the loss that trains the latent model of `memory=latent`."""
    latent_kl_coeff: NonNegative = 0.01
    """Weight of the KL term in that loss, relative to the squared errors of observation and reward."""

    def without_effect(self, run: RunContext) -> Ineffective:
        if not any(run.is_continuous):
            yield "distribution state_dependent_scale initial_log_scale", "on discrete actions"
        if self.distribution == "beta":
            yield "state_dependent_scale initial_log_scale", "on a Beta distribution"
        yield from _unused_by(self.memory)

    @field_validator("memory")
    @classmethod
    def _fits_the_encoder(cls, memory: str, others: ValidationInfo) -> str:
        if memory == "latent" and others.data.get("encoder") == "attention":
            raise ValueError(
                "memory=latent does not work with encoder=attention. Use memory=lstm, gru or transformer"
            )
        return memory

    @field_validator("memory_for")
    @classmethod
    def _fits_the_memory(cls, role: str, others: ValidationInfo) -> str:
        memory = others.data.get("memory")
        if role != "separate" and memory == "none":
            raise ValueError(
                "It needs a recurrent model, but memory is none. Set memory too, for example to lstm"
            )
        if role in ("actor", "critic") and memory == "latent":
            raise ValueError("With memory=latent, the recurrent state is always shared. Leave out memory_for")
        if role == "shared" and others.data.get("shared_encoder") is False:
            raise ValueError("A shared recurrent state needs a shared encoder, but shared_encoder is false")
        return role


class _ReplayModelSettings(NetworkSettings):
    memory: Literal["none", "lstm", "gru", "transformer"] = "none"
    """The kind of [recurrent network](../guides/recurrent.md), for partially observable tasks. With one, the
    replay buffer samples sequences."""
    memory_size: Count = 64
    """Size of the recurrent state."""
    memory_window: Annotated[Integer, Field(ge=2)] = 16
    """Number of steps that `memory=transformer` attends to, including the current one."""

    def without_effect(self, run: RunContext) -> Ineffective:
        return _unused_by(self.memory)


class ControlModelSettings(_TwoPartSettings, _ReplayModelSettings):
    """The settings of the built-in model of SAC, TD3 and DDPG."""

    critics: Count = Field(2, le=1000)
    """Number of Q-networks. The TD target uses the minimum of their values."""


class SACModelSettings(ControlModelSettings):
    """The settings of the built-in model of SAC and OAC."""

    cloned_actor: Literal["gaussian", "squashed"] | None = None
    """If set, the model has the networks of BC and IQL, with this action distribution. `init_from` sets it
    when it names a run of those algorithms."""

    @field_validator("cloned_actor")
    @classmethod
    def _has_no_memory(cls, form: str | None, others: ValidationInfo) -> str | None:
        if form and others.data.get("memory") != "none":
            raise ValueError("The networks of BC and IQL are not recurrent. Leave out memory, or init_from")
        return form


class QNetworkSettings(_ReplayModelSettings):
    """What the models of DQN, QMIX and MADDPG have in common."""

    layer_norm: bool = False
    """Whether the MLP that gives the action values has layer normalisation, which helps to keep Q-learning
    from diverging (Gallici et al., 2025)."""

    def without_effect(self, run: RunContext) -> Ineffective:
        yield from super().without_effect(run)
        is_convolved = spaces.is_grid if self.encoder == "grid" else spaces.image_shape
        has_only_images = self.encoder != "mlp" and all(map(is_convolved, run.observations))
        if has_only_images and self.memory == "none":
            yield "layer_norm", "on images and grids, whose encoder is followed by no MLP"
        if run.settings.get("pointer"):
            yield "layer_norm", "with a pointer"


class MemberModelSettings(_TwoPartSettings, QNetworkSettings):
    """The settings of the built-in model of each policy under QMIX and MADDPG."""


class QModelSettings(QNetworkSettings, _PointerSettings):
    """The settings of the built-in model of DQN."""

    dueling: bool = False
    """Whether to use the dueling architecture (Wang et al., 2016)."""
    quantiles: Count = 1
    """Number of quantiles N of each action's return, as in QR-DQN (Dabney et al., 2018). With 1, the network
    predicts only the mean."""

    @field_validator("memory")
    @classmethod
    def _fits_the_pointer(cls, memory: str, others: ValidationInfo) -> str:
        if memory != "none" and others.data.get("pointer") is not None:
            raise ValueError(
                "DQN cannot have both a pointer and a recurrent model. Leave out one of them, or use PPO"
            )
        return memory


SETTINGS = "settings.json"
"""In a file of `agent.save`, the name of the array that holds the policy's settings as the bytes of JSON."""
OF_THE_INPUTS = [name for name in AgentSettings.model_fields if name != "scale_rewards"]
OF_THE_FRAMES = ["frame_size", "frame_stack", "grayscale"]
_OF_TRAINING = {"precision", "initial_log_scale", "latent_loss_coeff", "latent_kl_coeff"}
OF_THE_NETWORK = {
    name for kind in (ModelSettings, SACModelSettings, QModelSettings) for name in kind.model_fields
} - _OF_TRAINING


def policy_settings(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the network, normaliser and frame settings out of those of a run. None of them names code."""
    return {key: one for key, one in flat.items() if key in (*OF_THE_INPUTS, *OF_THE_FRAMES, *OF_THE_NETWORK)}


def check_alike(stored: Mapping[str, Any], given: Mapping[str, Any], source: str) -> None:
    """Refuse settings under which every array of `source` would still fit, and be another policy."""
    of_the_network = ("activation", "layer_norm", "distribution", "cloned_actor")
    for key in (*of_the_network, "observation_scale", "frame_normalization"):
        if key in stored and given.get(key, stored[key]) not in (stored[key], str(stored[key])):
            raise InputError(
                f"Cannot use {source}: it learned with {key}={stored[key]}, and with {key}={given[key]} the "
                f"same weights would be another policy. Train with {key}={stored[key]}."
            )
