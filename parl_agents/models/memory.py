"""Layers with a recurrent state: LSTM, GRU, a transformer, and a latent belief that a filter updates.

Each of `MEMORIES` maps features [T, B, inputs], `first` [T, B] and a state to features [T, B, width] and the
next state. Paddle's own recurrent layers cannot reset in the middle of a sequence.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.backend.layers import affine
from parl_agents.errors import InputError
from parl_agents.models.distributions import Gaussian
from parl_agents.models.encoders import Encoder
from parl_agents.models.heads import action_vectors
from parl_agents.models.layers import (
    ATTENTION_HEADS,
    MLP,
    Attention,
    as_vectors,
    linear,
    merge_time,
    over_time,
    side_by_side,
    split_time,
)
from parl_agents.settings.models import ModelSettings

_LONGEST_SPAN = 64


class _Recurrent(nn.Layer):
    """Unrolls a cell. The inputs' share of the gates is computed for all steps at once."""

    gates: int
    state_keys: tuple[str, ...]

    def __init__(self, inputs: int, settings: ModelSettings) -> None:
        super().__init__()
        self.width = settings.memory_size
        self.from_input = linear(inputs, self.gates * self.width, gain=1.0)
        self.from_hidden = self.create_parameter(
            [self.width, self.gates * self.width], default_initializer=nn.initializer.Orthogonal()
        )
        # The second gate keeps the state. Its bias lets each unit remember for another span of steps at first
        # (Tallec and Ollivier, 2018). With a bias of 0, a cue would fade by half with each step.
        bias = np.zeros((self.gates, self.width), np.float32)
        bias[1] = np.log(np.geomspace(2, _LONGEST_SPAN, self.width) - 1)
        self.from_input.bias.set_value(bias.ravel())

    def initial_state(self, batch: int) -> Nest:
        """Return the state before an episode, which is all zeros."""
        return {key: paddle.zeros([batch, self.width]) for key in self.state_keys}

    def forward(self, x: Tensor, first: Tensor, state: Nest) -> tuple[Tensor, Nest]:
        kept = (1 - first.astype("float32")).unsqueeze(-1).tile([1, 1, self.width])
        hidden = []
        for gates, keep in zip(over_time(self.from_input, x).unbind(0), kept.unbind(0), strict=True):
            state = self.step(gates, nests.map_leaves(keep.multiply, state))
            hidden.append(state["hidden"])
        return paddle.stack(hidden), state

    def step(self, gates: Tensor, state: Nest) -> Nest:
        """Return the next state, given the inputs' share of the gates."""
        raise NotImplementedError


class LSTM(_Recurrent):
    """The LSTM of Hochreiter and Schmidhuber (1997), with a forget gate."""

    gates, state_keys = 4, ("hidden", "cell")

    def step(self, gates: Tensor, state: Nest) -> Nest:
        write, forget, candidate, read = affine(gates, state["hidden"], self.from_hidden).split(4, -1)
        cell = F.sigmoid(forget) * state["cell"] + F.sigmoid(write) * candidate.tanh()
        return {"hidden": F.sigmoid(read) * cell.tanh(), "cell": cell}


class GRU(_Recurrent):
    """The gated recurrent unit of Cho et al. (2014)."""

    gates, state_keys = 3, ("hidden",)

    def step(self, gates: Tensor, state: Nest) -> Nest:
        hidden = state["hidden"]
        x_reset, x_update, x_new = gates.split(3, -1)
        h_reset, h_update, h_new = paddle.matmul(hidden, self.from_hidden).split(3, -1)
        candidate = (x_new + F.sigmoid(x_reset + h_reset) * h_new).tanh()
        return {"hidden": candidate + F.sigmoid(x_update + h_update) * (hidden - candidate)}


class Transformer(nn.Layer):
    """One block that attends to the last few steps of the episode. Position is a learned bias by distance."""

    def __init__(self, inputs: int, settings: ModelSettings) -> None:
        super().__init__()
        self._inputs, self._past = inputs, settings.memory_window - 1
        self.attention = Attention(inputs, settings.memory_size)
        self.mlp = MLP(inputs + self.attention.width, [settings.memory_size], settings.activation)
        self.width = self.mlp.width
        # At first each head looks to a distance of its own, 1, 2, 4 or 8, and the later ones more widely.
        favourite = 2.0 ** np.arange(ATTENTION_HEADS)
        start = -3 * np.abs(np.arange(self._past + 1)[:, None] - favourite) / favourite
        self.bias = self.create_parameter(start.shape, default_initializer=nn.initializer.Assign(start))

    def initial_state(self, batch: int) -> Nest:
        """Return an empty window: the `inputs` of earlier steps, and which of them are `filled`."""
        return {
            "inputs": paddle.zeros([batch, self._past, self._inputs]),
            "filled": paddle.zeros([batch, self._past]),
        }

    def forward(self, x: Tensor, first: Tensor, state: Nest) -> tuple[Tensor, Nest]:
        steps, queries = x.shape[0], x.transpose([1, 0, 2])
        items = paddle.concat([state["inputs"], queries], 1)
        # Episodes are numbered from 0, which is the state's. An empty slot belongs to none.
        episode = first.astype("float32").cumsum(0).transpose([1, 0])
        episodes = paddle.concat([state["filled"] - 1, episode], 1)
        together = (episode.unsqueeze(2) == episodes.unsqueeze(1)).astype("float32")

        distance = self._past + np.arange(steps)[:, None] - np.arange(self._past + steps)
        in_window = paddle.assign(((distance >= 0) & (distance <= self._past)).astype(np.float32))
        bias = paddle.index_select(self.bias, paddle.assign(distance.clip(0, self._past).ravel()))
        bias = bias.transpose([1, 0]).reshape([ATTENTION_HEADS, *distance.shape])

        attended, _ = self.attention(queries, items, together * in_window, bias)
        state = {"inputs": items[:, steps:], "filled": together[:, -1, steps:]}
        return over_time(self.mlp, side_by_side([x, attended.transpose([1, 0, 2])])), state


MEMORIES: dict[str, Any] = {"lstm": LSTM, "gru": GRU, "transformer": Transformer}


class Belief(nn.Layer):
    """Unrolls a filter: `first_filter(obs)` at an episode's start, then `filter(obs, latent, last_action)`.

    A filter with a `noise_size` also gets `noise=`, and one with `encode` gets its result in place of `obs`.
    """

    def __init__(self, filter: Any, observation_space: Any) -> None:
        super().__init__()
        if not all(callable(getattr(filter, name, None)) for name in ("first_filter", "filter")):
            raise InputError("A filter needs first_filter(obs) and filter(obs, latent, last_action).")
        self.filter, self.noise_size = filter, getattr(filter, "noise_size", 0)
        blank = nests.map_leaves(paddle.to_tensor, spaces.blank(observation_space, 2, as_inputs=True))
        latent = self._first_latent(self._encode(blank), paddle.zeros([2, self.noise_size or 1]))
        if latent.ndim != 2 or latent.shape[0] != 2:
            raise InputError(f"first_filter gives shape {list(latent.shape)}; expected [batch, size].")
        self.width = latent.shape[1]

    def initial_state(self, batch: int) -> Tensor:
        """Return a latent of zeros, which `first_filter` replaces at the first step."""
        return paddle.zeros([batch, self.width])

    def forward(
        self, obs: Nest, first: Tensor, latent: Tensor, last_action: Nest, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the latents [T, B, width], and the last of them as the next state."""
        obs = over_time(self._encode, obs)
        opening = split_time(self._first_latent(merge_time(obs), merge_time(noise)), first.shape)
        is_first = first.astype("float32").unsqueeze(-1).expand(opening.shape).astype("bool")
        steps = nests.map_leaves(lambda x: iter(x.unbind(0)), (obs, last_action, noise, is_first, opening))
        latents = []
        for _ in range(first.shape[0]):
            obs_t, action_tm1, noise_t, first_t, opening_t = nests.map_leaves(next, steps)
            latent = self.filter.filter(obs_t, latent, action_tm1, **self._noise_keyword(noise_t))
            if latent.shape[1:] != opening_t.shape[1:]:
                raise InputError(f"filter gives shape {latent.shape}, and first_filter {opening_t.shape}.")
            latent = paddle.where(first_t, opening_t, latent)
            latents.append(latent)
        return paddle.stack(latents), latent

    def _encode(self, obs: Nest) -> Nest:
        return self.filter.encode(obs) if hasattr(self.filter, "encode") else obs

    def _first_latent(self, obs: Nest, noise: Tensor | None) -> Tensor:
        return self.filter.first_filter(obs, **self._noise_keyword(noise))

    def _noise_keyword(self, noise: Tensor | None) -> dict[str, Tensor]:
        return {"noise": noise} if self.noise_size else {}


class LearnedFilter(nn.Layer):
    """A sequential variational model after Chung et al. (2015). The latent is h and z side by side.

    h is a GRU's state over observations, actions and earlier z. z is drawn given h, has to explain the
    observation, and is held to a prior that has not seen it. The reward follows from both and the action.
    """

    def __init__(self, observation_space: Any, action_space: Any, settings: ModelSettings) -> None:
        super().__init__()
        self._obs_spaces = nests.leaves(spaces.as_nest(observation_space))
        self._action_spaces = nests.leaves(spaces.as_nest(action_space))
        self._action_width = sum(map(spaces.width, self._action_spaces))
        self._settings, self.noise_size, width = settings, settings.latent_size, settings.memory_size

        def network(inputs: int, outputs: int) -> nn.Layer:
            return nn.Sequential(MLP(inputs, [width], settings.activation), linear(width, outputs, gain=1.0))

        self.encode = Encoder(observation_space, settings)
        self.cell = GRU(self.encode.width + self.noise_size + self._action_width, settings)
        self.posterior = linear(width, 2 * self.noise_size, gain=1.0)
        self.prior = network(width + self.noise_size + self._action_width, 2 * self.noise_size)
        self.observation = network(self.noise_size, sum(map(spaces.width, self._obs_spaces)))
        self.reward = network(width + self.noise_size + self._action_width, 1)

    def first_filter(self, features: Tensor, noise: Tensor) -> Tensor:
        """Return the first latent of an episode: an update from a latent and an action of zeros."""
        zeros = paddle.zeros_like(features[:, :1])
        latent = zeros.tile([1, self.cell.width + self.noise_size])
        return self._update(features, latent, zeros.tile([1, self._action_width]), noise)

    def filter(self, features: Tensor, latent: Tensor, last_action: Nest, noise: Tensor) -> Tensor:
        """Return the next latent."""
        return self._update(features, latent, self._flat_action(last_action), noise)

    def losses(self, steps: Any, obs: Nest, latents: Tensor) -> dict[str, Tensor]:
        """Return each term of the negative evidence bound, as [T, B].

        `steps` is as in `auxiliary_losses`, `obs` is what the filter saw, and `latents` what it returned.
        """
        previous = paddle.concat([steps.state["latent"].unsqueeze(0), latents])[:-1]
        obs, latents, previous = merge_time((obs, latents, previous))
        first, reward = merge_time((steps.first, steps.reward))
        last_action, action = map(self._flat_action, merge_time((steps.obs["last_action"], steps.action)))

        hidden, z = latents.split([self.cell.width, self.noise_size], -1)
        past = side_by_side([previous, last_action]) * (1 - first.astype("float32"))[:, None]
        seen = side_by_side(list(map(as_vectors, self._obs_spaces, nests.leaves(obs))))
        predicted_reward = self.reward(side_by_side([latents, action])).squeeze(-1)
        kl = _gaussian(self.posterior(hidden)).kl(_gaussian(self.prior(past)))
        weight = self._settings.latent_loss_coeff
        terms = {
            "observation": weight * (self.observation(z) - seen).square().mean(-1),
            "reward": weight * (predicted_reward - reward).square(),
            "latent_kl": weight * self._settings.latent_kl_coeff * kl,
        }
        return split_time(terms, steps.first.shape)

    def _update(self, features: Tensor, latent: Tensor, action: Tensor, noise: Tensor) -> Tensor:
        hidden, z = latent.split([self.cell.width, self.noise_size], -1)
        gates = self.cell.from_input(side_by_side([features, z, action]))
        hidden = self.cell.step(gates, {"hidden": hidden})["hidden"]
        posterior = _gaussian(self.posterior(hidden))
        return side_by_side([hidden, posterior.loc + posterior.scale * noise])

    def _flat_action(self, action: Nest) -> Tensor:
        return side_by_side(action_vectors(self._action_spaces, action))


def _gaussian(outputs: Tensor) -> Gaussian:
    loc, scale = outputs.split(2, -1)
    return Gaussian(loc, F.softplus(scale - 2) + 0.01)
