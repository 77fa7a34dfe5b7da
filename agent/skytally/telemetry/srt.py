"""Read the telemetry that DJI and Autel cameras write as subtitles: in an .SRT file, or a track of the video.

FFmpeg splits the subtitles into entries. An entry holds `key: value` pairs, tuples such as `GPS(a, b, c)`,
or both. `abs_alt` is never used: it is barometric, and can be over 100 m wrong.
"""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from skytally.common import files
from skytally.common.errors import InputError
from skytally.telemetry.assumptions import PoseAssumptions
from skytally.telemetry.recorded_track import (
    RecordedTrack,
    Sample,
    build_sample_table,
    compute_equivalent_width_mm,
    is_valid_fix,
)

logger = logging.getLogger(__name__)

MAX_SRT_BYTES = 256 << 20
VIDEO_CROP_ERROR = 0.07
"""The relative error of a field of view from a 35 mm equivalent, since most video modes crop a little."""

_METRES_PER_DEGREE = 111_320.0
_MAX_TAKEOFF_ALTITUDE_M = 0.5
_MAX_ASPECT_RATIO = 1.95
"""A wider video is a panorama or a 360° projection."""
_THERMAL_ASPECT_RATIO = 5 / 4
_MIN_EQUIVALENT_MM = 15.0
"""A shorter focal length is a physical one, or that of a fisheye lens."""

_PAIR = re.compile(
    r"[\[ \n](latitude|longt?itude|rel_alt|altitude|gb_(?:yaw|pitch|roll)|drone_yaw|focal_len"
    r"|dzoom(?:_ratio)?|BAROMETER|Hb|H)(?: *[:=(] *| )([-+]?\d+(?:\.\d+|(?=[^\d.])))"
)
_TUPLE = re.compile(r"\b(GPS|RTK|HOME|[FG]\.PRY) ?\(([^()]*)\)")
_ANGLE_GROUP = re.compile(r"\[(Drone|Gimbal) *: *(Yaw[^\]]*)\]")
_NUMBER = re.compile(r"[-+]?\d+(?:\.\d+)?")
_COORDINATE = re.compile(r" *(?:([NSEW]): *)?([-+]?\d+\.(\d+)) *")
_DATE = re.compile(r"(\d{4})[-.](\d\d?)[-.](\d\d?) (\d\d?):(\d\d):(\d\d)(?:[.,](\d{3}))?")
_STABILIZATION = re.compile(r"\[eis *: *(?!close|off)\w")
# The layouts whose coordinate order is known from flights where one coordinate exceeds 90°.
_ORDER_BY_LAYOUT = {
    re.compile(r"GPS\([^(),]+,[^(),]+,[-\d.]+M\) BAROMETER:"): "lat-lon",  # Matrice 200 and 300
    re.compile(r"HOME\([^()]+\) \d{4}\.[^()]+GPS\([^(),]+,[^(),]+,\d\d?\) "): "lon-lat",  # Mavic Pro
    re.compile(r"(?:GPS|RTK) \([^(),]+, [^(),]+, \d\d?\), (?:HOME \(|D )"): "lon-lat",  # Phantom 4, Mini
}

Entry = tuple[float, str]
"""A subtitle's start time in seconds, and its text."""


@dataclass(frozen=True)
class SubtitleTelemetry:
    """The telemetry of one video."""

    track: RecordedTrack
    started_at: datetime | None
    """The camera's local time at subtitle time 0."""
    limitations: list[str]


def read_srt_entries(path: Path) -> Iterator[Entry]:
    """Yield the entries of the SRT file at `path`. Raises InputError if it is unreadable or too large."""
    try:
        if path.stat().st_size > MAX_SRT_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_SRT_BYTES >> 20} MB")
        with av.open(str(path.absolute()), format="srt") as container:
            is_empty = True
            for entry in read_track_entries(container):
                is_empty = False
                yield entry
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if is_empty:
        yield from _split_untimed_entries(files.read_text(path))


def read_track_entries(container: InputContainer) -> Iterator[Entry]:
    """Yield the entries of the subtitle tracks of `container`, timed from the start of its video, if any."""
    if not container.streams.subtitles:
        return
    start_s = 0.0
    for stream in container.streams:
        if stream.type != "subtitle":
            stream.discard = av.stream.Discard.all
        if stream.type == "video" and stream.start_time and stream.time_base:
            start_s = float(stream.start_time * stream.time_base)
    tick_s_by_index = {stream.index: float(stream.time_base or 0) for stream in container.streams.subtitles}
    prefix_bytes = 2 if "mp4" in container.format.name else 0  # an MP4 sample starts with its length
    for packet in container.demux(*container.streams.subtitles):
        if packet.size > prefix_bytes and packet.pts is not None:
            text = bytes(packet)[prefix_bytes:].decode(errors="replace")
            yield packet.pts * tick_s_by_index[packet.stream_index] - start_s, text


def _split_untimed_entries(text: str) -> Iterator[Entry]:
    """Yield the entries of a layout that has dates but no timecodes, timed from its first date."""
    first_date = None
    for block in re.split(r"\n\s*\n", "\n".join(text.splitlines())):
        if date := _parse_date(block):
            first_date = first_date or date
            yield (date - first_date).total_seconds(), block


def _parse_date(text: str) -> datetime | None:
    if not (match := _DATE.search(text)):
        return None
    year, month, day, hour, minute, second, millisecond = map(int, match.groups("0"))
    try:
        return datetime(year, month, day, hour, minute, second, 1000 * millisecond)
    except ValueError:
        logger.debug("Ignored the invalid subtitle date %s", match[0])
        return None


def parse_subtitles(
    entries: Iterable[Entry], name: str, image_size: tuple[int, int] | None, assumptions: PoseAssumptions
) -> SubtitleTelemetry | None:
    """Return the telemetry in `entries` for a video of `image_size` pixels; None if they have no position.

    `image_size` is None if the frames are not the whole image of one camera.
    Raises InputError, starting with `name`, if the order of the coordinates is ambiguous or contradicted.
    """
    parser = _EntryParser()
    table = build_sample_table(filter(None, (parser.parse_entry(*entry) for entry in entries)))
    if len(table) > 1 and parser.is_last_entry_incomplete:  # a power loss can cut a number short
        table = table[:-1]
    if len(table) == 0:
        return None
    if (np.diff(table.time_s) < 0).any():
        raise InputError(f"{name}: the times of its entries run backwards; give each video its own SRT file")
    limitations = [
        *_resolve_coordinate_order(table, parser.unlabelled_text, name, assumptions),
        *_resolve_altitude(table, assumptions),
        *_resolve_focal_length(table, image_size, parser.is_stabilized, assumptions),
    ]
    resolution_m = _METRES_PER_DEGREE / 10**parser.decimal_count
    track = RecordedTrack(table, assumptions, resolution_m=resolution_m)
    return SubtitleTelemetry(track, parser.started_at, limitations + track.list_limitations())


class _EntryParser:
    """Converts entries to samples, and collects the properties of their layout.

    The samples are provisional. Unlabelled coordinates are in the order of the file, `altitude_m` has an
    unknown reference, `focal_length` is in millimetres, and `focal_length_error` holds the digital zoom.
    """

    def __init__(self) -> None:
        self.started_at: datetime | None = None
        self.decimal_count = 0
        self.unlabelled_text = ""
        """The first entry with a fix whose coordinates are not labelled as latitude and longitude."""
        self.is_stabilized = False
        self.is_last_entry_incomplete = False
        self._field_counts: Counter[int] = Counter()

    def parse_entry(self, time_s: float, text: str) -> Sample | None:
        """Return the sample of the entry `text`, or None if it has no position field."""
        text = text.replace("\N{NO-BREAK SPACE}", " ")
        pairs = dict(_PAIR.findall(f" {text}"))
        tuples = dict(_TUPLE.findall(text)) if "(" in text else {}
        altitude_m = float(pairs.get("altitude", "nan"))
        if position := tuples.get("GPS") or tuples.get("RTK"):
            lat_deg, lon_deg = self._parse_position(position, text)
        elif "latitude" in pairs and (lon_text := pairs.get("longitude") or pairs.get("longtitude")):
            lat_deg, lon_deg = float(pairs["latitude"]), float(lon_text)
            if is_valid_fix(lat_deg, lon_deg):
                self.decimal_count = max(self.decimal_count, len(lon_text.partition(".")[2]))
            else:
                lat_deg = lon_deg = altitude_m = math.nan
        else:
            return None
        self._observe_layout(time_s, text, len(pairs) + len(tuples))
        # These tuples are pitch, roll, yaw. The groups are yaw, pitch, roll.
        aircraft, gimbal = _parse_angles(tuples.get("F.PRY")), _parse_angles(tuples.get("G.PRY"))
        groups = dict(_ANGLE_GROUP.findall(text)) if "Yaw" in text else {}
        if "Gimbal" in groups:
            yaw_deg, pitch_deg, roll_deg = _parse_angles(groups["Gimbal"])
            gimbal = pitch_deg, roll_deg, yaw_deg
        aircraft_yaw_deg = _parse_angles(groups["Drone"])[0] if "Drone" in groups else aircraft[2]
        height = pairs.get("rel_alt") or pairs.get("H") or pairs.get("BAROMETER") or pairs.get("Hb") or "nan"
        return Sample(
            time_s,
            lat_deg,
            lon_deg,
            float(height),
            altitude_m,
            *(self._parse_position(tuples["HOME"], text) if "HOME" in tuples else (math.nan, math.nan)),
            float(pairs.get("drone_yaw", aircraft_yaw_deg)),
            float(pairs.get("gb_yaw", gimbal[2])),
            float(pairs.get("gb_pitch", gimbal[0])),
            float(pairs.get("gb_roll", gimbal[1])),
            _parse_scaled_number(pairs.get("focal_len"), 10),
            _parse_scaled_number(pairs.get("dzoom") or pairs.get("dzoom_ratio"), 10_000),
        )

    def _observe_layout(self, time_s: float, text: str, field_count: int) -> None:
        if not self._field_counts:
            self.is_stabilized = bool(_STABILIZATION.search(text))
            self.started_at = (date := _parse_date(text)) and date - timedelta(seconds=time_s)
        self.is_last_entry_incomplete = field_count < min(self._field_counts, default=0)
        self._field_counts[field_count] += 1

    def _parse_position(self, position: str, text: str) -> tuple[float, float]:
        """Return the coordinates in the tuple `position` of the entry `text`; NaN if there is no fix."""
        matches = [match for item in position.split(",")[:2] if (match := _COORDINATE.fullmatch(item))]
        if len(matches) < 2:
            return math.nan, math.nan
        is_labelled = all(match[1] for match in matches)
        if is_labelled:
            matches.sort(key=lambda match: match[1] in "EW")
        first, second = (-abs(float(m[2])) if m[1] in ("S", "W") else float(m[2]) for m in matches)
        if not (is_valid_fix(first, second) or (not is_labelled and is_valid_fix(second, first))):
            return math.nan, math.nan
        self.decimal_count = max(self.decimal_count, len(matches[0][3]))
        if not (is_labelled or self.unlabelled_text):
            self.unlabelled_text = text
        return first, second


def _parse_angles(text: str | None) -> tuple[float, float, float]:
    if text and len(numbers := _NUMBER.findall(text)) == 3:
        return float(numbers[0]), float(numbers[1]), float(numbers[2])
    return math.nan, math.nan, math.nan


def _parse_scaled_number(text: str | None, scale: int) -> float:
    """Parse a literal number (24.00) or an integer times `scale` (240). NaN if it is not positive."""
    if text is None or float(text) <= 0:
        return math.nan
    return float(text) if "." in text or float(text) < max(scale, 100) else float(text) / scale


def _resolve_coordinate_order(
    table: "np.recarray", text: str, name: str, assumptions: PoseAssumptions
) -> Iterator[str]:
    """Put the latitude first in `table` if the entry `text` is unlabelled; yield any note for the user."""
    if not text or np.isnan(table.lat_deg).all():
        return
    first_deg, second_deg = float(np.nanmedian(table.lat_deg)), float(np.nanmedian(table.lon_deg))
    proven_order = "lon-lat" if abs(first_deg) >= 90 else "lat-lon" if abs(second_deg) >= 90 else None
    layout_order = next((order for layout, order in _ORDER_BY_LAYOUT.items() if layout.search(text)), None)
    order = assumptions.coordinate_order or proven_order or layout_order
    position = f"{name}: GPS({first_deg:.4f}, {second_deg:.4f})"
    if order is None:
        raise InputError(
            f"{position} could have the latitude or the longitude first; "
            "give --coordinate-order lat-lon or --coordinate-order lon-lat"
        )
    if proven_order not in (None, order):
        raise InputError(f"{position} has a latitude beyond 90° with --coordinate-order {order}; omit it")
    if order == "lon-lat":
        table.lat_deg, table.lon_deg = table.lon_deg.copy(), table.lat_deg.copy()
        table.home_lat_deg, table.home_lon_deg = table.home_lon_deg.copy(), table.home_lat_deg.copy()
        first_deg, second_deg = second_deg, first_deg
    table.lat_deg[abs(table.lat_deg) >= 90] = math.nan
    table.home_lat_deg[abs(table.home_lat_deg) >= 90] = math.nan
    if not (assumptions.coordinate_order or proven_order):
        yield (
            f"its layout is {order}, which puts the flight at latitude {first_deg:.4f}, "
            f"longitude {second_deg:.4f} (--coordinate-order overrides it)"
        )


def _resolve_altitude(table: "np.recarray", assumptions: PoseAssumptions) -> Iterator[str]:
    """Move the `altitude` field of `table` to the height, keep it or discard it; yield any note."""
    is_needed = np.isnan(table.height_m) & ~np.isnan(table.altitude_m)
    reference, altitudes_m = assumptions.altitude_reference, table.altitude_m[is_needed]
    if reference is None and len(altitudes_m) and abs(altitudes_m[0]) <= _MAX_TAKEOFF_ALTITUDE_M:
        reference = "takeoff"
    if reference == "takeoff":
        table.height_m[is_needed] = altitudes_m
    if reference != "sea-level":
        table.altitude_m = math.nan
    if reference is None and len(altitudes_m):
        yield (
            f"its altitude of {altitudes_m[0]:g} m is not used, because it may be above take-off or above "
            "sea level (--altitude-reference says which)"
        )


def _resolve_focal_length(
    table: "np.recarray",
    image_size: tuple[int, int] | None,
    is_stabilized: bool,
    assumptions: PoseAssumptions,
) -> Iterator[str]:
    """Convert the focal lengths of `table` to image widths, with their errors; yield any note.

    Some cameras include the digital zoom in `focal_len`. Only a change of zoom shows whether this one does.
    """
    has_focal_length = not np.isnan(table.focal_length).all()
    focal_length_mm = table.focal_length if has_focal_length else np.ones(len(table))
    zoom = np.nan_to_num(table.focal_length_error, nan=1.0)
    zoom_steps, focal_steps = np.diff(np.log(zoom)), np.nan_to_num(np.diff(np.log(focal_length_mm)))
    includes_zoom = zoom_steps @ focal_steps > zoom_steps @ zoom_steps / 2
    is_zoom_known = (zoom == 1) | zoom_steps.any()
    aspect_ratio = image_size[0] / image_size[1] if image_size else math.nan
    is_thermal = math.isclose(aspect_ratio, _THERMAL_ASPECT_RATIO, abs_tol=0.01)
    is_equivalent = has_focal_length and np.nanmin(focal_length_mm) >= _MIN_EQUIVALENT_MM
    is_full_width = is_equivalent and not is_stabilized and 1 < aspect_ratio < _MAX_ASPECT_RATIO
    error = 0.0 if is_thermal else VIDEO_CROP_ERROR
    width_mm = compute_equivalent_width_mm(image_size) if image_size else 1.0
    table.focal_length = focal_length_mm * (1.0 if includes_zoom else zoom) / width_mm
    table.focal_length_error = np.where(is_zoom_known & is_full_width, error, math.nan)
    if is_full_width and not is_thermal and is_zoom_known.any() and assumptions.hfov_deg is None:
        hfov_deg = 2 * math.degrees(math.atan(0.5 / np.nanmin(table.focal_length)))
        yield f"its focal length gives a {hfov_deg:.0f}° field of view (give --hfov-deg for a cropped mode)"
