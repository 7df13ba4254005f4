extends: _joint
algorithm: parl_agents.algorithms:MADDPG
settings: parl_agents.settings:MADDPGSettings
sections:
  default:
    gamma: 0.95
    n_step: 3
    tau: 0.02
    learning_starts: 5_000
    exploration_noise: 0.2
search:
  tau: [0.005, 0.01, 0.02]
