extends: _joint
algorithm: parl_agents.algorithms:QMIX
settings: parl_agents.settings:QMIXSettings
sections:
  default:
    target_update_every: 100
    gamma: 0.95
    n_step: 5
    cut_returns: true
    exploration_steps: 200_000
    final_epsilon: 0.1
  built-in-model:
    layer_norm: true
search:
  target_update_every: [50, 100, 250]
