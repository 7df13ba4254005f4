"""What the algorithms that learn from a dataset share."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.algorithms.learner import Learner, Loss
from parl_agents.algorithms.metrics import LossOutput
from parl_agents.algorithms.off_policy import OffPolicy
from parl_agents.core.weights import Weights
from parl_agents.data.transitions import TransitionBatch
from parl_agents.errors import InputError
from parl_agents.models import outputs
from parl_agents.models.distributions import masked
from parl_agents.models.on_policy import DefaultModel
from parl_agents.models.outputs import Network
from parl_agents.settings.offline import OfflineSettings


class Offline(OffPolicy[Any]):
    """A subclass defines `select_action` and `objectives`."""

    settings_class: type[Any] = OfflineSettings
    family = "parl_agents.families:OfflineFamily"

    def objectives(self) -> dict[str, Loss]:
        """By optimiser, its loss."""
        raise InputError(f"{type(self).__name__} needs a method objectives().")

    def after_step(self) -> None:
        """Do what follows each gradient step, such as moving the target network."""

    def train_step(self, batch: TransitionBatch) -> None:
        self.minimize(batch, **self.objectives())
        self.after_step()

    def validate(self, batch: TransitionBatch) -> dict[str, float]:
        """The sum of the losses, and their metrics, on transitions that are not learned from."""
        with self.inference():
            given = [loss(batch) for loss in self.objectives().values()]
        found = [LossOutput(*one) if isinstance(one, tuple) else LossOutput(one) for one in given]
        metrics = {f"held_out/{name}": float(x.mean()) for one in found for name, x in one.metrics.items()}
        return metrics | {"held_out_loss": sum(one.loss.item() for one in found)}

    def get_weights(self) -> Weights:
        """Without the count of steps that exploration goes by."""
        return Learner.get_weights(self)

    def _check_memory(self, has_memory: bool) -> None:
        if has_memory:
            raise InputError(f"{type(self).__name__} learns from single steps, so it cannot have a memory.")


class Imitation(Offline):
    """Its policy, which is of PPO's form, raises the likelihood of the data's actions."""

    model_class = DefaultModel

    def __init__(self, model: paddle.nn.Layer, **settings: Any) -> None:
        super().__init__(model, **settings)
        self.network = Network.of(model)

    def log_prob(self, batch: TransitionBatch) -> Tensor:
        """log π(a | s) among the allowed actions, as [N]."""
        obs, action, mask = nests.map_leaves(
            lambda leaf: leaf.unsqueeze(0), (batch.obs, batch.action, batch.mask)
        )
        first = paddle.ones([1, batch.reward.shape[0]], "bool")
        return (
            masked(self.network.policy(obs, first, (), greedy=True).policy, mask).log_prob(action).flatten()
        )

    def after_step(self) -> None:
        for log_scale in self._log_scales:
            log_scale.detach().clip_(min=self.settings.min_log_scale)

    def setup(self, action_space: Any, obs: Nest, first: Tensor, state: Nest) -> None:
        self.action_space = self.network.action_space = action_space
        with self.inference():
            outputs.check_fits(self.network.unroll(obs, first, state).policy, action_space, list(first.shape))
        self._log_scales = tuple(
            one for name, one in self.model.named_parameters() if name.endswith("log_scale")
        )

    def act(
        self,
        obs: Nest,
        first: Tensor,
        state: Nest,
        action_mask: Tensor | None = None,
        *,
        greedy: bool = False,
        value: bool = False,
    ) -> tuple[Nest, Nest, dict[str, Nest]]:
        with self.inference():
            policy, _, state, info = self.network.policy(obs, first, state, greedy=True)
            policy = masked(policy, action_mask)
            return policy.mode() if greedy else policy.sample(), state, info
