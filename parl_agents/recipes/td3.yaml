extends: _control
algorithm: parl_agents.algorithms.td3:TD3
settings: parl_agents.settings.off_policy:TD3Settings
model: parl_agents.models.action_values:TD3Model
