# QMIX and MADDPG.
extends: _off_policy
family: parl_agents.families:JointFamily
sections:
  default:
    steps: 200_000
    num_envs: 16
    hidden_sizes: [128, 128]
    precision: float32
    scale_rewards: true
    buffer_size: 200_000
    minibatch_size: 128
    updates_per_step: 0.0625
    max_grad_norm: 10.0
    learning_rate_schedule: linear
  # A user's model gets the agent's own observation as it is, and the central network then gets them all.
  built-in-model:
    central_critic: true
    normalize_observations: true
