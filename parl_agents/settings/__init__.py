"""Every setting, with its type, range and meaning. Nothing here imports Paddle."""
