"""Record what CLEval's authors' package (cleval 0.1.1) gives for seeded random frames.

The package needs a compiler and PyTorch, so the tests read this record instead. To write it again:

    pip install cleval==0.1.1 && python tests/metrics/golden/record_cleval.py
"""

import json
import random
from pathlib import Path
from types import SimpleNamespace

from cleval.box_types import QUAD
from cleval.eval_functions import evaluation

CASE_COUNT = 120
DEFAULTS = SimpleNamespace(
    CASE_SENSITIVE=True,
    VERTICAL_ASPECT_RATIO_THRESH=0.5,
    AREA_PRECISION_CONSTRAINT=0.3,
    RECALL_GRANULARITY_PENALTY_WEIGHT=1.0,
    PRECISION_GRANULARITY_PENALTY_WEIGHT=1.0,
    E2E=False,
    ORIENTATION=False,
    DUMP_SAMPLE_RESULT=False,
)


def generate_frame(rng):
    """Generate a horizontal or vertical line of words, with exact, split, merged, missing and false
    detections."""
    labelled, text, left = [], [], 20
    for _ in range(rng.randint(0, 5)):
        width, top = rng.randint(15, 120), rng.randint(20, 30)
        labelled.append([left, top, left + width, top + rng.randint(12, 30)])
        text.append("###" if rng.random() < 0.15 else "x" * rng.randint(1, 9))
        left += width + rng.randint(-6, 15)
    detected = [
        [x, 90, x + rng.randint(5, 90), rng.randint(95, 160)] for x in range(0, rng.choice([0, 200]), 100)
    ]
    for index, (x1, y1, x2, y2) in enumerate(labelled):
        cut, next_right = rng.randint(x1 + 7, x2 - 7), labelled[min(index + 1, len(labelled) - 1)][2]
        spans = rng.choice([[], [(x1, x2)], [(x1, cut)], [(x1, cut), (cut, x2)], [(x1, next_right)]])
        detected += [[value + rng.randint(-3, 3) for value in (start, y1, end, y2)] for start, end in spans]
    if rng.random() < 0.25:
        labelled, detected = (
            [[y1, x1, y2, x2] for x1, y1, x2, y2 in boxes] for boxes in (labelled, detected)
        )
    return {"labelled": labelled, "text": text, "found": detected}


def build_quad(box, text=""):
    x1, y1, x2, y2 = box
    return QUAD([x1, y1, x2, y1, x2, y2, x1, y2], transcription=text, is_dc=text == "###")


def add_expected(case):
    labels = list(map(build_quad, case["labelled"], case["text"]))
    stats = evaluation(DEFAULTS, labels, list(map(build_quad, case["found"]))).stats
    det = stats.det
    recall_credit, precision_credit = (
        det.num_char_tp_recall - det.gran_score_recall,
        det.num_char_tp_precision - det.gran_score_precision,
    )
    counts = (
        recall_credit,
        det.num_char_gt,
        precision_credit,
        det.num_char_det,
        stats.num_splitted,
        stats.num_merged,
    )
    return case | {"expected": list(map(int, counts))}


if __name__ == "__main__":
    lines = [json.dumps(add_expected(generate_frame(random.Random(seed)))) for seed in range(CASE_COUNT)]
    Path(__file__).with_name("cleval.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
