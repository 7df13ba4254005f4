"""TD3 (Fujimoto et al., 2018) on a MuJoCo task.

    python mujoco/td3.py --out runs/td3
    python mujoco/td3.py --env Hopper-v5 --seed 1 --set gamma=0.995

Copy this file anywhere, and change it. `parl-agents recipes td3 ENV` prints its settings.
"""

import numpy as np
import paddle
from paddle import nn

import parl_agents as pa
from parl_agents import algorithms
from parl_agents.agents import ReplayAgent
from parl_agents.algorithms import LossOutput, losses
from parl_agents.cli import train_with_flags
from parl_agents.models import MLP, allow_bfloat16, linear


def network(inputs, outputs, gain):
    layers = MLP(inputs, [256, 256], "relu", last=linear(256, outputs, gain))
    layers.spread_biases()
    return layers


class Model(pa.Model):
    """A deterministic actor and two Q-networks. Actions lie between -1 and 1."""

    compilable = True

    def __init__(self, observation_space, action_space):
        super().__init__()
        inputs, actions = observation_space.shape[0], action_space.shape[0]
        self.actor = network(inputs, actions, gain=0.01)
        self.critics = nn.LayerList([network(inputs + actions, 1, gain=1.0) for _ in range(2)])
        allow_bfloat16(self)

    def policy(self, obs):
        return self.actor(obs).tanh()

    def value(self, obs, action):
        x = paddle.concat([obs, action], 1)
        return [q.flatten() for q in MLP.each(self.critics, [x, x])]  # Side by side, on two cores.

    def Q1(self, obs, action):
        return self.critics[0](paddle.concat([obs, action], 1))

    def get_actor_params(self):
        return self.actor.parameters()

    def get_critic_params(self):
        return self.critics.parameters()


class Agent(ReplayAgent):
    """It acts on NumPy arrays, keeps the replay buffer, and hands minibatches from it to the algorithm."""

    def learn_from(self, experience):
        metrics = super().learn_from(experience)
        if found := [np.abs(rollout.action).mean() for rollout in experience.rollouts]:
            metrics["mean_abs_action"] = float(np.mean(found))  # It is logged with the other metrics.
        return metrics


class TD3(algorithms.TD3):
    """It takes the lower of two critics at a noisy next action, and updates the actor less often."""

    agent_class = Agent
    compilable = True

    def td_target(self, batch):
        """`reward` sums n steps, and `discount` is γⁿ, or 0 where the episode has terminated."""
        s = self.settings
        action = losses.noisy(self.target.policy(batch.next_obs), s.target_noise, s.target_noise_clip)
        return batch.reward + batch.discount * paddle.minimum(*self.target.value(batch.next_obs, action))

    def critic_loss(self, batch):
        with self.inference():
            y = self.td_target(batch)
        q1, q2 = self.model.value(batch.obs, self.unit_action(batch.action))
        loss = batch.mean(losses.value_error(q1, y) + losses.value_error(q2, y))
        return LossOutput(loss, {"vf_loss": loss, "mean_value": y}, td_error=q1 - y)

    def actor_loss(self, batch):
        loss = -self.model.Q1(batch.obs, self.model.policy(batch.obs)).mean()
        return LossOutput(loss, {"pi_loss": loss})

    def train_step(self, batch):
        self.minimize(batch, critic=self.critic_loss)
        if self.updates % self.settings.policy_delay == 0:
            self.minimize(batch, actor=self.actor_loss)
            self.target.soft_update(self.settings.tau)


if __name__ == "__main__":
    train_with_flags(TD3, "HalfCheetah-v5", model=Model, normalize_observations=True)
