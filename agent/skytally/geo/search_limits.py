"""The ground speed and lane spacing at which the footprints of a search pattern just touch."""

from typing import NamedTuple

import shapely

from skytally.geo.coordinates import compute_offset_m
from skytally.geo.geolocation import ImageSize, compute_footprint
from skytally.schema.pose import Attitude, CameraModel, Pose

_EDGE_TOLERANCE_M = 0.05
"""Exceeds the rounding of a footprint's vertices."""


class SearchLimits(NamedTuple):
    """The limits over level ground, with no overlap: at both, each point is in one processed frame."""

    max_ground_speed_m_s: float
    max_lane_spacing_m: float


def compute_search_limits(
    camera_model: CameraModel, image_size: ImageSize, height_m: float, frames_per_second: float
) -> SearchLimits | None:
    """Return the limits at `height_m` above ground, or None if the camera covers no ground.

    The lane is as wide as the footprint's rear edge, which is its narrowest if the camera looks ahead.
    """
    pose = Pose(0.0, 0.0, height_m, Attitude(0.0))
    offsets_m = [
        compute_offset_m((0, 0), point) for point in compute_footprint(pose, camera_model, image_size)
    ]
    if len(offsets_m) < 3:
        return None
    footprint = shapely.Polygon([(offset_m.imag, offset_m.real) for offset_m in offsets_m])
    _, rear_m, _, front_m = footprint.bounds
    half_width_m = max(offset.imag for offset in offsets_m if offset.real < rear_m + _EDGE_TOLERANCE_M)
    lane_edge_m = half_width_m - _EDGE_TOLERANCE_M
    length_m = footprint.intersection(
        shapely.LineString([(lane_edge_m, rear_m), (lane_edge_m, front_m)])
    ).length
    return SearchLimits(length_m * frames_per_second, 2 * half_width_m)
