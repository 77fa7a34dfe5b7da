"""The starter's exact precision and recall on the simulator, without sampling or estimation."""

import numpy as np

from skytally.detector import starter
from skytally.detector.calibration_file import read_calibration
from skytally.detector.detector import Detector
from skytally.detector.settings import STARTER, DetectorSettings
from skytally.metrics.boxes import GroundTruth
from skytally.metrics.matcher import match_detections
from skytally.sim.flight import DEFAULT_FRAME_COUNT, SimulatedFlight

_TRANSITION_FRAMES = 60
"""Frames within this distance of the midpoint show both kinds of ground."""
HALVES = {
    "easy": range(1, DEFAULT_FRAME_COUNT // 2 - _TRANSITION_FRAMES, 10),
    "hard": range(DEFAULT_FRAME_COUNT // 2 + _TRANSITION_FRAMES, DEFAULT_FRAME_COUNT, 10),
}


def evaluate_halves(seed):
    """Return the metrics by half, class and metric name. An undefined ratio is NaN."""
    detector = Detector(DetectorSettings(model=STARTER, workers=1, threads=1))
    calibration, flight = read_calibration(starter.get_calibration_path()), SimulatedFlight(seed)
    return {
        half: _compute_metrics(detector, calibration, map(flight.capture, frame_numbers))
        for half, frame_numbers in HALVES.items()
    }


def _compute_metrics(detector, calibration, captures):
    thresholds = [calibration.classes[name].threshold for name in detector.classes]
    counts, frame_count = np.zeros((3, len(thresholds))), 0
    for capture in captures:
        frame_count += 1
        alerts = detector.detect(capture.image).filter_by_threshold(thresholds)
        truth = GroundTruth.from_label_boxes(capture.truth, detector.classes)
        matches = match_detections(alerts, truth, calibration.matching)
        ids = (
            alerts.class_id[matches.is_true_positive],
            alerts.class_id[matches.is_false_positive],
            truth.class_id[matches.mask_false_negatives(truth)],
        )
        counts += [np.bincount(row, minlength=len(thresholds)) for row in ids]
    return {
        name: {
            "recall": tp / (tp + fn),
            "precision": tp / (tp + fp),
            "false positives per frame": fp / frame_count,
        }
        for name, (tp, fp, fn) in zip(detector.classes, counts.T, strict=True)
    }
