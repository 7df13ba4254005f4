"""Estimators of returns and advantages: pure functions of [T, B] tensors, with no gradient.

Step t leads from a state of value `v_tm1[t]` to one of value `v_t[t]`, and pays `r_t[t]`. At a
truncated step, `v_t` is the value of the episode's true last observation. `terminated_t` zeroes
the bootstrap; it and `truncated_t` both cut the trace.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from parl_agents.backend.recording import in_numpy
from parl_agents.errors import InputError

__all__ = ["Estimate", "Transitions", "gae", "vtrace"]


class Transitions(NamedTuple):
    """Holds the values, rewards and episode ends of steps [T, B]."""

    v_tm1: Tensor
    """The value of the state that the step starts from."""
    v_t: Tensor
    """The value of the state that it leads to. At a time limit, that is the episode's true last state."""
    r_t: Tensor
    """The step's reward."""
    terminated_t: Tensor
    """Whether the step reached a terminal state, so that `v_t` is ignored."""
    truncated_t: Tensor
    """Whether a time limit ended the episode at this step. The trace ends there, and `v_t` still counts."""


class Estimate(NamedTuple):
    """Holds the advantages and the value targets of steps [T, B]."""

    advantages: Tensor
    """The weight of each action's log probability in the policy gradient, before any standardisation."""
    targets: Tensor
    """What `v_tm1` should be."""


def checked(estimate: Any, shape: list[int]) -> Estimate:
    """Return a pair of advantages and targets as an `Estimate`, or raise unless both have this `shape`."""
    parts = estimate if isinstance(estimate, (tuple, list)) else [estimate]
    found = [list(one.shape) if paddle.is_tensor(one) else type(one).__name__ for one in parts]
    if found != [list(shape)] * 2:
        raise InputError(
            f"The estimate of advantages and targets holds {' and '.join(map(str, found)) or 'nothing'}, but "
            f"both must be tensors of shape [T, B], here {list(shape)}. Return "
            "returns.Estimate(advantages, targets), with a row for each step."
        )
    return Estimate(*parts)


@paddle.no_grad()
def gae(steps: Transitions, gamma: float, lambda_: float) -> Estimate:
    """Estimate generalised advantages (Schulman et al., 2016, equation 16)."""
    advantages = in_numpy(_discounted_sums, _td_errors(steps, gamma), gamma * lambda_ * _goes_on(steps))
    return Estimate(advantages, steps.v_tm1 + advantages)


@paddle.no_grad()
def vtrace(
    steps: Transitions,
    log_rho_tm1: Tensor,
    gamma: float,
    lambda_: float = 1.0,
    clip_rho: float = 1.0,
    clip_pg_rho: float = 1.0,
) -> Estimate:
    """Estimate by V-trace (Espeholt et al., 2018, equation 1 and remark 2).

    Args:
        steps: The values and rewards.
        log_rho_tm1: log(π / μ) of each action, where μ is the policy that acted.
        gamma: The discount factor.
        lambda_: The further decay of the trace, as in GAE.
        clip_rho: The cap on the importance weights of the value targets.
        clip_pg_rho: The cap on those of the advantages.
    """
    assert log_rho_tm1.shape == steps.r_t.shape
    rho = log_rho_tm1.exp()
    td_errors, decay = _td_errors(steps, gamma), gamma * lambda_ * _goes_on(steps)
    errors = in_numpy(_discounted_sums, rho.clip(max=clip_rho) * td_errors, rho.clip(max=1.0) * decay)
    # The advantage is ρ (r + γ v' - V(x_s)), with v' = λ v_{s+1} + (1 - λ) V(x_{s+1}). For λ = 1 that is the
    # paper's v_{s+1}. At the end of a trace, v' is V(x_{s+1}).
    next_errors = paddle.concat([errors, paddle.zeros_like(errors[:1])])[1:]
    return Estimate(rho.clip(max=clip_pg_rho) * (td_errors + decay * next_errors), steps.v_tm1 + errors)


def _td_errors(steps: Transitions, gamma: float) -> Tensor:
    assert all(part.shape == steps.r_t.shape for part in steps) and steps.r_t.ndim == 2
    bootstrap = paddle.where(steps.terminated_t, paddle.zeros_like(steps.v_t), steps.v_t)
    return steps.r_t + gamma * bootstrap - steps.v_tm1


def _goes_on(steps: Transitions) -> Tensor:
    return (~(steps.terminated_t | steps.truncated_t)).astype(steps.r_t.dtype)


def _discounted_sums(terms: np.ndarray, decay: np.ndarray) -> np.ndarray:
    """Return y, where y[t] = terms[t] + decay[t] * y[t + 1]."""
    sums = terms.copy()
    for t in reversed(range(len(sums) - 1)):
        sums[t] += decay[t] * sums[t + 1]
    return sums
