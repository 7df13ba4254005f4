extends: _offline
algorithm: parl_agents.algorithms:BC
settings: parl_agents.settings:BCSettings
sections:
  default:
    steps: 10_000
