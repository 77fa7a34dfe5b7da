"""Replay a ground station's MAVLink log (.tlog) through the live protocol handling.

A record is an 8-byte Unix time in microseconds and one packet. The file is read as the recording advances,
so the memory use does not depend on its length.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from skytally.common.errors import InputError
from skytally.geo.coordinates import compute_offset_m
from skytally.schema.pose import Pose, PoseErrors
from skytally.telemetry.assumptions import PoseAssumptions
from skytally.telemetry.mavlink import MavlinkSession
from skytally.telemetry.vehicle_state import VehicleState

logger = logging.getLogger(__name__)

SYNCHRONIZATION_ERROR_S = 0.5
"""The standard deviation of an offset that a user reads from the video, plus the radio's latency."""

_LOOKAHEAD_S = 1.0
_CHUNK_BYTES = 1 << 16
_TIMESTAMP_BYTES = 8
_MAX_RECORD_BYTES = _TIMESTAMP_BYTES + 280
_OVERHEAD_BYTES_BY_MARKER = {0xFE: 8, 0xFD: 12}
_SIGNATURE_BYTES = 13
_MAX_TIME_STEP_S = 86_400.0
_MAX_UNIX_TIME_S = 2.0**32


class TlogReplay:
    """A `PoseProvider` for the log at `path`, timed from its first packet.

    Raises InputError if the file is unreadable or has no position.
    """

    def __init__(self, path: Path, assumptions: PoseAssumptions) -> None:
        self._path, self._assumptions = path, assumptions
        self._vehicle, self._session = self._create_session()
        self._packets = _read_packets(path)
        self._replayed_s = -math.inf
        if not any(vehicle.fixes.latest_time_s > -math.inf for _, vehicle in self._scan_states()):
            raise InputError(f"{path}: not a MAVLink telemetry log with an autopilot's GPS position")
        self.end_s = max(time_s for time_s, _ in _read_packets(path))

    def get_pose(self, time_s: float) -> Pose:
        """Return the pose at `time_s`, with the error that SYNCHRONIZATION_ERROR_S causes in it."""
        while self._replayed_s < time_s + _LOOKAHEAD_S:
            self._replayed_s, packet = next(self._packets, (math.inf, b""))
            self._session.feed_bytes(packet, self._replayed_s)
        pose = self._vehicle.get_pose(time_s)
        if pose.lat_deg is None or pose.lon_deg is None:
            is_covered = 0 <= time_s <= self.end_s
            return pose if is_covered else Pose(no_position="the recording has no telemetry for this frame")
        later, errors = self._vehicle.get_pose(time_s + SYNCHRONIZATION_ERROR_S), pose.errors or PoseErrors()
        distance_m = yaw_step_deg = tilt_step_deg = 0.0
        if later.lat_deg is not None and later.lon_deg is not None:
            distance_m = abs(compute_offset_m((pose.lat_deg, pose.lon_deg), (later.lat_deg, later.lon_deg)))
        if (first := pose.gimbal or pose.aircraft) and (last := later.gimbal or later.aircraft):
            yaw_step_deg = math.remainder(last.yaw_deg - first.yaw_deg, 360)
            roll_step_deg = math.remainder(last.roll_deg - first.roll_deg, 360)
            tilt_step_deg = math.hypot(last.pitch_deg - first.pitch_deg, roll_step_deg)
        errors = PoseErrors(
            round(math.hypot(errors.position_m, distance_m), 1),
            errors.height_m,
            round(math.hypot(errors.yaw_deg, yaw_step_deg), 1),
            round(math.hypot(errors.tilt_deg, tilt_step_deg), 1),
        )
        return replace(pose, errors=errors)

    def list_arming_times_s(self) -> list[float]:
        """Return the times at which the vehicle was armed. This decodes the whole log."""
        times_s: list[float] = []
        for time_s, vehicle in self._scan_states():
            if vehicle.arm_count > len(times_s):
                times_s.append(time_s)
        return times_s

    def list_limitations(self, start_s: float, end_s: float) -> list[str]:
        """Return why finds between `start_s` and `end_s` are not located, as clauses that name the option."""
        durations_s: Counter[str] = Counter()
        sample_s = max(start_s, 0.0)
        for time_s, vehicle in self._scan_states():
            if sample_s > end_s:
                break
            if time_s >= sample_s + _LOOKAHEAD_S:
                durations_s.update(self._list_camera_faults(vehicle, sample_s))
                sample_s = time_s
        return [
            f"for about {duration_s} s, finds get only the aircraft's position, because {fault}"
            for fault, duration_s in durations_s.items()
        ]

    def _list_camera_faults(self, vehicle: VehicleState, time_s: float) -> Iterator[str]:
        if fault := vehicle.get_camera_fault(time_s):
            yield fault
        if not (vehicle.fixed_camera or vehicle.gimbals.list_ids()):
            yield "no gimbal reports its angles (--mount-pitch-deg)"
        if not (self._assumptions.hfov_deg or vehicle.get_pose(time_s).hfov_deg):
            yield "the field of view is unknown (--hfov-deg)"

    def _create_session(self) -> tuple[VehicleState, MavlinkSession]:
        vehicle = VehicleState(
            self._assumptions.mount_pitch_deg is not None, self._assumptions.camera_settings
        )
        return vehicle, MavlinkSession(vehicle)

    def _scan_states(self) -> Iterator[tuple[float, VehicleState]]:
        """Yield the time and the vehicle's state after each packet, independently of the replay."""
        vehicle, session = self._create_session()
        for time_s, packet in _read_packets(self._path):
            session.feed_bytes(packet, time_s)
            yield time_s, vehicle


def _read_packets(path: Path) -> Iterator[tuple[float, bytes]]:
    """Yield each packet of the log at `path` with its time since the first, which never decreases."""
    first_s, elapsed_s, buffer, offset = None, 0.0, b"", 0
    try:
        with path.open("rb") as file:
            while True:
                if len(buffer) - offset < _MAX_RECORD_BYTES:
                    buffer, offset = buffer[offset:] + file.read(_CHUNK_BYTES), 0
                start = offset + _TIMESTAMP_BYTES
                if len(buffer) < start + 3:
                    return
                marker, payload_bytes, flags = buffer[start : start + 3]
                unix_s = int.from_bytes(buffer[offset:start], "big") / 1e6
                if marker not in _OVERHEAD_BYTES_BY_MARKER or not 0 < unix_s < _MAX_UNIX_TIME_S:
                    if first_s is None and file.tell() > _CHUNK_BYTES:
                        return
                    offset += 1  # resynchronize after corrupt bytes
                    continue
                first_s = unix_s if first_s is None else first_s
                if abs(unix_s - first_s - elapsed_s) > _MAX_TIME_STEP_S:
                    offset += 1
                    continue
                elapsed_s = max(elapsed_s, unix_s - first_s)
                is_signed = marker == 0xFD and flags & 1
                offset = (
                    start + _OVERHEAD_BYTES_BY_MARKER[marker] + payload_bytes + is_signed * _SIGNATURE_BYTES
                )
                yield elapsed_s, buffer[start:offset]
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
