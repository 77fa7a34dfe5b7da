"""Loads the reference pass of an earlier flight, for `--reuse-reference`."""

import logging
from dataclasses import dataclass
from pathlib import Path

from skytally.common.errors import InputError
from skytally.common.files import compute_sha256
from skytally.estimation.reference_passes import MIN_SUBJECT_FRAMES, ReferencePasses
from skytally.flightlog.directory import get_image_path, list_flights
from skytally.flightlog.reader import read_flight_header, read_log_tail, read_records
from skytally.schema.records import (
    FlightHeader,
    ImageRecord,
    Label,
    ReferenceFrame,
    ReferencePass,
    SpotCheckRequest,
)

logger = logging.getLogger(__name__)

MAX_AUTOMATIC_AGE_S = 6 * 3600
"""An older pass is not selected by `last`: weather and the temperature of the ground change within hours."""


@dataclass(frozen=True)
class ReusedPass:
    """The labelled frames of another flight's pass, and their JPEG data by file name."""

    flight_id: str
    frames: list[ReferenceFrame]
    jpegs: dict[str, bytes]


def load_reference_pass(directory: Path, header: FlightHeader) -> ReusedPass:
    """Return the last labelled pass that the flight in `directory` flew.

    Raises InputError if it has none, if its images are missing or altered, or if its detector differs from
    that of `header`.
    """
    source = read_flight_header(directory)
    differences = source.pipeline.describe_differences(header.pipeline) + [
        f"{name} is {getattr(source, name)}, not {getattr(header, name)}"
        for name in ("classes", "thresholds", "matching", "lens", "simulated")
        if getattr(source, name) != getattr(header, name)
    ]
    if differences:
        raise InputError(f"{directory}: its reference pass cannot be reused: {'; '.join(differences)}")
    passes, digests = ReferencePasses(source), {}
    for record in read_records(directory):
        if isinstance(record, ReferencePass) and record.action != "reuse":
            passes.add_pass(record)
        elif isinstance(record, SpotCheckRequest):
            passes.add_pick(record)
        elif isinstance(record, Label) and (evidence := passes.find_by_pick(record.frame)):
            evidence.add_label(record)
        elif isinstance(record, ImageRecord):
            digests[record.name] = record.sha256
    passes.close_passes()
    evidence = passes.select_for_injection()
    if evidence is None or not evidence.is_usable:
        raise InputError(
            f"{directory}: that flight flew no reference pass with subjects labelled in flight in at least "
            f"{MIN_SUBJECT_FRAMES} frames"
        )
    frames = [frame for frame in evidence.frames.values() if frame.marks is not None]
    names = [frame.picture for frame in frames if frame.picture]
    return ReusedPass(
        source.flight_id, frames, {name: _read_image(directory, name, digests) for name in names}
    )


def find_last_reference_pass(log_directory: Path, header: FlightHeader) -> ReusedPass | None:
    """Return the latest reusable pass that this drone flew within MAX_AUTOMATIC_AGE_S, if there is one."""
    recent: list[tuple[float, Path]] = []
    for directory in list_flights(log_directory):
        try:
            tail = read_log_tail(directory)
            is_recent = tail and tail.age_s is not None and tail.age_s <= MAX_AUTOMATIC_AGE_S
            if tail and is_recent and read_flight_header(directory).drone == header.drone:
                recent.append((tail.utc_s, directory))
        except InputError:
            logger.warning("Cannot read %s for its reference pass", directory, exc_info=True)
    for _, directory in sorted(recent, reverse=True):
        try:
            return load_reference_pass(directory, header)
        except InputError as error:
            logger.info("Not reusing a reference pass: %s", error)
    return None


def _read_image(directory: Path, name: str, digests: dict[str, str]) -> bytes:
    path = get_image_path(directory, name)
    try:
        jpeg = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read this image of the reference pass: {error.strerror}") from error
    if compute_sha256(jpeg) != digests.get(name):
        raise InputError(f"{path}: this image of the reference pass does not match its checksum in the log")
    return jpeg
