"""Families of algorithms. Each builds its agents and its source of experience, and checks its own settings.

The training loop, the actors, the storage and the tools know no family by name. Nothing here imports Paddle
until it builds an agent, so that bad settings are refused at once.
"""

from parl_agents.actors.base import Source
from parl_agents.data.rollout import Episode, Experience
from parl_agents.families.base import Family, SourceSpec
from parl_agents.families.evolution import EvolutionFamily
from parl_agents.families.joint import JointFamily
from parl_agents.families.offline import OfflineFamily
from parl_agents.families.on_policy import OnPolicyFamily
from parl_agents.families.replay import ReplayFamily

__all__ = [
    "Episode",
    "EvolutionFamily",
    "Experience",
    "Family",
    "JointFamily",
    "OfflineFamily",
    "OnPolicyFamily",
    "ReplayFamily",
    "Source",
    "SourceSpec",
]
