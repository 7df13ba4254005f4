algorithm: parl_agents.algorithms:A2C
settings: parl_agents.settings:A2CSettings
sections:
  default:
    steps: 200_000
    num_envs: 8
    rollout_steps: 8
    learning_rate: 1.0e-3
    learning_rate_schedule: linear
    entropy_coeff: 0.003
    optimizer_epsilon: 1.0e-5
    max_grad_norm: 0.5
    normalize_observations: true
    scale_rewards: true
  continuous:
    steps: 1_000_000
    num_envs: 16
    gae_lambda: 0.95
  # As Tianshou's benchmark has it.
  many-actions:
    rollout_steps: 5
    optimizer: rmsprop
    learning_rate: 7.0e-4
    entropy_coeff: 0.01
  mujoco:
    actors: 2
  classic:
    steps: 100_000
    entropy_coeff: 0.0
  pixels:
    steps: 1_500_000
    num_envs: 16
    rollout_steps: 16
    gae_lambda: 0.92
    entropy_coeff: 0.01
    normalize_advantages: true
  atari:
    encoder: compact
    optimizer: soap
    vf_loss_coeff: 2.0
    scale_rewards: false
  atari+soap:
    learning_rate: 2.0e-3
  pong:
    entropy_schedule: linear
    gamma: 0.98
    vf_loss_coeff: 4.0
search:
  entropy_coeff: [0.0, 0.001, 0.003, 0.01, 0.03]
  gae_lambda: [0.8, 0.9, 0.95, 1.0]
  rollout_steps: [4, 8, 16, 32]
  normalize_advantages: [false, true]
