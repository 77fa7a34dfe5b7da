"""Run `export`: write flights atomically to one file or one new directory."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from skytally.audit.log_verifier import reject_invalid_records
from skytally.audit.settings import AuditSettings
from skytally.audit.station_evidence import StationEvidenceSource
from skytally.audit.verified_flight import VerifiedFlight
from skytally.common.errors import InputError
from skytally.common.files import replace_atomically
from skytally.common.names import format_names, validate_id
from skytally.common.progress import ProgressCallback, ignore_progress
from skytally.datasets.writer import atomic_directory, check_regular_file
from skytally.export.kmz import write_kmz
from skytally.export.map_features import build_map_features, count_map_features
from skytally.export.preannotations import write_cvat, write_label_studio
from skytally.export.result import ExportResult
from skytally.export.text_formats import write_coco_results, write_csv, write_jsonl
from skytally.export.training_sets import write_coco_set, write_yolo_set
from skytally.flightlog.directory import find_flights, is_log_file
from skytally.flightlog.reader import read_flight_header
from skytally.reports.geo_formats import MapFeature, write_geojson, write_gpx, write_kml

logger = logging.getLogger(__name__)


def _write_parquet(flights: Iterable[VerifiedFlight], directory: Path, result: ExportResult) -> None:
    from skytally.export.parquet import write_parquet  # pyarrow is optional

    write_parquet(flights, directory, result)


_COMPLETE_FORMATS = ("coco", "jsonl")
"""These include the frames of reference passes."""
_MAP_WRITERS: dict[str, Callable[[Sequence[MapFeature], Path], None]] = {
    "geojson": write_geojson,
    "kml": write_kml,
    "gpx": write_gpx,
}
_DIRECTORY_WRITERS: dict[str, Callable[[Iterable[VerifiedFlight], Path, ExportResult], None]] = {
    "parquet": _write_parquet,
    "coco-set": write_coco_set,
    "yolo": write_yolo_set,
    "cvat": write_cvat,
    "label-studio": write_label_studio,
}


def export_flights(
    paths: Sequence[Path],
    format_name: str,
    output_path: Path,
    *,
    table: str = "detections",
    trusted_keys: frozenset[str] = frozenset(),
    evidence_source: StationEvidenceSource | None = None,
    progress: ProgressCallback = ignore_progress,
) -> ExportResult:
    """Write the flights in `paths` to `output_path`. Each path is a flight or a directory of flights.

    `table` applies to CSV only. Raise InputError, and write nothing, if an argument or a log is invalid.
    """
    directories = find_flights(paths)
    _validate_arguments(directories, format_name, output_path)
    result = ExportResult(format_name, str(output_path))

    def iter_flights() -> Iterator[VerifiedFlight]:
        for directory in progress(directories, len(directories), "Exporting"):
            flight = VerifiedFlight(directory, AuditSettings(trusted_keys=trusted_keys), evidence_source)
            yield flight
            result.integrity[flight.header.flight_id] = flight.integrity
            if flight.reference_frames and format_name not in _COMPLETE_FORMATS:
                result.left_out["frames of reference passes"] += len(flight.reference_frames)
                result.left_out["finds of reference subjects"] += flight.reference_subject_count
            result.key_trusted[flight.header.flight_id] = flight.is_key_trusted

    with reject_invalid_records(format_names([str(path) for path in paths], 3)):
        if format_name in _DIRECTORY_WRITERS:
            with atomic_directory(output_path) as temporary_directory:
                _DIRECTORY_WRITERS[format_name](iter_flights(), temporary_directory, result)
        else:
            check_regular_file(output_path)
            with replace_atomically(output_path) as temporary_path:
                _write_file(iter_flights(), format_name, temporary_path, result, table)
    logger.info("Exported %d flights to %s as %s", len(directories), output_path, format_name)
    return result


def _write_file(
    flights: Iterable[VerifiedFlight], format_name: str, path: Path, result: ExportResult, table: str
) -> None:
    if format_name == "coco":
        for flight in flights:
            write_coco_results(flight, path, result)
    elif format_name == "jsonl":
        write_jsonl(flights, path, result)
    elif format_name == "csv":
        write_csv(flights, path, result, table)
    elif format_name == "kmz":
        write_kmz(flights, path, result)
    else:
        features = [feature for flight in flights for feature in build_map_features(flight)]
        count_map_features(features, result)
        _MAP_WRITERS[format_name](features, path)


def _validate_arguments(directories: Sequence[Path], format_name: str, output_path: Path) -> None:
    if format_name == "coco" and len(directories) > 1:
        raise InputError(
            f"a COCO results list cannot distinguish flights, got {len(directories)}; "
            "pass one flight, or use --format csv or parquet"
        )
    if format_name not in _DIRECTORY_WRITERS and output_path.is_dir():
        hint = "; for a training set with images, use --format coco-set" * (format_name == "coco")
        raise InputError(f"{output_path}: is a directory, and {format_name} is written as one file{hint}")
    target = output_path.resolve()
    for directory in map(Path.resolve, directories):
        if target.is_relative_to(directory) and is_log_file(target.relative_to(directory).as_posix()):
            raise InputError(f"{output_path}: that name belongs to the flight's log; choose another --out")
    # A flight ID becomes a directory name, and it comes from an untrusted file.
    id_counts = Counter(
        validate_id(read_flight_header(directory).flight_id, "the flight ID") for directory in directories
    )
    if duplicate_ids := [flight_id for flight_id, count in id_counts.items() if count > 1]:
        raise InputError(f"two of the flights have the ID {duplicate_ids[0]}; pass only one of them")
