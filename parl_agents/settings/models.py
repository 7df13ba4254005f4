"""The settings of the built-in models."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator

from parl_agents.settings.base import Count, Integer, NonNegative, Number, Settings


class NetworkSettings(Settings):
    """Every built-in model"""

    encoder: Literal["auto", "mlp", "small", "nature", "resnet", "grid", "attention"] = "auto"
    """For images, `auto` is `nature` from 64 pixels, else `small`. `grid` is for boards, `attention` sets."""
    hidden_sizes: Annotated[list[Count], Field(min_length=1)] = Field(default_factory=lambda: [64, 64])
    """Layer widths of the MLP."""
    activation: Literal["tanh", "relu"] = "tanh"
    """Activation of the MLP."""
    precision: Literal["float32", "mixed"] = "float32"
    """`mixed` trains convolutions and ReLU networks with products in bfloat16, on a CPU that has it."""


class _TwoPartSettings(NetworkSettings):
    critic_only: list[str] = Field(default_factory=list)
    """Keys of a Dict observation that the actor does not see."""


class ModelSettings(_TwoPartSettings):
    """The built-in model of the on-policy algorithms"""

    shared_encoder: bool | None = None
    """Actor and critic share their encoder. Unset: they do if there are images."""
    distribution: Literal["gaussian", "squashed", "beta"] = "gaussian"
    """For continuous actions: a clipped Gaussian, a tanh-squashed one, or a Beta."""
    state_dependent_scale: bool = False
    """A Gaussian's scale depends on the observation, rather than being a free parameter."""
    initial_log_scale: Annotated[Number, Field(ge=-10, le=2)] = -0.5
    """Log of a Gaussian's first scale, in halves of the action range."""
    memory: Literal["none", "lstm", "gru", "transformer", "latent"] = "none"
    """The policy's memory, for partially observable tasks."""
    memory_for: Literal["separate", "shared", "actor", "critic"] = "separate"
    """Who has the memory. `shared` shares the encoder too. A latent one is always shared."""
    memory_size: Count = 64
    """Width of the memory."""
    memory_window: Annotated[Integer, Field(ge=2)] = 16
    """Steps that the transformer sees, the present one included."""
    latent_size: Count = 8
    """Width of the random part of a latent memory."""
    latent_loss_coeff: NonNegative = 0.2
    """Weight of the latent model's losses."""
    latent_kl_coeff: NonNegative = 0.01
    """Weight of its KL term, beside the squared errors of observation and reward."""

    @field_validator("memory")
    @classmethod
    def _fits_the_encoder(cls, memory: str, others: ValidationInfo) -> str:
        if memory == "latent" and others.data.get("encoder") == "attention":
            raise ValueError("The latent filter cannot take encoder=attention. The other memories can")
        return memory

    @field_validator("memory_for")
    @classmethod
    def _fits_the_memory(cls, role: str, others: ValidationInfo) -> str:
        memory = others.data.get("memory")
        if role != "separate" and memory == "none":
            raise ValueError("There is no memory, as memory is none")
        if role in ("actor", "critic") and memory == "latent":
            raise ValueError("A latent memory is always shared")
        if role == "shared" and others.data.get("shared_encoder") is False:
            raise ValueError("A shared memory needs a shared encoder, and shared_encoder is false")
        return role


class _ReplayModelSettings(NetworkSettings):
    memory: Literal["none", "lstm", "gru", "transformer"] = "none"
    """The agent's memory, for partially observable tasks. The buffer then replays sequences."""
    memory_size: Count = 64
    """Width of the memory."""
    memory_window: Annotated[Integer, Field(ge=2)] = 16
    """Steps that the transformer sees, the present one included."""


class ControlModelSettings(_TwoPartSettings, _ReplayModelSettings):
    """The built-in model of SAC, TD3 and DDPG"""

    critics: Count = Field(2, le=1000)
    """Number of Q-networks. Targets take their minimum."""


class MemberModelSettings(_TwoPartSettings, _ReplayModelSettings):
    """The built-in model of each policy under QMIX and MADDPG"""


class QModelSettings(_ReplayModelSettings):
    """The built-in model of DQN"""

    dueling: bool = False
    """The dueling architecture (Wang et al., 2016)."""
    quantiles: Count = 1
    """Quantiles of each action's return, as in QR-DQN (Dabney et al., 2018). With 1, only the mean."""
