"""Spot-check sampling, estimates with confidence intervals, and the verdict. No I/O and no clock."""
