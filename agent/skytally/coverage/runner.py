"""Run `coverage`: read the segments and the flights, compute the table, and write the requested files.

The files are written together: if one cannot be produced, none is replaced.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace

from skytally.audit.settings import AuditSettings
from skytally.audit.station_evidence import StationEvidenceSource
from skytally.common.errors import InputError
from skytally.common.files import replace_atomically
from skytally.common.names import format_names
from skytally.common.progress import ProgressCallback, ignore_progress
from skytally.coverage.canopy import CanopyCover, CanopyUnits
from skytally.coverage.debrief import render_debrief
from skytally.coverage.exports import build_gap_features, write_geotiff
from skytally.coverage.formatting import describe_conditions
from skytally.coverage.grid import CoverageGrid
from skytally.coverage.log_loader import LogLoader
from skytally.coverage.mission import MissionSettings, build_plan_document, describe_mission, plan_mission
from skytally.coverage.result import DEFAULT_MIN_POD, CoverageResult
from skytally.coverage.segments import Segment, SegmentFile, read_segments
from skytally.coverage.sortie import Sortie
from skytally.coverage.table import build_flown_segments, compute_coverage
from skytally.geo.elevation import ElevationModel
from skytally.reports.geo_formats import write_geojson, write_kml
from skytally.terrain.loader import open_terrain

OUTPUT_SUFFIXES = (".geojson", ".json", ".kml", ".plan", ".tif", ".tiff", ".html")
MAX_SEGMENT_DISTANCE_M = 50_000.0
"""A segment farther than this from every take-off point probably belongs to another search."""


@dataclass(frozen=True, kw_only=True)
class CoverageSettings:
    """The options of `coverage`."""

    segments_path: Path | None = None
    """If None, the area that was flown is the segment."""
    terrain_path: Path | None = None
    canopy_path: Path | None = None
    canopy_units: CanopyUnits | None = None
    min_pod: float = DEFAULT_MIN_POD
    output_paths: Sequence[Path] = ()
    """The suffix of each selects its content."""
    mission: MissionSettings = field(default_factory=MissionSettings)
    trusted_keys: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if not 0 < self.min_pod < 1:
            raise InputError(f"min_pod must be between 0 and 1, exclusive, got {self.min_pod}")
        input_paths = (self.segments_path, self.terrain_path, self.canopy_path)
        for path in self.output_paths:
            if path.suffix.lower() not in OUTPUT_SUFFIXES:
                raise InputError(f"{path}: an output file must end in one of {', '.join(OUTPUT_SUFFIXES)}")
            if any(path.resolve().is_relative_to(entry.resolve()) for entry in input_paths if entry):
                raise InputError(f"{path}: would replace or join an input file; choose another --out")


def run_coverage(
    paths: Sequence[Path],
    settings: CoverageSettings,
    evidence_source: StationEvidenceSource | None = None,
    progress: ProgressCallback = ignore_progress,
) -> CoverageResult:
    """Return the coverage of the flights in `paths`, each a flight or a directory of flights.

    Raise InputError if an input is invalid or an output cannot be produced.
    """
    segment_file = read_segments(settings.segments_path) if settings.segments_path else SegmentFile()
    terrain = open_terrain(settings.terrain_path) if settings.terrain_path else None
    canopy = CanopyCover(settings.canopy_path, settings.canopy_units) if settings.canopy_path else None
    loader = LogLoader(AuditSettings(trusted_keys=settings.trusted_keys), evidence_source, progress)
    grid = CoverageGrid(terrain, canopy)
    sorties, flight_notes = loader.load_flights(paths, grid)
    notes = [*segment_file.notes, *check_segment_positions(segment_file.segments, sorties), *flight_notes]
    segments = segment_file.segments or build_flown_segments(sorties)
    result = compute_coverage(grid, segments, sorties, settings.min_pod, notes)
    plan_notes = []
    with ExitStack() as stack:
        for path in {path.resolve(): path for path in settings.output_paths}.values():
            temporary_path = stack.enter_context(replace_atomically(path))
            suffix = path.suffix.lower()
            if note := write_output(
                temporary_path, suffix, result, grid, segments, sorties, terrain, settings.mission
            ):
                plan_notes.append(f"{path}: {note}")
    return replace(result, notes=notes + plan_notes)


def write_output(
    path: Path,
    suffix: str,
    result: CoverageResult,
    grid: CoverageGrid,
    segments: Sequence[Segment],
    sorties: Sequence[Sortie],
    terrain: ElevationModel | None,
    mission_settings: MissionSettings,
) -> str:
    """Write the content that `suffix` selects to `path`. Return the description of a plan, or else "".

    Raise InputError if that content cannot be produced.
    """
    description = ""
    match suffix:
        case ".plan":
            mission = plan_mission(result.gaps, sorties, terrain, mission_settings)
            description = describe_mission(mission, len(result.gaps))
            document = build_plan_document(mission, " ".join([description, *describe_conditions(result)]))
            path.write_bytes(msgspec.json.format(msgspec.json.encode(document)))
        case ".tif" | ".tiff":
            write_geotiff(grid, segments, result, path)
        case ".html":
            path.write_bytes(render_debrief(result, segments).encode(errors="replace"))
        case ".kml":
            write_kml(build_gap_features(result), path)
        case _:
            write_geojson(build_gap_features(result), path)
    return description


def check_segment_positions(segments: Sequence[Segment], sorties: Sequence[Sortie]) -> Iterator[str]:
    """Yield a note if some of `segments` are far from all `sorties`.

    Raise InputError if one is near only with its coordinates swapped, which no range check can detect.
    """
    homes = [sortie.track.home for sortie in sorties if sortie.track.home]
    distant_names = []
    for segment in segments if homes else ():
        if min(map(segment.compute_distance_m, homes)) < MAX_SEGMENT_DISTANCE_M:
            continue
        if any(segment.compute_distance_m((lon, lat)) < MAX_SEGMENT_DISTANCE_M for lat, lon in homes):
            centroid = segment.geometry.centroid
            raise InputError(
                f"segment {segment.name!r} is at longitude {centroid.x:.4f}, latitude {centroid.y:.4f}, "
                "which is near the flights only if they are swapped; save the file with the longitude first"
            )
        distant_names.append(segment.name)
    if distant_names:
        names_text = format_names(distant_names, 6)
        yield f"More than {MAX_SEGMENT_DISTANCE_M / 1000:g} km from every flight: {names_text}."
