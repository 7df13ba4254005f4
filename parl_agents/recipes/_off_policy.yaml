extends: _shared
family: parl_agents.families:ReplayFamily
sections:
  default:
    num_envs: 4
    rollout_steps: 16
    hidden_sizes: [256, 256]
    activation: relu
    precision: mixed
  pixels:
    buffer_size: 100_000
    minibatch_size: 64
    learning_rate: 3.0e-4
  # Each step is stored with the features of a whole window.
  default+transformer:
    buffer_size: 100_000
search:
  gamma: [0.9, 0.95, 0.98, 0.99, 0.995]
  learning_rate: {low: 5.0e-5, high: 3.0e-3, log: true}
  minibatch_size: [64, 128, 256]
  n_step: [1, 3, 5]
