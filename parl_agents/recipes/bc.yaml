extends: _offline
algorithm: parl_agents.algorithms.bc:BC
settings: parl_agents.settings.offline:BCSettings
layers:
  default:
    steps: 10_000
