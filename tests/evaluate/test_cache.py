import shutil
from contextlib import closing

import pytest

from skytally import api
from skytally.common.errors import InputError
from skytally.detector.detector import Detector
from skytally.evaluate import cache
from skytally.evaluate.cache import PERSISTENT_KEY_PREFIX, KeyValueCache, get_cache_path
from support.datasets import write_labelled_flights
from support.graphs import write_blob_detector


@pytest.fixture
def run_evaluation(tmp_path, monkeypatch):
    """Return a function that evaluates and returns the number of inference calls with the evaluation."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    labels = write_labelled_flights(tmp_path, {"a": [(0.9, True), (0.6, True), (0, True)]})
    model, detect, detect_calls = write_blob_detector(tmp_path / "model.onnx"), Detector.detect, []
    monkeypatch.setattr(Detector, "detect", lambda *arguments: detect_calls.append(1) or detect(*arguments))

    def run(**settings):
        detect_calls.clear()
        evaluation = api.evaluate(
            labels, model=api.DetectorSettings(model=str(model), **settings), threshold=0.5
        )
        return len(detect_calls), evaluation

    return run


def test_inference_runs_once_per_image_and_pipeline(run_evaluation):
    (first, fresh), (second, cached) = run_evaluation(), run_evaluation(classes=("person",))
    assert (first, second, run_evaluation(nms_iou=0.5)[0]) == (3, 0, 3)
    assert fresh == cached


def test_modified_image_is_cache_miss(run_evaluation, tmp_path):
    assert run_evaluation()[1].overall.tp == 2
    shutil.copy(tmp_path / "images/a/2.png", tmp_path / "images/a/0.png")
    assert run_evaluation()[1].overall.tp == 1


def test_corrupt_cache_is_bypassed_with_note(run_evaluation):
    _, fresh = run_evaluation()
    get_cache_path().write_bytes(b"not a database" * 100)
    inference_count, repeated = run_evaluation()
    assert (inference_count, repeated.overall) == (3, fresh.overall) and "not being cached" in repeated.notes[
        0
    ]


def test_corrupt_image_raises_input_error(run_evaluation, tmp_path):
    (tmp_path / "images/a/1.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"1\.png"):
        run_evaluation()


def test_full_cache_evicts_oldest_entries_and_shrinks(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 1_000_000)
    keys = [f"{PERSISTENT_KEY_PREFIX}flights", *map(str, range(120))]
    with closing(KeyValueCache()) as store:
        for key in keys:
            store.put(key, bytes(10_000))
    with closing(KeyValueCache()) as store:
        assert [key for key in keys if store.get(key)] == [keys[0], *keys[-49:]]
    assert get_cache_path().stat().st_size < 600_000 and not store.notes
