import json
import math
from itertools import pairwise

import msgspec
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from skytally.detector import starter
from skytally.detector.calibration_file import check_pipeline, resolve_pipeline
from skytally.detector.detector import Detector
from skytally.detector.settings import DetectorSettings
from skytally.detector.tiles import (
    MIN_MERGE_SCORE_RATIO,
    compute_min_tile_px,
    compute_windows,
    merge_detections,
)
from skytally.metrics.boxes import Detections
from skytally.schema.calibration import Tiling
from support.graphs import draw_blobs, get_blob_box, open_detector, write_blob_detector

TWO_WINDOWS = [(0, 0, 100, 100), (80, 0, 180, 100)]


def simulate_detections(tile_windows, objects):
    """Return, for each window, every (class_id, score, xyxy) of `objects` clipped to that window."""
    window_detections = []
    for window in tile_windows:
        clipped = [
            (class_id, score, *(np.clip(xyxy, window[:2] * 2, window[2:] * 2) - window[:2] * 2))
            for class_id, score, xyxy in objects
        ]
        window_detections.append(
            Detections.from_candidates([row for row in clipped if row[4] > row[2] and row[5] > row[3]])
        )
    return window_detections


def merge_objects(tile_windows, objects):
    return sorted(merge_detections(simulate_detections(tile_windows, objects), tile_windows).xyxy.tolist())


@pytest.mark.parametrize("layout", ["stepped", "fitted"])
@given(st.integers(1, 2000), st.integers(1, 2000), st.integers(200, 700), st.floats(0, 0.6))
def test_full_size_tiles_cover_frame(layout, width, height, size, overlap):
    covered = np.zeros((height, width), bool)
    for left, top, right, bottom in compute_windows(Tiling(size, overlap, False, layout), width, height):
        assert (right - left, bottom - top) == (min(size, width), min(size, height))
        assert right <= width and bottom <= height
        covered[top:bottom, left:right] = True
    assert covered.all()


@given(st.integers(1, 8000), st.integers(64, 1280), st.floats(0, 0.9))
def test_shortest_fitted_tile_keeps_tile_count_and_minimum_overlap(width, size, overlap):
    tiling = Tiling(size, overlap, False, "fitted")
    tile_width = math.floor(compute_min_tile_px(tiling, size, width)) + 1
    windows = compute_windows(tiling, width, 1, (tile_width, size))
    assert len(windows) <= len(compute_windows(tiling, width, 1))
    assert all(first[2] - second[0] > 0.8 * overlap * tile_width - 1 for first, second in pairwise(windows))


@pytest.mark.parametrize(("stored_layout", "expected_count"), [({}, 33), ({"layout": "fitted"}, 29)])
def test_calibration_keeps_its_tile_layout(tmp_path, stored_layout, expected_count):
    settings = DetectorSettings(
        model=str(write_blob_detector(tmp_path / "m.onnx", names=("person", "vehicle"))), tile_px=640
    )
    content = json.loads(starter.get_calibration_path().read_text())
    content["pipeline"] = msgspec.to_builtins(Detector(settings).pipeline)
    content["pipeline"]["tiling"] = {"size_px": 640, "overlap": 0.2, "whole_frame": True} | stored_layout
    (tmp_path / "calibration.json").write_text(json.dumps(content))
    resolved = resolve_pipeline(settings, tmp_path / "calibration.json", None)
    detector = Detector(resolved.detector)
    check_pipeline(resolved.calibration, detector)
    assert len(detector.list_windows(3840, 2160)) == expected_count


def test_full_frame_window_is_added_only_with_multiple_tiles():
    assert compute_windows(Tiling(100), 180, 100) == [*TWO_WINDOWS, (0, 0, 180, 100)]
    assert compute_windows(Tiling(100), 90, 100) == [(0, 0, 90, 100)]


@pytest.mark.parametrize(
    "tile_windows", [TWO_WINDOWS, [(0, 0, 100, 100), (100, 0, 200, 100)], [*TWO_WINDOWS, (0, 0, 180, 100)]]
)
def test_object_across_tile_border_merges_into_one_box(tile_windows):
    assert merge_objects(tile_windows, [(0, 0.8, [70, 20, 115, 60])]) == [[70, 20, 115, 60]]


def test_subset_of_windows_detects_only_objects_inside_it(tmp_path):
    detector = open_detector(write_blob_detector(tmp_path / "m.onnx"), tile_px=128, whole_frame=False)
    image = np.zeros((128, 384, 3), np.uint8)
    image[:, :128] = image[:, 256:] = draw_blobs([(60, 60, 0.8)])
    windows = detector.list_windows(384, 128)
    left_box, right_box = sorted(detector.detect(image).xyxy.tolist())
    assert detector.detect(image, windows[:1]).xyxy.tolist() == [left_box]
    assert detector.detect(image, windows[-1:]).xyxy.tolist() == [right_box]


def test_adjacent_objects_at_tile_border_stay_separate():
    people = [[74, 20, 90, 60], [88, 20, 104, 60]]
    assert merge_objects(TWO_WINDOWS, [(0, 0.8, people[0]), (0, 0.7, people[1])]) == people


def test_overlapping_objects_of_different_classes_stay_separate():
    assert len(merge_objects(TWO_WINDOWS, [(0, 0.8, [82, 20, 98, 60]), (1, 0.7, [82, 20, 98, 60])])) == 2


@given(st.integers(0, 240), st.integers(0, 240), st.integers(8, 120), st.integers(8, 120))
@example(84, 0, 77, 8)
def test_object_at_any_position_yields_one_detection(left, top, width, height):
    xyxy = [left, top, min(260, left + width), min(260, top + height)]
    (merged_box,) = merge_objects(compute_windows(Tiling(100, whole_frame=False), 260, 260), [(0, 0.8, xyxy)])
    assert merged_box == pytest.approx(xyxy, abs=3)


coordinates = st.integers(0, 80)
candidates = st.lists(st.tuples(st.floats(0.05, 1), coordinates, coordinates, st.integers(5, 60)), max_size=8)


@given(st.tuples(candidates, candidates), st.floats(0.1, 0.9))
def test_merge_is_independent_of_threshold(window_rows, threshold):
    window_detections = [
        Detections.from_candidates(
            [(0, score, x, y, min(100, x + side), min(100, y + side)) for score, x, y, side in rows]
        )
        for rows in window_rows
    ]
    prefiltered = [
        detections.filter_by_threshold([threshold * MIN_MERGE_SCORE_RATIO])
        for detections in window_detections
    ]
    filtered_after, filtered_before = (
        merge_detections(batches, TWO_WINDOWS).filter_by_threshold([threshold]).to_candidates()
        for batches in (window_detections, prefiltered)
    )
    assert filtered_after == filtered_before


def test_tiling_detects_objects_too_small_for_full_frame(tmp_path):
    path = write_blob_detector(tmp_path / "m.onnx")
    positions = [(20, 30), (106, 200), (400, 108), (490, 360)]
    image = draw_blobs([(*position, 0.8) for position in positions], (512, 384))
    assert len(open_detector(path).detect(image).filter_by_threshold([0.7])) == 0
    detections = open_detector(path, tile_px=128, whole_frame=False).detect(image).filter_by_threshold([0.7])
    assert sorted(map(tuple, detections.xyxy.tolist())) == [get_blob_box(*position) for position in positions]
