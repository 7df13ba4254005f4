"""All speed code, and the only user of Paddle's private API. Importing the package loads no Paddle."""
