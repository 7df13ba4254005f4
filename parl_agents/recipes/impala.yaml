algorithm: parl_agents.algorithms:IMPALA
settings: parl_agents.settings:IMPALASettings
sections:
  default:
    steps: 200_000
    num_envs: 8
    rollout_steps: 8
    overlap: true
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
    vtrace_lambda: 0.95
  mujoco:
    actors: 2
  classic:
    steps: 100_000
    entropy_coeff: 0.0
  pixels:
    steps: 1_000_000
    num_envs: 16
    rollout_steps: 32
    epochs: 2
    minibatch_size: 128
    learning_rate: 6.0e-4
    vtrace_lambda: 0.92
    entropy_coeff: 0.01
    normalize_advantages: true
  # Without correlated noise, the policy can settle on one safe routine, as it undoes each stray move at once.
  atari:
    steps: 1_500_000
    actors: 1
    num_envs: 32
    rollout_steps: 16
    encoder: compact
    optimizer: soap
    vtrace_lambda: 0.95
    entropy_coeff: 0.03
    entropy_schedule: linear
    correlated_noise: 1.0
    vf_loss_coeff: 0.8
    clip_rewards: false
  atari+soap:
    learning_rate: 1.5e-3
  pong:
    num_envs: 16
    vtrace_lambda: 0.92
    entropy_coeff: 0.01
    clip_rewards: true
    scale_rewards: false
    gamma: 0.98
    correlated_noise: 0.0
    vf_loss_coeff: 4.0
search:
  entropy_coeff: [0.0, 0.001, 0.003, 0.01, 0.03]
  vtrace_lambda: [0.8, 0.9, 0.95, 1.0]
  rollout_steps: [8, 16, 32]
  epochs: [1, 2]
