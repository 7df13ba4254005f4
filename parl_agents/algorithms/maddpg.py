"""Multi-agent deep deterministic policy gradient (Lowe et al., 2017)."""

from __future__ import annotations

from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from parl_agents import _spaces as spaces
from parl_agents._nests import Nest
from parl_agents.algorithms import losses
from parl_agents.algorithms.learner import LossOutput, built_in
from parl_agents.algorithms.off_policy import Joint, OffPolicy
from parl_agents.backend.tensors import constant
from parl_agents.data.transitions import TransitionBatch
from parl_agents.models import noise
from parl_agents.models.distributions import Categorical, masked
from parl_agents.models.heads import middle_and_radius
from parl_agents.models.joint import CentralCritics
from parl_agents.models.outputs import check_shape
from parl_agents.settings.off_policy import MADDPGSettings


@built_in
class _Actor(OffPolicy[MADDPGSettings]):
    """Acts for one policy, whose `model(obs)` gives logits, or a continuous action before its tanh."""

    settings_class = MADDPGSettings
    model_methods = ("forward(obs)",)

    def select_action(self, obs: Nest, action_mask: Tensor | None, greedy: bool) -> Tensor:
        output, is_random = self.model(obs), not greedy and self.steps < self.settings.learning_starts
        if spaces.options(self.action_space):
            policy = masked(Categorical(paddle.zeros_like(output) if is_random else output), action_mask)
            return policy.mode() if greedy else policy.sample()
        action = noise.uniform(output.shape, -1.0, 1.0) if is_random else output.tanh()
        if not greedy:
            action = (action + self.settings.exploration_noise * noise.normal(action.shape)).clip(-1.0, 1.0)
        middle, radius = map(constant, middle_and_radius(self.action_space))
        return middle + radius * action

    def check_model(self, obs: Nest, batch: int) -> None:
        check_shape("logits or actions", self.model(obs), [batch, spaces.width(self.action_space)])


@built_in
class MADDPG(Joint[MADDPGSettings]):
    """In MADDPG, each agent has a critic of its own reward, which sees the state and everyone's actions."""

    settings_class = MADDPGSettings
    member_class = _Actor
    optimizer_names = ("actor", "critic")
    compilable = True

    def central_network(self, space: Any) -> nn.Layer:
        return CentralCritics(space, self.action_space, self.settings.critic_hidden_sizes)

    def critic_loss(self, batch: TransitionBatch) -> LossOutput:
        """Return equation 6. An absent agent's critic goes on, since it may come back or be paid later."""
        now, later, agents = batch.obs["central"], batch.next_obs["central"], len(batch.action)
        with self.inference():
            next_actions = self._actions(self.target(batch.next_obs), batch.next_obs["masks"])
            next_q = self.target.central(later, [next_actions] * agents)
            y = batch.reward + batch.discount.unsqueeze(1) * next_q
        q = self.model.central(now, [self._taken(batch)] * agents)
        loss = batch.mean(losses.value_error(q, y).sum(1))
        mean_value = (y * now["present"]).sum() / now["present"].sum()
        return LossOutput(loss, {"vf_loss": loss, "mean_value": mean_value}, (q - y).abs().sum(1))

    def actor_loss(self, batch: TransitionBatch) -> LossOutput:
        """Return equation 5. Each agent's own action is its policy's, and the others' are from the buffer."""
        outputs, taken, central = self.model(batch.obs), self._taken(batch), batch.obs["central"]
        own = self._actions(outputs, batch.obs["masks"])
        q = self.model.central(central, [[*taken[:i], a, *taken[i + 1 :]] for i, a in enumerate(own)])
        penalty = self.settings.output_penalty * paddle.stack([one.square().mean(1) for one in outputs], 1)
        loss = ((penalty - q) * central["present"]).sum(1).mean()
        return LossOutput(loss, {"pi_loss": loss})

    def train_step(self, batch: TransitionBatch) -> None:
        self.minimize(batch, critic=self.critic_loss, actor=self.actor_loss)
        self.target.soft_update(self.settings.tau)

    def parameter_groups(self) -> dict[str, list[Any]]:
        s = self.settings
        factor = (s.critic_learning_rate or s.learning_rate) / s.learning_rate
        critic = {"params": self.model.central.parameters(), "learning_rate": factor}
        return {"actor": self.model.members.parameters(), "critic": [critic]}

    def _actions(self, outputs: list[Tensor], masks: list[Tensor]) -> list[Tensor]:
        """Return differentiable actions. A discrete one is one-hot, with its Gumbel-softmax's gradient."""
        actions = []
        for space, output, mask in zip(self.action_space, outputs, masks, strict=True):
            if options := spaces.options(space):
                soft = losses.gumbel_softmax(Categorical(output).masked(mask).logits)
                actions.append(F.one_hot(soft.argmax(1), options) + soft - soft.detach())
            else:
                actions.append(output.tanh())
        return actions

    def _taken(self, batch: TransitionBatch) -> list[Tensor]:
        pairs = zip(map(spaces.options, self.action_space), batch.action, strict=True)
        return [F.one_hot(action, options) if options else action for options, action in pairs]
