"""The detections of one frame, geolocated and stored as columns."""

import math

import numpy as np

from skytally.geo.coordinates import LatLon, compute_offset_m
from skytally.geo.elevation import ElevationModel
from skytally.geo.geolocation import CameraView, ComplexPoints, build_camera_view, build_fallback_position
from skytally.metrics.boxes import Detections, FloatArray, compute_area, compute_centre
from skytally.schema.pose import GeoPosition
from skytally.schema.records import Find, FlightHeader, Frame, SpotCheckRequest

MANUAL_LABEL_SCORE = math.inf
"""The score of a box that the crew drew, so that no detection replaces its crop."""

_TRUNCATION_MARGIN_PX = 2.0
_FALLBACK_RADIUS_M = 1e9
_NAN_POSITION = complex(math.nan, math.nan)


class LocalTangentPlane:
    """Coordinates in metres, north + j × east, whose origin is the first position that is projected."""

    def __init__(self) -> None:
        self._origin: LatLon | None = None

    def project_point(self, point: LatLon) -> complex:
        self._origin = self._origin or point
        return compute_offset_m(self._origin, point)

    def project_position(self, position: GeoPosition | None) -> tuple[complex, float]:
        """Return `position` encoded as `Observations.position_m` and `Observations.error_radius_m` are."""
        if position is None or position.radius_m is None:
            return _NAN_POSITION, _FALLBACK_RADIUS_M if position else math.inf
        return self.project_point((position.lat_deg, position.lon_deg)), position.radius_m


class Observations:
    """Geolocates the centre of each detection of a frame. Each array has one row per detection."""

    position_m: ComplexPoints
    """On the tangent plane. NaN if not geolocated: the aircraft's position does not identify an object."""
    error_radius_m: FloatArray
    """`_FALLBACK_RADIUS_M` if only the aircraft's position is known, and infinite if none is."""
    nadir_m = _NAN_POSITION
    """The camera's position on the tangent plane."""

    def __init__(
        self,
        detections: Detections,
        frame: Frame | SpotCheckRequest,
        header: FlightHeader,
        plane: LocalTangentPlane,
        terrain: ElevationModel | None = None,
    ) -> None:
        self._detections, self._frame, self._class_names = detections, frame, header.classes
        self.class_id = detections.class_id
        self.centre_px: ComplexPoints = compute_centre(detections.xyxy) @ np.array([1, 1j])
        self.size_px = np.sqrt(np.maximum(compute_area(detections.xyxy), 1.0))
        edge_distance_px = np.minimum(detections.xyxy[:, :2], frame.size - detections.xyxy[:, 2:])
        is_truncated = np.minimum(*edge_distance_px.T) < _TRUNCATION_MARGIN_PX
        self.crop_quality = np.where(is_truncated, detections.score / 2, detections.score)

        self._view_or_reason = view = build_camera_view(frame.pose, header.lens, frame.size, terrain)
        if isinstance(view, CameraView):
            self._nadir_offset_m, self._radius_m = view.geolocate_pixels(self.centre_px)
            self.nadir_m = plane.project_point(view.nadir)
            self.position_m = self.nadir_m + self._nadir_offset_m
            self.error_radius_m = np.fmin(self._radius_m, _FALLBACK_RADIUS_M)
        else:
            position_m, error_radius_m = plane.project_position(build_fallback_position(frame.pose, view))
            self.position_m = np.full(len(detections), position_m)
            self.error_radius_m = np.full(len(detections), error_radius_m)

    def __len__(self) -> int:
        return len(self._detections)

    @property
    def view(self) -> CameraView | None:
        return self._view_or_reason if isinstance(self._view_or_reason, CameraView) else None

    def build_find(self, row: int, find_id: int, observation_count: int) -> Find:
        """Return the find record for the detection at index `row`."""
        view = self._view_or_reason
        position: GeoPosition | None
        if isinstance(view, CameraView):
            position = view.build_position(self._nadir_offset_m.item(row), self._radius_m.item(row))
            no_position_reason = ""
        else:
            position = build_fallback_position(self._frame.pose, view)
            no_position_reason = "" if position else view
        score = self._detections.score.item(row)
        return Find(
            find=find_id,
            name=self._class_names[self.class_id[row]],
            score=None if score == MANUAL_LABEL_SCORE else score,
            frame=self._frame.frame,
            xyxy=tuple(self._detections.xyxy[row].tolist()),
            sightings=observation_count,
            place=position,
            no_place=no_position_reason,
            origin=self._frame.origin,
        )
