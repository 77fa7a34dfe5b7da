"""Measures the view change between two frames of a recording, from their poses and their images.

The larger of the two applies, so neither wrong telemetry nor a misleading image causes frames to be skipped.
Where the images do not register, only a pose with measured camera angles is trusted.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from skytally.camera.source import CapturedFrame, SeekableSource
from skytally.estimation.drift_monitor import compute_image_statistics
from skytally.geo.geolocation import CameraView, ImageSize, build_camera_view
from skytally.geo.heights import HeightResolver
from skytally.geo.view_change import compute_relief_factor, compute_view_change, has_measured_attitude
from skytally.onboard.run_context import RunContext
from skytally.schema.pose import Pose
from skytally.tracking.registration import ImageFeatures, Registration, extract_features, register_features

MAX_DWELL_S = 10.0
"""However slowly the view moves, it counts as replaced within this time, because people move too."""
HOVER_DWELL_S = 3.2
"""The same for a stationary image: a person can run through it, or it can be a pattern fixed to the lens."""
MAX_LOOK_INTERVAL_S = 3.9
"""Even when it is extended to a key frame, the interval stays below a gap in the track."""
_MAX_HOVER_CHANGE_PER_S = 0.03
_POSE_INTERVAL_S = 0.5


@dataclass(frozen=True, slots=True)
class Probe:
    """A decoded frame, and what is needed to compare it with another."""

    capture: CapturedFrame
    features: ImageFeatures
    sharpness: float
    view: CameraView | None

    @property
    def has_measured_view(self) -> bool:
        return self.view is not None and has_measured_attitude(self.view)


class ViewMeter:
    """Compares frames of `source`, with the camera model and the terrain of `context`."""

    def __init__(self, context: RunContext, source: SeekableSource, look_count: int) -> None:
        settings = context.settings
        self._source, self._lens, self._terrain = source, context.header.lens, context.terrain
        self._heights = HeightResolver(self._terrain, settings.takeoff_elevation_m, settings.max_slope_deg)
        self._max_dwell_s = min(MAX_DWELL_S, MAX_LOOK_INTERVAL_S * look_count)
        self._build_view(source.get_pose(1), (1, 1))  # the first pose may be the take-off point

    def create_probe(self, capture: CapturedFrame) -> Probe:
        _, sharpness = compute_image_statistics(capture.pixels)
        view = self._build_view(capture.pose, capture.size)
        return Probe(capture, extract_features(capture.pixels), sharpness, view)

    def measure_change(self, previous: Probe, current: Probe) -> tuple[float, Registration | None]:
        """Return the view change, which is infinite if it is unknown, and the images' registration."""
        registration = register_features(previous.features, current.features)
        elapsed_s = current.capture.captured_s - previous.capture.captured_s
        views = self._list_views(previous, current)
        pose_change = sum(compute_view_change(*pair, current.capture.size) for pair in pairwise(views))
        if registration:
            image_change, min_change = registration.view_change, registration.min_view_change
        elif views and all(map(has_measured_attitude, views)):
            image_change, min_change = pose_change * compute_relief_factor(views[0]), pose_change
        else:
            return math.inf, None
        dwell_s = HOVER_DWELL_S if min_change < _MAX_HOVER_CHANGE_PER_S * elapsed_s else self._max_dwell_s
        return max(image_change, pose_change, elapsed_s / dwell_s), registration

    def _list_views(self, previous: Probe, current: Probe) -> list[CameraView]:
        """Return views from `previous` to `current`, which reveal a swing. Empty if one is unknown."""
        first, last = previous.capture, current.capture
        if previous.view is None or current.view is None or first.size != last.size:
            return []
        step_count = min(
            round((last.captured_s - first.captured_s) / _POSE_INTERVAL_S), last.number - first.number
        )
        numbers = np.linspace(first.number, last.number, max(step_count, 1) + 1)[1:-1].astype(int).tolist()
        views = [self._build_view(self._source.get_pose(number), last.size) for number in numbers]
        return [previous.view, *filter(None, views), current.view] if all(views) else []

    def _build_view(self, pose: Pose | None, size: ImageSize) -> CameraView | None:
        view = build_camera_view(pose and self._heights.complete_pose(pose), self._lens, size, self._terrain)
        return view if isinstance(view, CameraView) else None
