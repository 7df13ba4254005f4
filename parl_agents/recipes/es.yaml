algorithm: parl_agents.algorithms:ES
settings: parl_agents.settings:ESSettings
extends: _shared
family: parl_agents.families:EvolutionFamily
# Each actor has one environment, and rollout_steps is the step limit of an episode.
sections:
  default:
    steps: 1_000_000
    num_envs: 1
    rollout_steps: 1000
    population: 16
    noise_scale: 0.1
    learning_rate: 0.05
    learning_rate_schedule: linear
    max_grad_norm: null
    hidden_sizes: [16]
    normalize_observations: true
  mujoco:
    steps: 5_000_000
    actors: 2
    num_envs: 2
  # These are for larger networks.
  pixels: &large
    noise_scale: 0.02
    learning_rate: 0.01
  atari: *large
  own-model: *large
search:
  gamma: [0.99, 1.0]
  learning_rate: {low: 3.0e-3, high: 0.3, log: true}
  noise_scale: {low: 0.01, high: 0.3, log: true}
  population: [16, 32, 64, 128]
