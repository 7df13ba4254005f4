"""The built-in models, the layers that they are made of, and the distributions that they give.

Stored runs depend on the names of the layers' attributes and classes, and a seeded run on the order in which
the layers are created.
"""

from parl_agents.backend.layers import Conv2D, allow_bfloat16
from parl_agents.models.encoders import ConvEncoder, ResNet
from parl_agents.models.joint import MemberModel
from parl_agents.models.layers import MLP, linear
from parl_agents.models.off_policy import CQLModel, IQLModel, QModel, SACModel, TD3Model
from parl_agents.models.on_policy import ActorCritic, ClassicA3CModel, DefaultModel

__all__ = [
    "MLP",
    "ActorCritic",
    "CQLModel",
    "ClassicA3CModel",
    "Conv2D",
    "ConvEncoder",
    "DefaultModel",
    "IQLModel",
    "MemberModel",
    "QModel",
    "ResNet",
    "SACModel",
    "TD3Model",
    "allow_bfloat16",
    "linear",
]
