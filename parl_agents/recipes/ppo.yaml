algorithm: parl_agents.algorithms:PPO
settings: parl_agents.settings:PPOSettings
sections:
  default:
    steps: 200_000
    num_envs: 16
    rollout_steps: 64
    epochs: 10
    minibatch_size: 256
    learning_rate: 1.0e-3
    learning_rate_schedule: linear
    gamma: 0.995
    entropy_coeff: 0.005
    optimizer_epsilon: 1.0e-5
    max_grad_norm: 0.5
    scale_rewards: true
  built-in-model:
    normalize_observations: true
  # A swimmer's best gait pays only over hundreds of steps.
  continuous:
    steps: 1_000_000
    gamma: 0.998
    gae_lambda: 0.97
    correlated_noise: 0.25
  # Noise that persists tips a walker over. With a long horizon from the start it only stands, and with a
  # short one to the end it learns a fast gait that ends in a fall.
  many-actions:
    correlated_noise: 0.0
    learning_rate: 6.0e-4
    num_envs: 32
    gamma: 0.99
    final_gamma: 0.999
    gae_lambda: 0.95
  # With more inputs, the same step on each weight moves the policy further.
  high-dimensional:
    final_gamma: null
    learning_rate: 2.0e-4
    epochs: 6
    gamma: 0.98
    gae_lambda: 0.9
    initial_log_scale: -1.0
  # Before it can tell the states apart, it would give up every action that is penalised in most of them.
  tabular:
    rollout_steps: 128
    entropy_coeff: 0.05
    entropy_schedule: linear
  # Convolutions make each epoch slow. Where rewards are frequent, a short horizon doubles the score.
  grid:
    num_envs: 32
    rollout_steps: 32
    epochs: 3
    learning_rate: 2.0e-3
    gamma: 0.99
    final_gamma: null
    gae_lambda: 0.9
    entropy_coeff: 0.01
  # A rare reward comes many steps after the actions that earn it.
  grid+bonus:
    num_envs: 16
    rollout_steps: 64
    gamma: 0.995
    gae_lambda: 0.95
    entropy_coeff: 0.005
  mujoco:
    actors: 2
    stagger_episodes: true
  classic:
    steps: 100_000
    stagger_episodes: true
  multi-agent:
    steps: 200_000
    num_envs: 32
    rollout_steps: 25
    epochs: 6
    minibatch_size: 400
    learning_rate: 2.0e-3
    gamma: 0.99
    final_gamma: null
    gae_lambda: 0.95
    entropy_coeff: 0.01
    entropy_schedule: constant
    normalize_observations: true
    hidden_sizes: [128, 128]
  simple_spread:
    gamma: 0.9
    gae_lambda: 0.8
  # Without much entropy, self-play forgets the positions that its own best lines avoid.
  turn-based:
    steps: 700_000
    num_envs: 128
    rollout_steps: 16
    epochs: 4
    minibatch_size: 256
    gamma: 0.97
    gae_lambda: 0.7
    entropy_coeff: 0.15
    activation: relu
    stagger_episodes: false
  board:
    learning_rate: 1.0e-3
    normalize_observations: false
  pixels:
    steps: 1_000_000
    num_envs: 16
    rollout_steps: 64
    epochs: 3
    learning_rate: 5.0e-4
    gamma: 0.99
    final_gamma: null
    entropy_coeff: 0.01
  # With a third of this entropy bonus, it can settle early on one safe routine, such as hugging a wall.
  # One move changes little in most games, so correlated noise holds each move for a few steps.
  atari:
    steps: 1_500_000
    actors: 1
    overlap: true
    num_envs: 32
    rollout_steps: 32
    epochs: 2
    minibatch_size: 128
    encoder: compact
    optimizer: soap
    learning_rate: 7.0e-4
    clip_range: 0.3
    entropy_coeff: 0.03
    entropy_schedule: linear
    correlated_noise: 1.0
    vf_loss_coeff: 0.8
    clip_rewards: false
  atari+soap:
    learning_rate: 1.5e-3
  pong:
    clip_rewards: true
    scale_rewards: false
    num_envs: 16
    epochs: 3
    entropy_coeff: 0.01
    gamma: 0.98
    gae_lambda: 0.9
    correlated_noise: 0.0
    vf_loss_coeff: 4.0
  # A sequence is one rollout: gradients reach back no further, and its steps cannot be computed side by side.
  # With less entropy, the policy gives up an action before it has learned to remember the cue for it.
  memory:
    num_envs: 16
    rollout_steps: 32
    entropy_coeff: 0.05
    entropy_schedule: linear
  continuous+memory:
    entropy_coeff: 0.0
  turn-based+memory:
    entropy_coeff: 0.15
    entropy_schedule: constant
  classic+memory:
    steps: 150_000
    num_envs: 32
    rollout_steps: 16
    entropy_schedule: constant
    epochs: 8
    learning_rate: 2.0e-3
    gamma: 0.98
    entropy_coeff: 0.01
    correlated_noise: 0.0
    normalize_observations: false
    stagger_episodes: false
  # Without these it balances the pole, and then drifts off the track again.
  classic+gru:
    epochs: 6
    gamma: 0.99
    entropy_coeff: 0.001
    normalize_advantages: false
    normalize_observations: true
  Pendulum+memory:
    steps: 500_000
    num_envs: 64
    epochs: 4
    learning_rate: 1.0e-3
    gamma: 0.9
    gae_lambda: 0.9
    entropy_coeff: 0.003
    normalize_advantages: true
    normalize_observations: true
  # With init_from a policy that was learned from a dataset. Large steps on a new critic's advantages would undo it.
  cloned:
    learning_rate: 2.0e-4
    learning_rate_warmup: 0.01
    target_kl: 0.03
search:
  entropy_coeff: [0.0, 0.001, 0.003, 0.01, 0.03]
  gae_lambda: [0.8, 0.9, 0.95, 1.0]
  rollout_steps: [16, 32, 64, 128]
  epochs: [2, 4, 8, 16]
  minibatch_size: [64, 128, 256, 512]
  clip_range: [0.1, 0.2, 0.3]
