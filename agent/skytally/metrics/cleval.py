"""CLEval's detection score (Baek et al. 2020) for axis-aligned boxes, for one class in one frame.

- A label's characters are assumed to be evenly spaced. A detection matches those whose centres it contains.
- Each extra detection of a split costs one character of recall; each extra word of a merge, one of precision.
- Ignored and unreadable labels are not false negatives.
- Where the paper and the authors' package differ, this follows the package, so that results are comparable.
"""

from collections.abc import Sequence

import numpy as np

from skytally.metrics.boxes import (
    BoolArray,
    Detections,
    FloatArray,
    GroundTruth,
    IntArray,
    compute_area,
    compute_area_fraction,
    compute_intersection,
)
from skytally.metrics.protocols import ProtocolCounts, compute_covered_area

UNREADABLE_TEXTS = ("", "###")
MIN_AREA_PRECISION = 0.3
_VERTICAL_ASPECT_RATIO = 0.5
"""Text in a box with a lower width-to-height ratio runs from top to bottom."""
_MAX_ESTIMATED_LENGTH = 10


def score_cleval(detections: Detections, truth: GroundTruth, text: Sequence[str]) -> ProtocolCounts:
    """Score `detections` by CLEval. `text` is the transcription of each row of `truth`."""
    detected, labelled = detections.xyxy, truth.xyxy
    is_scored = ~truth.ignore & np.array([word not in UNREADABLE_TEXTS for word in text], np.bool_)
    aspect = _compute_aspect_ratio(labelled)
    lengths = np.where(
        is_scored, [len(word) for word in text], _estimate_length(np.maximum(aspect, 1 / aspect))
    )
    word, contains = _locate_characters(labelled, lengths.astype(np.int64), detected)
    has_character = np.zeros((len(labelled), len(detected)), np.bool_)
    np.logical_or.at(has_character, word, contains)

    precision = compute_area_fraction(
        _compute_overlap_areas(labelled, is_scored, detected), compute_area(detected)
    )
    meets_precision = precision >= MIN_AREA_PRECISION
    is_counted = ~meets_precision[~is_scored].any(axis=0) & (
        (precision * has_character)[~is_scored].sum(axis=0) < MIN_AREA_PRECISION
    )
    eligible = is_scored[:, None] & is_counted

    qualifies = meets_precision & has_character
    one_to_one = (
        qualifies & eligible & (qualifies.sum(axis=1, keepdims=True) == 1) & (qualifies.sum(axis=0) == 1)
    )
    split = qualifies & eligible & ((qualifies & eligible).sum(axis=1, keepdims=True) > 1)
    overlapping = has_character & eligible
    merged = (
        overlapping
        & (overlapping.sum(axis=0) > 1)
        & ((precision * overlapping).sum(axis=0) >= MIN_AREA_PRECISION)
    )
    matched = one_to_one | split | merged

    contains &= matched[word]
    correct_count = int(contains.any(axis=1).sum())
    detections_per_label, labels_per_detection = matched.sum(axis=1), matched.sum(axis=0)
    false_positive_lengths = _estimate_length(
        1 / (1e-5 + _compute_aspect_ratio(detected[is_counted & (labels_per_detection == 0)]))
    )
    return ProtocolCounts(
        recall_credit=correct_count - int(np.maximum(detections_per_label - 1, 0).sum()),
        label_count=int(lengths[is_scored].sum()),
        precision_credit=correct_count - int(np.maximum(labels_per_detection - 1, 0).sum()),
        detection_count=int(contains.sum() + false_positive_lengths.sum()),
        one_to_one=int(
            (one_to_one & (labels_per_detection == 1) & (detections_per_label[:, None] == 1)).sum()
        ),
        splits=int((detections_per_label > 1).sum()),
        merges=int((labels_per_detection > 1).sum()),
    )


def _compute_aspect_ratio(xyxy: FloatArray) -> FloatArray:
    return (xyxy[:, 2] - xyxy[:, 0] + 1e-5) / (xyxy[:, 3] - xyxy[:, 1] + 1e-5)


def _estimate_length(elongation: FloatArray) -> FloatArray:
    return np.minimum(np.round(0.5 + elongation), _MAX_ESTIMATED_LENGTH)


def _locate_characters(
    labelled: FloatArray, lengths: IntArray, detected: FloatArray
) -> tuple[IntArray, BoolArray]:
    """Return each character's label index, and a character × detection mask of contained centres."""
    word = np.repeat(np.arange(len(labelled), dtype=np.int64), lengths)
    character_index = np.arange(len(word)) - (np.cumsum(lengths) - lengths)[word]
    is_horizontal = (_compute_aspect_ratio(labelled) >= _VERTICAL_ASPECT_RATIO)[word]
    steps = np.where(
        np.stack([is_horizontal, ~is_horizontal], axis=1),
        2 * character_index[:, None] + 1,
        lengths[word, None],
    )
    corner, sides = labelled[word, :2], labelled[word, 2:] - labelled[word, :2]
    centres = (corner + sides * steps / (2 * lengths[word, None]))[:, None]
    return word, np.all((detected[:, :2] <= centres) & (centres < detected[:, 2:]), axis=2)


def _compute_overlap_areas(labelled: FloatArray, is_scored: BoolArray, detected: FloatArray) -> FloatArray:
    """Return label × detection intersection areas. An ignored label's excludes what regular labels cover."""
    overlap_px = compute_intersection(labelled[:, None], detected)
    for label, detection in np.argwhere((overlap_px > 0) & ~is_scored[:, None]):
        clipped = np.clip(
            detected[detection], np.tile(labelled[label, :2], 2), np.tile(labelled[label, 2:], 2)
        )
        overlap_px[label, detection] -= compute_covered_area(clipped, labelled[is_scored])
    return overlap_px
