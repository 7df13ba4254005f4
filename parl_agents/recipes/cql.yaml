extends: _offline
algorithm: parl_agents.algorithms:CQL
settings: parl_agents.settings:CQLSettings
sections:
  # Scaled rewards are a tenth of those that the paper chose its α and its temperature for.
  default:
    tau: 0.05
    scale_rewards: true
    conservative_coeff: 0.2
  continuous:
    minibatch_size: 128
    action_samples: 2
    entropy_coeff: 0.05
search:
  gamma: [0.9, 0.95, 0.98, 0.99, 0.995]
  conservative_coeff: {low: 0.05, high: 10.0, log: true}
