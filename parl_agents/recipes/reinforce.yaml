algorithm: parl_agents.algorithms:REINFORCE
settings: parl_agents.settings:REINFORCESettings
# num_envs is the number of episodes in an update, and rollout_steps their step limit.
sections:
  default:
    steps: 500_000
    num_envs: 10
    rollout_steps: 1000
    learning_rate: 3.0e-3
    learning_rate_schedule: linear
    scale_rewards: true
  continuous:
    steps: 1_000_000
    baseline: true
  pixels:
    learning_rate: 5.0e-4
search:
  entropy_coeff: [0.0, 0.001, 0.003, 0.01, 0.03]
  baseline: [false, true]
