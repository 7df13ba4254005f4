extends: _control
algorithm: parl_agents.algorithms:SAC
settings: parl_agents.settings:SACSettings
sections:
  default:
    entropy_coeff: 0.01
    policy_delay: 2
  many-actions:
    learning_rate_schedule: linear
  high-dimensional:
    n_step: 1
    observation_scale: 0.3
