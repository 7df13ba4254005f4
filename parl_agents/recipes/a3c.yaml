algorithm: parl_agents.algorithms:A3C
settings: parl_agents.settings:A3CSettings
sections:
  default:
    steps: 200_000
    num_envs: 16
    rollout_steps: 8
    actors: 2
    learning_rate: 7.0e-4
    learning_rate_schedule: linear
    entropy_coeff: 0.003
    optimizer_epsilon: 1.0e-5
    max_grad_norm: 0.5
    normalize_observations: true
    scale_rewards: true
  continuous:
    steps: 1_000_000
    num_envs: 32
    entropy_coeff: 0.005
    gae_lambda: 0.95
  many-actions:
    entropy_coeff: 0.0005
  classic:
    steps: 100_000
    entropy_coeff: 0.0
  pixels:
    steps: 2_000_000
    rollout_steps: 16
    learning_rate: 3.0e-4
    gae_lambda: 0.92
    entropy_coeff: 0.01
    normalize_advantages: true
  atari:
    vf_loss_coeff: 2.0
    scale_rewards: false
search:
  entropy_coeff: [0.0, 0.001, 0.003, 0.01, 0.03]
  gae_lambda: [0.8, 0.9, 0.95, 1.0]
  rollout_steps: [4, 8, 16, 32]
  normalize_advantages: [false, true]
