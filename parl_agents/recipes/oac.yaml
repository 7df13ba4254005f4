extends: sac
algorithm: parl_agents.algorithms.oac:OAC
settings: parl_agents.settings.oac:OACSettings
search:
  delta: [0.5, 4.0, 23.53]
