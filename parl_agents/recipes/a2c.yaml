algorithm: parl_agents.algorithms.a2c:A2C
settings: parl_agents.settings.algorithms:A2CSettings
layers:
  default:
    steps: 300_000
    num_envs: 16
    rollout_steps: 16
    learning_rate: 2.0e-3
    learning_rate_schedule: linear
    gae_lambda: 0.95
    normalize_advantages: true
    optimizer_epsilon: 1.0e-5
    max_grad_norm: 0.5
    scale_rewards: true
  continuous:
    steps: 1_000_000
    learning_rate: 1.0e-3
  mujoco:
    actors: 2
  classic:
    steps: 200_000
    gamma: 0.98
  pixels:
    steps: 1_500_000
    learning_rate: 1.0e-3
  atari:
    gae_lambda: 0.92
    vf_loss_coeff: 2.0
    scale_rewards: false
  pong:
    entropy_schedule: linear
    gamma: 0.98
    vf_loss_coeff: 4.0
