algorithm: parl_agents.algorithms.a3c:A3C
settings: parl_agents.settings.algorithms:A3CSettings
layers:
  default:
    steps: 300_000
    actors: 2
    num_envs: 16
    rollout_steps: 16
    learning_rate: 7.0e-4
    learning_rate_schedule: linear
    gae_lambda: 0.95
    normalize_advantages: true
    optimizer_epsilon: 1.0e-5
    max_grad_norm: 0.5
    scale_rewards: true
  continuous:
    steps: 1_000_000
    num_envs: 32
    entropy_coeff: 0.005
  classic:
    steps: 200_000
    gamma: 0.98
  pixels:
    steps: 2_000_000
    learning_rate: 3.0e-4
  atari:
    vf_loss_coeff: 2.0
    scale_rewards: false
