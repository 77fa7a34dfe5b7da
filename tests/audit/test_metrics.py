"""Metrics that the audit recomputes.

Every frame of the synthetic flight contains two people. One scores 0.3 in every third frame, and every fourth
frame has a false positive that scores 0.6.
"""

import json

import pytest

from skytally.audit.runner import audit_flight
from skytally.audit.settings import DEFAULT_THRESHOLD_KEY, AuditSettings
from skytally.common.errors import InputError
from skytally.flightlog.reader import read_records
from skytally.schema.messages import StationEvidence
from skytally.schema.records import Event, Label, Review
from support.external_services import run_skytally
from support.flights import FRAME_SIZE, FlightBuilder, make_flight, make_ground_truth, make_jpeg


@pytest.fixture(scope="module")
def labelled_flight(tmp_path_factory):
    return make_flight(tmp_path_factory.mktemp("labelled"))


@pytest.fixture(scope="module")
def unlabelled_flight(tmp_path_factory):
    return make_flight(tmp_path_factory.mktemp("unlabelled"), labelled=False)


def get_counts(summary):
    return summary.overall.tp, summary.overall.fp, summary.overall.fn


def write_coco_labels(path, names, category="person"):
    """Write the ground truth of `names`, which maps frame numbers to image names, and return `path`."""
    images = [
        {"id": frame, "file_name": name, "width": FRAME_SIZE[0], "height": FRAME_SIZE[1]}
        for frame, name in names.items()
    ]
    boxes = [(frame, box.xyxy) for frame in names for box in make_ground_truth(frame)]
    annotations = [
        {"id": annotation_id, "image_id": frame, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for annotation_id, (frame, (x1, y1, x2, y2)) in enumerate(boxes, 1)
    ]
    categories = [{"id": 1, "name": category}]
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


def test_recomputed_summary_equals_published_summary(labelled_flight):
    audit = audit_flight(labelled_flight)
    assert get_counts(audit) == (20, 3, 4)
    assert (audit.overall, audit.verdict) == (audit.as_flown.overall, audit.as_flown.verdict)
    assert (audit.late_labels, audit.rescored, audit.finds) == (0, False, 1)


@pytest.mark.parametrize(
    ("thresholds", "expected"), [({DEFAULT_THRESHOLD_KEY: 0.3}, (24, 3, 0)), ({"person": 0.65}, (20, 0, 4))]
)
def test_threshold_override_equals_flight_at_that_threshold(labelled_flight, tmp_path, thresholds, expected):
    audit = audit_flight(labelled_flight, AuditSettings(thresholds=thresholds))
    assert (get_counts(audit), get_counts(audit.as_flown), audit.passed) == (expected, (20, 3, 4), True)
    assert audit.classes == audit_flight(make_flight(tmp_path, thresholds=[*thresholds.values()])).classes


@pytest.mark.parametrize(
    ("thresholds", "message"),
    [({DEFAULT_THRESHOLD_KEY: 0.001}, "no scores under 0.01"), ({"boat": 0.5}, "no class 'boat'")],
)
def test_threshold_below_min_score_or_for_unknown_class_is_rejected(labelled_flight, thresholds, message):
    with pytest.raises(InputError, match=message):
        audit_flight(labelled_flight, AuditSettings(thresholds=thresholds))


def test_late_station_labels_count_like_in_flight_labels(labelled_flight, unlabelled_flight):
    labels = [record for record in read_records(labelled_flight) if isinstance(record, Label)]
    evidence = StationEvidence(labels=labels, reviews=[Review(find=1, answer="confirmed", id="r")])
    late_audit = audit_flight(unlabelled_flight, evidence=evidence)
    assert (late_audit.passed, late_audit.late_labels, late_audit.as_flown.labelled_frames) == (True, 12, 0)
    assert (late_audit.classes, late_audit.crew_chosen.confirmed) == (
        audit_flight(labelled_flight).classes,
        1,
    )
    assert audit_flight(labelled_flight, evidence=evidence).late_labels == 0


def test_late_revision_replaces_label_and_crew_selected_frame_is_counted_separately(labelled_flight):
    labels = [
        Label(frame=5, marks=[], id="fix", revision=1),
        Label(frame=3, marks=make_ground_truth(3), id="chosen"),
    ]
    audit = audit_flight(labelled_flight, evidence=StationEvidence(labels=labels))
    assert get_counts(audit) == (18, 5, 4)
    assert (audit.crew_chosen.frames, audit.crew_chosen.tp, audit.crew_chosen.fn) == (1, 1, 1)


@pytest.mark.parametrize("fixture_name", ["labelled_flight", "unlabelled_flight"])
def test_label_file_covering_every_frame_gives_exact_counts(request, tmp_path, fixture_name):
    rows = [
        f"{frame},{track_id},{box.xyxy[0] + 1},{box.xyxy[1] + 1},20,40,1,1,1"
        for frame in range(1, 61)
        for track_id, box in enumerate(make_ground_truth(frame), 1)
    ]
    (tmp_path / "gt.txt").write_text("\n".join(rows))
    audit = audit_flight(
        request.getfixturevalue(fixture_name), AuditSettings(labels_path=tmp_path / "gt.txt")
    )
    recall = audit.overall.recall
    assert (get_counts(audit), audit.labelled_frames, audit.passed) == ((100, 15, 20), 60, True)
    assert recall.low == recall.value == recall.high == pytest.approx(100 / 120, abs=1e-4)


@pytest.mark.parametrize("name", ["check-{}.jpg", "flight-1/flight-1_{:06}.jpg", "000007_flight-1_{:06}.jpg"])
def test_stored_image_labels_are_joined_to_frames(labelled_flight, unlabelled_flight, tmp_path, name):
    labels_path = write_coco_labels(
        tmp_path / "labels.json", {frame: name.format(frame) for frame in range(5, 61, 5)}, "Swimmer"
    )
    with pytest.raises(InputError, match="--map"):
        audit_flight(unlabelled_flight, AuditSettings(labels_path=labels_path))
    audit = audit_flight(
        unlabelled_flight, AuditSettings(labels_path=labels_path, class_map={"swimmer": "person"})
    )
    assert (audit.classes, audit.late_labels) == (audit_flight(labelled_flight).classes, 12)


def test_labels_round_trip_through_export(labelled_flight, unlabelled_flight, tmp_path):
    assert (
        run_skytally("export", labelled_flight, "--format", "yolo", "--out", tmp_path / "set").returncode == 0
    )
    audit = audit_flight(unlabelled_flight, AuditSettings(labels_path=tmp_path / "set"))
    assert (get_counts(audit), audit.late_labels) == ((20, 3, 4), 12)


def test_label_file_that_may_omit_empty_spot_checks_gives_unknown_verdict(tmp_path):
    directory = make_flight(tmp_path, frame_count=100, spot_check_interval=1, labelled=False)
    labels_path = write_coco_labels(
        tmp_path / "labels.json", {frame: f"check-{frame}.jpg" for frame in range(1, 97)}
    )
    settings = AuditSettings(labels_path=labels_path, thresholds={DEFAULT_THRESHOLD_KEY: 0.65})
    audit = audit_flight(directory, settings)
    assert audit.verdict == "unknown" and "leave out 4 images" in audit.reason

    remaining_labels = [Label(frame=frame, marks=make_ground_truth(frame)) for frame in range(97, 101)]
    assert audit_flight(directory, settings, StationEvidence(labels=remaining_labels)).verdict == "ok"
    content = json.loads(labels_path.read_text())
    labels_path.write_text(json.dumps(content | {"annotations": content["annotations"][2:]}))
    assert audit_flight(directory, settings).verdict == "unknown"  # one empty image does not account for four
    labels_path.write_text(json.dumps(content | {"annotations": content["annotations"][8:]}))
    assert audit_flight(directory, settings).verdict == "ok"


def test_labelled_frames_outside_sample_are_excluded_from_estimates(unlabelled_flight, tmp_path):
    labels_path = write_coco_labels(
        tmp_path / "labels.json", {frame: f"frame_{frame}.jpg" for frame in (1, 2, 4, 15)}
    )
    audit = audit_flight(unlabelled_flight, AuditSettings(labels_path=labels_path))
    assert (audit.labelled_frames, get_counts(audit), audit.crew_chosen.frames) == (1, (1, 0, 1), 3)


@pytest.mark.parametrize(
    ("name", "message"), [("other/other_000005.jpg", "other flights"), ("check-7.jpg", "no image of frame 7")]
)
def test_labels_of_another_flight_are_rejected(unlabelled_flight, tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        audit_flight(
            unlabelled_flight,
            AuditSettings(labels_path=write_coco_labels(tmp_path / "labels.json", {5: name})),
        )


def test_outage_lasts_until_recovery_or_end_of_flight(tmp_path):
    builder = FlightBuilder.create(tmp_path)
    for kind, duration_s in (("blind", 100), ("link_down", 200), ("seeing", 400)):
        builder.add_record(Event(kind=kind))
        builder.log.started_s -= duration_s
    audit = audit_flight(builder.seal_log())
    assert (audit.blind_s, audit.offline_s) == pytest.approx((300, 600), abs=30)
    assert audit_flight(make_flight(tmp_path, "no link")).offline_s is None


def test_objects_in_corrupt_frames_are_false_negatives_as_in_flight(tmp_path):
    (tmp_path / "footage").mkdir()
    names = {frame: f"a: {frame}.jpg" for frame in range(1, 7)}
    for frame, name in names.items():
        (tmp_path / "footage" / name).write_bytes(b"corrupt" if frame in (1, 4, 6) else make_jpeg(frame))
    labels_path = write_coco_labels(tmp_path / "labels.json", names)
    run_arguments = ("run", "--source", tmp_path / "footage", "--model", "starter", "--log-dir", tmp_path)
    run_skytally(*run_arguments, "--flight-id", "with", "--labels", labels_path)
    run_skytally(*run_arguments, "--flight-id", "without")
    expected = audit_flight(tmp_path / "with")
    assert expected.overall.tp + expected.overall.fn == 12
    for flight_id in ("with", "without"):
        audit = audit_flight(tmp_path / flight_id, AuditSettings(labels_path=labels_path))
        assert (audit.classes, audit.frames, audit.corrupt_frames) == (expected.classes, 6, 3)


def test_labelled_class_absent_from_flight_is_noted(unlabelled_flight, tmp_path):
    labels = json.loads(write_coco_labels(tmp_path / "labels.json", {5: "check-5.jpg"}).read_text())
    labels["categories"].append({"id": 2, "name": "swimmer"})
    labels["annotations"][0]["category_id"] = 2
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    notes = audit_flight(unlabelled_flight, AuditSettings(labels_path=tmp_path / "labels.json")).notes
    assert any("swimmer are left out" in note for note in notes)
