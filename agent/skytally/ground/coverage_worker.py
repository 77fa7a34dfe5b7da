"""The child process that holds the POD grid. Its work never holds the station's interpreter lock.

It reads pickled calls from standard input, and writes a pickled reply to each. It ends when that pipe closes,
so it cannot outlive a station that is killed.
"""

import logging
import os
import pickle
import sys
from collections.abc import Sequence
from logging.handlers import QueueHandler
from pathlib import Path
from queue import Queue

import msgspec
import shapely

from skytally.common.errors import InputError, format_error
from skytally.coverage import formatting
from skytally.coverage.canopy import CanopyCover, CanopyUnits
from skytally.coverage.live_search import LiveSearch
from skytally.coverage.live_updates import FlightUpdate
from skytally.coverage.map_layer import PodTile, render_tiles
from skytally.coverage.mission import MissionSettings
from skytally.coverage.result import CoverageResult, SegmentCoverage
from skytally.coverage.segments import Segment
from skytally.ground.coverage_process import CoverageSnapshot
from skytally.ground.database_rows import SearchPlan
from skytally.ground.position_formats import format_position
from skytally.terrain.loader import open_terrain

logger = logging.getLogger("skytally.ground.coverage_worker")  # __name__ is "__main__"

MAX_LISTED_GAP_COUNT = 10


class CoverageWorker:
    """The methods that the station can call. `open_rasters` is the first."""

    def open_rasters(self, terrain: Path | None, canopy: Path | None, units: CanopyUnits | None) -> None:
        self._terrain = open_terrain(terrain) if terrain else None
        self._search = LiveSearch(self._terrain, CanopyCover(canopy, units) if canopy else None)
        self._tiles: dict[str, PodTile] = {}

    def apply_update(self, update: FlightUpdate) -> None:
        self._search.apply_update(update)

    def compute_snapshot(self, plan: SearchPlan) -> CoverageSnapshot:
        self._search.load_changes()
        self._tiles = render_tiles(self._search.grid, self._tiles)
        result, _ = self._search.compute_result(_decode_segments(plan), plan.min_pod)
        images = {
            f"{name}-{basis}": (tile, basis, png)
            for name, tile in self._tiles.items()
            for basis, png in tile.images.items()
        }
        tile_views = [
            {"name": name, "basis": basis, "bounds": tile.bounds, "digest": f"{hash(png):x}"}
            for name, (tile, basis, png) in images.items()
        ]
        view = _build_result_view(result) | {"tiles": tile_views, "has_terrain": self._terrain is not None}
        return CoverageSnapshot(msgspec.json.encode(view), {name: png for name, (*_, png) in images.items()})

    def build_output(self, suffix: str, plan: SearchPlan, mission_options: dict[str, object]) -> bytes:
        self._search.load_changes()
        mission = msgspec.convert(mission_options, MissionSettings)
        return self._search.build_output(suffix, _decode_segments(plan), plan.min_pod, mission)


def _decode_segments(plan: SearchPlan) -> Sequence[Segment]:
    return [Segment(segment.name, shapely.from_wkb(segment.wkb)) for segment in plan.segments]


def _build_result_view(result: CoverageResult) -> dict[str, object]:
    """Return `result` for the page: the fields of `coverage --json`, and the terminal's text for them."""
    gaps = result.gaps[:MAX_LISTED_GAP_COUNT]
    return msgspec.structs.asdict(result) | {
        "segments": [
            _build_row_view(row)
            | {
                "area_text": formatting.format_area(row.area_m2),
                "sorties": list(map(_build_row_view, row.sorties)),
            }
            for row in result.segments
        ],
        "gaps": [
            msgspec.structs.asdict(gap)
            | {
                "cause_text": formatting.format_cause(gap.cause),
                "area_text": formatting.format_area(gap.area_m2),
                "position_texts": format_position(gap.lat_deg, gap.lon_deg),
            }
            for gap in gaps
        ],
        "remainder": formatting.describe_remainder(result, len(gaps)),
        "conditions": formatting.describe_conditions(result),
    }


def _build_row_view(row: SegmentCoverage) -> dict[str, object]:
    return msgspec.structs.asdict(row) | {
        "covered_text": formatting.format_percent(row.covered_fraction),
        "pod_text": formatting.format_pod(row),
        "basis_text": formatting.format_basis(row),
        "sweep_width_text": formatting.format_sweep_width(row),
    }


def serve_calls() -> None:
    """Reply to each call with its result, its exception and its log records."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library's output must not corrupt a reply
    log_records: Queue[logging.LogRecord] = Queue()
    logging.basicConfig(handlers=[QueueHandler(log_records)], level=logging.INFO, format="%(message)s")
    worker = CoverageWorker()
    while True:
        method_name, arguments = pickle.load(sys.stdin.buffer)
        result = None
        failure: Exception | None = None
        try:
            result = getattr(worker, method_name)(*arguments)
        except InputError as error:
            failure = error
        except Exception as error:  # The station reports it, and starts another process.
            logger.warning("%s failed", method_name, exc_info=True)
            failure = ChildProcessError(format_error(error))
        pickle.dump((result, failure, [log_records.get() for _ in range(log_records.qsize())]), replies)
        replies.flush()


if __name__ == "__main__":
    try:
        serve_calls()
    except (BrokenPipeError, EOFError, pickle.UnpicklingError):
        os._exit(0)  # the station has ended, and with it the only reader of a log record
