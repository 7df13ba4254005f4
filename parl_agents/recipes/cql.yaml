extends: _offline
algorithm: parl_agents.algorithms.cql:CQL
settings: parl_agents.settings.offline:CQLSettings
layers:
  default:
    tau: 0.05
    scale_rewards: true
    conservative_coeff: 0.5
  continuous:
    minibatch_size: 128
    action_samples: 2
    conservative_coeff: 2.0
search:
  conservative_coeff: {low: 0.05, high: 10.0, log: true}
