"""Networks, and the distributions that they give."""

from parl_agents.models.actor_critic import ActorCritic, ClassicA3CModel
from parl_agents.models.convolution import Conv2D
from parl_agents.models.default import DefaultModel

__all__ = ["ActorCritic", "ClassicA3CModel", "Conv2D", "DefaultModel"]
