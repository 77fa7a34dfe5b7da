"""Tracks detections across frames into one geolocated find per object. Pure: no I/O and no clock."""
