"""Behaviour cloning (Pomerleau, 1989): maximum likelihood of the data's actions."""

from __future__ import annotations

from parl_agents.algorithms.learner import Loss, LossOutput, built_in
from parl_agents.algorithms.offline import Imitation
from parl_agents.data.transitions import TransitionBatch
from parl_agents.settings.offline import BCSettings


@built_in
class BC(Imitation):
    """Behaviour cloning needs only the model's `policy(obs)`. Its weights fit PPO's."""

    settings_class = BCSettings
    compilable = True

    def loss(self, batch: TransitionBatch) -> LossOutput:
        """Return the negative log likelihood of the data's actions."""
        loss = -self.log_prob(batch).mean()
        return LossOutput(loss, {"pi_loss": loss})

    def objectives(self) -> dict[str, Loss]:
        return {"model": self.loss}
