"""Losses and their parts: pure functions with a result for each step, and the means over steps."""

from __future__ import annotations

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from parl_agents.backend.recording import randn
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
    """The larger error: of the values, or of the values clipped to a range around their old ones."""
    clipped = old_values + (values - old_values).clip(-clip_range, clip_range)
    return paddle.maximum(value_error(values, targets), value_error(clipped, targets))


def huber(values: Tensor, targets: Tensor) -> Tensor:
    """Half the squared error up to 1, and linear beyond."""
    return F.smooth_l1_loss(values, targets, reduction="none")


def action_value(q: Tensor, action: Tensor) -> Tensor:
    """Q(s, a), from the values of all actions along the last axis."""
    return (q * F.one_hot(action, q.shape[-1])).sum(-1)


def greedy_value(q: Tensor, picking: Tensor, mask: Tensor | None = None) -> Tensor:
    """`q` of the allowed action that `picking` rates highest.

    That is the maximum if the two are the same, and double Q-learning (van Hasselt et al., 2016) if not.
    """
    return action_value(q, masked(Categorical(picking), mask).mode())


def soft_value(q: Tensor, log_prob: Tensor, alpha: Tensor | float) -> Tensor:
    """V(s) from one sampled action (Haarnoja et al., 2018, equation 3). SAC's actor maximises it."""
    return q - alpha * log_prob


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target: float) -> Tensor:
    """SAC's J_α (equation 18) in log α: the temperature rises while the entropy is below its target."""
    return log_alpha * (entropy - target)


def expectile_error(values: Tensor, targets: Tensor, expectile: float) -> Tensor:
    """The asymmetric squared error whose minimum is at that expectile of the targets."""
    error = targets - values
    return (expectile - (error < 0).astype("float32")).abs() * error.square()


def conservative_gap(others: Tensor, q: Tensor) -> Tensor:
    """CQL(H)'s penalty (Kumar et al., 2020, equation 4): the soft maximum of Q, less Q of the data's action.

    `others` has along its last axis all actions' values, or sampled ones less their log densities.
    """
    return others.logsumexp(-1) - q


def noisy(action: Tensor, scale: float, limit: float) -> Tensor:
    """With Gaussian noise that is clipped to ± `limit`, and kept between -1 and 1 (Fujimoto et al., 2018)."""
    return (action + (scale * randn(action.shape)).clip(-limit, limit)).clip(-1.0, 1.0)


def gumbel_softmax(logits: Tensor) -> Tensor:
    """A differentiable, nearly one-hot sample (Jang et al., 2017), at temperature 1."""
    return F.softmax(logits - (-paddle.uniform(logits.shape, min=1e-4, max=1 - 1e-4).log()).log())


def sampled_kl(log_ratio: Tensor) -> Tensor:
    """An unbiased, never negative estimate of KL(old ‖ new) from log(new / old) at old's actions."""
    return log_ratio.expm1() - log_ratio


def mean_weights(valid: Tensor) -> Tensor:
    """Weights under which a sum is the mean over the valid steps."""
    flags = valid.astype("float32")
    return flags / flags.sum().clip(min=1.0)


def standardize(x: Tensor, weights: Tensor, spread: Tensor | float = -1.0) -> Tensor:
    """`x` less its weighted mean, over `spread` if that is positive, and else over its standard deviation.

    If the numbers are all alike, they are divided by 1.
    """
    mean = (weights * x).sum()
    centred = x - mean
    own = (weights * centred.square()).sum().sqrt()
    ones = paddle.ones_like(own)
    # Rounding leaves equal numbers a spread of about 1e-7 of their size.
    own = paddle.where(own > 1e-8 + 1e-5 * mean.abs(), own, ones)
    return centred / paddle.where((given := spread * ones) > 0, given, own)
