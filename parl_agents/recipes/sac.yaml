extends: _control
algorithm: parl_agents.algorithms.sac:SAC
settings: parl_agents.settings.off_policy:SACSettings
model: parl_agents.models.action_values:SACModel
