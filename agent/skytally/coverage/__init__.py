"""Coverage and the probability of detection (POD), computed on the ground from flight records."""
