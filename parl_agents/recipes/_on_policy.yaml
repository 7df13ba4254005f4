# What a recipe extends unless it names another.
extends: _shared
family: parl_agents.families:OnPolicyFamily
sections:
  default:
    stagger_episodes: true
  continuous:
    normalize_observations: true
    scale_rewards: true
    entropy_coeff: 0.0
  grid:
    encoder: grid
  # These are tuned in lockstep.
  mujoco: &lockstep
    stagger_episodes: false
  classic: *lockstep
  atari: *lockstep
search:
  gamma: [0.9, 0.95, 0.98, 0.99, 0.995]
