"""Threshold selection on validation flights, with leakage checks."""
