"""Poses interpolated from a recording's metadata, and completed by the user's assumptions.

- A recorded value takes precedence over an assumed one. Every assumption adds to `Pose.errors`.
- The heading comes from the track only while the aircraft moves: a hovering aircraft may face any way.
"""

import cmath
import math
from array import array
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from skytally.geo.coordinates import LatLon, compute_offset_m
from skytally.schema.pose import Attitude, Pose, PoseErrors
from skytally.telemetry.assumptions import PoseAssumptions
from skytally.telemetry.vehicle_state import MAX_FIX_AGE_S

MAX_HOLD_S = 1.05
"""How long a sample applies where no other follows or precedes it: one interval of the slowest layout."""

# Standard deviations of what is assumed instead of recorded.
ASSUMED_PITCH_ERROR_DEG = 5.0
ASSUMED_HEADING_ERROR_DEG = 10.0
TRACK_HEADING_ERROR_DEG = 60.0  # a multirotor often flies sideways
AIRCRAFT_HEADING_ERROR_DEG = 5.0
ASSUMED_HEIGHT_ERROR_FRACTION = 0.15
GPS_ALTITUDE_ERROR_M = 15.0

_MIN_COURSE_SPEED_M_S = 1.0
_MIN_COURSE_DISTANCE_M = 3.0
_COURSE_HALF_WINDOW_S = 1.0
_COARSE_COURSE_HALF_WINDOW_S = 4.0
_MAX_COURSE_HALF_WINDOW_S = 10.0
_MAX_GROUND_HEIGHT_M = 1.0
_MAX_FOCAL_LENGTH_STEP = 1.2
"""A larger ratio between two samples is a switch of lens, which is not interpolated."""


class PoseProvider(Protocol):
    """Recorded telemetry."""

    def get_pose(self, time_s: float) -> Pose:
        """Return the pose at `time_s` on the telemetry's own clock. Calls are in ascending order of time."""


class Sample(NamedTuple):
    """One subtitle entry, or one still's metadata. An unknown value is NaN."""

    time_s: float = 0.0
    lat_deg: float = math.nan
    lon_deg: float = math.nan
    height_m: float = math.nan
    """Above the take-off point."""
    altitude_m: float = math.nan
    """Above mean sea level."""
    home_lat_deg: float = math.nan
    home_lon_deg: float = math.nan
    aircraft_yaw_deg: float = math.nan
    yaw_deg: float = math.nan
    """The camera's, in the earth frame, like `pitch_deg` and `roll_deg`."""
    pitch_deg: float = math.nan
    roll_deg: float = math.nan
    focal_length: float = math.nan
    """In image widths, including any digital zoom."""
    focal_length_error: float = math.nan
    """Its relative standard deviation. NaN if only its ratio to other samples' is reliable."""
    laser_range_m: float = math.nan


def build_sample_table(samples: Iterable[Sample]) -> "np.recarray":
    """Return `samples` as a record array with the fields of Sample, without holding them all as objects."""
    values = array("d")
    for sample in samples:
        values.extend(sample)
    return np.frombuffer(values, [(name, np.float64) for name in Sample._fields]).view(np.recarray)


def is_valid_fix(lat_deg: float, lon_deg: float) -> bool:
    """Return whether a position is in range and is not (0, 0), which cameras write without a GPS fix."""
    return abs(lat_deg) < 90 and abs(lon_deg) <= 180 and bool(lat_deg or lon_deg)


class RecordedTrack:
    """A `PoseProvider` for the sample `table`, which is in ascending order of time and not empty.

    `resolution_m` is the step to which coordinates are rounded. `is_synchronized` is True if each sample
    was taken at the exposure of a frame, as a still's is.
    """

    def __init__(
        self,
        table: "np.recarray",
        assumptions: PoseAssumptions,
        *,
        resolution_m: float = 0.0,
        is_synchronized: bool = False,
    ) -> None:
        self._rows = table.view(np.float64, np.ndarray).reshape(len(table), -1)
        self._times_s = np.array(table.time_s)
        self._table = table
        self._assumptions = assumptions
        self._resolution_m = resolution_m
        self._is_synchronized = is_synchronized
        self._interval_s = float(np.median(np.diff(self._times_s))) if len(table) > 1 else 0.0
        self._min_focal_length = float(np.fmin.reduce(table.focal_length))
        self._home = self._find_takeoff_position()
        """The take-off position, for samples that do not state one."""

    @property
    def end_s(self) -> float:
        return float(self._times_s[-1]) + self._interval_s

    def get_pose(self, time_s: float) -> Pose:
        """Return the pose at `time_s`, or one that states why there is no position."""
        sample, age_s, angle_step_deg = self._interpolate_sample(time_s)
        if age_s > MAX_HOLD_S:
            return Pose(no_position="the recording has no telemetry for this frame")
        if math.isnan(sample.lat_deg):
            return Pose(no_position="the recording has no GPS position for this frame")
        assumptions = self._assumptions
        speed_m_s, course = self._compute_motion(sample)
        timing_error_s = 0.0 if self._is_synchronized else max(age_s, self._interval_s / 2)
        height_m, height_error_m = _to_optional(sample.height_m, 2), 0.0
        if height_m is None and assumptions.flight_height_m is not None:
            height_m = assumptions.flight_height_m
            height_error_m = ASSUMED_HEIGHT_ERROR_FRACTION * height_m
        elif height_m is None and assumptions.takeoff_elevation_m is not None:
            height_m = _to_optional(sample.altitude_m - assumptions.takeoff_elevation_m, 2)
            height_error_m = GPS_ALTITUDE_ERROR_M
        gimbal, yaw_error_deg, pitch_error_deg = self._resolve_attitude(sample, course)
        hfov_deg, fov_error_deg = self._resolve_field_of_view(sample)
        errors = PoseErrors(
            position_m=round(math.hypot(self._resolution_m / math.sqrt(6), speed_m_s * timing_error_s), 1),
            height_m=round(height_error_m, 1),
            yaw_deg=round(math.hypot(yaw_error_deg, angle_step_deg.real / 2), 1),
            tilt_deg=round(math.hypot(pitch_error_deg, fov_error_deg, angle_step_deg.imag / 2), 1),
        )
        has_home = not math.isnan(sample.home_lat_deg)
        return Pose(
            lat_deg=round(sample.lat_deg, 7),
            lon_deg=round(sample.lon_deg, 7),
            height_m=height_m,
            gimbal=gimbal,
            altitude_m=None if height_m is not None else _to_optional(sample.altitude_m, 2),
            home=(sample.home_lat_deg, sample.home_lon_deg) if has_home else self._home,
            hfov_deg=hfov_deg,
            laser_range_m=_to_optional(sample.laser_range_m, 2),
            errors=None if errors == PoseErrors() else errors,
        )

    def list_limitations(self) -> list[str]:
        """Return what the samples lack, each as a clause that names the option which supplies it."""
        fixes, assumptions = self._table[~np.isnan(self._table.lat_deg)], self._assumptions
        if len(fixes) == 0:
            return ["it has no GPS fix, so finds get no position"]
        lacks_height = np.isnan(fixes.height_m) & (assumptions.flight_height_m is None)
        has_elevation = assumptions.terrain is not None or assumptions.takeoff_elevation_m is not None
        missing_options = {
            "height above take-off (--flight-height-m)": lacks_height & np.isnan(fixes.altitude_m),
            "ground elevation for its altitude (--terrain or --takeoff-elevation-m)": not has_elevation
            and lacks_height & ~np.isnan(fixes.altitude_m),
            "camera pitch (--mount-pitch-deg)": assumptions.mount_pitch_deg is None
            and np.isnan(fixes.pitch_deg),
            "unambiguous field of view (--hfov-deg)": assumptions.hfov_deg is None
            and np.isnan(fixes.focal_length + fixes.focal_length_error),
        }
        limitations = []
        if missing := [name for name, is_missing in missing_options.items() if np.any(is_missing)]:
            limitations.append(
                f"finds get only the aircraft's position where it has no {', no '.join(missing)}"
            )
        if assumptions.heading_deg is None and np.isnan(np.fmin(fixes.yaw_deg, fixes.aircraft_yaw_deg)).any():
            limitations.append(
                "it has no heading, so the camera is assumed to face along the track, and a hover gives only "
                "the aircraft's position (--heading-deg sets a constant heading)"
            )
            if not assumptions.forward_flight:
                limitations.append(
                    "only ground that is in view at every heading counts as covered, which is none unless "
                    "the camera points steeply down (--forward-flight states that it faced along the track)"
                )
        if assumptions.mount_pitch_deg is not None and not np.isnan(fixes.pitch_deg).any():
            limitations.append("its recorded camera pitch is used instead of --mount-pitch-deg")
        return limitations

    def _get_sample(self, index: int) -> Sample:
        return Sample(*self._rows[index].tolist())

    def _interpolate_sample(self, time_s: float) -> tuple[Sample, float, complex]:
        """Return the sample at `time_s`, its age if it is held, and the step in yaw + j × pitch around it."""
        index = int(self._times_s.searchsorted(time_s, "right"))
        start = self._get_sample(max(index - 1, 0))
        end = self._get_sample(min(index, len(self._rows) - 1))
        interval_s = end.time_s - start.time_s
        nearest = start if time_s - start.time_s <= end.time_s - time_s else end
        if self._is_synchronized or not 0 < interval_s <= MAX_FIX_AGE_S:
            return nearest, abs(time_s - nearest.time_s), 0j
        fraction, values, steps = (time_s - start.time_s) / interval_s, {}, {}
        is_zooming = abs(math.log(end.focal_length / start.focal_length)) < math.log(_MAX_FOCAL_LENGTH_STEP)
        for name, first, last in zip(Sample._fields, start, end, strict=True):
            is_held = name.startswith("home") or (name == "focal_length" and not is_zooming)
            if not (is_held or math.isnan(last - first)):
                is_angle = name.endswith("_deg")
                steps[name] = math.remainder(last - first, 360) if is_angle else last - first
                value = first + steps[name] * fraction
                values[name] = math.remainder(value, 360) if is_angle else value
        if abs(steps.get("roll_deg", 0.0)) > 90:  # at nadir, a gimbal flips its yaw and roll together by 180°
            values["yaw_deg"], values["roll_deg"], steps["yaw_deg"] = nearest.yaw_deg, nearest.roll_deg, 0.0
        yaw_step_deg = steps.get("yaw_deg", steps.get("aircraft_yaw_deg", 0.0))
        return nearest._replace(**values), 0.0, complex(yaw_step_deg, steps.get("pitch_deg", 0.0))

    def _compute_motion(self, sample: Sample) -> tuple[float, tuple[float, float] | None]:
        """Return the ground speed at `sample` in m/s, and the course with its error in degrees if moving."""
        is_coarse = self._resolution_m > _MIN_COURSE_DISTANCE_M
        half_window_s = _COARSE_COURSE_HALF_WINDOW_S if is_coarse else _COURSE_HALF_WINDOW_S
        half_window_s = min(max(half_window_s, 1.5 * self._interval_s), _MAX_COURSE_HALF_WINDOW_S)
        first = self._get_sample(int(self._times_s.searchsorted(sample.time_s - half_window_s)))
        last = self._get_sample(int(self._times_s.searchsorted(sample.time_s + half_window_s, "right")) - 1)
        legs = [
            (compute_offset_m(start[1:3], end[1:3]), end.time_s - start.time_s)
            for start, end in ((first, sample), (sample, last))
            if end.time_s > start.time_s and not math.isnan(start.lat_deg + end.lat_deg)
        ]
        if not legs:
            return 0.0, None
        offset_m = sum(leg_m for leg_m, _ in legs)
        speed_m_s = sum(abs(leg_m) for leg_m, _ in legs) / sum(duration_s for _, duration_s in legs)
        long_legs = [leg for leg in legs if leg[1] >= half_window_s / 2]
        is_hovering = any(abs(leg_m) < _MIN_COURSE_SPEED_M_S * duration_s for leg_m, duration_s in long_legs)
        if is_hovering or abs(offset_m) < max(_MIN_COURSE_DISTANCE_M, 1.5 * self._resolution_m):
            return speed_m_s, None
        turn_rad = cmath.phase(long_legs[1][0] / long_legs[0][0]) if len(long_legs) == 2 else 0.0
        error_rad = math.hypot(turn_rad / 2, self._resolution_m / math.sqrt(6) / abs(offset_m))
        is_forward = self._assumptions.forward_flight
        base_error_deg = ASSUMED_HEADING_ERROR_DEG if is_forward else TRACK_HEADING_ERROR_DEG
        error_deg = math.hypot(base_error_deg, math.degrees(error_rad))
        return speed_m_s, (math.degrees(cmath.phase(offset_m)), error_deg)

    def _resolve_attitude(
        self, sample: Sample, course: tuple[float, float] | None
    ) -> tuple[Attitude | None, float, float]:
        """Return the camera's attitude, if it is known, with its yaw and pitch errors in degrees."""
        yaw = _select_known(
            (sample.yaw_deg, 0.0),
            (sample.aircraft_yaw_deg, AIRCRAFT_HEADING_ERROR_DEG),
            (self._assumptions.heading_deg, ASSUMED_HEADING_ERROR_DEG),
            course or (None, 0.0),
        )
        pitch = _select_known(
            (sample.pitch_deg, 0.0), (self._assumptions.mount_pitch_deg, ASSUMED_PITCH_ERROR_DEG)
        )
        if yaw is None or pitch is None:
            return None, 0.0, 0.0
        roll_deg = _to_optional(sample.roll_deg, 2) or 0.0
        return Attitude(round(yaw[0] % 360, 2), round(pitch[0], 2), roll_deg), yaw[1], pitch[1]

    def _resolve_field_of_view(self, sample: Sample) -> tuple[float | None, float]:
        """Return the horizontal field of view, if known, and the error at the image's edge, in degrees."""
        if (widest_deg := self._assumptions.hfov_deg) is not None:
            zoom = _to_optional(sample.focal_length / self._min_focal_length, 4) or 1.0
            return round(2 * math.degrees(math.atan(math.tan(math.radians(widest_deg) / 2) / zoom)), 2), 0.0
        if math.isnan(sample.focal_length + sample.focal_length_error):
            return None, 0.0
        hfov_rad = 2 * math.atan(0.5 / sample.focal_length)
        error_rad = sample.focal_length_error * math.sin(hfov_rad) / 2
        return round(math.degrees(hfov_rad), 2), math.degrees(error_rad)

    def _find_takeoff_position(self) -> LatLon | None:
        """Return the first fix if the aircraft is then stationary at the take-off height."""
        first = self._get_sample(int(np.isnan(self._table.lat_deg).argmin()))
        is_on_ground = abs(first.height_m) <= _MAX_GROUND_HEIGHT_M and not math.isnan(first.lat_deg)
        if is_on_ground and not self._is_synchronized and self._compute_motion(first)[1] is None:
            return first.lat_deg, first.lon_deg
        return None


def _select_known(*candidates: tuple[float | None, float]) -> tuple[float, float] | None:
    """Return the first (value, error) of `candidates` whose value is neither None nor NaN."""
    return next(((v, error) for v, error in candidates if v is not None and not math.isnan(v)), None)


def _to_optional(value: float, decimal_count: int) -> float | None:
    return None if math.isnan(value) else round(value, decimal_count)


def compute_equivalent_width_mm(image_size: tuple[int, int]) -> float:
    """Return the width that an image of `image_size` pixels has on a sensor with the 35 mm diagonal.

    An image that is more elongated than 3:2 is a crop, which keeps the long side of a 4:3 or 3:2 sensor.
    """
    width, height = image_size
    if max(image_size) > 1.51 * min(image_size):
        return 35.0 * width / max(image_size)
    return math.hypot(36, 24) * width / math.hypot(width, height)
