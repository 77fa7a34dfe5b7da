"""Elevation files: SRTM tiles, GeoTIFFs, and the prepared form that the aircraft memory-maps."""
