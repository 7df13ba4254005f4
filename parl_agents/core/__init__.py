"""The vocabulary: Model, Algorithm, Agent and Rollout."""
