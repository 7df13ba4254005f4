"""What the flat, PARL-style calls of IMPALA and A2C share.

In those calls losses are sums, not means, and the entropy coefficient is negative.
"""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from parl_agents.algorithms import losses
from parl_agents.algorithms.on_policy import OnPolicy, Replay
from parl_agents.algorithms.returns import Estimate
from parl_agents.models.distributions import Categorical


def given(**arguments: Any) -> dict[str, Any]:
    """Those of PARL's positional arguments that the caller passed."""
    return {name: value for name, value in arguments.items() if value is not None}


def as_one_step(algorithm: OnPolicy[Any], obs: Tensor) -> tuple[Tensor, Tensor, Any]:
    """A flat batch of observations as the arguments of an unroll."""
    return obs.unsqueeze(0), paddle.ones([1, len(obs)], "bool"), algorithm.network.initial_state(len(obs))


def choice(algorithm: OnPolicy[Any], obs: Tensor) -> Categorical:
    """The policy's one choice for each of a flat batch of observations."""
    policy = algorithm.network.policy(*as_one_step(algorithm, obs)).policy
    return Categorical(policy.parameters()["logits"][0])


def learn(
    algorithm: OnPolicy[Any], replay: Replay, estimate: Estimate, learning_rate: float, entropy_coeff: float
) -> losses.Loss:
    """Take one optimiser step on the summed actor-critic loss."""
    pi = losses.policy_gradient(replay.log_prob, estimate.advantages)
    vf = losses.value_error(replay.values, estimate.targets)
    loss = losses.Loss(pi, vf, replay.policy, 1.0, algorithm.settings.vf_loss_coeff, -float(entropy_coeff))
    algorithm.optimizer.step(algorithm.optimizer.gradient(loss.total_loss), float(learning_rate))
    return loss
