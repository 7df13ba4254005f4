extends: _joint
algorithm: parl_agents.algorithms.qmix:QMIX
settings: parl_agents.settings.joint:QMIXSettings
layers:
  default:
    num_envs: 32
    gamma: 0.95
    buffer_size: 500_000
    # A team's rewards are often rare, as they need several right actions at once.
    prioritized: true
    target_update_every: 100
    exploration_steps: 200_000
    final_epsilon: 0.1
search:
  target_update_every: [50, 100, 250]
