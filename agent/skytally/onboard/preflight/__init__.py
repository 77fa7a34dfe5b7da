"""Preflight checks: go or no-go, with the same settings as the flight.

- Every check runs even if an earlier one fails, so that all faults can be fixed at once.
- A component that is not configured, or that cannot be checked here, is a caution and never a pass.
"""
