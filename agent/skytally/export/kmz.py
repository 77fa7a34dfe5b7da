"""Write flights as a KMZ archive: a KML folder for each flight and kind of feature, and each find's image."""

import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from skytally.audit.verified_flight import VerifiedFlight
from skytally.camera.images import decode_jpeg
from skytally.export.map_features import build_map_features, count_map_features
from skytally.export.result import ExportResult
from skytally.reports.gallery import GalleryEntry, GalleryFrame, build_gallery
from skytally.reports.geo_formats import MapFeature, write_kml

_FOLDER_NAMES = {
    "confirmed": "Confirmed finds",
    "unsure": "Unsure finds",
    "unreviewed": "Unreviewed finds",
    "rejected": "Rejected finds",
    "track": "Track",
    "covered": "Covered ground",
}
"""In display order, by a find's review or by another feature's kind."""


def write_kmz(flights: Iterable[VerifiedFlight], path: Path, result: ExportResult) -> None:
    """Write `flights` to `path`, and count the features and images in `result`."""
    images: dict[str, bytes] = {}
    features = [feature for flight in flights for feature in _iter_features(flight, images, result)]
    count_map_features(features, result)
    result.written["pictures"] = len(images)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("doc.kml", "w") as document:  # Some viewers read only the first entry.
            write_kml(features, document)
        for image_path, jpeg in images.items():
            archive.writestr(image_path, jpeg, zipfile.ZIP_STORED)


def _iter_features(
    flight: VerifiedFlight, images: dict[str, bytes], result: ExportResult
) -> Iterator[MapFeature]:
    """Yield the features of `flight` in folder order, and add their JPEGs to `images` by archive path."""
    header, folder_keys = flight.header, list(_FOLDER_NAMES)
    flight_folder = f"{'SIMULATED ' * header.simulated}{header.flight_id} ({header.drone})"
    for feature in sorted(
        build_map_features(flight), key=lambda entry: folder_keys.index(_get_folder_key(entry))
    ):
        folders = [flight_folder, _FOLDER_NAMES[_get_folder_key(feature)]]
        image_path = None
        if feature.kind == "radius":
            folders.append("Error circles")
        elif feature.kind == "find":
            if jpeg := _read_find_image(flight, feature.properties["find"]):
                image_path = f"files/{len(images) + 1}.jpg"  # No user's text enters a path or a URL.
                images[image_path] = jpeg
            else:
                result.left_out["images of finds that are missing or altered"] += 1
        yield replace(feature, folders=tuple(folders), image_path=image_path)


def _get_folder_key(feature: MapFeature) -> str:
    if feature.kind in ("find", "radius"):
        return feature.properties["review"] or "unreviewed"
    return feature.kind


def _read_find_image(flight: VerifiedFlight, find_number: int) -> bytes | None:
    """Return the find's latest verified crop, or else one from the spot check in which the crew marked it."""
    history = flight.finds[find_number]
    for _, name in sorted(history.crop_names.items(), reverse=True):
        if jpeg := flight.read_image(name):
            return jpeg
    find = history.latest
    spot_check = flight.spot_checks.get(find.frame)
    image = decode_jpeg(flight.read_image(spot_check.picture)) if spot_check else None
    if image is None:
        return None
    frame = GalleryFrame(image, [], "")
    return build_gallery([GalleryEntry(find.frame, find.xyxy, "")], lambda _frame_number: frame)[0].jpeg
