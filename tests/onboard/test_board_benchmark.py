import json
import socket

from pytest import approx

from support.datasets import write_labelled_flights
from support.external_services import find_free_port, run_skytally
from support.graphs import write_blob_detector


def run_benchmark(directory, frame_count, *options):
    write_labelled_flights(directory, {"private": [(0.9, True)] * frame_count})
    model = write_blob_detector(directory / "model.onnx")
    (directory / "work").mkdir()
    inputs = ["--source", directory / "images/private", "--model", model, "--threshold", 0.5]
    return run_skytally("benchmark", *inputs, *options, cwd=directory / "work")


def test_report_counts_frames_and_leaves_no_log_or_identifying_text(tmp_path):
    result = run_benchmark(tmp_path, 30, "--json", "--broker", f"mqtt://127.0.0.1:{find_free_port()}")
    report = json.loads(result.stdout)
    assert (report["frames"], report["frame_size"], report["source"]) == (30, [128, 128], "recording")
    assert 29 / report["frames_per_s"] == approx(report["duration_s"], abs=0.06)
    assert "private" not in result.stdout and f'"{socket.gethostname()}"' not in result.stdout
    assert list((tmp_path / "work").iterdir()) == []


def test_too_few_frames_give_an_error_instead_of_a_rate(tmp_path):
    result = run_benchmark(tmp_path, 3)
    assert (result.returncode, result.stdout) == (1, "")
    assert "3 frames were processed, but 6 are needed" in result.stderr
