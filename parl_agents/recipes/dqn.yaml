extends: _off_policy
algorithm: parl_agents.algorithms:DQN
settings: parl_agents.settings:DQNSettings
sections:
  default:
    steps: 100_000
    num_envs: 8
    hidden_sizes: [128, 128]
    dueling: true
    n_step: 3
    minibatch_size: 128
    updates_per_step: 0.125
    learning_rate: 1.0e-3
    learning_rate_schedule: linear
    max_grad_norm: 10.0
    target_update_every: 100
    exploration_steps: 15_000
    final_epsilon: 0.03
    precision: float32
    scale_rewards: true
    huber_loss: false
  built-in-model:
    normalize_observations: true
  pixels:
    steps: 1_000_000
    learning_starts: 10_000
    exploration_steps: 50_000
    final_epsilon: 0.01
    updates_per_step: 0.0625
    target_update_every: 200
  # Sized so that the learner keeps up with one actor.
  atari:
    updates_per_step: 0.03125
    target_update_every: 100
    double: false
    n_step: 5
    learning_rate: 7.0e-4
    scale_rewards: false
    huber_loss: true
    buffer_size: 1_000_000
    num_envs: 16
    actors: 1
    overlap: true
  pong:
    updates_per_step: 0.0625
    target_update_every: 200
    double: true
    gamma: 0.98
    learning_rate: 5.0e-4
search:
  target_update_every: [50, 100, 250, 1000]
