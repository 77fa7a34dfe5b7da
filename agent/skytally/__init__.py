"""Skytally: an on-board evaluation agent for search drones."""

import logging
import os

__version__ = "0.4.0"

logging.getLogger(__name__).addHandler(logging.NullHandler())

# These libraries read their environment variables at import, so the variables are set before any import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", "250000000")
# OpenCV would print a failing GStreamer pipeline with its password. Set the variable to debug one.
os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
