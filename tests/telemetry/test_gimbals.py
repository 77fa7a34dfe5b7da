"""The camera's direction, from what each firmware sends for each kind of mount."""

import math
import random

import numpy as np
import pytest
from msgspec.structs import astuple
from pymavlink.dialects.v20 import ardupilotmega as dialect

from skytally.schema.pose import Attitude
from support.fake_firmware import (
    LOCKS,
    MESSAGES,
    PX4,
    FakeFirmware,
    SimulatedLink,
    build_quaternion,
    encode_gimbal_status,
)

YAW_LOCK = dialect.GIMBAL_DEVICE_FLAGS_YAW_LOCK
ARDUPILOT_FLAGS = LOCKS | dialect.GIMBAL_DEVICE_FLAGS_YAW_IN_VEHICLE_FRAME
EAST_NOSE_DOWN, EAST_45_DOWN = (90, -10, 0), Attitude(90, -45, 0)


def create_link(firmware, *messages, attitude_deg=EAST_NOSE_DOWN, **settings):
    firmware.attitude_deg, firmware.extra_messages = attitude_deg, list(messages)
    return SimulatedLink(firmware, **settings)


def create_ardupilot(*mount_types):
    return FakeFirmware(
        parameters={f"MNT{number}_TYPE": value for number, value in enumerate(mount_types, 1)}
    )


def compute_axis(yaw_deg, pitch_deg, _roll_deg=0):
    yaw, pitch = math.radians(yaw_deg), math.radians(pitch_deg)
    return np.array([math.cos(yaw) * math.cos(pitch), math.sin(yaw) * math.cos(pitch), math.sin(pitch)])


@pytest.mark.parametrize(("mount_type", "reported_pitch_deg"), [(1, -35), (7, -45), (8, -45)])
def test_ardupilot_mount_type_selects_airframe_or_horizon(mount_type, reported_pitch_deg):
    status = encode_gimbal_status((0, reported_pitch_deg, 0), ARDUPILOT_FLAGS | YAW_LOCK)
    pose = create_link(create_ardupilot(mount_type), status).advance_time()
    assert (pose.gimbal, pose.errors) == (EAST_45_DOWN, None)


def test_stabilized_servo_mount_points_at_its_target_at_any_lean():
    generator = random.Random(0)
    for _ in range(20):
        heading, pitch, roll, target = (
            generator.uniform(*r) for r in [(0, 360), (-12, 12), (-12, 12), (-90, -20)]
        )
        status = encode_gimbal_status((0, target - pitch, -roll), ARDUPILOT_FLAGS)
        pose = create_link(create_ardupilot(1), status, attitude_deg=(heading, pitch, roll)).advance_time(0.2)
        assert compute_axis(*astuple(pose.gimbal)) == pytest.approx(compute_axis(heading, target), abs=0.002)


def test_unread_mount_type_widens_tilt_error_until_frame_is_set():
    status = encode_gimbal_status((0, -35, 0), ARDUPILOT_FLAGS)
    assert create_link(FakeFirmware(), status).advance_time().errors.tilt_deg == 7
    pose = create_link(FakeFirmware(), status, gimbal_frame="airframe").advance_time()
    assert (pose.gimbal, pose.errors) == (EAST_45_DOWN, None)


@pytest.mark.parametrize(
    ("version", "stabilization", "reported_deg"),
    [((1, 17), 1, (0, -35, 0)), ((1, 15), 2, (0, -45, 0)), ((1, 18), 1, (90, -45, 0))],
)
def test_px4_yaw_lock_is_interpreted_by_version_and_stabilization(version, stabilization, reported_deg):
    firmware = FakeFirmware(PX4, {"MNT_DO_STAB": stabilization, "MNT_MODE_OUT": 0}, version)
    pose = create_link(firmware, encode_gimbal_status(reported_deg, LOCKS | YAW_LOCK)).advance_time()
    assert (pose.gimbal, pose.errors) == (EAST_45_DOWN, None)


@pytest.mark.parametrize(
    ("firmware", "flags"),
    [(FakeFirmware(PX4), LOCKS), (create_ardupilot(6), ARDUPILOT_FLAGS)],
    ids=["PX4 of unknown version", "ArduPilot relay"],
)
def test_ambiguous_yaw_withholds_direction_until_frame_is_set(firmware, flags):
    status = encode_gimbal_status((90, -45, 0), flags | YAW_LOCK)
    link = create_link(firmware, status)
    assert link.advance_time().gimbal_silent
    assert "--gimbal-frame" in link.get_camera_fault()
    assert create_link(firmware, status, gimbal_frame="earth-if-locked").advance_time().gimbal == EAST_45_DOWN


@pytest.mark.parametrize("mount_types", [(6,), ()], ids=["type read", "type unread"])
def test_gimbal_own_report_overrides_relabelled_relay(mount_types):
    relay = encode_gimbal_status((90, -45, 0), ARDUPILOT_FLAGS | YAW_LOCK)
    link = create_link(create_ardupilot(*mount_types), relay)
    assert (
        link.advance_time(1, {154: encode_gimbal_status((90, -45, 0), LOCKS | YAW_LOCK, 0)}).gimbal
        == EAST_45_DOWN
    )
    assert link.advance_time(1.5).gimbal_silent  # the relay repeats the dead gimbal's angle


@pytest.mark.parametrize(
    ("gimbal_id", "expected"), [(None, None), (1, Attitude(90, -5, 0)), (2, EAST_45_DOWN), (3, None)]
)
def test_two_mounts_are_never_blended(gimbal_id, expected):
    messages = [encode_gimbal_status((0, pitch, 0), ARDUPILOT_FLAGS, n) for n, pitch in [(1, -5), (2, -45)]]
    link = create_link(create_ardupilot(7, 8), *messages, gimbal_id=gimbal_id)
    pose = link.advance_time()
    assert (pose.gimbal, pose.gimbal_silent) == (expected, expected is None)
    assert ("--gimbal-id to 1 or 2" in link.get_camera_fault()) == (expected is None)


def test_two_mounts_without_device_id_withhold_direction():
    messages = [encode_gimbal_status((0, pitch, 0), LOCKS, 0) for pitch in (-5, -45)]
    link = create_link(create_ardupilot(7, 8), *messages, gimbal_id=1)
    assert link.advance_time().gimbal_silent
    assert "upgrade ArduPilot" in link.get_camera_fault()


def test_fixed_camera_ignores_gimbal_and_zoom_of_pilot():
    zoom = MESSAGES.camera_settings_encode(0, 0, 80, math.nan)
    status = encode_gimbal_status((0, -5, 0), ARDUPILOT_FLAGS)
    pose = create_link(create_ardupilot(8), status, zoom, fixed_camera=True).advance_time()
    assert (pose.gimbal, pose.gimbal_silent, pose.hfov_deg) == (None, False, None)


@pytest.mark.parametrize(
    ("failure_flags", "expected"),
    [
        (dialect.GIMBAL_DEVICE_ERROR_FLAGS_MOTOR_ERROR, None),
        (dialect.GIMBAL_DEVICE_ERROR_FLAGS_AT_PITCH_LIMIT, EAST_45_DOWN),
    ],
)
def test_failure_flag_invalidates_direction_at_once(failure_flags, expected):
    link = create_link(FakeFirmware(PX4))
    link.advance_time(0.5, {154: encode_gimbal_status((0, -45, 0), LOCKS, 0)})
    assert (
        link.advance_time(0.1, {154: encode_gimbal_status((0, -45, 0), LOCKS, 0, failure_flags)}).gimbal
        == expected
    )


@pytest.mark.parametrize(
    ("mount_type", "rate_rad_s", "turn_deg", "is_frozen"),
    [(8, 0.2, 0, True), (8, 0, 40, True), (8, 0, 0, False), (7, math.nan, 40, False)],
)
def test_repeated_angle_of_dead_siyi_is_detected(mount_type, rate_rad_s, turn_deg, is_frozen):
    status = encode_gimbal_status((0, -45, 0), ARDUPILOT_FLAGS, rate_rad_s=rate_rad_s)
    link = create_link(create_ardupilot(mount_type), status)
    link.advance_time()
    link.firmware.attitude_deg = (90 + turn_deg, -10, 0)
    assert link.advance_time(2).gimbal_silent == is_frozen
    link.firmware.extra_messages = [encode_gimbal_status((0.1, -45, 0), ARDUPILOT_FLAGS)]
    assert not link.advance_time(0.1).gimbal_silent


@pytest.mark.parametrize(
    ("parameters", "messages", "reported_pitch_deg"),
    [
        ({"PTCH_TRIM_DEG": 4.0}, [], 2),
        ({"TRIM_PITCH_CD": 400}, [], 2),
        ({"PTCH_TRIM_DEG": 4.0, "FLIGHT_OPTIONS": 256}, [], 6),
        ({}, [MESSAGES.attitude_quaternion_encode(0, *build_quaternion(90, 6, 0), 0, 0, 0)], 2),
    ],
)
def test_plane_pitch_trim_is_added_back(parameters, messages, reported_pitch_deg):
    firmware = FakeFirmware(parameters=parameters, vehicle_type=dialect.MAV_TYPE_FIXED_WING)
    link = create_link(firmware, *messages, attitude_deg=(90, reported_pitch_deg, 0), fixed_camera=True)
    pose = link.advance_time()
    assert (pose.aircraft, pose.errors) == (Attitude(90, 6, 0), None)


def test_unread_plane_pitch_trim_widens_tilt_error():
    link = create_link(FakeFirmware(vehicle_type=dialect.MAV_TYPE_FIXED_WING), fixed_camera=True)
    assert link.advance_time().errors.tilt_deg == 3
