"""The classes Model, Algorithm and Agent, and the weights that they exchange and save."""
