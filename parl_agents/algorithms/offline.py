"""The bases of the algorithms that learn from a dataset."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import paddle
from paddle import Tensor

from parl_agents import _nests as nests
from parl_agents._nests import Nest
from parl_agents.algorithms.learner import Loss, LossOutput, built_in
from parl_agents.algorithms.off_policy import TransitionLearner
from parl_agents.algorithms.on_policy import PolicyLearner
from parl_agents.data.transitions import TransitionBatch
from parl_agents.errors import InputError
from parl_agents.models.distributions import masked
from parl_agents.settings.offline import OfflineSettings


@built_in
class Offline(TransitionLearner[Any]):
    """The base of offline algorithms. A subclass defines `select_action` and `objectives`."""

    settings_class: type[Any] = OfflineSettings
    family = "parl_agents.families:OfflineFamily"

    def objectives(self) -> dict[str, Loss]:
        """Return the loss of each optimiser, by its name."""
        raise InputError(f"{type(self).__name__} needs a method objectives().")

    @property
    def optimizer_names(self) -> Collection[str]:  # type: ignore[override]
        """The optimisers that `objectives` names."""
        return self.objectives().keys()

    def after_step(self) -> None:
        """Do what follows each gradient step, such as moving the target network."""

    def train_step(self, batch: TransitionBatch) -> None:
        self.minimize(batch, **self.objectives())
        self.after_step()

    def validate(self, batch: TransitionBatch) -> dict[str, float]:
        """Return the sum of the losses, and their metrics, on held-out transitions."""
        with self.inference():
            given = [loss(batch) for loss in self.objectives().values()]
        found = [LossOutput(*one) if isinstance(one, tuple) else LossOutput(one) for one in given]
        metrics = {f"held_out/{name}": float(x.mean()) for one in found for name, x in one.metrics.items()}
        return metrics | {"held_out_loss": sum(one.loss.item() for one in found)}

    def _check_memory(self, has_memory: bool) -> None:
        if has_memory:
            raise InputError(f"{type(self).__name__} learns from single steps, so it cannot have a memory.")


@built_in
class Imitation(PolicyLearner[Any], Offline):
    """The base of BC and IQL, whose policy has PPO's form and raises the likelihood of the data's actions."""

    def log_prob(self, batch: TransitionBatch) -> Tensor:
        """Return log π(a | s) among the allowed actions, as [N]."""
        obs, action, mask = nests.map_leaves(
            lambda leaf: leaf.unsqueeze(0), (batch.obs, batch.action, batch.mask)
        )
        first = paddle.ones([1, batch.reward.shape[0]], "bool")
        policy = self.network.policy(obs, first, (), greedy=True).policy
        return masked(policy, mask).log_prob(action).flatten()

    def after_step(self) -> None:
        for log_scale in self._log_scales:
            log_scale.detach().clip_(min=self.settings.min_log_scale)

    def setup(self, action_space: Any, obs: Nest, first: Tensor, state: Nest) -> None:
        super().setup(action_space, obs, first, state)
        self._log_scales = tuple(
            one for name, one in self.model.named_parameters() if name.endswith("log_scale")
        )
