extends: _joint
algorithm: parl_agents.algorithms:QMIX
settings: parl_agents.settings:QMIXSettings
sections:
  default:
    target_update_every: 100
    exploration_steps: 50_000
    final_epsilon: 0.05
search:
  target_update_every: [50, 100, 250]
