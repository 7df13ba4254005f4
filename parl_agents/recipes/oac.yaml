extends: sac
algorithm: parl_agents.algorithms:OAC
settings: parl_agents.settings:OACSettings
search:
  delta: [0.5, 4.0, 23.53]
