# SAC and TD3. Half an update a step on 128 steps costs a third of the papers' one on 256.
extends: _off_policy
sections:
  default:
    steps: 100_000
    minibatch_size: 128
    updates_per_step: 0.5
    tau: 0.01
    n_step: 3
    learning_starts: 5_000
    scale_rewards: true
    correlated_noise: 0.75
  built-in-model:
    normalize_observations: true
    hidden_sizes: [128, 128]
  # Noise that persists tips a walker over, and it may then learn to move on its back.
  many-actions:
    correlated_noise: 0.0
    hidden_sizes: [256, 256]
  mujoco:
    steps: 1_000_000
  pixels:
    hidden_sizes: [256, 256]
  classic:
    steps: 20_000
search:
  tau: [0.005, 0.01, 0.02]
