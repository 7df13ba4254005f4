algorithm: parl_agents.algorithms.impala:IMPALA
settings: parl_agents.settings.algorithms:IMPALASettings
layers:
  default:
    steps: 300_000
    num_envs: 16
    rollout_steps: 16
    overlap: true
    learning_rate: 2.0e-3
    learning_rate_schedule: linear
    vtrace_lambda: 0.95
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
    steps: 1_000_000
    learning_rate: 5.0e-4
  atari:
    actors: 1
    rollout_steps: 32
    epochs: 2
    minibatch_size: 128
    vtrace_lambda: 0.92
    vf_loss_coeff: 2.0
    scale_rewards: false
  pong:
    learning_rate: 6.0e-4
    entropy_schedule: linear
    gamma: 0.98
    vf_loss_coeff: 4.0
