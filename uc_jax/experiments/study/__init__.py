"""A grid of networks, or a table of trained ones, with their measures and scores."""
