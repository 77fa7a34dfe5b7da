"""What is known about the autopilot's firmware: its family, version and parameters."""

from dataclasses import dataclass, field
from typing import Literal

MOUNT_TYPE_PARAMETERS = {1: "MNT1_TYPE", 2: "MNT2_TYPE"}
PX4_INSTANCES = range(3)
UNKNOWN_PITCH_TRIM_ERROR_DEG = 3.0

_ARDUPILOT_PARAMETERS = (*MOUNT_TYPE_PARAMETERS.values(), "CAM1_HFOV", "CAM2_HFOV", "TERRAIN_ENABLE")
_PLANE_PARAMETERS = ("PTCH_TRIM_DEG", "TRIM_PITCH_CD", "FLIGHT_OPTIONS", "Q_ENABLE")
_PX4_PARAMETERS = (
    "MNT_DO_STAB",
    "MNT_MODE_OUT",
    "MAV_PROTO_VER",
    *(f"MAV_{instance}_{name}" for instance in PX4_INSTANCES for name in ("CONFIG", "FORWARD")),
)
_UNTRIMMED_ATTITUDE_OPTION = 1 << 8


@dataclass
class Firmware:
    name: Literal["ArduPilot", "PX4", "unknown firmware"] = "unknown firmware"
    is_ardupilot_plane: bool = False
    version: tuple[int, int] | None = None
    parameters: dict[str, float] = field(default_factory=dict)
    """The values of those of `list_parameter_names` that the autopilot has sent."""
    uses_mavlink1: bool = False
    signs_messages: bool = False
    has_responded: bool = False
    """Whether the autopilot has answered a request, which shows that it accepts the agent's messages."""

    def list_parameter_names(self) -> tuple[str, ...]:
        """Return the parameters that affect the agent. A build or version may lack some of them."""
        if self.name == "ArduPilot":
            return _ARDUPILOT_PARAMETERS + (_PLANE_PARAMETERS if self.is_ardupilot_plane else ())
        return _PX4_PARAMETERS if self.name == "PX4" else ()

    def get_mount_type(self, mount_number: int) -> float | None:
        return self.parameters.get(f"MNT{mount_number}_TYPE")

    def get_pitch_trim_deg(self) -> tuple[float, float]:
        """Return the angle that the firmware subtracts from ATTITUDE's pitch, and its standard deviation."""
        parameters = self.parameters
        if (
            not self.is_ardupilot_plane
            or int(parameters.get("FLIGHT_OPTIONS", 0)) & _UNTRIMMED_ATTITUDE_OPTION
        ):
            return 0.0, 0.0
        if "PTCH_TRIM_DEG" not in parameters and "TRIM_PITCH_CD" not in parameters:
            return 0.0, UNKNOWN_PITCH_TRIM_ERROR_DEG
        trim_deg = parameters.get("PTCH_TRIM_DEG", parameters.get("TRIM_PITCH_CD", 0) / 100)
        # A QuadPlane subtracts it only in forward flight.
        return trim_deg, abs(trim_deg) if parameters.get("Q_ENABLE") else 0.0
