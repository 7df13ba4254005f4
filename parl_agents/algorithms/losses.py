"""Losses: pure functions that give one number for each step, and one that adds them up."""

from __future__ import annotations

from dataclasses import dataclass

import paddle
from paddle import Tensor


@dataclass(frozen=True)
class Loss:
    """The loss of an actor and a critic, with its parts."""

    total_loss: Tensor
    pi_loss: Tensor
    vf_loss: Tensor
    entropy: Tensor


def total(
    pi: Tensor,
    vf: Tensor,
    entropy: Tensor,
    weights: Tensor | float,
    vf_loss_coeff: float,
    entropy_coeff: float,
) -> Loss:
    """The weighted sums of the terms, and their combination, in which entropy is a bonus."""
    pi, vf, entropy = ((weights * term).sum() for term in (pi, vf, entropy))
    loss = pi + vf_loss_coeff * vf
    return Loss(loss - entropy_coeff * entropy if entropy_coeff else loss, pi, vf, entropy)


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
    weights = valid.astype("float32")
    return weights / weights.sum().clip(min=1.0)


def standardize(x: Tensor, weights: Tensor) -> Tensor:
    """`x` less its weighted mean, over its standard deviation. No spread means dividing by 1."""
    mean = (weights * x).sum()
    centred = x - mean
    spread = (weights * centred.square()).sum().sqrt()
    # Rounding leaves equal numbers a spread of about 1e-7 of their size.
    return centred / spread if spread.numpy() > 1e-8 + 1e-5 * abs(mean.numpy()) else centred
