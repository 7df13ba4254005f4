"""Holds all speed code, and is the only user of Paddle's private API. Importing it loads no Paddle."""
