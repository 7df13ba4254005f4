"""PPO (Schulman et al., 2017) on an Atari game.

    python atari/ppo.py --out runs/ppo
    python atari/ppo.py --env ALE/Breakout-v5 --seed 1 --set gamma=0.995

Copy this file anywhere, and change it. `parl-agents recipes ppo ENV` prints its settings.
"""

import numpy as np
import paddle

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


class PPO(algorithms.PPO):
    """It estimates each rollout's advantages once, and then takes several epochs of minibatch steps."""

    agent_class = Agent
    compilable = True

    def gae(self, steps):
        return returns.gae(steps, self.current_gamma, self.settings.gae_lambda)

    def loss(self, batch):
        """`old` is the policy before this update. Its importance weights are 1 unless the actors lag."""
        s, old, new = self.settings, batch.old, self.evaluate_actions(batch)
        log_ratio = new.log_prob - old["log_prob"]
        advantages = old["importance"] * self.normalized(batch.advantages, batch.valid)

        ratio = log_ratio.exp()
        clipped = ratio.clip(1 - self.clip_range, 1 + self.clip_range)
        pi_loss = -paddle.minimum(ratio * advantages, clipped * advantages)
        if s.value_clip_range is None:
            vf_loss = losses.value_error(new.values, batch.targets)
        else:
            vf_loss = losses.clipped_value_error(new.values, old["values"], batch.targets, s.value_clip_range)
        entropy = new.policy.entropy()
        total = pi_loss + s.vf_loss_coeff * vf_loss - self.entropy_bonus(entropy)

        metrics = {"pi_loss": pi_loss, "vf_loss": vf_loss, "entropy": entropy}
        metrics["kl"] = losses.sampled_kl(log_ratio)
        metrics["clip_fraction"] = (ratio != clipped).astype("float32")
        metrics |= self.advantage_terms(batch.advantages)  # `normalized` learns its scale from these.
        return self.mean_loss(total, new, batch.valid, batch.targets, **metrics)


if __name__ == "__main__":
    train_with_flags(PPO, "PongNoFrameskip-v4", model=Model, frame_normalization="mean")
