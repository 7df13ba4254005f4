extends: _control
algorithm: parl_agents.algorithms.sac:SAC
settings: parl_agents.settings.continuous:SACSettings
