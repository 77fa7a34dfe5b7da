"""Area-based evaluation protocols, accumulated over a batch of frames."""

from collections.abc import Callable, Sequence

import numpy as np

from skytally.common.errors import InputError
from skytally.common.progress import ProgressCallback
from skytally.evaluate.result import ProtocolMetrics
from skytally.evaluate.settings import ProtocolName
from skytally.metrics.boxes import ANY_CLASS, Detections, GroundTruth
from skytally.metrics.cleval import UNREADABLE_TEXTS, score_cleval
from skytally.metrics.frame_batch import FrameBatch
from skytally.metrics.protocols import ProtocolCounts, score_area_coverage, score_deteval, score_tiou

Scorer = Callable[[Detections, GroundTruth, Sequence[str]], ProtocolCounts]

_PROTOCOLS: dict[ProtocolName, tuple[str, Scorer]] = {
    "area": (
        "Area recall and precision (the mean fraction of each box that the other set covers)",
        lambda detections, truth, _: score_area_coverage(detections, truth),
    ),
    "deteval": (
        "DetEval (area recall 0.8, area precision 0.4; a split scores 0.8)",
        lambda detections, truth, _: score_deteval(detections, truth),
    ),
    "tiou": (
        "Tightness-aware IoU (TIoU, of matches at IoU > 0.5)",
        lambda detections, truth, _: score_tiou(detections, truth),
    ),
    "cleval": ("CLEval detection score (counts characters, not boxes)", score_cleval),
}


def score_protocol(protocol: ProtocolName, alerts: FrameBatch, progress: ProgressCallback) -> ProtocolMetrics:
    """Score `alerts` by `protocol`, overall and per class. Raises InputError for CLEval without text."""
    title, scorer = _PROTOCOLS[protocol]
    class_indices = _find_text_classes(alerts) if protocol == "cleval" else range(len(alerts.classes))
    counts = dict.fromkeys(class_indices, ProtocolCounts())
    for detection_slice, truth_slice in progress(alerts.iter_frame_slices(), alerts.frame_count, protocol):
        detections, truth, text = (
            alerts.detections[detection_slice],
            alerts.truth[truth_slice],
            alerts.truth_text[truth_slice],
        )
        for class_index in counts.keys() & {*detections.class_id.tolist(), *truth.class_id.tolist()}:
            truth_indices = np.flatnonzero((truth.class_id == class_index) | (truth.class_id == ANY_CLASS))
            counts[class_index] += scorer(
                detections[detections.class_id == class_index],
                truth[truth_indices],
                [text[index] for index in truth_indices.tolist()],
            )
    class_scores = {
        alerts.classes[class_index]: total.compute_score() for class_index, total in counts.items()
    }
    return ProtocolMetrics(title, sum(counts.values(), ProtocolCounts()).compute_score(), class_scores)


def _find_text_classes(alerts: FrameBatch) -> Sequence[int]:
    labels = zip(alerts.truth.class_id.tolist(), alerts.truth_text, strict=True)
    if class_indices := sorted(
        {class_index for class_index, text in labels if text not in UNREADABLE_TEXTS} - {ANY_CLASS}
    ):
        return class_indices
    raise InputError("CLEval counts characters, and no label has a `text` or `transcription` attribute")
