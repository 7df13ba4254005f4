# What a recipe extends unless it names another.
extends: _shared
layers:
  default:
    stagger_episodes: true
  continuous:
    normalize_observations: true
    scale_rewards: true
    entropy_coeff: 0.0
  # These are tuned in lockstep.
  mujoco: &lockstep
    stagger_episodes: false
  classic: *lockstep
  atari: *lockstep
