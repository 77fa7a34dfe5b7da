"""A simulated thermal search flight, rendered frame by frame with its ground truth."""
