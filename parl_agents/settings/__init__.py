"""Every setting, with its type, range and meaning. Nothing here imports Paddle.

An algorithm of your own subclasses one of these as its `settings_class`.
"""

from parl_agents.settings.algorithms import (
    A2CSettings,
    A3CSettings,
    AlgorithmSettings,
    ESSettings,
    IMPALASettings,
    OnPolicySettings,
    PPOSettings,
    REINFORCESettings,
)
from parl_agents.settings.off_policy import (
    DQNSettings,
    JointSettings,
    MADDPGSettings,
    OACSettings,
    OffPolicySettings,
    QMIXSettings,
    SACSettings,
    TD3Settings,
)
from parl_agents.settings.offline import BCSettings, CQLSettings, IQLSettings, OfflineSettings

__all__ = [
    "A2CSettings",
    "A3CSettings",
    "AlgorithmSettings",
    "BCSettings",
    "CQLSettings",
    "DQNSettings",
    "ESSettings",
    "IMPALASettings",
    "IQLSettings",
    "JointSettings",
    "MADDPGSettings",
    "OACSettings",
    "OffPolicySettings",
    "OfflineSettings",
    "OnPolicySettings",
    "PPOSettings",
    "QMIXSettings",
    "REINFORCESettings",
    "SACSettings",
    "TD3Settings",
]
