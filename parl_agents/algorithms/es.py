"""Evolution strategies (Salimans et al., 2017): a gradient from the returns of perturbed weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
from paddle import Tensor, nn

from parl_agents.algorithms.learner import built_in
from parl_agents.algorithms.on_policy import PolicyLearner
from parl_agents.backend import modes
from parl_agents.backend.tensors import to_tensor
from parl_agents.data.rollout import Rollout, Trial
from parl_agents.settings.algorithms import ESSettings


def centered_ranks(returns: np.ndarray) -> np.ndarray:
    """Rank returns from -1/2 for the lowest to 1/2 for the highest. Equal ones share their mean rank."""
    _, level, counts = np.unique(returns, return_inverse=True, return_counts=True)
    ranks = np.cumsum(counts) - (counts + 1) / 2
    return ranks[level].reshape(returns.shape) / (returns.size - 1) - 0.5


@built_in
class ES(PolicyLearner[ESSettings]):
    """ES follows algorithm 2, with mirrored sampling and ranks. It acts greedily, on noisy weights."""

    settings_class = ESSettings
    family = "parl_agents.families:EvolutionFamily"
    compilable = True
    can_sample = False
    acts_compiled = True
    optimizer_names = ("model",)

    def noise(self, seed: int) -> np.ndarray:
        """Draw ε ~ N(0, I), which every process can draw again from its seed."""
        size = sum(int(one.size) for one in self._parameters())
        return np.random.default_rng(seed).standard_normal(size, np.float32)

    @contextlib.contextmanager
    def perturbed(self, seed: int, sign: int) -> Iterator[None]:
        """Set the weights to θ ± σε within this context."""
        theta = np.concatenate([one.numpy() for one in self._parameters()], axis=None)
        try:
            self._set_parameters(theta + sign * self.settings.noise_scale * self.noise(seed))
            yield
        finally:
            self._set_parameters(theta)

    def fitness(self, *rollouts: Rollout) -> float:
        """Return the mean return of the episodes in rollouts of arrays, or NaN if no agent took part."""
        returns: list[float] = []
        for one in rollouts:
            discounts = self.settings.gamma ** np.arange(len(one.reward))
            returns.extend((discounts @ (one.reward * one.valid))[one.valid.any(0)])
        return float(np.mean(returns)) if returns else np.nan

    def update(self, trials: Sequence[Trial]) -> dict[str, float]:
        """Ascend g = 1/(nσ) Σ Fᵢ εᵢ, where Fᵢ is the rank of the i-th of n returns."""
        returns = np.array([[one.plus, one.minus] for one in trials])
        plus, minus = centered_ranks(returns).T
        total = sum(
            float(weight) * self.noise(one.seed) for weight, one in zip(plus - minus, trials, strict=True)
        )
        gradient = np.asarray(total / (returns.size * self.settings.noise_scale), np.float32)
        with self.updating():
            return {"grad_norm": self.apply(to_tensor(-gradient)), "return_spread": float(returns.std())}

    def _has_no_effect(self, layer: nn.Layer) -> bool:
        return isinstance(layer, modes.DROPOUTS)

    def _parameters(self) -> list[Tensor]:
        return self.engine.optimizers["model"].parameters

    def _set_parameters(self, flat: np.ndarray) -> None:
        ends = np.cumsum([int(one.size) for one in self._parameters()])
        for parameter, part in zip(self._parameters(), np.split(flat, ends[:-1]), strict=True):
            parameter.set_value(part.reshape(parameter.shape))
