# A small study, to try `parl-agents study` and `report`. Its runs are too short to compare the algorithms.
algorithms: [ppo, dqn]
envs: [CartPole-v1, Acrobot-v1, MountainCar-v0]
seeds: 3
settings:
  steps: 8192
  num_envs: 4
  checkpoint_seconds: 0.5
