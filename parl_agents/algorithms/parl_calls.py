"""PARL's calls on flat batches, which A2C and IMPALA have as methods.

In these calls losses are sums, not means, and the entropy coefficient is negative.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from parl_agents.algorithms import losses, returns
from parl_agents.algorithms.on_policy import OnPolicy
from parl_agents.errors import InputError
from parl_agents.models.distributions import Categorical, Distribution


class SummedLoss(NamedTuple):
    """Holds the terms of a loss, each summed over the batch."""

    total_loss: Tensor
    pi_loss: Tensor
    vf_loss: Tensor
    entropy: Tensor


def learn_a2c(
    algorithm: OnPolicy[Any],
    obs: Tensor,
    actions: Tensor,
    advantages: Tensor,
    target_values: Tensor,
    learning_rate: float,
    entropy_coeff: float,
) -> SummedLoss:
    """Take one step of A2C on summed losses, with a negative `entropy_coeff`."""

    def loss(no_batch: None) -> SummedLoss:
        policy, values, *_ = algorithm.network.unroll(*_as_one_step(algorithm, obs))
        estimate = returns.Estimate(advantages.reshape(values.shape), target_values.reshape(values.shape))
        return _summed(algorithm, policy, actions.unsqueeze(0), values, estimate, entropy_coeff)

    return SummedLoss(*_step(algorithm, loss, learning_rate))


def prob_and_value(algorithm: OnPolicy[Any], obs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the probabilities of the actions, and the values."""
    policy, values, *_ = algorithm.network.unroll(*_as_one_step(algorithm, obs))
    return Categorical(policy.parameters()["logits"][0]).probs(), values[0]


def predict(algorithm: OnPolicy[Any], obs: Tensor) -> Tensor:
    """Return the greedy actions."""
    return choice(algorithm, obs).mode()


def value(algorithm: OnPolicy[Any], obs: Tensor) -> Tensor:
    """Return the critic's values."""
    return algorithm.network.values(*_as_one_step(algorithm, obs))[0]


def sample(algorithm: OnPolicy[Any], obs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the probabilities of the actions, and their logits."""
    policy = choice(algorithm, obs)
    return policy.probs(), policy.logits


def learn_impala(
    algorithm: Any,
    obs: Tensor,
    actions: Tensor,
    behaviour_logits: Tensor,
    rewards: Tensor,
    dones: Tensor,
    learning_rate: float,
    entropy_coeff: float,
) -> tuple[SummedLoss, Tensor]:
    """Take one step of IMPALA on sequences laid end to end. The last step of each only bootstraps.

    Losses are sums, and `entropy_coeff` is negative. It returns them, and the mean KL(target ‖ behaviour).
    """
    length = algorithm.sample_batch_steps
    if length is None or length < 2 or len(obs) % length:
        raise InputError(
            "learn needs whole sequences of sample_batch_steps >= 2; "
            f"got {len(obs)} steps and sample_batch_steps={length}."
        )

    def time_major(flat: Tensor) -> Tensor:
        return flat.reshape([-1, length, *flat.shape[1:]]).moveaxis(0, 1)

    def loss(no_batch: None) -> tuple[Tensor, ...]:
        policy, values, *_ = algorithm.network.unroll(*_as_one_step(algorithm, obs))
        logits, values = time_major(policy.parameters()["logits"][0]), time_major(values[0])
        acting_logits = time_major(behaviour_logits)
        kl = Categorical(logits).kl(Categorical(acting_logits)).mean()

        a, r, done = (time_major(flat)[:-1] for flat in (actions, rewards, dones.astype("bool")))
        target, behaviour = Categorical(logits[:-1]), Categorical(acting_logits[:-1])
        steps = returns.Transitions(values[:-1], values[1:], r, done, paddle.zeros_like(done))
        estimate = algorithm.vtrace(steps, target.log_prob(a) - behaviour.log_prob(a))
        return *_summed(algorithm, target, a, values[:-1], estimate, entropy_coeff), kl

    *terms, kl = _step(algorithm, loss, learning_rate)
    return SummedLoss(*terms), kl


def choice(algorithm: OnPolicy[Any], obs: Tensor) -> Categorical:
    """Return the policy's distribution of one discrete action, for a flat batch of observations."""
    with algorithm.engine.running(training=algorithm.model.training):
        policy = algorithm.network.policy(*_as_one_step(algorithm, obs)).policy
    return Categorical(policy.parameters()["logits"][0])


def given(**arguments: Any) -> dict[str, Any]:
    """Return those of PARL's positional arguments that the caller passed."""
    return {name: value for name, value in arguments.items() if value is not None}


def _as_one_step(algorithm: OnPolicy[Any], obs: Tensor) -> tuple[Tensor, Tensor, Any]:
    """Turn a flat batch of observations into the arguments of an unroll."""
    return obs.unsqueeze(0), paddle.ones([1, len(obs)], "bool"), algorithm.network.initial_state(len(obs))


def _summed(
    algorithm: OnPolicy[Any],
    policy: Distribution,
    actions: Tensor,
    values: Tensor,
    estimate: returns.Estimate,
    entropy_coeff: float,
) -> SummedLoss:
    pi_loss = losses.policy_gradient(policy.log_prob(actions), estimate.advantages).sum()
    vf_loss, entropy = losses.value_error(values, estimate.targets).sum(), policy.entropy().sum()
    total = pi_loss + algorithm.settings.vf_loss_coeff * vf_loss + float(entropy_coeff) * entropy
    return SummedLoss(total, pi_loss, vf_loss, entropy)


def _step(algorithm: OnPolicy[Any], loss: Callable[[None], Any], learning_rate: float) -> list[Tensor]:
    """Minimise the first of the terms that `loss` returns by one step, and return all of them."""
    with algorithm.updating():
        terms, gradient = algorithm.engine.value_and_grad(loss, "model", tuple)(None)
        algorithm.engine.optimizers["model"].step(gradient, float(learning_rate))
    return list(map(paddle.to_tensor, terms))
