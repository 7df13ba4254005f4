"""Losses: pure functions that give one number for each step, and their weighted sum."""

from __future__ import annotations

import paddle
from paddle import Tensor

from parl_agents.models.distributions import Distribution


class Loss:
    """The loss of an actor and a critic: weighted sums of terms, of which entropy is a bonus.

    The parts are summed only when asked for, since a gradient needs only `total_loss`.
    """

    def __init__(
        self,
        pi: Tensor,
        vf: Tensor,
        policy: Distribution,
        weights: Tensor | float,
        vf_loss_coeff: float,
        entropy_coeff: Tensor | float | None,
        auxiliary: dict[str, Tensor] | None = None,
    ) -> None:
        self._pi, self._vf, self.policy, self.weights = pi, vf, policy, weights
        self._auxiliary = auxiliary or {}
        terms = sum(self._auxiliary.values(), pi + vf_loss_coeff * vf)
        self.total_loss = self._sum(
            terms if entropy_coeff is None else terms - entropy_coeff * policy.entropy()
        )

    @property
    def pi_loss(self) -> Tensor:
        return self._sum(self._pi)

    @property
    def vf_loss(self) -> Tensor:
        return self._sum(self._vf)

    @property
    def entropy(self) -> Tensor:
        return self._sum(self.policy.entropy())

    @property
    def auxiliary(self) -> dict[str, Tensor]:
        return {name: self._sum(terms) for name, terms in self._auxiliary.items()}

    def _sum(self, terms: Tensor) -> Tensor:
        return (self.weights * terms).sum()


def policy_gradient(log_prob: Tensor, advantages: Tensor) -> Tensor:
    """The score-function loss."""
    return -log_prob * advantages


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, clip_range: float) -> Tensor:
    """PPO's loss (Schulman et al., 2017, equation 7)."""
    ratio = log_ratio.exp()
    return -paddle.minimum(ratio * advantages, ratio.clip(1 - clip_range, 1 + clip_range) * advantages)


def value_error(values: Tensor, targets: Tensor) -> Tensor:
    """Half the squared error."""
    return 0.5 * (values - targets).square()


def clipped_value_error(values: Tensor, old_values: Tensor, targets: Tensor, clip_range: float) -> Tensor:
    """The worse of the errors of the values, and of the values held near their old ones."""
    held = old_values + (values - old_values).clip(-clip_range, clip_range)
    return paddle.maximum(value_error(values, targets), value_error(held, targets))


def sampled_kl(log_ratio: Tensor) -> Tensor:
    """An unbiased, never negative estimate of KL(old ‖ new) from log(new / old) at old's actions."""
    return log_ratio.expm1() - log_ratio


def mean_weights(valid: Tensor) -> Tensor:
    """Weights under which a sum is the mean over the valid steps."""
    flags = valid.astype("float32")
    return flags / flags.sum().clip(min=1.0)


def standardize(x: Tensor, weights: Tensor) -> Tensor:
    """`x` less its weighted mean, over its standard deviation. No spread means dividing by 1."""
    mean = (weights * x).sum()
    centred = x - mean
    spread = (weights * centred.square()).sum().sqrt()
    # Rounding leaves equal numbers a spread of about 1e-7 of their size.
    return centred / paddle.where(spread > 1e-8 + 1e-5 * mean.abs(), spread, paddle.ones_like(spread))
