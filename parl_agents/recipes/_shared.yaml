# Sections that every algorithm has. An algorithm's own section of the same name wins.
sections:
  pixels:
    frame_normalization: scale
  atari:
    encoder: small
    precision: mixed
    frame_size: 42
    frame_normalization: mean
    normalize_observations: false
    clip_rewards: true
    terminal_on_life_loss: true
  # As in PARL, a user's model gets frames from 0 to 255 and scales them itself.
  own-model:
    frame_normalization: none
# What `tune` searches. An algorithm's own entries come on top.
search:
  learning_rate: {low: 5.0e-5, high: 1.0e-2, log: true}
