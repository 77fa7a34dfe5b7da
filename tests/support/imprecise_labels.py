"""Seeded imitations of a volunteer's labels, made from exact boxes."""

from typing import NamedTuple

import numpy as np

from skytally.metrics.boxes import compute_centre
from skytally.metrics.matcher import match_frame
from skytally.schema.records import BoxFit, LabelBox

OUTWARD = np.array([-1, -1, 1, 1])


class LabelStyle(NamedTuple):
    """Each side lies `margin_px` outside the object or the tap. `jitter_px` is a standard deviation."""

    fit: BoxFit
    margin_px: float
    jitter_px: float
    is_tap: bool = False


LABEL_STYLES = {
    "tight, 0.5 px jitter": LabelStyle("tight", 0, 0.5),
    "4 px loose": LabelStyle("loose", 4, 0),
    "4 px loose, 2 px jitter": LabelStyle("loose", 4, 2),
    "tap, 1 px jitter": LabelStyle("point", 6, 1, is_tap=True),
    "tap, 2 px jitter": LabelStyle("point", 6, 2, is_tap=True),
}


def jitter_box(box, style, generator):
    xyxy = np.array(box.xyxy)
    if style.is_tap:
        xyxy = np.tile(generator.normal(compute_centre(xyxy), style.jitter_px), 2)
    else:
        xyxy = generator.normal(xyxy, style.jitter_px)
    return LabelBox(tuple((xyxy + OUTWARD * style.margin_px).tolist()), box.name, fit=style.fit)


def score_labels(header, scenes, style=None):
    """Return the recall and the mean IoU of `scenes`, with their labels redrawn in `style` if it is set."""
    generator, true_positive_count, ious = np.random.default_rng(0), 0, []
    for candidates, boxes in scenes:
        labels = [jitter_box(box, style, generator) for box in boxes] if style else boxes
        frame = match_frame(header, candidates, labels)
        true_positive_count += int(frame.matches.is_true_positive.sum())
        ious += frame.matches.iou[frame.has_iou].tolist()
    return true_positive_count / sum(len(boxes) for _, boxes in scenes), np.mean(ious) if ious else None
