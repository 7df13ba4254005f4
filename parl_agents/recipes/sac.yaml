extends: _control
algorithm: parl_agents.algorithms:SAC
settings: parl_agents.settings:SACSettings
sections:
  default:
    entropy_coeff: 0.01
    policy_delay: 2
  # With a short horizon to the end, a walker can settle on a fast gait that ends in a fall.
  many-actions:
    learning_rate_schedule: linear
    gamma: 0.99
    final_gamma: 0.998
  high-dimensional:
    final_gamma: null
    n_step: 1
  goals:
    final_gamma: null
  pixels:
    final_gamma: null
  multi-agent:
    final_gamma: null
  # With init_from a run that learned from a dataset, whose critics know little of the actions that the data lack.
  cloned:
    final_gamma: null
    critic_warmup: 2_000
    anchor_coeff: 0.1
    n_step: 5
    learning_rate: 3.0e-4
    critic_learning_rate: 1.0e-3
    correlated_noise: 0.0
