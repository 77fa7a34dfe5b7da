"""Build flight logs of lane patterns, and segments, in metres east and north of an origin."""

import json
from itertools import pairwise

import numpy as np
import shapely

from skytally.coverage.segments import Segment
from skytally.geo.coordinates import offset_position
from skytally.geo.geolocation import compute_footprint
from skytally.schema.pose import Attitude, CameraModel, Pose
from skytally.schema.records import GroundView, TrackPoint
from support.flights import FlightBuilder

ORIGIN = (36.5, -118.3)
LENS = CameraModel(hfov_deg=53.13)
"""The footprint is as wide as the aircraft is high."""
IMAGE_SIZE = (1920, 1080)
HEIGHT_M = 50.0
SPEED_M_S = 10.0


def locate_point(east_m, north_m, origin=ORIGIN):
    return offset_position(origin, complex(north_m, east_m))


def make_segment(name, west_m, south_m, east_m, north_m, origin=ORIGIN):
    (south_deg, west_deg), (north_deg, east_deg) = (
        locate_point(west_m, south_m, origin),
        locate_point(east_m, north_m, origin),
    )
    return Segment(name, shapely.box(west_deg, south_deg, west_deg + (east_deg - west_deg) % 360, north_deg))


def write_segments(path, segments):
    features = [
        {"type": "Feature", "properties": {"title": item.name}, "geometry": item.geometry.__geo_interface__}
        for item in segments
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def generate_track(lanes_east_m, length_m, origin=ORIGIN, frames_per_second=10):
    """Yield a track point per second along north-south lanes, from 0 to `length_m` north and back."""
    corners_m = [
        complex(north_m, east_m)
        for index, east_m in enumerate(lanes_east_m)
        for north_m in ((length_m, 0) if index % 2 else (0, length_m))
    ]
    second = 0
    for start_m, end_m in pairwise(corners_m):
        attitude = Attitude(float(np.angle(end_m - start_m, deg=True)))
        for offset_m in np.linspace(start_m, end_m, round(abs(end_m - start_m) / SPEED_M_S), False).tolist():
            second += 1
            pose = Pose(*offset_position(origin, offset_m), HEIGHT_M, attitude, home=origin)
            yield TrackPoint(
                lat_deg=pose.lat_deg,
                lon_deg=pose.lon_deg,
                height_m=HEIGHT_M,
                seen=compute_footprint(pose, LENS, IMAGE_SIZE),
                at_s=float(second),
                view=GroundView(
                    frame=second * frames_per_second,
                    frame_count=frames_per_second,
                    size=IMAGE_SIZE,
                    pose=pose,
                ),
            )


def make_search_flight(log_directory, flight_id, records, **options):
    """Write a sealed flight of `records`, and return its directory. `options` are those of `make_flight`."""
    builder = FlightBuilder.create(log_directory, flight_id, lens=LENS, **options)
    for record in records:
        builder.add_record(record)
    return builder.seal_log()
