"""A belief that a filter keeps up to date, and a filter that learns a model of the world."""

from __future__ import annotations

from typing import Any

import paddle
import paddle.nn.functional as F
from gymnasium.spaces import Box
from paddle import Tensor, nn

from parl_agents import _nests as nests
from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.errors import InputError
from parl_agents.models.distributions import Gaussian
from parl_agents.models.encoders import Encoder
from parl_agents.models.heads import middle_and_radius
from parl_agents.models.layers import MLP, flat, linear, over_time, side_by_side
from parl_agents.models.memory.recurrent import GRU
from parl_agents.settings.models import ModelSettings


class Belief(nn.Layer):
    """Unrolls a filter: `first_filter(obs)` at an episode's start, then `filter(obs, latent, last_action)`.

    A filter with a `noise_size` also gets `noise=`, and one with `encode` gets that in place of `obs`.
    """

    def __init__(self, own_filter: Any, observation_space: Any) -> None:
        super().__init__()
        if not all(callable(getattr(own_filter, name, None)) for name in ("first_filter", "filter")):
            raise InputError("A filter needs first_filter(obs) and filter(obs, latent, last_action).")
        self.filter = own_filter
        self.noise_size = getattr(own_filter, "noise_size", 0)
        blank = nests.map_leaves(paddle.to_tensor, spaces.blank(observation_space, 2, as_inputs=True))
        latent = own_filter.first_filter(
            self._encode(blank), **self._noise(paddle.zeros([2, self.noise_size or 1]))
        )
        if latent.ndim != 2 or latent.shape[0] != 2:
            raise InputError(f"first_filter gives shape {list(latent.shape)}; expected [batch, size].")
        self.width = latent.shape[1]

    def initial_state(self, batch: int) -> Tensor:
        return paddle.zeros([batch, self.width])

    def forward(
        self, obs: Nest, first: Tensor, latent: Tensor, last_action: Nest, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        obs = over_time(self._encode, obs)
        opening = over_time(
            lambda both: self.filter.first_filter(both[0], **self._noise(both[1])), (obs, noise)
        )
        is_first = first.astype("float32").unsqueeze(-1).expand(opening.shape).astype("bool")
        steps = nests.map_leaves(lambda x: iter(x.unbind(0)), (obs, last_action, noise, is_first, opening))
        latents = []
        for _ in range(first.shape[0]):
            obs_t, action_tm1, noise_t, first_t, opening_t = nests.map_leaves(next, steps)
            latent = self.filter.filter(obs_t, latent, action_tm1, **self._noise(noise_t))
            if latent.shape[1:] != opening_t.shape[1:]:
                raise InputError(f"filter gives shape {latent.shape}, and first_filter {opening_t.shape}.")
            latents.append(latent := paddle.where(first_t, opening_t, latent))
        return paddle.stack(latents), latent

    def _encode(self, obs: Nest) -> Nest:
        return self.filter.encode(obs) if hasattr(self.filter, "encode") else obs

    def _noise(self, noise: Tensor | None) -> dict[str, Tensor]:
        return {"noise": noise} if self.noise_size else {}


class LearnedFilter(nn.Layer):
    """A sequential variational model after Chung et al. (2015). The latent is h and z side by side.

    h is a GRU's state over observations, actions and earlier z. z is drawn given h, has to explain the
    observation, and is held to a prior that has not seen it. The reward follows from both and the action.
    """

    def __init__(self, observation_space: Any, action_space: Any, settings: ModelSettings) -> None:
        super().__init__()
        self._seen, self._done = (nests.leaves(spaces.as_nest(s)) for s in (observation_space, action_space))
        self._settings, self.noise_size, width = settings, settings.latent_size, settings.memory_size
        self._actions = sum(map(spaces.width, self._done))

        def network(inputs: int, outputs: int) -> nn.Layer:
            return nn.Sequential(MLP(inputs, [width], settings.activation), linear(width, outputs, gain=1.0))

        self.encode = Encoder(observation_space, settings)
        self.cell = GRU(self.encode.width + self.noise_size + self._actions, settings)
        self.posterior = linear(width, 2 * self.noise_size, gain=1.0)
        self.prior = network(width + self.noise_size + self._actions, 2 * self.noise_size)
        self.observation = network(self.noise_size, sum(map(spaces.width, self._seen)))
        self.reward = network(width + self.noise_size + self._actions, 1)

    def first_filter(self, features: Tensor, noise: Tensor) -> Tensor:
        def zeros(width: int) -> Tensor:
            return paddle.zeros_like(features[:, :1]).tile([1, width])

        return self._update(features, zeros(self.cell.width + self.noise_size), zeros(self._actions), noise)

    def filter(self, features: Tensor, latent: Tensor, last_action: Nest, noise: Tensor) -> Tensor:
        return self._update(features, latent, self._flat_action(last_action), noise)

    def losses(
        self, obs: Nest, first: Tensor, action: Nest, reward: Tensor, latents: Tensor, before: Any
    ) -> Nest:
        """The negative evidence bound, by term, for flat steps. `before` is (latent, last_action)."""
        s = self._settings
        hidden, z = latents.split([self.cell.width, self.noise_size], -1)
        past = (
            side_by_side([before[0], self._flat_action(before[1])]) * (1 - first.astype("float32"))[:, None]
        )
        seen = side_by_side([flat(*pair) for pair in zip(self._seen, nests.leaves(obs), strict=True)])
        paid = self.reward(side_by_side([latents, self._flat_action(action)])).squeeze(-1)
        kl = _gaussian(self.posterior(hidden)).kl(_gaussian(self.prior(past)))
        return {
            "observation": s.latent_loss_coeff * (self.observation(z) - seen).square().mean(-1),
            "reward": s.latent_loss_coeff * (paid - reward).square(),
            "latent_kl": s.latent_loss_coeff * s.latent_kl_coeff * kl,
        }

    def _update(self, features: Tensor, latent: Tensor, action: Tensor, noise: Tensor) -> Tensor:
        hidden, z = latent.split([self.cell.width, self.noise_size], -1)
        gates = self.cell.from_input(side_by_side([features, z, action]))
        hidden = self.cell.step(gates, {"hidden": hidden})["hidden"]
        posterior = _gaussian(self.posterior(hidden))
        return side_by_side([hidden, posterior.loc + posterior.scale * noise])

    def _flat_action(self, action: Nest) -> Tensor:
        def convert(space: Any, x: Tensor) -> Tensor:
            if not isinstance(space, Box):
                return flat(space, x, from_zero=True)
            middle, radius = map(paddle.assign, middle_and_radius(space))
            return (x - middle) / radius

        return side_by_side([convert(*pair) for pair in zip(self._done, nests.leaves(action), strict=True)])


def _gaussian(outputs: Tensor) -> Gaussian:
    loc, scale = outputs.split(2, -1)
    return Gaussian(loc, F.softplus(scale - 2) + 0.01)
