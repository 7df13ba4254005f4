# What a recipe extends unless it names another.
extends: _shared
layers:
  continuous:
    normalize_observations: true
    scale_rewards: true
    entropy_coeff: 0.0
