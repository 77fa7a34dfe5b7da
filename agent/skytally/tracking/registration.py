"""Feature-based registration of frames that are up to seconds apart, to measure how much the view changed.

A view change is a fraction of the view: 1 if the ground has moved by the image's width or height.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from skytally.common.pixels import Pixels, YuvImage
from skytally.geo.geolocation import ImageSize
from skytally.metrics.boxes import FloatArray
from skytally.tracking.camera_motion import CameraMotion

_MAX_THUMBNAIL_SIDE_PX = 480
_FEATURE_COUNT = 400
_MAX_DESCRIPTOR_RATIO = 0.8
"""Lowe's ratio test, which rejects the ambiguous matches of crop rows and waves."""
_MIN_INLIER_COUNT = 15
_MIN_INLIER_AREA_FRACTION = 0.06
"""Inliers with a smaller convex hull may be one moving object instead of the ground."""
_REPROJECTION_THRESHOLD_PX = 3.0
_MAX_PLANE_COUNT = 3
_MIN_MOVEMENT_PX = 1.0
_MIN_GROUND_INLIER_RATIO = 0.5
"""A moving plane with fewer inliers, relative to the first plane, is not taken as the ground."""
_MIN_UNCERTAINTY_FRACTION = 1 / 128
_PARALLAX_FRACTION = 0.05
"""The part of a displacement by which an object may deviate from the fitted plane."""


@dataclass(frozen=True, slots=True)
class ImageFeatures:
    """The ORB features of a frame's thumbnail."""

    frame_size: ImageSize
    scale: int
    """Frame pixels per thumbnail pixel."""
    points: NDArray[np.float32]
    descriptors: NDArray[Any] | None


@dataclass(frozen=True, slots=True)
class Registration:
    """The motion of the ground between two frames."""

    homography: FloatArray
    """Maps a pixel of the earlier frame to the later one."""
    view_change: float
    """That of the fastest plane."""
    min_view_change: float
    """That of the slowest. It is near 0 in a hover, even if a group of people forms a moving plane."""


class _Plane(NamedTuple):
    homography: FloatArray
    view_change: float
    inlier_count: int


def extract_features(pixels: Pixels) -> ImageFeatures:
    """Return the features of `pixels`, whose contrast is normalized so that faint texture counts."""
    image = pixels.planes[0] if isinstance(pixels, YuvImage) else pixels
    height, width = image.shape[:2]
    scale = math.ceil(max(width, height) / _MAX_THUMBNAIL_SIDE_PX)
    columns, rows = max(1, width // scale), max(1, height // scale)
    thumbnail = cv2.resize(
        image[: rows * scale, : columns * scale], (columns, rows), interpolation=cv2.INTER_AREA
    )
    grey = cv2.cvtColor(thumbnail, cv2.COLOR_BGR2GRAY) if thumbnail.ndim == 3 else thumbnail
    detector = cv2.ORB.create(_FEATURE_COUNT, 1.3, 3, edgeThreshold=16, patchSize=21, fastThreshold=10)
    keypoints, descriptors = (
        detector.detectAndCompute(cv2.createCLAHE(4.0, (4, 4)).apply(grey), None)
        if min(columns, rows) > 32
        else ((), None)
    )
    points = np.array([keypoint.pt for keypoint in keypoints], np.float32)
    return ImageFeatures((width, height), scale, points, descriptors)


def register_features(previous: ImageFeatures, current: ImageFeatures) -> Registration | None:
    """Return the motion from `previous` to `current`, or None if they cannot be shown to overlap.

    Up to three planes are fitted, and the fastest sets the view change: a ridge moves faster than the
    valley, and an on-screen display or a sensor's fixed pattern does not move at all.
    """
    if previous.frame_size != current.frame_size:
        return None
    sources, targets = _match_features(previous, current)
    size_px = np.array(current.frame_size) / current.scale
    planes: list[_Plane] = []
    while len(sources) >= _MIN_INLIER_COUNT and len(planes) < _MAX_PLANE_COUNT:
        homography, mask = cv2.findHomography(
            sources, targets, cv2.RANSAC, _REPROJECTION_THRESHOLD_PX, maxIters=500
        )
        if homography is None or np.count_nonzero(is_inlier := mask.ravel() > 0) < _MIN_INLIER_COUNT:
            break
        if (view_change := _measure_plane_change(homography, sources[is_inlier], size_px)) is not None:
            planes.append(_Plane(np.asarray(homography, np.float64), view_change, int(is_inlier.sum())))
        sources, targets = sources[~is_inlier], targets[~is_inlier]
    if not planes:
        return None
    moving_planes = (
        plane
        for plane in planes
        if plane.view_change * size_px.min() >= _MIN_MOVEMENT_PX
        and plane.inlier_count >= _MIN_GROUND_INLIER_RATIO * planes[0].inlier_count
    )
    scale, offset = current.scale, (current.scale - 1) / 2
    to_frame = np.array([[scale, 0, offset], [0, scale, offset], [0, 0, 1]])
    return Registration(
        to_frame @ next(moving_planes, planes[0]).homography @ np.linalg.inv(to_frame),
        max(plane.view_change for plane in planes),
        min(plane.view_change for plane in planes),
    )


def build_camera_motion(steps: Iterable[Registration | None], frame_size: ImageSize) -> CameraMotion | None:
    """Return the motion over the consecutive `steps`, or None if one of them did not register."""
    homography, view_change = np.eye(3), 0.0
    for step in steps:
        if step is None:
            return None
        homography, view_change = step.homography @ homography, view_change + step.view_change
    uncertainty_px = max(frame_size) * max(_MIN_UNCERTAINTY_FRACTION, _PARALLAX_FRACTION * view_change)
    return CameraMotion(homography, is_registered=True, uncertainty_px=uncertainty_px)


def _match_features(
    previous: ImageFeatures, current: ImageFeatures
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the points of the unambiguous matches, in `previous` and in `current`."""
    pairs = (
        ()
        if previous.descriptors is None or current.descriptors is None or len(current.points) < 2
        else cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch(previous.descriptors, current.descriptors, k=2)
    )
    matches = [best for best, second in pairs if best.distance < _MAX_DESCRIPTOR_RATIO * second.distance]
    return (
        previous.points[[match.queryIdx for match in matches]],
        current.points[[match.trainIdx for match in matches]],
    )


def _measure_plane_change(
    homography: NDArray[Any], inliers: NDArray[np.float32], size_px: NDArray[Any]
) -> float | None:
    """Return the largest displacement or zoom of `inliers`, or None if they span too little of the image."""
    hull = cv2.convexHull(inliers)
    moved_hull = cv2.perspectiveTransform(hull, homography)
    area, moved_area = cv2.contourArea(hull), cv2.contourArea(moved_hull)
    if not min(area, moved_area) >= _MIN_INLIER_AREA_FRACTION * size_px.prod():
        return None
    return max(float((np.abs(moved_hull - hull) / size_px).max()), abs(math.log(moved_area / area)) / 2)
