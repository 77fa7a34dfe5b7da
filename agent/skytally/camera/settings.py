"""The user's settings for reading a recording with its telemetry."""

from dataclasses import dataclass, field
from typing import Literal

from skytally.telemetry.assumptions import PoseAssumptions

NO_TELEMETRY = "none"
SCREEN_SUFFIX = "S"
CAMERA_NAMES = {"T": "thermal", "W": "wide", "V": "visible", "Z": "zoom", SCREEN_SUFFIX: "screen"}
"""The last letter of a file name from a DJI aircraft with several cameras."""

Media = Literal["videos", "stills"]


@dataclass(frozen=True, kw_only=True)
class RecordingSettings:
    """A field without a description has the name of its option, which documents it."""

    telemetry: str | None = None
    telemetry_offset_s: float | None = None
    media: Media | None = None
    camera_suffix: str | None = None
    prefers_stills: bool = False
    """Whether to read a directory's images even if its videos hold more data."""
    assumptions: PoseAssumptions = field(default_factory=PoseAssumptions)
