"""A2C, the synchronous form of Mnih et al. (2016), on an Atari game.

    python atari/a2c.py --out runs/a2c
    python atari/a2c.py --env ALE/Breakout-v5 --seed 1 --set gamma=0.995

Copy this file anywhere, and change it. `parl-agents recipes a2c ENV` prints its settings.
"""

import numpy as np

import parl_agents as pa
from parl_agents import algorithms
from parl_agents.agents import PolicyAgent
from parl_agents.algorithms import losses, returns
from parl_agents.cli import train_with_flags
from parl_agents.models import ConvEncoder, allow_bfloat16, linear


class Model(pa.Model):
    """A policy and a value function, which share an encoder of stacked frames."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        convolutions = [(16, 4, 2), (32, 4, 2), (64, 3, 2)]  # Filters, kernel and stride.
        self.encoder = ConvEncoder(observation_space.shape, convolutions, width=256, layer_norm=True)
        self.actor = linear(self.encoder.width, action_space.n, gain=0.01)
        self.critic = linear(self.encoder.width, 1, gain=0.1)
        allow_bfloat16(self)

    def policy(self, obs):
        return self.actor(self.encoder(obs))  # The logits.

    def value(self, obs):
        return self.critic(self.encoder(obs))

    def policy_and_value(self, obs):
        features = self.encoder(obs)
        return self.actor(features), self.critic(features)


class Agent(PolicyAgent):
    """It acts on NumPy arrays, and hands each rollout to the algorithm as normalised tensors."""

    def learn_from(self, experience):
        metrics = super().learn_from(experience)
        if found := [np.mean(rollout.reward != 0) for rollout in experience.rollouts]:
            metrics["rewarded_steps"] = float(np.mean(found))  # It is logged with the other metrics.
        return metrics


class A2C(algorithms.A2C):
    """It takes one gradient step on each rollout."""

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
    train_with_flags(A2C, "PongNoFrameskip-v4", model=Model, frame_normalization="mean")
