"""Dataset splits that keep each flight in one partition, and leakage checks of existing splits."""
