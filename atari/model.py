"""A plain PARL-style model for stacks of four 42x42 frames."""

import paddle.nn.functional as F
from paddle import Tensor, nn

import parl_agents as pa
from parl_agents.models import Conv2D


class AtariModel(pa.Model):
    def __init__(self, actions: int) -> None:
        super().__init__()
        hidden, small = nn.initializer.Orthogonal(2**0.5), nn.initializer.Orthogonal(0.01)
        self.trunk = nn.Sequential(
            Conv2D(4, 16, 4, stride=2, relu=True, weight_attr=hidden),
            Conv2D(16, 32, 4, stride=2, relu=True, weight_attr=hidden),
            nn.Flatten(),
            nn.Linear(32 * 9 * 9, 256, weight_attr=hidden),
        )
        self.logits = nn.Linear(256, actions, weight_attr=small)
        self.critic = nn.Linear(256, 1, weight_attr=small)

    def policy_and_value(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Optional. It spares the algorithm a second pass through the trunk."""
        features = F.relu(0.5 * F.layer_norm(self.trunk(obs), [256]))
        return self.logits(features), self.critic(features)

    def policy(self, obs: Tensor) -> Tensor:
        return self.policy_and_value(obs)[0]

    def value(self, obs: Tensor) -> Tensor:
        return self.policy_and_value(obs)[1]
