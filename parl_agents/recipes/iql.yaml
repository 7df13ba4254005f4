extends: _offline
algorithm: parl_agents.algorithms:IQL
settings: parl_agents.settings:IQLSettings
sections:
  # Values spread by about τ of a step in each update, so the paper's 0.005 needs its million updates.
  default:
    tau: 0.05
    scale_rewards: true
    normalize_advantages: true
    beta: 2.0
    max_weight: 20.0
search:
  gamma: [0.9, 0.95, 0.98, 0.99, 0.995]
  expectile: [0.7, 0.8, 0.9]
  beta: [0.5, 1.0, 2.0, 4.0]
