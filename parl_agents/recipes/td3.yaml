extends: _control
algorithm: parl_agents.algorithms:TD3
settings: parl_agents.settings:TD3Settings
sections:
  default:
    exploration_noise: 0.4
  # A faster actor settles on its first find, such as a cheetah that runs on its back.
  many-actions:
    learning_starts: 10_000
    learning_rate: 3.0e-4
    critic_learning_rate: 1.0e-3
    exploration_noise: 0.2
