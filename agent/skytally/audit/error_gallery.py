"""Select the false negatives and false positives of a flight's spot checks for its report's galleries."""

import math

from skytally.audit.report_data import ReportData
from skytally.camera.images import decode_jpeg
from skytally.geo.geolocation import get_height_above_ground_m
from skytally.metrics.matcher import match_frame
from skytally.reports.gallery import (
    AnnotatedCrop,
    BoxOverlay,
    GalleryEntry,
    GalleryFrame,
    OverlayKind,
    build_box_overlays,
    build_gallery,
)

MAX_CROPS = 48
"""Per gallery."""


def build_error_galleries(data: ReportData) -> tuple[list[AnnotatedCrop], list[AnnotatedCrop]]:
    """Return the crops of false negatives and of false positives, each in chronological order.

    An image that fails verification has no crops.
    """
    header = data.header
    thresholds = [
        math.inf if name in header.unscored else threshold
        for name, threshold in zip(header.classes, header.thresholds, strict=True)
    ]
    overlays: dict[int, list[BoxOverlay]] = {}
    for frame_number, label in sorted(data.labels.items()):
        if label.marks is not None:
            frame = match_frame(header, data.spot_checks[frame_number].candidates, label.marks, thresholds)
            overlays[frame_number] = build_box_overlays(
                frame.detections, frame.truth, frame.matches, header.classes
            )

    def load_frame(frame_number: int) -> GalleryFrame | None:
        spot_check = data.spot_checks[frame_number]
        image = decode_jpeg(data.read_image(spot_check.picture))
        if image is None:
            return None
        detail = f"frame {spot_check.frame}"
        if (height_m := get_height_above_ground_m(spot_check.pose)) is not None:
            detail += f", {height_m:.0f} m up"
        return GalleryFrame(image, overlays[frame_number], detail)

    return (
        build_gallery(_sample_errors(overlays, "false-negative"), load_frame),
        build_gallery(_sample_errors(overlays, "false-positive"), load_frame),
    )


def _sample_errors(overlays: dict[int, list[BoxOverlay]], kind: OverlayKind) -> list[GalleryEntry]:
    """Return up to MAX_CROPS evenly spaced errors of `kind` from `overlays`, which is keyed by frame."""
    errors = [
        GalleryEntry(frame_number, overlay.xyxy, overlay.tooltip)
        for frame_number, frame_overlays in overlays.items()
        for overlay in frame_overlays
        if overlay.kind == kind
    ]
    crop_count = min(MAX_CROPS, len(errors))
    return [errors[index * len(errors) // crop_count] for index in range(crop_count)]
