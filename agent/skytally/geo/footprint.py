"""The footprint of a view, on its terrain if it has one, and otherwise on flat ground."""

from skytally.geo.coordinates import LatLon
from skytally.geo.geolocation import CameraView, ImageSize, compute_flat_footprint
from skytally.schema.records import Region


def compute_view_footprint(
    view: CameraView, image_size: ImageSize, region: Region | None
) -> tuple[list[LatLon], list[list[LatLon]], bool]:
    """Return the footprint of `region` of the image, its hidden polygons, and whether it is truncated."""
    view, image_size = view.crop_to_region(image_size, region)
    if view.terrain is None:
        return compute_flat_footprint(view, image_size), [], False
    from skytally.geo.terrain_footprint import compute_terrain_footprint  # shapely takes memory

    return compute_terrain_footprint(view, image_size)
