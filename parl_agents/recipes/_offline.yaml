extends: _shared
family: parl_agents.families:OfflineFamily
sections:
  default:
    steps: 20_000
    eval_every: 2_000
    num_envs: 10
    hidden_sizes: [256, 256]
    activation: relu
    precision: mixed
    learning_rate: 1.0e-3
    learning_rate_schedule: cosine
  built-in-model:
    normalize_observations: true
  pixels:
    minibatch_size: 64
    learning_rate: 3.0e-4
search:
  learning_rate: {low: 5.0e-5, high: 3.0e-3, log: true}
