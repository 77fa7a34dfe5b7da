import json
from pathlib import Path

import pytest
from pytest import approx

from skytally.metrics.cleval import score_cleval
from skytally.metrics.protocols import ProtocolCounts, score_area_coverage, score_deteval, score_tiou
from skytally.schema.records import LabelBox
from support.datasets import make_frame

WORD, LEFT, RIGHT = (0, 0, 100, 20), (0, 0, 50, 20), (50, 0, 100, 20)


def score_boxes(protocol, detected, labelled, *text):
    counts: ProtocolCounts = protocol(*make_frame([(box, 0.9) for box in detected], labelled), *text)
    score = counts.compute_score()
    return score.recall, score.precision, score.one_to_one, score.splits, score.merges


@pytest.mark.parametrize(
    ("detected", "labelled", "expected"),
    [
        ([WORD], [WORD], (1, 1, 1, 0, 0)),
        ([LEFT, RIGHT], [WORD], (0.8, 0.8, 0, 1, 0)),
        ([WORD], [LEFT, RIGHT], (1, 1, 0, 0, 1)),
        ([(0, 0, 79, 20)], [WORD], (0, 0, 0, 0, 0)),
        ([(0, 0, 100, 50)], [WORD], (1, 1, 1, 0, 0)),
        ([(0, 0, 100, 51)], [WORD], (0, 0, 0, 0, 0)),
        ([], [WORD], (0, None, 0, 0, 0)),
        # A partial duplicate turns the match into a split.
        ([WORD, LEFT], [WORD], (0.8, 0.8, 0, 1, 0)),
        # A second detection that only touches the label is a false positive.
        ([WORD, (90, 0, 190, 20)], [WORD], (1, 0.5, 1, 0, 0)),
        # A label inside the matched one turns the match into a merge.
        ([WORD], [WORD, LEFT], (1, 1, 0, 0, 1)),
        # 45% of the detection is ignored, so it is discarded although it fits the label.
        ([WORD], [WORD, LabelBox((55, 0, 200, 20), "", ignore=True)], (0, None, 0, 0, 0)),
        ([WORD], [WORD, LabelBox((60, 0, 200, 20), "", ignore=True)], (1, 1, 1, 0, 0)),
    ],
)
def test_deteval(detected, labelled, expected):
    assert score_boxes(score_deteval, detected, labelled) == approx(expected)


def test_overlapping_detections_count_area_once():
    assert score_boxes(score_area_coverage, [LEFT, (25, 0, 75, 40)], [WORD])[:2] == approx(
        (0.75, (1 + 0.5) / 2)
    )


def test_tiou_penalizes_truncation_and_covering_another_label():
    assert score_boxes(score_tiou, [(0, 0, 80, 20)], [WORD])[:2] == approx((0.8 * 0.8, 0.8))
    assert score_boxes(score_tiou, [(0, 0, 125, 20)], [WORD, (100, 0, 200, 20)])[:2] == approx(
        (0.8 / 2, 0.8 * 0.8)
    )


@pytest.mark.parametrize(
    ("detected", "labelled", "expected"),
    [
        ([LEFT], [WORD], (0, 0)),  # an IoU of exactly 0.5
        ([(0, 0, 60, 20), WORD], [WORD], (0.6 * 0.6, 0.6 / 2)),  # the first detection matches, not the best
        ([WORD], [WORD, LabelBox((40, 0, 200, 20), "", ignore=True)], (0, None)),
        ([(0, 0, 125, 20)], [WORD, LabelBox((100, 0, 200, 20), "", ignore=True)], (0.8, 0.8 * 0.8)),
    ],
)
def test_tiou_matching_and_ignored_regions(detected, labelled, expected):
    assert score_boxes(score_tiou, detected, labelled)[:2] == approx(expected)


@pytest.mark.parametrize("protocol", [score_area_coverage, score_deteval, score_tiou])
def test_ignored_regions_are_excluded(protocol):
    assert protocol(*make_frame([(LEFT, 0.9)], [LabelBox(WORD, "", ignore=True)])) == ProtocolCounts()
    assert ProtocolCounts().compute_score().f1 is None


def test_cleval_penalizes_split_or_merge_by_one_character():
    assert score_boxes(score_cleval, [LEFT, RIGHT], [WORD], ["RESCUE"]) == approx((5 / 6, 1, 0, 1, 0))
    assert score_boxes(score_cleval, [WORD], [LEFT, RIGHT], ["SOS", "SOS"]) == approx((1, 5 / 6, 0, 0, 1))


def test_cleval_equals_reference_implementation():
    """The cases and their expected values were written by golden/record_cleval.py."""
    cases = json.loads((Path(__file__).parent / "golden" / "cleval.json").read_text())
    assert sum(case["expected"][4] for case in cases) > 20 and sum(case["expected"][5] for case in cases) > 20
    for case in cases:
        counts = score_cleval(
            *make_frame([(box, 1) for box in case["found"]], map(tuple, case["labelled"])), case["text"]
        )
        actual = [
            counts.recall_credit,
            counts.label_count,
            counts.precision_credit,
            counts.detection_count,
            counts.splits,
            counts.merges,
        ]
        assert actual == case["expected"], case
