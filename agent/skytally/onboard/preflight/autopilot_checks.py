"""Checks of the autopilot: its fix, its parameters, and the direction that it reports for the camera."""

import math
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from skytally.geo.geolocation import MIN_HEIGHT_M, build_camera_view
from skytally.onboard.preflight.result import DEVICE_BUSY_REMEDY, PreflightResult
from skytally.onboard.run_context import build_camera_model
from skytally.onboard.settings import RunSettings
from skytally.schema.pose import Pose
from skytally.telemetry.client import AutopilotClient, AutopilotSetup
from skytally.telemetry.firmware import PX4_INSTANCES, Firmware
from skytally.telemetry.gimbals import CameraDirection
from skytally.telemetry.quaternion import euler_to_quaternion, multiply_quaternions, quaternion_to_attitude

RESPONSE_WAIT_S = 4.0
"""Long enough for one retry of the agent's requests."""
MAX_HFOV_DIFFERENCE_DEG = 2.0
_STREAM_START_S = 1.0
_POLL_INTERVAL_S = 0.05
_FRAME_NAMES = {"earth": "north", "heading": "the heading", "airframe": "the airframe"}


def check_autopilot(
    settings: RunSettings, autopilot: AutopilotClient | None, timeout_s: float
) -> Iterator[PreflightResult]:
    """Yield the check of the position and, for a MAVLink autopilot, of its parameters and the camera."""
    if autopilot is None:
        finding = "none: finds will have no position"
        yield PreflightResult("autopilot", "caution", finding, "Give --autopilot.")
        return
    _wait_until(lambda: autopilot.state == "fix", timeout_s)
    if autopilot.state == "silent":
        remedy = f"Check the cable, the baud rate and any --mavlink-key. {DEVICE_BUSY_REMEDY}"
        yield PreflightResult("autopilot", "no-go", autopilot.fault or "no message received", remedy)
        return
    _wait_until(lambda: _are_responses_complete(autopilot.get_setup()), min(timeout_s, RESPONSE_WAIT_S))
    setup = autopilot.get_setup()
    yield _check_position(settings, setup.pose)
    if setup.firmware:
        yield check_parameters(settings, setup.firmware)
        yield check_direction(settings, setup)


def _wait_until(condition: Callable[[], bool], timeout_s: float) -> None:
    deadline_s = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline_s:
        time.sleep(_POLL_INTERVAL_S)


def _are_responses_complete(setup: AutopilotSetup) -> bool:
    """Return whether every parameter has arrived, and every requested stream has had time to start."""
    firmware = setup.firmware
    return firmware is None or (
        setup.connected_duration_s > _STREAM_START_S
        and not setup.camera_fault
        and len(firmware.parameters) == len(firmware.list_parameter_names())
    )


def _check_position(settings: RunSettings, pose: Pose) -> PreflightResult:
    if pose.lat_deg is None:
        finding = f"connected, but {pose.no_position}"
        return PreflightResult("autopilot", "no-go", finding, "Wait under open sky.")
    finding = f"fix at {pose.lat_deg:.5f}, {pose.lon_deg:.5f}"
    airborne_pose = replace(pose, height_above_ground_m=None, height_source=None)
    if pose.height_m is not None:
        airborne_pose = replace(airborne_pose, height_m=MIN_HEIGHT_M)
    if isinstance(reason := build_camera_view(airborne_pose, build_camera_model(settings), (1, 1)), str):
        finding = f"{finding}; finds get the aircraft's position: {reason}"
        remedy = "Give a flight controller, --hfov-deg and, unless a gimbal reports, --mount-pitch-deg."
        return PreflightResult("autopilot", "caution", finding, remedy)
    return PreflightResult("autopilot", "go", finding)


def check_parameters(settings: RunSettings, firmware: Firmware) -> PreflightResult:
    """Check the parameters that `firmware` has sent, and that the autopilot accepts the agent's requests."""
    if firmware.signs_messages and not firmware.has_responded and settings.mavlink_key is None:
        finding = f"{firmware.name} uses signing and ignores the agent, so the pilot gets no finds"
        return PreflightResult("parameters", "no-go", finding, "Set --mavlink-key.")
    if problems := list(_find_parameter_problems(settings, firmware)):
        findings, remedies = zip(*problems, strict=True)
        return PreflightResult("parameters", "caution", "; ".join(findings), " ".join(remedies))
    values = ", ".join(f"{name} {value:g}" for name, value in sorted(firmware.parameters.items()))
    return PreflightResult("parameters", "go", f"{firmware.name}: {values}")


def _find_parameter_problems(settings: RunSettings, firmware: Firmware) -> Iterator[tuple[str, str]]:
    """Yield the finding and the remedy of each problem."""
    parameters = firmware.parameters
    if not parameters:
        yield f"none could be read from {firmware.name}", "Check the wire to the autopilot's receive pin."
    if firmware.uses_mavlink1:
        remedy = (
            "Set MAV_PROTO_VER to 2." if firmware.name == "PX4" else "Set the port's SERIALn_PROTOCOL to 2."
        )
        yield "the port uses MAVLink 1, which has no gimbal or zoom messages", remedy
    for instance in PX4_INSTANCES:
        name = f"MAV_{instance}_FORWARD"
        if parameters.get(name) == 0 and parameters.get(f"MAV_{instance}_CONFIG") != 0:
            yield (
                f"{name} is 0, which blocks text for the pilot and a MAVLink gimbal's reports on that port",
                f"If it serves this computer, the radio or the gimbal, set {name} to 1 and reboot.",
            )
    if parameters.get("TERRAIN_ENABLE") == 0 and settings.terrain is None:
        yield "TERRAIN_ENABLE is 0, so it reports no height above ground", "Set it to 1, or give --terrain."
    hfovs_deg = {name: value for name, value in parameters.items() if name.endswith("HFOV") and value}
    differences_deg = [abs(value - (settings.hfov_deg or value)) for value in hfovs_deg.values()]
    if settings.mount_pitch_deg is None and min(differences_deg, default=0) > MAX_HFOV_DIFFERENCE_DEG:
        name, value = next(iter(hfovs_deg.items()))
        yield (
            f"{name} is {value:g}, but --hfov-deg is {settings.hfov_deg:g}",
            "Verify --hfov-deg, which applies.",
        )


def check_direction(settings: RunSettings, setup: AutopilotSetup) -> PreflightResult:
    """Describe where the agent computes that the camera points. Only the crew can verify that."""
    direction = setup.direction
    if setup.camera_fault:
        remedy = "Correct it, or finds get only the aircraft's position and no ground counts as searched."
        return PreflightResult("direction", "no-go", setup.camera_fault, remedy)
    if isinstance(direction, str):
        remedy = "For a fixed camera, give --mount-pitch-deg. Otherwise check the gimbal's power and link."
        return PreflightResult("direction", "caution", f"unknown: {direction}", remedy)
    finding = _describe_direction(settings, setup.pose, direction)
    remedy = "Confirm that it does, also with the aircraft turned and tilted."
    if settings.mount_pitch_deg is not None and setup.gimbal_ids:
        finding += f"; gimbal {setup.gimbal_ids[0]} is ignored"
        remedy += " If this camera is on that gimbal, remove --mount-pitch-deg."
        return PreflightResult("direction", "caution", finding, remedy)
    if len(direction.frames) > 1:
        remedy += " Set --gimbal-frame, or radii widen and positions are withheld when these frames differ."
        return PreflightResult("direction", "caution", finding, remedy)
    return PreflightResult("direction", "go", finding, remedy)


def _describe_direction(settings: RunSettings, pose: Pose, direction: CameraDirection) -> str:
    rotation = direction.rotation
    if settings.mount_pitch_deg is None:
        frames = " or ".join(_FRAME_NAMES[frame] for frame in direction.frames)
        subject = f"the camera on gimbal {direction.gimbal_id} (angles relative to {frames})"
    else:
        subject, mount = "the fixed camera", euler_to_quaternion(0, math.radians(settings.mount_pitch_deg), 0)
        rotation = multiply_quaternions(rotation, mount)
    camera = quaternion_to_attitude(rotation)
    side = "above" if camera.pitch_deg > 0 else "below"
    text = f"{subject} points {abs(camera.pitch_deg):.0f}° {side} the horizon"
    text += f", towards {round(camera.yaw_deg) % 360:03d}° true"
    if pose.aircraft:
        bearing_deg = round(math.remainder(camera.yaw_deg - pose.aircraft.yaw_deg, 360))
        text += f", {abs(bearing_deg)}° {'left' if bearing_deg < 0 else 'right'} of the nose"
    if pose.hfov_deg:
        return f"{text}; it reports a field of view of {pose.hfov_deg:g}°"
    return text
