"""Geodesy and the geolocation of detections. Pure: no I/O and no clock."""
