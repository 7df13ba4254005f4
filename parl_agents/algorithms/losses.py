"""Losses and their parts: pure functions with a result for each step, and the means over steps."""

from __future__ import annotations

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from parl_agents.models.distributions import Categorical, masked

__all__ = [
    "action_value",
    "clipped_surrogate",
    "clipped_value_error",
    "greedy_value",
    "huber",
    "mean_weights",
    "policy_gradient",
    "sampled_kl",
    "standardize",
    "value_error",
]


def policy_gradient(log_prob: Tensor, advantages: Tensor) -> Tensor:
    """Return the score-function loss."""
    return -log_prob * advantages


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, clip_range: float) -> Tensor:
    """Return PPO's loss (Schulman et al., 2017, equation 7)."""
    ratio = log_ratio.exp()
    return -paddle.minimum(ratio * advantages, ratio.clip(1 - clip_range, 1 + clip_range) * advantages)


def value_error(values: Tensor, targets: Tensor) -> Tensor:
    """Return half the squared error."""
    return 0.5 * (values - targets).square()


def clipped_value_error(values: Tensor, old_values: Tensor, targets: Tensor, clip_range: float) -> Tensor:
    """Return the larger error: that of the values, or that of the values clipped around their old ones."""
    clipped = old_values + (values - old_values).clip(-clip_range, clip_range)
    return paddle.maximum(value_error(values, targets), value_error(clipped, targets))


def huber(values: Tensor, targets: Tensor) -> Tensor:
    """Return half the squared error up to an error of 1, and a linear loss beyond."""
    return F.smooth_l1_loss(values, targets, reduction="none")


def action_value(q: Tensor, action: Tensor) -> Tensor:
    """Return Q(s, a), from the values of all actions along the last axis."""
    return (q * F.one_hot(action, q.shape[-1])).sum(-1)


def greedy_value(q: Tensor, picking: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return `q` of the allowed action that `picking` rates highest.

    That is the maximum if the two are the same, and double Q-learning (van Hasselt et al., 2016) if not.
    """
    return action_value(q, masked(Categorical(picking), mask).mode())


def soft_value(q: Tensor, log_prob: Tensor, alpha: Tensor | float) -> Tensor:
    """Estimate V(s) from one sampled action (Haarnoja et al., 2018, equation 3). SAC's actor maximises it."""
    return q - alpha * log_prob


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target: float) -> Tensor:
    """Return SAC's J_α (equation 18) in log α. α rises while the entropy is below its target."""
    return log_alpha * (entropy - target)


def expectile_error(values: Tensor, targets: Tensor, expectile: float) -> Tensor:
    """Return the asymmetric squared error whose minimum is at that expectile of the targets."""
    error = targets - values
    return (expectile - (error < 0).astype("float32")).abs() * error.square()


def conservative_gap(others: Tensor, q: Tensor) -> Tensor:
    """Return CQL(H)'s penalty (Kumar et al., 2020, equation 4): Q's soft maximum minus the data's Q.

    `others` has along its last axis all actions' values, or sampled ones minus their log densities.
    """
    return others.logsumexp(-1) - q


def noisy(action: Tensor, scale: float, limit: float) -> Tensor:
    """Add Gaussian noise that is clipped to ± `limit`, and stay between -1 and 1 (Fujimoto et al., 2018)."""
    return (action + (scale * paddle.randn(action.shape)).clip(-limit, limit)).clip(-1.0, 1.0)


def gumbel_softmax(logits: Tensor) -> Tensor:
    """Draw a differentiable, nearly one-hot sample (Jang et al., 2017), at temperature 1."""
    return F.softmax(logits - (-paddle.uniform(logits.shape, min=1e-4, max=1 - 1e-4).log()).log())


def sampled_kl(log_ratio: Tensor) -> Tensor:
    """Estimate KL(old ‖ new) from log(new / old) at old's actions. This is unbiased and never negative."""
    return log_ratio.expm1() - log_ratio


def mean_weights(valid: Tensor) -> Tensor:
    """Return the weights under which a sum is the mean over the valid steps."""
    flags = valid.astype("float32")
    return flags / flags.sum().clip(min=1.0)


def standardize(x: Tensor, weights: Tensor, spread: Tensor | float = -1.0) -> Tensor:
    """Subtract the weighted mean of `x`, and divide by the spread.

    Unless a positive `spread` is given, that is the standard deviation, or 1 if the numbers are all alike.
    """
    mean = (weights * x).sum()
    centred = x - mean
    own = (weights * centred.square()).sum().sqrt()
    ones = paddle.ones_like(own)
    # Rounding leaves equal numbers a spread of about 1e-7 of their size.
    own = paddle.where(own > 1e-8 + 1e-5 * mean.abs(), own, ones)
    return centred / paddle.where((given := spread * ones) > 0, given, own)
