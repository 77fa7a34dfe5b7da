"""Telemetry from the flight controller or a GPS receiver. Nothing here commands the vehicle."""
