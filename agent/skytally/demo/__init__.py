"""Runs the complete system on one machine with a simulated flight."""
