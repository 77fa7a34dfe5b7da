"""Geolocates a single pixel through the same code path as the find tracker."""

from types import SimpleNamespace

from skytally.metrics.boxes import Detections
from skytally.schema.records import Frame
from skytally.tracking.observations import LocalTangentPlane, Observations


def geolocate_pixel(pose, camera_model, image_size, pixel, terrain=None):
    """Return the position of a find centred on `pixel` (x, y), or None if `pose` has no position."""
    frame = Frame(frame=1, at_s=0.0, size=image_size, candidates=[(0, 1.0, *pixel, *pixel)], pose=pose)
    header = SimpleNamespace(classes=["person"], lens=camera_model)
    observations = Observations(
        Detections.from_candidates(frame.candidates), frame, header, LocalTangentPlane(), terrain
    )
    return observations.build_find(row=0, find_id=1, observation_count=1).place
