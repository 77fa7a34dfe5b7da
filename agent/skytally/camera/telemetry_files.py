"""Find and open the file that holds a recording's telemetry.

The readers are imported on use: FFmpeg and pymavlink each add over 15 MB to the process.
"""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from skytally.camera.directory import list_entries
from skytally.camera.recordings import sanitize_text
from skytally.camera.settings import RecordingSettings
from skytally.common.errors import InputError
from skytally.schema.pose import Pose
from skytally.telemetry.recorded_track import MAX_HOLD_S, PoseProvider

if TYPE_CHECKING:
    from skytally.telemetry.srt import SubtitleTelemetry

_SIDECAR_SUFFIXES = (".srt", ".tlog")
_MAX_DURATION_DIFFERENCE_S = 2.0
_MAX_LISTED_ARMING_TIMES = 10


class MissingOffsetError(InputError):
    """A log cannot be aligned with a recording without `--telemetry-offset-s`."""


@dataclass
class AlignedTelemetry:
    """Telemetry whose time `offset_s` is the start of a recording."""

    provider: PoseProvider
    offset_s: float
    started_at: datetime | None = None
    """The camera's local time at the start of the recording."""
    limitations: list[str] = field(default_factory=list)
    """Clauses that say what cannot be used, and which option changes that."""

    def get_pose(self, recording_s: float) -> Pose:
        return self.provider.get_pose(recording_s + self.offset_s)

    def advance_start(self, elapsed_s: float) -> "AlignedTelemetry":
        """Return the same telemetry for a recording that starts `elapsed_s` later."""
        started_at = self.started_at and self.started_at + timedelta(seconds=elapsed_s)
        return replace(self, offset_s=self.offset_s + elapsed_s, started_at=started_at)


def find_sidecar(video_path: Path) -> Path | None:
    """Return the .srt or else the .tlog file with the stem of `video_path`, in any letter case."""
    paths = {path.name.lower(): path for path in list_entries(video_path.parent)}
    names = (f"{video_path.stem}{suffix}".lower() for suffix in _SIDECAR_SUFFIXES)
    return next((paths[name] for name in names if name in paths), None)


def open_telemetry_option(
    duration_s: float, image_size: tuple[int, int] | None, settings: RecordingSettings
) -> AlignedTelemetry:
    """Open the file that `--telemetry` names, as `open_telemetry_file`. Raises InputError if it has none."""
    path = Path(settings.telemetry or "")
    if path.suffix.lower() not in _SIDECAR_SUFFIXES:
        raise InputError(f"--telemetry {path}: expected an .srt file, a .tlog file or `none`")
    if telemetry := open_telemetry_file(path, duration_s, image_size, settings):
        return telemetry
    raise InputError(f"--telemetry {path}: no subtitle entry has a position in a known layout")


def open_telemetry_file(
    path: Path, duration_s: float, image_size: tuple[int, int] | None, settings: RecordingSettings
) -> AlignedTelemetry | None:
    """Open the .srt or .tlog at `path` for a recording of `duration_s` with frames of `image_size` pixels.

    Returns None for subtitles without telemetry. Raises InputError if the file is invalid or ambiguous.
    """
    if path.suffix.lower() == ".tlog":
        return _open_tlog(path, duration_s, settings)
    from skytally.telemetry.srt import parse_subtitles, read_srt_entries

    subtitles = parse_subtitles(read_srt_entries(path), sanitize_text(path), image_size, settings.assumptions)
    return align_subtitles(subtitles, duration_s, settings) if subtitles else None


def align_subtitles(
    subtitles: "SubtitleTelemetry", duration_s: float, settings: RecordingSettings
) -> AlignedTelemetry:
    """Align `subtitles` with a recording of `duration_s`, and note a difference in their lengths."""
    offset_s, end_s = settings.telemetry_offset_s or 0.0, subtitles.track.end_s
    limitations = [*subtitles.limitations, *_describe_missing_span(offset_s, duration_s, end_s)]
    if settings.telemetry_offset_s is None and end_s > duration_s + _MAX_DURATION_DIFFERENCE_S:
        limitations.append(
            f"it lasts {end_s:.0f} s and the video {duration_s:.0f} s, so positions are wrong if the video's "
            "start was cut (--telemetry-offset-s gives the seconds that were cut)"
        )
    return AlignedTelemetry(subtitles.track, 0.0, subtitles.started_at, limitations).advance_start(offset_s)


def _open_tlog(path: Path, duration_s: float, settings: RecordingSettings) -> AlignedTelemetry:
    from skytally.telemetry.tlog import TlogReplay

    replay, offset_s = TlogReplay(path, settings.assumptions), settings.telemetry_offset_s
    if offset_s is None and abs(replay.end_s - duration_s) > _MAX_DURATION_DIFFERENCE_S:
        times_s = replay.list_arming_times_s()[:_MAX_LISTED_ARMING_TIMES]
        hint = f" (armed at {', '.join(f'{time_s:.0f}' for time_s in times_s)} s)" if times_s else ""
        raise MissingOffsetError(
            f"{path}: the log lasts {replay.end_s:.0f} s{hint} and the recording {duration_s:.0f} s; "
            "give --telemetry-offset-s, the seconds from the start of the log to the first frame"
        )
    offset_s = offset_s or 0.0
    limitations = _describe_missing_span(offset_s, duration_s, replay.end_s)
    limitations += replay.list_limitations(offset_s, offset_s + duration_s)
    return AlignedTelemetry(replay, offset_s, limitations=limitations)


def _describe_missing_span(offset_s: float, duration_s: float, end_s: float) -> list[str]:
    """Return a clause if telemetry that ends at `end_s` does not cover the recording.

    Raises InputError if `offset_s` leaves no overlap.
    """
    if not -duration_s <= offset_s <= end_s:
        raise InputError(
            f"--telemetry-offset-s must be in [{-duration_s:.0f}, {end_s:.0f}] for the telemetry to overlap "
            f"the recording, got {offset_s:g}"
        )
    first_s, last_s = max(0.0, -offset_s), min(duration_s, end_s - offset_s)
    if first_s <= MAX_HOLD_S and last_s >= duration_s - MAX_HOLD_S:
        return []
    return [
        f"it covers only {first_s:.1f} to {last_s:.1f} s of {duration_s:.1f} s; other frames get no position"
    ]
