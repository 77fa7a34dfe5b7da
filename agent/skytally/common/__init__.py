"""Utilities that every layer may use: errors, atomic files, the wall clock, names, progress and logging."""
