"""The `pod` benchmark's check of the look-dependence model against the real identities in PETS 2009."""

import csv
from collections import defaultdict

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from reference_footage import CachingDetector

from skytally.coverage.dependence import estimate_dependence
from skytally.coverage.detection import DEFAULT_DEPENDENCE, convert_to_hazard, convert_to_probability
from skytally.detector.settings import DetectorSettings
from skytally.metrics.boxes import compute_iou

FRAMES_PER_S = 7
RECALLS = (0.3, 0.5, 0.7, 0.85)
LOOK_PATTERNS = ((2, 1 / FRAMES_PER_S), (6, 1 / FRAMES_PER_S), (3, 1.0), (6, 1.0), (2, 5.0))
"""The number of looks, and the seconds between them."""


def compute_scores(data_directory, cache_directory, model):
    """Return, for each identity, the best score at IoU 0.5 in each consecutive frame that shows it."""
    labels = defaultdict(dict)
    with (data_directory / "pets09/gt/gt.txt").open() as file:
        for frame, identity, left, top, width, height, is_scored, *_ in (
            map(float, r) for r in csv.reader(file)
        ):
            if is_scored:
                labels[frame][identity] = np.array([left, top, left + width, top + height])
    settings = DetectorSettings(
        model=str(data_directory / "models" / model), classes=("person",), workers=1, threads=1
    )
    detector = CachingDetector(settings, cache_directory)
    capture, scores = cv2.VideoCapture(str(data_directory / "pets09/vtest.avi")), defaultdict(list)
    for frame in range(1, int(max(labels)) + 1):
        detections = detector.detect(capture.read()[1])
        for identity, box in labels[frame].items():
            scores[identity].append(detections.score[compute_iou(detections.xyxy, box) >= 0.5].max(initial=0))
    return [np.array(identity_scores) for identity_scores in scores.values()]


def report_dependence(data_directory, cache_directory, model):
    """Print the fraction of windows with a detection, against the predictions from the single-frame recall.

    The dependence is also estimated from the even-numbered identities, and tested on the odd-numbered ones.
    """
    scores = compute_scores(data_directory, cache_directory, model)
    print(f"\n{model}, {len(scores)} identities; the errors are predicted less found")
    print("| recall | looks | found | independent | default | estimated, on other people | dependence |")
    for target_recall in RECALLS:
        threshold = np.quantile(np.concatenate(scores), 1 - target_recall)
        histories = [identity_scores >= threshold for identity_scores in scores]
        for look_count, interval_s in LOOK_PATTERNS:
            step = max(1, round(interval_s * FRAMES_PER_S))
            span = (look_count - 1) * step + 1
            windows = [sliding_window_view(h, span)[:, ::step] for h in histories if len(h) >= span]
            training = np.concatenate([identity_windows[::span] for identity_windows in windows[::2]])
            fitted = estimate_dependence([(int(row.sum()), look_count) for row in training]).value
            everyone, held_out = np.concatenate(windows), np.concatenate(windows[1::2])
            found = everyone.any(axis=1).mean()
            independent = 1 - (1 - everyone.mean()) ** look_count - found
            print(
                f"| {target_recall} | {look_count}, {interval_s:.2f} s apart | {found:.2f} "
                f"| {independent:+.2f} "
                f"| {compute_error(everyone, DEFAULT_DEPENDENCE):+.2f} "
                f"| {compute_error(held_out, fitted):+.2f} | {fitted:.1f} |"
            )


def compute_error(windows, dependence):
    """Return the predicted less the true fraction of `windows`, rows of looks, that have a detection."""
    hazard = windows.shape[1] * convert_to_hazard(np.float32(windows.mean()), dependence)
    return convert_to_probability(hazard, dependence) - windows.any(axis=1).mean()
