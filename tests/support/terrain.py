"""Synthetic elevation models, poses and polygons around one position."""

import numpy as np
import shapely

from skytally.geo.coordinates import compute_metres_per_degree, compute_offset_m, offset_position
from skytally.geo.elevation import ElevationGrid, ElevationModel
from skytally.geo.heights import HeightResolver
from skytally.schema.pose import Attitude, Pose

HOME = (45.0, 8.0)


def build_terrain(compute_elevation_m, spacing_m=5.0, half_width_m=1500.0):
    """Sample `compute_elevation_m(north_m, east_m)` on a square grid that is centred on `HOME`."""
    offsets_m = np.arange(-half_width_m, half_width_m + spacing_m / 2, spacing_m)
    north_m, east_m = np.meshgrid(-offsets_m, offsets_m, indexing="ij")
    samples = np.asarray(compute_elevation_m(north_m, east_m) + 0 * north_m, np.float32)
    lat_m, lon_m = compute_metres_per_degree(HOME[0])
    corner = (HOME[0] + half_width_m / lat_m, HOME[1] - half_width_m / lon_m)
    return ElevationModel([ElevationGrid(samples, *corner, spacing_m / lat_m, spacing_m / lon_m)])


def build_pose(terrain, offset_m, height_m, *gimbal_deg, **fields):
    """Return the completed pose at `offset_m` (north + j × east) from `HOME`, `height_m` above take-off."""
    pose = Pose(*offset_position(HOME, offset_m), height_m, gimbal=Attitude(*gimbal_deg), home=HOME, **fields)
    return HeightResolver(terrain).complete_pose(pose)


def build_polygon(ring, holes=()):
    """Return the polygon of the positions in `ring` and `holes`, in metres east and north of `HOME`."""
    exterior, *interiors = (
        [(offset.imag, offset.real) for offset in (compute_offset_m(HOME, vertex) for vertex in vertices)]
        for vertices in (ring, *holes)
    )
    return shapely.Polygon(exterior, interiors)


def compute_area_m2(polygons):
    return sum(build_polygon(exterior, holes).area for exterior, *holes in polygons)
