"""Tracks objects from frame to frame in image coordinates. Does not require telemetry.

- Gate radii scale with the object's size, so they apply at any height and resolution.
- An uncertain track is deleted. That causes a duplicate alert, whereas a wrong match could hide a person.
"""

import numpy as np

from skytally.metrics.boxes import IntArray
from skytally.tracking.association import assign_nearest, find_gated_pairs
from skytally.tracking.camera_motion import CameraMotion, FrameThumbnail, estimate_camera_motion
from skytally.tracking.observations import Observations

TRACK_TIMEOUT_S = 3.0
SPARSE_TRACK_TIMEOUT_S = 10.0
"""Applies while the motion across skipped frames is known, so that a track outlasts one missed look."""
UNREGISTERED_TRACK_TIMEOUT_S = 0.5
"""Applies once image registration has failed: over open water, in fog, or between unrelated photographs."""
MOTION_UPDATE_INTERVAL_S = 0.12
"""For frames without detections. Frames this far apart still overlap, and registration dominates the cost."""

# The gate radius around a track's predicted position, in multiples of the object's size.
_BASE_GATE = 0.7
_NEW_TRACK_GATE_PER_S = 2.0
_SETTLED_TRACK_GATE_PER_S = 0.7

_VELOCITY_SETTLING_TIME_S = 1.0
_MAX_SIZE_RATIO = 2.5


class ImageTracker:
    """A constant-velocity tracker with camera motion compensation and one track per `FindTable` slot."""

    def __init__(self, capacity: int) -> None:
        self._is_active = np.zeros(capacity, np.bool_)
        self._is_registered = np.zeros(capacity, np.bool_)
        """Whether every image registration since the track's last observation succeeded."""
        self._class_id = np.zeros(capacity, np.int64)
        self._centre_px = np.zeros(capacity, np.complex128)
        """The ground point of the last observation, in the coordinates of the latest frame."""
        self._velocity_px_s = np.zeros(capacity, np.complex128)
        """Relative to the ground."""
        self._size_px, self._first_observed_s, self._last_observed_s = np.zeros((3, capacity))
        self._last_thumbnail: FrameThumbnail | None = None

    def needs_motion_update(self, time_s: float) -> bool:
        """Return whether a frame at `time_s` must be processed even if it has no detections."""
        last = self._last_thumbnail
        is_recent = last is not None and 0 <= time_s - last.time_s < MOTION_UPDATE_INTERVAL_S
        return not is_recent and bool(self._is_active.any())

    def match_observations(
        self, observations: Observations, thumbnail: FrameThumbnail, motion: CameraMotion | None = None
    ) -> IntArray:
        """Advance the tracks to a new frame and return each observation's track slot, or UNASSIGNED.

        Without `motion`, which is the camera's since the previous frame, it is estimated from `thumbnail`.
        """
        uncertainty_px = self._compensate_camera_motion(thumbnail, motion)
        (slots,) = self._is_active.nonzero()
        elapsed_s, size_px = thumbnail.time_s - self._last_observed_s[slots], self._size_px[slots]
        predicted_px = self._centre_px[slots] + self._velocity_px_s[slots] * elapsed_s

        # A track that has left the image is deleted, or it would match the next object that enters there.
        width, height = thumbnail.frame_size
        outside_px = np.maximum(
            abs(predicted_px.real - width / 2) - width / 2, abs(predicted_px.imag - height / 2) - height / 2
        )
        registered_timeout_s = SPARSE_TRACK_TIMEOUT_S if motion else TRACK_TIMEOUT_S
        timeout_s = np.where(self._is_registered[slots], registered_timeout_s, UNREGISTERED_TRACK_TIMEOUT_S)
        is_active = self._is_active[slots] = (outside_px <= size_px / 2) & (elapsed_s <= timeout_s)

        is_settled = self._last_observed_s[slots] - self._first_observed_s[slots] >= _VELOCITY_SETTLING_TIME_S
        gate_per_s = np.where(is_settled, _SETTLED_TRACK_GATE_PER_S, _NEW_TRACK_GATE_PER_S)
        gate_radii_px = (
            size_px * (_BASE_GATE + gate_per_s * np.minimum(elapsed_s, TRACK_TIMEOUT_S)) + uncertainty_px
        )
        rows, track_indices, distances_px = find_gated_pairs(
            observations.centre_px, predicted_px[is_active], gate_radii_px[is_active]
        )
        slots = slots[is_active][track_indices]
        size_ratio = observations.size_px[rows] / self._size_px[slots]
        is_similar_size = np.maximum(size_ratio, 1 / size_ratio) <= _MAX_SIZE_RATIO
        is_same_class = observations.class_id[rows] == self._class_id[slots]
        return assign_nearest(rows, slots, distances_px, is_similar_size & is_same_class, len(observations))

    def get_registered_slots(self) -> IntArray:
        """Return the slots whose image position is known, so that an unmatched object is not theirs."""
        return np.flatnonzero(self._is_active & self._is_registered)

    def update_tracks(self, slots: IntArray, observations: Observations, time_s: float) -> None:
        """Update the track at `slots[i]` with observation i, starting a track where none is active."""
        is_new = ~self._is_active[slots]
        if is_new.any():
            new_slots = slots[is_new]
            self._centre_px[new_slots] = observations.centre_px[is_new]
            self._class_id[new_slots] = observations.class_id[is_new]
            self._velocity_px_s[new_slots], self._first_observed_s[new_slots] = 0, time_s
            self._is_active[new_slots] = True
        elapsed_s = time_s - self._last_observed_s[slots]
        # Without a minimum time constant, box jitter over a short interval would imply a high velocity.
        time_constant_s = np.maximum(
            np.minimum(time_s - self._first_observed_s[slots], _VELOCITY_SETTLING_TIME_S),
            _VELOCITY_SETTLING_TIME_S / 4,
        )
        innovation_px = (
            observations.centre_px - self._centre_px[slots] - self._velocity_px_s[slots] * elapsed_s
        )
        self._velocity_px_s[slots] += innovation_px / np.maximum(elapsed_s, time_constant_s)
        self._centre_px[slots], self._size_px[slots] = observations.centre_px, observations.size_px
        self._last_observed_s[slots], self._is_registered[slots] = time_s, True

    def clear_slot(self, slot: int) -> None:
        self._is_active[slot] = False

    def _compensate_camera_motion(self, current: FrameThumbnail, motion: CameraMotion | None) -> float:
        """Transform the tracks to the frame `current` and return the motion's uncertainty in pixels."""
        previous, self._last_thumbnail = self._last_thumbnail, current
        if (
            previous is None
            or previous.frame_size != current.frame_size
            or not (motion or 0 <= current.time_s - previous.time_s <= TRACK_TIMEOUT_S)
        ):
            self._is_active[:] = False
        (slots,) = self._is_active.nonzero()
        if previous is None or not len(slots):
            return 0.0
        motion = motion or estimate_camera_motion(previous, current)
        self._centre_px[slots] = motion.transform_points(self._centre_px[slots])
        if not motion.is_registered:
            self._is_registered[slots] = False
        return motion.uncertainty_px
