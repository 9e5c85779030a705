"""A series of checkpoints: their order, and what has been measured of them."""
