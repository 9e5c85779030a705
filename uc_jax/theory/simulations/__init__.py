"""Toy problems with exact answers, on which `uc-jax theory` checks the bounds. Not public."""
