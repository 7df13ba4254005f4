"""The vocabulary: Model, Algorithm and Agent."""
