"""Creates a flight's track points, by capture time, so that the track does not depend on processing speed.

A point is due after a second, and sooner if the footprint has moved so that ground would otherwise be missed.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray

from skytally.geo.coordinates import LatLon, compute_offset_m
from skytally.geo.elevation import ElevationModel
from skytally.geo.footprint import compute_view_footprint
from skytally.geo.geolocation import CameraView, build_camera_view, compute_footprint
from skytally.schema.pose import CameraModel, Pose
from skytally.schema.records import Frame, GroundView, TrackPoint

MAX_INTERVAL_S = 1.0
MIN_INTERVAL_S = 0.2
MAX_MISSED_FRACTION = 0.03
"""The swept ground that two consecutive footprints may omit, as a fraction of the area of one."""
MAX_LIVE_POINTS_PER_S = 2.0
MAX_LIVE_BURST = 30
"""A token bucket limits the points of a live source, which share the radio link with the alerts."""
TRUNCATED_FAULT = (
    "The camera's view reached a void or the edge of the terrain file: that ground is not covered."
)

_TIME_TOLERANCE_S = 0.005


class TrackRecorder:
    """Passes the track points of one leg to `on_point`. `camera_model` is that of the flight's header."""

    def __init__(
        self,
        camera_model: CameraModel | None,
        terrain: ElevationModel | None,
        on_point: Callable[[TrackPoint], None],
        *,
        is_live: bool,
    ) -> None:
        self.fault = ""
        """Why the latest footprint is incomplete, or an empty string."""
        self._camera_model = camera_model
        self._terrain = terrain
        self._on_point = on_point
        self._is_live = is_live
        self._pending_frame: Frame | None = None
        self._frame_count = 0
        self._recorded_s: float | None = None
        self._recorded_footprint: list[LatLon] = []
        """That of the latest point on flat ground, which is cheap enough to compare with later frames."""
        self._compared_s = 0.0
        self._token_count = float(MAX_LIVE_BURST)

    def add_frame(self, frame: Frame) -> None:
        """Count the processed `frame`, and record a track point for it if one is due."""
        if _get_position(frame.pose) is None:
            self.flush_frame()
            return
        if frame.region:  # its footprint cannot represent that of another frame
            self.flush_frame()
        if (pending := self._pending_frame) and (
            frame.reference_pass != pending.reference_pass or abs(frame.at_s - pending.at_s) > MAX_INTERVAL_S
        ):
            self.flush_frame()
        self._pending_frame = frame
        self._frame_count += 1
        if frame.region or self._is_point_due(frame):
            self.flush_frame()

    def flush_frame(self) -> None:
        """Record the latest frame, unless it already has a track point."""
        frame, self._pending_frame = self._pending_frame, None
        if frame is None or frame.pose is None:
            return
        seen = self._recorded_footprint = compute_footprint(frame.pose, self._camera_model, frame.size)
        hidden: list[list[LatLon]] = []
        is_truncated = False
        view = build_camera_view(frame.pose, self._camera_model, frame.size, self._terrain)
        if isinstance(view, CameraView) and (view.terrain or frame.region):
            seen, hidden, is_truncated = compute_view_footprint(view, frame.size, frame.region)
        if frame.region:
            self._recorded_footprint = []  # so that the next whole frame gets a point
        self.fault = TRUNCATED_FAULT if is_truncated else ""
        ground_view = GroundView(
            frame=frame.frame,
            frame_count=self._frame_count,
            size=frame.size,
            pose=frame.pose,
            region=frame.region,
            hidden=hidden,
            reference_pass=frame.reference_pass,
            sharpness=frame.sharpness,
        )
        elapsed_s = 0.0 if self._recorded_s is None else abs(frame.at_s - self._recorded_s)
        self._token_count = min(self._token_count + elapsed_s * MAX_LIVE_POINTS_PER_S, MAX_LIVE_BURST) - 1
        self._frame_count, self._recorded_s, self._compared_s = 0, frame.at_s, frame.at_s
        self._record_point(frame.pose, frame.at_s, seen, ground_view)

    def record_position(self, pose: Pose | None, time_s: float) -> None:
        """Record a point without a footprint at `pose`, for a time when no frame is being processed."""
        self.flush_frame()
        if pose:
            self._record_point(pose, round(time_s, 3), [], None)

    def _record_point(self, pose: Pose, time_s: float, seen: list[LatLon], view: GroundView | None) -> None:
        if position := _get_position(pose):
            lat_deg, lon_deg = position
            self._on_point(
                TrackPoint(
                    lat_deg=lat_deg,
                    lon_deg=lon_deg,
                    height_m=pose.height_m,
                    seen=seen,
                    at_s=time_s,
                    view=view,
                )
            )

    def _is_point_due(self, frame: Frame) -> bool:
        if self._recorded_s is None:
            return True
        elapsed_s = frame.at_s - self._recorded_s
        if not 0 <= elapsed_s < MAX_INTERVAL_S - _TIME_TOLERANCE_S:
            return True
        # Stills can share a timestamp.
        if 0 < frame.at_s - self._compared_s < MIN_INTERVAL_S - _TIME_TOLERANCE_S:
            return False
        if self._is_live and self._token_count + elapsed_s * MAX_LIVE_POINTS_PER_S < 1:
            return False
        self._compared_s = frame.at_s
        footprint = compute_footprint(frame.pose, self._camera_model, frame.size)
        return _is_ground_missed(self._recorded_footprint, footprint)


def _get_position(pose: Pose | None) -> LatLon | None:
    return (
        None if pose is None or pose.lat_deg is None or pose.lon_deg is None else (pose.lat_deg, pose.lon_deg)
    )


def _is_ground_missed(previous: list[LatLon], current: list[LatLon]) -> bool:
    """Return whether the ground between two convex footprints is, or is about to be, left out of both."""
    if not (previous and current):
        return bool(previous or current)
    polygons: list[NDArray[np.float32]] = [
        np.array([compute_offset_m(previous[0], vertex) for vertex in footprint], np.complex64)
        .view(np.float32)
        .reshape(-1, 2)
        for footprint in (previous, current)
    ]
    previous_m2, current_m2 = map(cv2.contourArea, polygons)
    overlap_m2, _ = cv2.intersectConvexConvex(polygons[0], polygons[1])
    swept_m2 = cv2.contourArea(cv2.convexHull(np.concatenate(polygons)))
    new_m2, missed_m2 = swept_m2 - previous_m2, swept_m2 - (previous_m2 + current_m2 - overlap_m2)
    is_overlap_small = overlap_m2 < 0.5 * min(previous_m2, current_m2)
    return is_overlap_small or (new_m2 > 0.05 * previous_m2 and missed_m2 > MAX_MISSED_FRACTION * new_m2)
