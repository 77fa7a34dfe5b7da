"""Post-flight audit: verify a flight log, recompute its metrics and write reports."""
