# Published settings: by preset, by algorithm, and by kind of task. docs/guides/presets.md has the sources, and the differences.
# A preset that names algorithms takes the recipe's place, so what it leaves out has the default of its class.
# A run takes one of `pixels`, `continuous` and `discrete`, and on a game `atari` too. `any` comes under each algorithm's.
# Our value loss is half the squared error, so a coefficient on the whole squared error stands here doubled.
# Later presets come over earlier ones.
paper:
  any:
    pixels:
      frame_normalization: scale
    atari: &preprocessing
      frame_size: 84
      frame_stack: 4
      sticky_actions: 0.0
      noop_max: 30
      fire_on_reset: true
      clip_rewards: true
      terminal_on_life_loss: true
  # Espeholt et al. (2018), with the deep network.
  impala:
    pixels:
      steps: 50_000_000
      encoder: resnet
      actors: 1
      overlap: true
      num_envs: 32
      rollout_steps: 20
      minibatch_size: 640
      sum_loss: true
      optimizer: tf_rmsprop
      optimizer_epsilon: 0.01
      learning_rate: 6.0e-4
      learning_rate_schedule: linear
      max_grad_norm: 40.0
      entropy_coeff: 0.01
      vf_loss_coeff: 0.5
    atari:
      fire_on_reset: false
  # OpenAI Baselines, which introduced this synchronous form of Mnih et al. (2016).
  a2c:
    pixels:
      steps: 10_000_000
      encoder: nature
      num_envs: 16
      rollout_steps: 5
      optimizer: tf_rmsprop
      optimizer_epsilon: 1.0e-5
      learning_rate: 7.0e-4
      learning_rate_schedule: linear
      max_grad_norm: 0.5
      entropy_coeff: 0.01
      vf_loss_coeff: 1.0
  # Schulman et al. (2017). What the paper leaves open is as in ppo1 of OpenAI Baselines.
  ppo:
    pixels:
      steps: 10_000_000
      encoder: a3c
      num_envs: 8
      rollout_steps: 128
      epochs: 3
      minibatch_size: 256
      learning_rate: 2.5e-4
      learning_rate_schedule: linear
      optimizer_epsilon: 1.0e-5
      max_grad_norm: null
      clip_range: 0.1
      clip_schedule: linear
      normalize_advantages: batch
      entropy_coeff: 0.01
      vf_loss_coeff: 2.0
    continuous:
      steps: 1_000_000
      hidden_sizes: [64, 64]
      activation: tanh
      initial_log_scale: 0.0
      normalize_observations: true
      num_envs: 1
      rollout_steps: 2048
      epochs: 10
      minibatch_size: 64
      learning_rate: 3.0e-4
      learning_rate_schedule: linear
      optimizer_epsilon: 1.0e-5
      max_grad_norm: null
      clip_range: 0.2
      normalize_advantages: batch
      entropy_coeff: 0.0
      vf_loss_coeff: 2.0
  # Mnih et al. (2015). It sums the loss over 32 steps, and its ε of 0.01 is 0.01 / 32² for our mean.
  dqn:
    pixels:
      steps: 50_000_000
      encoder: nature
      num_envs: 1
      rollout_steps: 4
      updates_per_step: 0.25
      minibatch_size: 32
      buffer_size: 1_000_000
      learning_starts: 50_000
      exploration_steps: 1_000_000
      final_epsilon: 0.1
      target_update_every: 2500
      double: false
      huber_loss: true
      optimizer: dqn_rmsprop
      optimizer_epsilon: 9.765625e-6
      learning_rate: 2.5e-4
    atari:
      fire_on_reset: false
  # Haarnoja et al. (2018), "Soft Actor-Critic Algorithms and Applications".
  sac:
    continuous:
      <<: &control
        steps: 1_000_000
        hidden_sizes: [256, 256]
        activation: relu
        num_envs: 1
        rollout_steps: 1
        updates_per_step: 1.0
        minibatch_size: 256
        buffer_size: 1_000_000
        tau: 0.005
        learning_rate: 3.0e-4
      learning_starts: 10_000
      entropy_coeff: 1.0
  # Fujimoto et al. (2018).
  td3:
    continuous:
      <<: *control
      hidden_sizes: [400, 300]
      minibatch_size: 100
      learning_rate: 1.0e-3
      learning_starts: 10_000

cleanrl:
  any:
    pixels:
      encoder: nature
      frame_normalization: scale
    atari: *preprocessing
  ppo:
    # ppo.py
    discrete: &ppo
      steps: 500_000
      hidden_sizes: [64, 64]
      activation: tanh
      num_envs: 4
      rollout_steps: 128
      epochs: 4
      minibatch_size: 128
      learning_rate: 2.5e-4
      learning_rate_schedule: linear
      optimizer_epsilon: 1.0e-5
      max_grad_norm: 0.5
      clip_range: 0.2
      value_clip_range: 0.2
      normalize_advantages: batch
      entropy_coeff: 0.01
      vf_loss_coeff: 0.5
    # ppo_atari.py
    pixels:
      <<: *ppo
      steps: 10_000_000
      num_envs: 8
      minibatch_size: 256
      clip_range: 0.1
      value_clip_range: 0.1
    # ppo_continuous_action.py
    continuous:
      <<: *ppo
      steps: 1_000_000
      initial_log_scale: 0.0
      normalize_observations: true
      scale_rewards: std
      num_envs: 1
      rollout_steps: 2048
      epochs: 10
      minibatch_size: 64
      learning_rate: 3.0e-4
      entropy_coeff: 0.0
  # CleanRL's ε falls from the first step, and ours from learning_starts. Both arrive at the same step.
  dqn:
    # dqn.py
    discrete:
      steps: 500_000
      hidden_sizes: [120, 84]
      activation: relu
      num_envs: 1
      rollout_steps: 10
      updates_per_step: 0.1
      minibatch_size: 128
      buffer_size: 10_000
      learning_starts: 10_000
      exploration_steps: 240_000
      final_epsilon: 0.05
      target_update_every: 50
      double: false
      huber_loss: false
      learning_rate: 2.5e-4
    # dqn_atari.py
    pixels:
      steps: 10_000_000
      num_envs: 1
      rollout_steps: 4
      updates_per_step: 0.25
      minibatch_size: 32
      buffer_size: 1_000_000
      learning_starts: 80_000
      exploration_steps: 920_000
      final_epsilon: 0.01
      target_update_every: 250
      double: false
      huber_loss: false
      learning_rate: 1.0e-4
  sac:
    continuous:
      <<: *control
      learning_starts: 5_000
      critic_learning_rate: 1.0e-3
      entropy_coeff: 1.0
  td3:
    continuous:
      <<: *control
      learning_starts: 25_000
  ddpg:
    continuous:
      <<: *control
      learning_starts: 25_000
      critics: 1
      target_noise: 0.0
      policy_delay: 2

# Kaiser et al. (2020), as Dopamine runs it.
atari100k:
  any:
    atari:
      steps: 100_000
      sticky_actions: 0.0
      noop_max: 30
      fire_on_reset: false
      eval_episodes: 100

# Machado et al. (2018): sticky actions are the only randomness, and nothing is known of the game.
machado:
  any:
    atari:
      sticky_actions: 0.25
      noop_max: 0
      fire_on_reset: false
      terminal_on_life_loss: false
      env_kwargs: {full_action_space: true}
