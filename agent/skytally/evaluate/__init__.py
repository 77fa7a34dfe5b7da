"""Offline evaluation of detections against labels."""
