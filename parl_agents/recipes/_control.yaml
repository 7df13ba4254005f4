# SAC and TD3. Half an update a step on 128 steps costs a third of the papers' one on 256.
extends: _off_policy
layers:
  default:
    steps: 100_000
    minibatch_size: 128
    updates_per_step: 0.5
    tau: 0.01
  mujoco:
    steps: 1_000_000
    learning_starts: 5_000
  HalfCheetah:
    gamma: 0.98
  classic:
    steps: 20_000
    hidden_sizes: [128, 128]
    gamma: 0.98
    learning_rate: 2.0e-3
    tau: 0.02
search:
  tau: [0.005, 0.01, 0.02]
