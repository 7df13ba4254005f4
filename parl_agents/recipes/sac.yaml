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
  # With init_from a run that learned from a dataset, whose critics know little of the actions that the data lack.
  cloned:
    critic_warmup: 2_000
    anchor_coeff: 0.1
    n_step: 5
    learning_rate: 3.0e-4
    critic_learning_rate: 1.0e-3
    correlated_noise: 0.0
