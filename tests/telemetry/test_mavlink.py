"""The MAVLink protocol without I/O, with explicit timestamps."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pymavlink.dialects.v20 import ardupilotmega as dialect

from skytally.geo.coordinates import compute_offset_m
from skytally.schema.pose import Attitude, PoseErrors
from skytally.telemetry.mavlink import MavlinkSession
from skytally.telemetry.quaternion import euler_to_quaternion, quaternion_to_attitude
from skytally.telemetry.settings import CameraSettings
from skytally.telemetry.vehicle_state import VehicleState
from support.fake_autopilot import HOME, MavlinkEncoder, decode_messages, read_tlog_packets

AUTOPILOT = MavlinkEncoder()
GIMBAL = MavlinkEncoder(component_id=dialect.MAV_COMP_ID_GIMBAL)
EAST_AND_45_DOWN = (0.6532815, 0.2705981, -0.2705981, 0.6532815)


@pytest.fixture
def vehicle():
    return VehicleState()


@pytest.fixture
def session(vehicle):
    session = MavlinkSession(vehicle)
    session.feed_bytes(AUTOPILOT.encode_heartbeat(), 0)
    return session


def compute_armed_intervals(path):
    vehicle, intervals = VehicleState(), []
    session = MavlinkSession(vehicle)
    for time_s, packet in read_tlog_packets(path):
        was_armed = vehicle.armed
        session.feed_bytes(packet, time_s)
        if vehicle.armed and not was_armed:
            intervals.append([round(time_s), None])
        elif was_armed and not vehicle.armed:
            intervals[-1][1] = round(time_s)
    return intervals


def test_copter_log_arming_times_match_reference(data):
    intervals = compute_armed_intervals(data / "telemetry" / "ardupilot_copter_2015.tlog")
    assert [start for start, _ in intervals] == [462, 592, 771, 780, 793, 923, 966]


def test_log_that_starts_armed_gives_interval_from_zero(data):
    assert compute_armed_intervals(data / "telemetry" / "ardupilot_vtol_sitl_2018.tlog") == [[0, 176]]


@pytest.mark.parametrize(
    "other_heartbeat",
    [
        MavlinkEncoder(255, 190).encode_heartbeat(True, dialect.MAV_TYPE_GCS, dialect.MAV_AUTOPILOT_INVALID),
        GIMBAL.encode_heartbeat(True, dialect.MAV_TYPE_GIMBAL),
    ],
)
def test_ground_station_or_gimbal_heartbeat_does_not_select_autopilot(vehicle, other_heartbeat):
    session = MavlinkSession(vehicle)
    session.feed_bytes(other_heartbeat, 0)
    assert (vehicle.armed, vehicle.get_status(0)) == (None, "silent")
    session.feed_bytes(AUTOPILOT.encode_heartbeat() + other_heartbeat, 1)
    assert (vehicle.armed, session.autopilot_address) == (False, (1, 1))


def test_second_autopilot_is_ignored_while_first_is_armed(vehicle, session):
    second_autopilot = MavlinkEncoder(system_id=2)
    session.feed_bytes(AUTOPILOT.encode_heartbeat(armed=True), 1)
    session.feed_bytes(
        second_autopilot.encode_heartbeat(armed=False) + second_autopilot.encode_position(), 60
    )
    assert (vehicle.armed, vehicle.get_status(60)) == (True, "silent")


def test_pose_is_interpolated_between_samples(vehicle, session):
    session.feed_bytes(
        AUTOPILOT.encode_position(46.5, 8.0, 60) + AUTOPILOT.encode_attitude(yaw_deg=350), 10.0
    )
    session.feed_bytes(
        AUTOPILOT.encode_position(46.5002, 8.0004, 64) + AUTOPILOT.encode_attitude(yaw_deg=10), 10.4
    )
    pose = vehicle.get_pose(10.1)
    assert (pose.lat_deg, pose.lon_deg, pose.height_m) == (46.50005, 8.0001, 61)
    assert pose.aircraft.yaw_deg == pytest.approx(355, abs=0.05)  # through north, not through south


def test_position_is_extrapolated_at_reported_velocity(vehicle, session):
    session.feed_bytes(AUTOPILOT.encode_position(north_m_s=15), 10.0)
    pose = vehicle.get_pose(10.2)
    assert compute_offset_m(HOME, (pose.lat_deg, pose.lon_deg)) == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize(
    ("packets", "time_s", "reason"),
    [
        (AUTOPILOT.encode_position(0, 0), 1, "no GPS fix"),
        (AUTOPILOT.encode_position(95, 8), 1, "no GPS fix"),
        (AUTOPILOT.encode_position(), 11, "the last fix is 10 s old"),
        (
            AUTOPILOT.encode_position()
            + AUTOPILOT.encode_gps_status(fix_type=1)
            + AUTOPILOT.encode_position(),
            1,
            "no GPS fix",
        ),
    ],
    ids=["zero", "out of range", "stale", "drifting"],
)
def test_invalid_or_stale_fix_gives_no_position_with_reason(vehicle, session, packets, time_s, reason):
    session.feed_bytes(packets, 1)
    pose = vehicle.get_pose(time_s)
    assert (pose.lat_deg, pose.lon_deg, pose.height_m, pose.no_position) == (None, None, None, reason)


def test_pose_is_not_interpolated_across_long_gap(vehicle, session):
    session.feed_bytes(AUTOPILOT.encode_position() + AUTOPILOT.encode_attitude(), 1)
    session.feed_bytes(AUTOPILOT.encode_position(46.6) + AUTOPILOT.encode_attitude(90), 21)
    pose = vehicle.get_pose(11)
    assert (pose.lat_deg, pose.aircraft) == (None, None)


@pytest.mark.parametrize(
    ("flags", "yaw_deg"),
    [
        (0, 120),
        (dialect.GIMBAL_DEVICE_FLAGS_YAW_LOCK, 90),
        (dialect.GIMBAL_DEVICE_FLAGS_YAW_IN_EARTH_FRAME, 90),
        (dialect.GIMBAL_DEVICE_FLAGS_YAW_LOCK | dialect.GIMBAL_DEVICE_FLAGS_YAW_IN_VEHICLE_FRAME, 120),
    ],
)
def test_gimbal_flags_select_earth_or_vehicle_frame(vehicle, session, flags, yaw_deg):
    session.feed_bytes(
        AUTOPILOT.encode_attitude(30, -10, 5) + GIMBAL.encode_gimbal_status(EAST_AND_45_DOWN, flags), 1
    )
    assert vehicle.get_pose(1).gimbal == Attitude(yaw_deg, -45, 0)


def test_mount_status_is_decoded_from_centidegrees(vehicle, session):
    session.feed_bytes(
        AUTOPILOT.encode_attitude(30) + AUTOPILOT.encode_message("mount_status", 0, 0, -6000, 0, 1500), 1
    )
    assert vehicle.get_pose(1).gimbal == Attitude(45, -60, 0)


@pytest.mark.parametrize(
    "packet", [b"", GIMBAL.encode_gimbal_status((math.nan,) * 4, 0)], ids=["silent", "unknown"]
)
def test_stale_gimbal_is_not_treated_as_fixed_camera(vehicle, session, packet):
    session.feed_bytes(GIMBAL.encode_gimbal_status(EAST_AND_45_DOWN, 0), 1)
    session.feed_bytes(AUTOPILOT.encode_attitude() + packet, 5)
    assert (vehicle.get_pose(5).gimbal, vehicle.get_pose(5).gimbal_silent) == (None, True)


@given(st.integers(0, 359), st.integers(-89, 89), st.integers(-179, 179))
def test_euler_angles_round_trip_through_quaternion(yaw, pitch, roll):
    assert quaternion_to_attitude(euler_to_quaternion(*map(math.radians, (yaw, pitch, roll)))) == Attitude(
        yaw, pitch, roll
    )


def test_roll_is_converted_to_yaw_at_gimbal_lock():
    assert quaternion_to_attitude(euler_to_quaternion(*map(math.radians, (40, -90, 15)))) == Attitude(
        55, -90, 0
    )


def test_system_time_is_accepted_only_with_fix(vehicle, session):
    system_time = AUTOPILOT.encode_message("system_time", 1_700_000_000_000_000, 0)
    session.feed_bytes(system_time, 1)
    assert vehicle.get_utc_s(1) is None
    session.feed_bytes(AUTOPILOT.encode_position() + system_time, 2)
    assert vehicle.get_utc_s(12) == 1_700_000_010


def get_requested_message_ids(session, now_s):
    return {int(request.param1) for request in decode_messages(session.poll_stream_requests(now_s))}


def test_streams_are_requested_initially_and_after_they_stop(session):
    position, attitude, gps, system_time = 33, 30, 24, 2
    optional = {285, 132, 242, 136, 271, 260}  # gimbal, range, home, terrain, field of view and zoom
    assert get_requested_message_ids(session, 0) == {position, attitude, gps, system_time, *optional}
    assert get_requested_message_ids(session, 1) == set()
    session.feed_bytes(AUTOPILOT.encode_position() + AUTOPILOT.encode_gps_status(3), 3)
    assert get_requested_message_ids(session, 4) == {attitude, system_time}


@pytest.mark.parametrize(("use_mavlink1", "marker"), [(True, 0xFE), (False, 0xFD)])
def test_output_uses_vehicle_system_id_and_protocol_version(vehicle, use_mavlink1, marker):
    session = MavlinkSession(vehicle)
    session.feed_bytes(MavlinkEncoder(system_id=7, use_mavlink1=use_mavlink1).encode_heartbeat(), 0)
    for message in decode_messages(
        session.poll_heartbeat(0) + session.poll_stream_requests(0) + session.encode_status_text("hello")
    ):
        assert (message.get_srcSystem(), message.get_srcComponent()) == (7, 191)
        assert message.get_msgbuf()[0] == marker


def test_status_text_is_truncated_at_character_boundary(session):
    (message,) = decode_messages(session.encode_status_text("FIND " + "คน" * 20))
    assert bytes(message.get_payload()[-50:]).decode() == "FIND " + "คน" * 7 + "ค"


@given(noise=st.binary(max_size=300), chunk_size=st.integers(1, 64))
def test_parser_recovers_from_noise_and_split_packets(noise, chunk_size):
    vehicle = VehicleState()
    session = MavlinkSession(vehicle)
    data = noise + (AUTOPILOT.encode_heartbeat(armed=True) + AUTOPILOT.encode_position()) * 20
    for start in range(0, len(data), chunk_size):
        session.feed_bytes(data[start : start + chunk_size], 1)
    assert (vehicle.armed, vehicle.get_pose(1).lat_deg) == (True, HOME[0])


@pytest.mark.parametrize(
    ("latency_error_s", "expected"), [(0.3, PoseErrors(4.5, 0, 6, 0)), (0.05, PoseErrors(0.75, 0, 1, 0))]
)
def test_latency_error_scales_with_speed_and_turn_rate(latency_error_s, expected):
    vehicle = VehicleState(True, CameraSettings(latency_error_s=latency_error_s))
    session = MavlinkSession(vehicle)
    for step in range(10):
        packets = AUTOPILOT.encode_position(north_m_s=15) + AUTOPILOT.encode_attitude(350 + 2 * step, 0, 25)
        session.feed_bytes(AUTOPILOT.encode_heartbeat() + packets, step / 10)
    assert vehicle.get_pose(0.75).errors == expected
