"""Camera motion compensation: the homography of the ground between two frames.

Telemetry gives the rotation and the scale change, but its noise exceeds the distance between two adjacent
people. The residual translation is therefore measured by phase correlation of thumbnails. Without
telemetry, the entire motion is measured from the thumbnails.
"""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from skytally.common.pixels import Pixels, resize_image
from skytally.geo.geolocation import CameraView, ComplexPoints, ImageSize
from skytally.metrics.boxes import FloatArray

_THUMBNAIL_SIDE_PX = 64
_THUMBNAIL_SIZE = (_THUMBNAIL_SIDE_PX, _THUMBNAIL_SIDE_PX)
_HANNING_WINDOW = cv2.createHanningWindow(_THUMBNAIL_SIZE, cv2.CV_32F)
_MIN_CORRELATION_RESPONSE = 0.3  # unrelated thumbnails stay below this
_FLOW_GRID = range(8, _THUMBNAIL_SIDE_PX, 16)
_FLOW_POINTS = np.array([(x, y) for x in _FLOW_GRID for y in _FLOW_GRID], np.float32)
_MIN_INLIER_COUNT = len(_FLOW_POINTS) // 2

_GreyImage = NDArray[Any]


@dataclass(frozen=True, slots=True)
class FrameThumbnail:
    """What is retained of a frame in order to register the next one against it."""

    time_s: float
    frame_size: ImageSize
    view: CameraView | None
    pixels: _GreyImage


@dataclass(frozen=True, slots=True)
class CameraMotion:
    """The mapping from a ground point's pixel in one frame to its pixel in a later frame."""

    homography: FloatArray
    is_registered: bool
    """Whether image registration confirmed that the two frames overlap."""
    uncertainty_px: float

    def transform_points(self, pixels: ComplexPoints) -> ComplexPoints:
        transformed = cv2.perspectiveTransform(pixels.view(np.float64).reshape(-1, 1, 2), self.homography)
        return transformed.view(np.complex128).ravel()


def create_thumbnail(time_s: float, image: Pixels, view: CameraView | None) -> FrameThumbnail:
    """Downsample `image` to a single-channel thumbnail, in a time that is independent of its size."""
    # Averaging every pixel would take milliseconds. This reads 16 pixels per thumbnail pixel.
    samples = resize_image(image, (2 * _THUMBNAIL_SIDE_PX, 2 * _THUMBNAIL_SIDE_PX))
    grey = cv2.extractChannel(samples, 1) if samples.ndim == 3 else samples
    pixels = cv2.resize(grey, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
    return FrameThumbnail(time_s, (image.shape[1], image.shape[0]), view, pixels)


def estimate_camera_motion(previous: FrameThumbnail, current: FrameThumbnail) -> CameraMotion:
    """Estimate the motion from `previous` to `current`, in full-frame pixels.

    If registration fails, the result is the motion according to telemetry, or the identity without it.
    """
    scale_x, scale_y = current.frame_size[0] / _THUMBNAIL_SIDE_PX, current.frame_size[1] / _THUMBNAIL_SIDE_PX
    to_frame = np.array([[scale_x, 0, scale_x / 2], [0, scale_y, scale_y / 2], [0, 0, 1]])
    to_thumbnail = np.array([[1 / scale_x, 0, -0.5], [0, 1 / scale_y, -0.5], [0, 0, 1]])
    if previous.view and current.view:
        predicted = to_thumbnail @ current.view.compute_homography_from(previous.view) @ to_frame
        warped = cv2.warpPerspective(_subtract_mean(previous.pixels), predicted, _THUMBNAIL_SIZE)
        translation = _estimate_translation(warped, _subtract_mean(current.pixels))
        homography = predicted if translation is None else translation @ predicted
    else:
        translation = _estimate_translation(_subtract_mean(previous.pixels), _subtract_mean(current.pixels))
        homography = (
            np.eye(3)
            if translation is None
            else _refine_to_affine(previous.pixels, current.pixels, translation)
        )
    return CameraMotion(
        to_frame @ homography @ to_thumbnail,
        is_registered=translation is not None,
        uncertainty_px=scale_x / 2,
    )


def _subtract_mean(image: _GreyImage) -> _GreyImage:
    return image - np.float32(cv2.mean(image)[0])


def _estimate_translation(previous: _GreyImage, current: _GreyImage) -> FloatArray | None:
    """Return the 3 × 3 translation found by phase correlation, or None if the images do not correlate."""
    (dx, dy), response = cv2.phaseCorrelate(previous * _HANNING_WINDOW, current * _HANNING_WINDOW)
    return np.array([[1, 0, dx], [0, 1, dy], [0, 0, 1]]) if response >= _MIN_CORRELATION_RESPONSE else None


def _refine_to_affine(previous: _GreyImage, current: _GreyImage, translation: FloatArray) -> FloatArray:
    """Fit an affine transform to sparse optical flow. Return `translation` if it has too few inliers."""
    initial_points = _FLOW_POINTS + translation[:2, 2].astype(np.float32)
    tracked_points, status, _ = cv2.calcOpticalFlowPyrLK(
        previous,
        current,
        _FLOW_POINTS,
        initial_points,
        winSize=(8, 8),
        maxLevel=1,
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    is_tracked = status.ravel() == 1
    if is_tracked.sum() < _MIN_INLIER_COUNT:
        return translation
    affine, inliers = cv2.estimateAffine2D(
        _FLOW_POINTS[is_tracked],
        tracked_points[is_tracked],
        ransacReprojThreshold=0.5,
        maxIters=30,
        refineIters=2,
    )
    return np.vstack([affine, (0, 0, 1)]) if inliers.sum() >= _MIN_INLIER_COUNT else translation
