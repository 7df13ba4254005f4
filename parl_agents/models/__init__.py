"""Networks, and the distributions that they give."""

from parl_agents.backend.layers import Conv2D
from parl_agents.models.action_values import QModel, SACModel, TD3Model
from parl_agents.models.actor_critic import ActorCritic, ClassicA3CModel
from parl_agents.models.default import DefaultModel

__all__ = ["ActorCritic", "ClassicA3CModel", "Conv2D", "DefaultModel", "QModel", "SACModel", "TD3Model"]
