"""Every setting, with its type, range and meaning. Nothing here imports Paddle.

An algorithm of your own subclasses one of these as its `settings_class`.
"""

from parl_agents.settings.algorithms import (
    A2CSettings,
    A3CSettings,
    IMPALASettings,
    OnPolicySettings,
    PPOSettings,
    REINFORCESettings,
)
from parl_agents.settings.continuous import SACSettings, TD3Settings
from parl_agents.settings.evolution import ESSettings
from parl_agents.settings.joint import MADDPGSettings, QMIXSettings
from parl_agents.settings.oac import OACSettings
from parl_agents.settings.off_policy import DQNSettings, OffPolicySettings
from parl_agents.settings.offline import BCSettings, CQLSettings, IQLSettings

__all__ = [
    "A2CSettings",
    "A3CSettings",
    "BCSettings",
    "CQLSettings",
    "DQNSettings",
    "ESSettings",
    "IMPALASettings",
    "IQLSettings",
    "MADDPGSettings",
    "OACSettings",
    "OffPolicySettings",
    "OnPolicySettings",
    "PPOSettings",
    "QMIXSettings",
    "REINFORCESettings",
    "SACSettings",
    "TD3Settings",
]
