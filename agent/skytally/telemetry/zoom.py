"""The search camera's field of view, from the zoom that a camera reports.

A camera that is zoomed by an unknown factor has no field of view: the wide one would mark too much ground.
"""

import math
from collections import defaultdict

from skytally.telemetry.settings import NO_CAMERA_ID, CameraSettings
from skytally.telemetry.time_series import TimeSeries

MAX_HFOV_AGE_S = 5.0
_MIN_HFOV_DEG, _MAX_HFOV_DEG = 0.1, 170.0
_MAX_UNZOOMED_PERCENT = 0.1


class _CameraReports:
    def __init__(self) -> None:
        self.hfov_deg = TimeSeries[float](MAX_HFOV_AGE_S)
        self.has_hfov = False
        self.zoom_percent = TimeSeries[float](math.inf)  # cameras may send it only when it changes


class ZoomTracker:
    """The zoom reports of each camera, by the autopilot's camera number or by component ID."""

    def __init__(self, settings: CameraSettings) -> None:
        self._settings = settings
        self._reports_by_id = defaultdict[int, _CameraReports](_CameraReports)

    def add_hfov(self, time_s: float, camera_id: int, hfov_deg: float, is_measured: bool) -> None:
        """Record `hfov_deg`. Unless `is_measured`, it is a constant that does not follow the zoom."""
        if _MIN_HFOV_DEG <= hfov_deg <= _MAX_HFOV_DEG:
            reports = self._reports_by_id[camera_id]
            reports.hfov_deg.add_sample(time_s, hfov_deg)
            reports.has_hfov = is_measured

    def add_zoom(self, time_s: float, camera_id: int, zoom_percent: float) -> None:
        """Record `zoom_percent`, which is linear from 1× to the maximum. NaN means unknown."""
        if 0 <= zoom_percent <= 100:
            self._reports_by_id[camera_id].zoom_percent.add_sample(time_s, zoom_percent)

    def is_zoomed(self, time_s: float, camera_id: int) -> bool:
        reports = self._reports_by_id.get(camera_id)
        return reports is not None and (reports.zoom_percent.get_value(time_s) or 0) > _MAX_UNZOOMED_PERCENT

    def get_hfov_deg(self, time_s: float, has_other_payload: bool) -> float | str | None:
        """Return the field of view at `time_s`, None if `--hfov-deg` applies, or why it is unknown."""
        camera_ids = sorted(
            camera_id
            for camera_id, reports in self._reports_by_id.items()
            if reports.has_hfov or self.is_zoomed(time_s, camera_id)
        )
        camera_id = self._settings.camera_id
        if not camera_ids or camera_id == NO_CAMERA_ID:
            return None
        choices = f"set --camera-id to {' or '.join(map(str, camera_ids))}, or to {NO_CAMERA_ID} for none"
        if camera_id is None:
            if len(camera_ids) > 1 or has_other_payload:
                return f"the search camera's zoom is not identified: {choices}"
            camera_id = camera_ids[0]
        return self._compute_hfov_deg(time_s, camera_id) if camera_id in camera_ids else None

    def _compute_hfov_deg(self, time_s: float, camera_id: int) -> float | str:
        reports, wide_hfov_deg = self._reports_by_id[camera_id], self._settings.hfov_deg
        if reports.has_hfov:
            hfov_deg = reports.hfov_deg.get_value(time_s)
            return round(hfov_deg, 2) if hfov_deg else f"camera {camera_id} stopped reporting its zoom"
        if self._settings.max_zoom is None or wide_hfov_deg is None:
            return f"camera {camera_id} is zoomed by an unknown factor: set --max-zoom and --hfov-deg"
        factor = 1 + (self._settings.max_zoom - 1) * (reports.zoom_percent.get_value(time_s) or 0) / 100
        return round(2 * math.degrees(math.atan(math.tan(math.radians(wide_hfov_deg) / 2) / factor)), 2)
