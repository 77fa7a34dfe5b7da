"""Builders of the records from which a coverage grid computes POD."""

from functools import cache

import numpy as np
from msgspec.structs import replace
from pyproj import Transformer

from skytally.coverage.grid import CoverageGrid
from skytally.geo.coordinates import offset_position
from skytally.geo.geolocation import compute_footprint
from skytally.schema.calibration import SizeBin
from skytally.schema.pose import Attitude, CameraModel, Pose
from skytally.schema.records import GroundView, SummaryRecord, TrackPoint
from skytally.schema.reference import ReferenceStatus
from skytally.schema.summary import (
    ClassMetrics,
    CrewCounts,
    Estimate,
    Health,
    Metrics,
    MetricsByClass,
    Summary,
)
from support.flights import CALIBRATION, PERSON_CALIBRATION, PIPELINE, make_header

ORIGIN = (44.27, -71.30)
LENS = CameraModel(hfov_deg=40.0)
FRAME_SIZE = (640, 512)
"""With LENS at 50 m, the footprint is 36 m × 29 m and a person is 18 px."""
POD_PIPELINE = replace(PIPELINE, preprocessing="grey, 0-1, centred letterbox to 640×512")
SIZE_BINS = [SizeBin(8.0, 40, 100), SizeBin(12.0, 80, 100), SizeBin(20.0, 80, 100)]
POD_CALIBRATION = replace(
    CALIBRATION, classes={"person": replace(PERSON_CALIBRATION, recall_by_size=SIZE_BINS)}
)


def make_pod_header(**overrides):
    return make_header(**{"lens": LENS, "pipeline": POD_PIPELINE, "calibration": POD_CALIBRATION} | overrides)


def make_track_point(
    t_s, offset_m, height_m=50.0, *, origin=ORIGIN, pitch_deg=-90.0, size=FRAME_SIZE, **view
):
    """Return the track point at `offset_m` (north + j × east) from `origin`. `view` has GroundView fields."""
    pose = Pose(*offset_position(origin, offset_m), height_m, gimbal=Attitude(0.0, pitch_deg))
    return TrackPoint(
        t_s=t_s,
        at_s=t_s,
        lat_deg=pose.lat_deg,
        lon_deg=pose.lon_deg,
        height_m=height_m,
        seen=compute_footprint(pose, LENS, size),
        view=GroundView(**{"frame": round(10 * t_s), "frame_count": 10, "size": size, "pose": pose} | view),
    )


def make_lane(start_s=0.0, length_m=200, **options):
    """Return a track point a second on a lane northwards from ORIGIN, at 5 m/s."""
    return [make_track_point(start_s + north_m / 5, north_m, **options) for north_m in range(0, length_m, 5)]


def make_summary_record(t_s, state="none", failures=(), **person):
    """Return a summary with the reference `state`, and the ClassMetrics fields `person`."""
    summary = Summary(
        frames=1,
        labelled_frames=0,
        overall=Metrics(),
        classes={"person": ClassMetrics(**person)},
        flight_id="flight-1",
        verdict="degraded" if failures else "unknown",
        reason="",
        failures=list(failures),
        reference=ReferenceStatus(state=state, subjects={} if state == "none" else {"person": 3}),
        calibrated=True,
        simulated=False,
        matching="",
        picked_frames=0,
        recent=MetricsByClass(frames=1, labelled_frames=0, overall=Metrics(), classes={}),
        crew_chosen=CrewCounts(),
    )
    return SummaryRecord(t_s=t_s, summary=summary, health=Health())


def make_valid_summaries(times_s, recall=0.8, **options):
    """Return summaries at `times_s` in which a reference pass gives an expected `recall`."""
    estimate = Estimate(recall, max(0.0, recall - 0.25), min(1.0, recall + 0.15))
    return [
        make_summary_record(t_s, "valid", reference_recall=estimate, expected_recall=estimate, **options)
        for t_s in times_s
    ]


def build_grid(*sorties, header=None, **options):
    """Return a grid of `sorties`, each a list of records, with the keys 0, 1 and so on."""
    grid = CoverageGrid(**options)
    for key, records in enumerate(sorties):
        for record in (header or make_pod_header(), *records):
            grid.add_record(key, record)
    return grid


@cache
def _create_transformer(crs):
    return Transformer.from_crs(4326, crs, always_xy=True)


def sample_raster(raster, name, lat_deg, lon_deg):
    """Return the values of the array `name` of `raster` at the positions."""
    x_m, y_m = _create_transformer(raster.crs.srs).transform(lon_deg, lat_deg)
    column, row = np.floor(~raster.transform @ (np.asarray(x_m), np.asarray(y_m))).astype(int)
    return getattr(raster, name)[row, column]


def get_cell(grid, offset_m, sortie_key=None, origin=ORIGIN):
    """Return the values of the cell at `offset_m` from `origin`, by array name."""
    lat_deg, lon_deg = offset_position(origin, offset_m)
    raster = grid.compute_raster((lon_deg - 1e-4, lat_deg - 1e-4, lon_deg + 1e-4, lat_deg + 1e-4), sortie_key)
    names = ("pod", "low", "high", "is_covered", "is_measured", "is_assumed_flat", "cause")
    return {name: sample_raster(raster, name, lat_deg, lon_deg).item() for name in names}
