"""`skytally run` on an image directory whose expected metrics are known by construction."""

import json
import os
import subprocess

import cv2
import pytest

from skytally.flightlog.reader import read_records
from skytally.schema.records import EndRecord, Event, Find, Frame, SpotCheckRequest
from support.external_services import SKYTALLY_COMMAND, find_free_port, omit_overridden, run_skytally
from support.graphs import draw_blobs, get_blob_box, write_blob_detector

# For each image: its blobs as (left, top, score), and its labels as (left, top).
IMAGES = {
    "f1.png": ([(10, 10, 0.9), (60, 60, 0.8)], [(10, 10), (60, 60)]),
    "f2.png": ([(10, 10, 0.9), (90, 20, 0.3)], [(10, 10), (90, 20)]),
    "f9.png": ([(40, 90, 0.7)], []),
    "f10.png": ([], [(30, 30)]),
}


@pytest.fixture
def run_recording(tmp_path):
    (tmp_path / "frames").mkdir()
    coco = {"images": [], "annotations": [], "categories": [{"id": 7, "name": "Person"}]}
    for image_id, (name, (blobs, labels)) in enumerate(IMAGES.items(), 100):
        cv2.imwrite(str(tmp_path / "frames" / name), draw_blobs(blobs))
        coco["images"].append({"id": image_id, "file_name": name, "width": 128, "height": 128})
        for left, top in labels:
            entry = {"image_id": image_id, "category_id": 7, "bbox": [left, top, 16, 16]}
            coco["annotations"].append(entry | {"id": len(coco["annotations"])})
    (tmp_path / "labels.json").write_text(json.dumps(coco))
    write_blob_detector(tmp_path / "blobs.onnx")

    def invoke_run(*options, source="frames", model="blobs.onnx", threshold_options=("--threshold", 0.5)):
        arguments = ["--source", source, *(["--model", model] if model else []), *threshold_options]
        return run_skytally(
            "run", *omit_overridden([*arguments, "--flight-id", "one"], options), *options, cwd=tmp_path
        )

    return invoke_run


def parse_json_output(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_summary_and_log_match_expected_counts(run_recording, tmp_path):
    summary = parse_json_output(run_recording("--labels", "labels.json", "--json"))
    person = summary["classes"]["person"]
    assert (summary["frames"], summary["labelled_frames"], summary["calibrated"]) == (4, 4, False)
    assert (person["detections"], person["tp"], person["fp"], person["fn"]) == (4, 3, 1, 2)
    assert person["recall"] == {"value": 0.6, "low": 0.6, "high": 0.6}
    assert person["precision"]["value"] == 0.75

    records = list(read_records(tmp_path / "flights" / "one"))
    frames = [record for record in records if isinstance(record, Frame)]
    assert [frame.image_id for frame in frames] == [100, 101, 102, 103]
    assert frames[1].candidates[1][2:] == get_blob_box(90, 20), (
        "candidates below the threshold are also logged"
    )
    assert any(isinstance(record, Find) for record in records)
    assert isinstance(records[-1], EndRecord)


def test_metrics_are_undefined_without_labels(run_recording):
    summary = parse_json_output(run_recording("--json"))
    assert (summary["verdict"], summary["labelled_frames"]) == ("unknown", 0)
    assert summary["overall"]["recall"]["value"] is None


def test_spot_check_images_are_stored(run_recording, tmp_path):
    summary = parse_json_output(run_recording("--labels", "labels.json", "--spot-checks", 2, "--json"))
    directory = tmp_path / "flights" / "one"
    spot_checks = [record for record in read_records(directory) if isinstance(record, SpotCheckRequest)]
    assert 1 <= len(spot_checks) == summary["labelled_frames"] < 4
    assert all(
        0 < spot_check.chance <= 1 and (directory / "pictures" / spot_check.picture).is_file()
        for spot_check in spot_checks
    )


def test_terminal_output_shows_recall_first_and_uncalibrated_tag(run_recording):
    stdout = run_recording("--labels", "labels.json").stdout
    assert stdout.index("recall") < stdout.index("precision")
    assert "UNCALIBRATED" in stdout
    assert "Detections in all frames: person 4" in stdout


def test_corrupt_frame_is_counted_and_flight_continues(run_recording, tmp_path):
    (tmp_path / "frames" / "f3.png").write_bytes(b"not an image")
    summary = parse_json_output(run_recording("--json"))
    assert (summary["frames"], summary["corrupt_frames"]) == (4, 1)
    events = [record for record in read_records(tmp_path / "flights" / "one") if isinstance(record, Event)]
    assert any(event.kind == "corrupt_frame" and "f3.png" in event.text for event in events)


@pytest.mark.parametrize("spot_check_options", [(), ("--spot-checks", 4)])
def test_objects_in_corrupt_frame_are_false_negatives(run_recording, tmp_path, spot_check_options):
    (tmp_path / "frames" / "f1.png").write_bytes(b"not an image")
    labels = json.loads((tmp_path / "labels.json").read_text())
    labels["images"][0]["width"] = 256  # an aspect ratio that no other frame has
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    summary = parse_json_output(run_recording("--labels", "labels.json", *spot_check_options, "--json"))
    assert (summary["corrupt_frames"], summary["overall"]["recall"]["value"]) == (1, 0.2)
    for command in (["audit", "flights/one"], ["evaluate", "--detections", "flights/one"]):
        offline_summary = parse_json_output(
            run_skytally(*command, "--labels", "labels.json", "--json", cwd=tmp_path)
        )
        assert (offline_summary["overall"]["tp"], offline_summary["overall"]["fn"]) == (1, 4)


def test_objects_in_truncated_end_of_video_are_false_negatives(run_recording, tmp_path):
    video = cv2.VideoWriter(str(tmp_path / "cut.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (128, 128))
    for _ in range(60):
        video.write(draw_blobs([(16, 16, 0.9)]))
    video.release()
    os.truncate(tmp_path / "cut.avi", (tmp_path / "cut.avi").stat().st_size // 2)
    (tmp_path / "gt.txt").write_text("".join(f"{n},1,17,17,16,16,1,-1,-1,-1\n" for n in range(1, 61)))
    summary = parse_json_output(run_recording("--labels", "gt.txt", "--json", source="cut.avi"))
    assert summary["overall"]["tp"] + summary["overall"]["fn"] == 60
    assert summary["overall"]["fn"] >= summary["corrupt_frames"] > 20


@pytest.mark.parametrize(("class_options", "expected_fn"), [((), 3), (("--classes", "person"), 2)])
def test_undetectable_class_is_counted_equally_by_run_evaluate_and_audit(
    run_recording, tmp_path, class_options, expected_fn
):
    labels = json.loads((tmp_path / "labels.json").read_text())
    labels["categories"].append({"id": 8, "name": "swimmer"})
    labels["annotations"].append({"id": 99, "image_id": 103, "category_id": 8, "bbox": [90, 90, 16, 16]})
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    label_options = ["--labels", "labels.json", *class_options, "--json"]
    model = ["--model", "blobs.onnx", "--images", "frames", "--threshold", 0.5]
    assert parse_json_output(run_recording(*label_options))["overall"]["fn"] == expected_fn
    assert (
        parse_json_output(run_skytally("evaluate", *model, *label_options, cwd=tmp_path))["overall"]["fn"]
        == expected_fn
    )
    assert (
        parse_json_output(run_skytally("audit", "flights/one", "--json", cwd=tmp_path))["overall"]["fn"]
        == expected_fn
    )


def test_closed_stderr_pipe_does_not_stop_flight(run_recording, tmp_path):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    command = [
        *SKYTALLY_COMMAND,
        "run",
        "--source",
        "frames",
        "--model",
        "blobs.onnx",
        "--threshold",
        ".5",
        "--json",
    ]
    summary = parse_json_output(
        subprocess.run(command, stdout=subprocess.PIPE, stderr=write_fd, cwd=tmp_path)
    )
    os.close(write_fd)
    assert (summary["frames"], summary["ended"]) == (4, "the source ended")


def test_unreachable_broker_does_not_stop_flight(run_recording):
    assert (
        parse_json_output(run_recording("--broker", f"mqtt://127.0.0.1:{find_free_port()}", "--json"))[
            "frames"
        ]
        == 4
    )


def test_tile_count_above_limit_is_rejected(run_recording, tmp_path):
    cv2.imwrite(str(tmp_path / "wide.png"), draw_blobs([], size=(1000, 1000)))
    result = run_recording("--tile-px", 64, "--tile-overlap", 0.9, source="wide.png")
    assert result.returncode == 2
    assert "1000×1000 would take 2916 tiles, and the limit is 2000" in result.stderr


def test_existing_flight_is_not_overwritten(run_recording, tmp_path):
    run_recording()
    original_logs = {path: path.read_bytes() for path in tmp_path.glob("flights/one/*.log")}
    second_result = run_recording()
    assert second_result.returncode == 2
    assert "exists already" in second_result.stderr
    assert original_logs == {path: path.read_bytes() for path in original_logs} != {}


def test_flight_is_uploaded_after_landing(run_recording, tmp_path):
    assert "Flight one is uploaded." in run_recording("--upload-to", tmp_path / "archive").stderr
    assert (tmp_path / "flights" / "one" / "receipt.json").is_file()
    [verified_path] = (tmp_path / "archive").rglob("verified.json")
    assert run_skytally("audit", verified_path.parent).returncode == 0


def test_failed_upload_is_reported_and_flight_is_kept(run_recording, tmp_path):
    result = run_recording("--upload-to", f"http://127.0.0.1:{find_free_port()}", "--token", "t")
    assert "Flight one is not uploaded" in result.stderr
    assert run_skytally("audit", tmp_path / "flights" / "one").returncode == 0


def test_class_map_applies_to_labels_added_after_flight(run_recording, tmp_path):
    (tmp_path / "sea.json").write_text((tmp_path / "labels.json").read_text().replace("Person", "swimmer"))
    run_recording("--map", "swimmer=person")
    for command in (["audit", "flights/one"], ["evaluate", "--detections", "flights/one"]):
        offline_summary = parse_json_output(
            run_skytally(*command, "--labels", "sea.json", "--json", cwd=tmp_path)
        )
        assert (offline_summary["classes"]["person"]["tp"], offline_summary["classes"]["person"]["fn"]) == (
            3,
            2,
        )


@pytest.mark.parametrize(
    ("options", "overrides", "expected_text"),
    [
        ((), {"threshold_options": ()}, "no threshold"),
        ((), {"model": None}, "give --model"),
        ((), {"model": "gone.onnx"}, "gone.onnx"),
        ((), {"model": "labels.json"}, "labels.json"),
        ((), {"source": "gone.mp4"}, "gone.mp4"),
        ((), {"source": "labels.json"}, "labels.json"),
        ((), {"threshold_options": ("--threshold", "nan")}, "nan"),
        (("--labels", "other.json"), {}, "other.json"),
        (("--classes", "boat"), {}, "boat"),
        (("--drone", "a/b"), {}, "a/b"),
        (("--flight-id", "../up"), {}, "../up"),
    ],
)
def test_invalid_input_names_cause_and_creates_no_flight(
    run_recording, tmp_path, options, overrides, expected_text
):
    (tmp_path / "other.json").write_text((tmp_path / "labels.json").read_text().replace('"f', '"elsewhere'))
    result = run_recording(*options, "--json", **overrides)
    assert (result.returncode, result.stdout) == (2, "")
    assert expected_text in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.glob("flights/*"))


def test_unreadable_and_skipped_files_are_named(run_recording, tmp_path):
    for name in ("f3.jpg", "f4.jpg", "f5.dng"):
        (tmp_path / "frames" / name).write_text("not an image")
    result = run_recording()
    assert "skipped 1 of its entries, which are not images in a supported format: f5.dng" in result.stderr
    assert "f3.jpg: not an image" in result.stdout
    assert "f4.jpg: not an image" in result.stdout
