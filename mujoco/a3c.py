"""A3C (Mnih et al., 2016) on a MuJoCo task.

    python mujoco/a3c.py --out runs/a3c
    python mujoco/a3c.py --env Hopper-v5 --seed 1 --set gamma=0.995

Copy this file anywhere, and change it. `parl-agents recipes a3c ENV` prints its settings.
"""

import numpy as np
from paddle import nn

import parl_agents as pa
from parl_agents import algorithms
from parl_agents.agents import PolicyAgent
from parl_agents.algorithms import losses, returns
from parl_agents.cli import train_with_flags
from parl_agents.models import MLP, linear


def network(inputs, outputs, gain):
    hidden = MLP(inputs, [64, 64], "tanh")
    hidden.spread_biases()
    return nn.Sequential(hidden, linear(hidden.width, outputs, gain))


class Model(pa.Model):
    """A Gaussian policy and a value function, which share no layer."""

    compilable = True

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.actor = network(observation_space.shape[0], action_space.shape[0], gain=0.01)
        self.critic = network(observation_space.shape[0], 1, gain=1.0)

    def policy(self, obs):
        return self.actor(obs)  # The mean. The algorithm adds a learned scale, unless this is (mean, scale).

    def value(self, obs):
        return self.critic(obs)


class Agent(PolicyAgent):
    """Each actor has one. It acts on NumPy arrays, and turns each rollout into a gradient for the learner."""

    def to_experience(self, rollout, episodes):
        experience = super().to_experience(rollout, episodes)
        for gradient in experience.batches:  # This is logged with the other metrics.
            gradient.metrics["mean_abs_action"] = float(np.abs(rollout.action).mean())
        return experience


class A3C(algorithms.A3C):
    """The actors compute this loss on their own weights, and the learner applies their gradients."""

    agent_class = Agent
    compilable = True

    def loss(self, rollout):
        """Every tensor here is [steps, environments]."""
        s, new = self.settings, self.evaluate_actions(rollout)
        advantages, targets = self.gae(self.transitions(rollout, new.values, new.state))

        pi_loss = -new.log_prob * self.normalized(advantages, rollout.valid)
        vf_loss = losses.value_error(new.values, targets)
        entropy = new.policy.entropy()
        total = pi_loss + s.vf_loss_coeff * vf_loss - self.entropy_bonus(entropy)

        metrics = {"pi_loss": pi_loss, "vf_loss": vf_loss, "entropy": entropy}
        metrics |= self.advantage_terms(advantages)  # `normalized` learns its scale from these.
        return self.mean_loss(total, new, rollout.valid, targets, **metrics)

    def gae(self, steps):
        return returns.gae(steps, self.settings.gamma, self.settings.gae_lambda)


if __name__ == "__main__":
    train_with_flags(A3C, "HalfCheetah-v5", model=Model)
