"""QMIX (Rashid et al., 2018), and VDN (Sunehag et al., 2018)."""

from __future__ import annotations

import functools
from typing import Any

import paddle
from paddle import Tensor, nn

from parl_agents._nests import Nest
from parl_agents.algorithms import losses
from parl_agents.algorithms.dqn import DQN
from parl_agents.algorithms.learner import LossOutput, built_in
from parl_agents.algorithms.off_policy import Joint
from parl_agents.data.ring_storage import Fields
from parl_agents.data.rollout import EXPLORED
from parl_agents.data.transitions import TransitionBatch
from parl_agents.models.joint import Mixer, Sum
from parl_agents.models.outputs import check_shape
from parl_agents.settings.off_policy import QMIXSettings


@built_in
class _Member(DQN):
    def act(self, *step: Any, greedy: bool = False, value: bool = False) -> Any:
        """When it explores, also tell where the action is not the greedy one."""
        best, state, info = super().act(*step, greedy=True)
        if greedy:
            return best, state, info
        action, _, _ = super().act(*step)
        return action, state, {EXPLORED: action != best}

    def check_model(self, obs: Nest, batch: int) -> None:
        check_shape("action values", self.model(obs), [batch, int(self.action_space.n)])


@built_in
class QMIX(Joint[QMIXSettings]):
    """QMIX's Q_tot rises with each agent's Q_a, so the team is greedy where each agent is.

    The team's reward is the mean of the agents' rewards.
    """

    settings_class = QMIXSettings
    member_class = _Member
    optimizer_names = ("model",)
    compilable = True

    def central_network(self, space: Any) -> nn.Layer:
        s = self.settings
        return Mixer(space, len(self.action_space), s.mixer_size) if s.mixer == "qmix" else Sum()

    def buffer_fields(self) -> Fields:
        return {EXPLORED: ((), bool)} if self.settings.cut_returns else {}

    def loss(self, batch: TransitionBatch) -> LossOutput:
        """Return the loss of equation 6."""
        with self.inference():
            y = batch.reward.mean(1) + batch.discount * self.next_value(batch.next_obs)
        taken = list(map(losses.action_value, self.model(batch.obs), batch.action))
        q_tot = _q_tot(self.model, taken, batch.obs)
        loss = batch.mean(losses.value_error(q_tot, y))
        return LossOutput(loss, {"vf_loss": loss, "mean_value": y}, q_tot - y)

    def next_value(self, obs: Nest) -> Tensor:
        """Return Q_tot of the greedy joint action, by the target network.

        With double Q-learning, the online network picks that action, and the lower of the two networks'
        values counts, after Fujimoto et al. (2018). Where rewards are rare, Q_tot would otherwise drift up.
        """
        networks = [self.target, self.model] if self.settings.double else [self.target]
        each = [network(obs) for network in networks]
        greedy = [list(map(losses.greedy_value, q, each[-1], obs["masks"])) for q in each]
        return functools.reduce(
            paddle.minimum, [_q_tot(*pair, obs) for pair in zip(networks, greedy, strict=True)]
        )

    def train_step(self, batch: TransitionBatch) -> None:
        self.minimize(batch, model=self.loss)
        if self.updates % self.settings.target_update_every == 0:
            self.target.soft_update(self.settings.tau)


def _q_tot(model: Any, q: list[Tensor], obs: Nest) -> Tensor:
    """Mix the agents' values. An absent agent adds nothing."""
    return model.central(paddle.stack(q, 1) * obs["central"]["present"], obs["central"])
