"""The altitude, home position, height above ground and field of view in a pose."""

import math

import pytest
from pymavlink.dialects.v20 import ardupilotmega as dialect

from support.fake_autopilot import HOME
from support.fake_firmware import HOME_E7, MESSAGES, FakeFirmware, SimulatedLink


def encode_range(distance_cm, orientation=dialect.MAV_SENSOR_ROTATION_PITCH_270, signal_quality=0):
    return MESSAGES.distance_sensor_encode(
        0, 20, 9000, distance_cm, 0, 0, orientation, 0, 0, 0, [0] * 4, signal_quality
    )


def encode_terrain_report(height_m, spacing_m=100, north_e7=0):
    return MESSAGES.terrain_report_encode(HOME_E7[0] + north_e7, HOME_E7[1], spacing_m, 1440, height_m, 0, 9)


def encode_hfov(hfov_deg):
    return MESSAGES.camera_fov_status_encode(0, 0, 0, 0, 0, 0, 0, [1, 0, 0, 0], hfov_deg, math.nan)


def encode_zoom(percent):
    return MESSAGES.camera_settings_encode(0, 0, percent, math.nan)


def create_link(*messages, parameters=None, **settings):
    link = SimulatedLink(FakeFirmware(parameters=parameters), fixed_camera=True, hfov_deg=90, **settings)
    link.firmware.extra_messages = list(messages)
    return link


@pytest.mark.parametrize(
    ("messages", "roll_deg", "expected"),
    [
        ([encode_terrain_report(60)], 0, (60, "terrain_report")),
        ([encode_terrain_report(60, spacing_m=0)], 0, (None, None)),
        ([encode_terrain_report(60, north_e7=90_000)], 0, (None, None)),
        ([encode_terrain_report(math.nan)], 0, (None, None)),
        ([encode_terrain_report(60), encode_range(5000)], 20, (46.98, "rangefinder")),
        ([encode_terrain_report(60), encode_range(9001)], 0, (60, "terrain_report")),
        ([encode_range(5000)], 40, (None, None)),
        ([encode_range(0)], 0, (None, None)),
        ([encode_range(5000, signal_quality=1)], 0, (None, None)),
        ([encode_range(5000, orientation=dialect.MAV_SENSOR_ROTATION_NONE)], 0, (None, None)),
    ],
)
def test_only_valid_reports_give_height_above_ground(messages, roll_deg, expected):
    link = create_link(*messages)
    link.firmware.attitude_deg = (30, 0, roll_deg)
    pose = link.advance_time(0.2)
    assert (pose.height_above_ground_m, pose.height_source) == expected


def test_height_above_ground_follows_climb_and_expires():
    link = create_link(encode_terrain_report(60))
    link.advance_time(0.2)
    link.firmware.extra_messages, link.firmware.height_m = [], 104
    assert link.advance_time(1).height_above_ground_m == 64
    assert link.advance_time(2.5).height_source is None


def test_home_is_reported_position_or_else_last_disarmed_position_on_ground():
    link = create_link()
    pose = link.advance_time(0.1)
    assert (pose.home, pose.altitude_m) == (None, 1500)
    link.firmware.height_m = 0
    assert link.advance_time(0.1).home == HOME
    link.firmware.extra_messages = [
        MESSAGES.home_position_encode(470_000_000, 90_000_000, 0, 0, 0, 0, [0] * 4, 0, 0, 0)
    ]
    assert link.advance_time(0.1).home == (47, 9)


def test_mavlink_camera_is_polled_and_its_field_of_view_expires():
    link = create_link()
    assert link.advance_time(1, {100: encode_hfov(20)}).hfov_deg == 20
    requests = [m for m in link.firmware.accepted_messages if getattr(m, "target_component", 0) == 100]
    assert {(m.command, m.param1) for m in requests} == {(512, 271), (512, 260)}
    assert link.advance_time(5.5).gimbal_silent


@pytest.mark.parametrize("parameters", [{"CAM1_HFOV": 90.0}, None])
def test_ardupilot_constant_field_of_view_does_not_hide_zoom(parameters):
    messages = (encode_hfov(90), encode_zoom(20))
    assert create_link(*messages, parameters=parameters, max_zoom=6).advance_time().hfov_deg == 53.13  # 2×
    link = create_link(*messages, parameters=parameters)
    assert link.advance_time().gimbal_silent
    assert "--max-zoom" in link.get_camera_fault()
    link.firmware.extra_messages = [encode_zoom(0)]
    assert not link.advance_time().gimbal_silent


@pytest.mark.parametrize(
    ("camera_id", "expected"), [(None, (None, True)), (101, (40, False)), (0, (None, False))]
)
def test_two_zoom_cameras_require_camera_id(camera_id, expected):
    pose = create_link(camera_id=camera_id).advance_time(0.2, {100: encode_hfov(20), 101: encode_hfov(40)})
    assert (pose.hfov_deg, pose.gimbal_silent) == expected


def test_fixed_camera_without_camera_model_gets_no_field_of_view():
    link = SimulatedLink(FakeFirmware(), fixed_camera=True)
    assert link.advance_time(0.2, {100: encode_hfov(20)}).hfov_deg is None
