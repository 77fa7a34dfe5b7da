"""A report's error gallery: crops with box overlays, drawn by the `render_crop` macro in `macros.html`.

The boxes are SVG paths over the JPEG, not pixels in it, so they stay thin and sharp on a small object.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import cv2
import numpy as np

from skytally.camera.images import CROP_SIZE_PX, compute_crop_region, encode_jpeg
from skytally.camera.source import Image
from skytally.metrics.boxes import Detections, GroundTruth, compute_intersection
from skytally.metrics.matcher import Matches
from skytally.schema.records import Box

OverlayKind = Literal["true-positive", "false-negative", "false-positive", "ignored"]
"""Each value is also a CSS class."""

_JPEG_QUALITY = 75


@dataclass(frozen=True)
class BoxOverlay:
    """A box in frame pixels, and its match outcome."""

    xyxy: Box
    kind: OverlayKind
    tooltip: str = ""


@dataclass(frozen=True)
class AnnotatedCrop:
    """A JPEG crop of a frame, with the overlays that intersect it."""

    jpeg: bytes
    region_xyxy: Box
    """The region that the JPEG covers, in frame pixels, whatever the JPEG's resolution."""
    overlays: Sequence[BoxOverlay] = ()
    caption: str = ""
    detail: str = ""


@dataclass(frozen=True)
class GalleryEntry:
    """A false negative or false positive to crop. `xyxy` is in the pixels of `frame`."""

    frame: int
    xyxy: Box
    caption: str


@dataclass(frozen=True)
class GalleryFrame:
    """A frame's image and overlays, and the text that identifies it below each of its crops."""

    image: Image
    overlays: Sequence[BoxOverlay]
    detail: str


def build_gallery(
    entries: Iterable[GalleryEntry], load_frame: Callable[[int], GalleryFrame | None]
) -> list[AnnotatedCrop]:
    """Crop `entries` in order, skipping those for whose frame `load_frame` returns None.

    Consecutive entries of one frame share one call to `load_frame`.
    """
    crops: list[AnnotatedCrop] = []
    for frame_key, frame_entries in groupby(entries, key=lambda entry: entry.frame):
        if frame := load_frame(frame_key):
            crops += (_crop_entry(frame, entry) for entry in frame_entries)
    return crops


def build_box_overlays(
    detections: Detections, ground_truth: GroundTruth, matches: Matches, classes: Sequence[str]
) -> list[BoxOverlay]:
    """Return overlays for one frame's false negatives, ignored regions and `detections`."""
    overlays = []
    for index in np.flatnonzero(ground_truth.ignore | matches.mask_false_negatives(ground_truth)).tolist():
        xyxy = tuple(ground_truth.xyxy[index].round(1).tolist())
        if ground_truth.ignore[index]:
            overlays.append(BoxOverlay(xyxy, "ignored"))
        else:
            overlays.append(BoxOverlay(xyxy, "false-negative", classes[ground_truth.class_id[index]]))
    for index in range(len(detections)):
        kind: OverlayKind = "ignored"
        if matches.is_true_positive[index]:
            kind = "true-positive"
        elif matches.is_false_positive[index]:
            kind = "false-positive"
        tooltip = f"{classes[detections.class_id[index]]} {detections.score[index]:.2f}"
        overlays.append(BoxOverlay(tuple(detections.xyxy[index].tolist()), kind, tooltip))
    return overlays


def _crop_entry(frame: GalleryFrame, entry: GalleryEntry) -> AnnotatedCrop:
    """Crop `frame` around `entry`, keeping the overlays that intersect the crop."""
    region = left, top, right, bottom = compute_crop_region(frame.image, entry.xyxy, square=False)
    longer_side_px = max(right - left, bottom - top)
    output_size = [max(side * CROP_SIZE_PX // longer_side_px, 1) for side in (right - left, bottom - top)]
    interpolation = cv2.INTER_AREA if longer_side_px > CROP_SIZE_PX else cv2.INTER_CUBIC
    pixels = cv2.resize(frame.image[top:bottom, left:right], output_size, interpolation=interpolation)
    visible_overlays = [
        overlay
        for overlay in frame.overlays
        if compute_intersection(np.array(overlay.xyxy), np.array(region)) > 0
    ]
    jpeg = encode_jpeg(np.asarray(pixels, np.uint8), _JPEG_QUALITY)
    return AnnotatedCrop(jpeg, region, visible_overlays, entry.caption, frame.detail)
