"""DQN (Mnih et al., 2015) on an Atari game, with a dueling network and n-step returns.

    python atari/dqn.py --out runs/dqn
    python atari/dqn.py --env ALE/Breakout-v5 --seed 1 --set gamma=0.995

Copy this file anywhere, and change it. `parl-agents recipes dqn ENV` prints its settings.
"""

import numpy as np

import parl_agents as pa
from parl_agents import algorithms
from parl_agents.agents import ReplayAgent
from parl_agents.algorithms import LossOutput, losses
from parl_agents.cli import train_with_flags
from parl_agents.models import ConvEncoder, allow_bfloat16, linear


class Model(pa.Model):
    """Each action's value, as the state's value plus the action's advantage (Wang et al., 2016)."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        convolutions = [(16, 4, 2), (32, 4, 2)]  # Filters, kernel and stride.
        self.encoder = ConvEncoder(observation_space.shape, convolutions, width=256, layer_norm=True)
        self.head = linear(self.encoder.width, 1 + action_space.n, gain=0.1)
        allow_bfloat16(self)

    def forward(self, obs):
        value, advantages = self.head(self.encoder(obs)).split([1, -1], axis=1)
        return value + advantages - advantages.mean(1, keepdim=True)


class Agent(ReplayAgent):
    """It acts on NumPy arrays, keeps the replay buffer, and hands minibatches from it to the algorithm."""

    def learn_from(self, experience):
        metrics = super().learn_from(experience)
        if found := [np.mean(rollout.reward != 0) for rollout in experience.rollouts]:
            metrics["rewarded_steps"] = float(np.mean(found))  # It is logged with the other metrics.
        return metrics


class DQN(algorithms.DQN):
    """It acts ε-greedily, and learns toward a target network that follows the model."""

    agent_class = Agent
    compilable = True

    def td_target(self, batch):
        """`reward` sums n steps, and `discount` is γⁿ, or 0 where the episode has terminated."""
        next_q = self.target(batch.next_obs)
        picking = self.model(batch.next_obs) if self.settings.double else next_q
        return batch.reward + batch.discount * losses.greedy_value(next_q, picking, batch.next_mask)

    def loss(self, batch):
        with self.inference():
            y = self.td_target(batch)
        q = losses.action_value(self.model(batch.obs), batch.action)
        loss = batch.mean(losses.huber(q, y) if self.settings.huber_loss else losses.value_error(q, y))
        return LossOutput(loss, {"vf_loss": loss, "mean_value": y}, td_error=q - y)

    def train_step(self, batch):
        self.minimize(batch, model=self.loss)
        if self.updates % self.settings.target_update_every == 0:
            self.target.soft_update(self.settings.tau)


if __name__ == "__main__":
    train_with_flags(DQN, "PongNoFrameskip-v4", model=Model, frame_normalization="mean")
