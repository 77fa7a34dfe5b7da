import csv
import inspect
import json
import os
import re
import shutil
import zipfile
from unittest.mock import Mock
from xml.etree import ElementTree

import cv2
import duckdb
import msgspec
import numpy as np
import pytest
from pycocotools.coco import COCO

from skytally.audit.log_verifier import LogVerifier
from skytally.audit.runner import audit_flight
from skytally.audit.settings import AuditSettings
from skytally.audit.station_evidence import StationEvidenceSource
from skytally.audit.verified_flight import VerifiedFlight
from skytally.common.errors import InputError
from skytally.datasets.lookup import locate_images
from skytally.datasets.reader import read_labels
from skytally.export.runner import export_flights
from skytally.export.tables import iter_rows
from skytally.flightlog.keys import SigningKey
from skytally.flightlog.reader import read_records, scan_segment
from skytally.geo.coordinates import compute_offset_m, offset_position
from skytally.geo.flight_map import CoverageUnion
from skytally.schema.messages import StationEvidence
from skytally.schema.pose import GeoPosition
from skytally.schema.records import AnyRecord, Find, Frame, Label, LabelBox, Review, TrackPoint
from skytally.split.create import SplitSettings, create_split
from support.external_services import ROOT, run_skytally
from support.flights import (
    FRAME_SIZE,
    SIGNING_KEY,
    FlightBuilder,
    make_candidates,
    make_flight,
    make_ground_truth,
)
from support.tampering import re_sign_log

SPECIAL_NAME = '=คน <b>&"x"'
ORIGIN = (47.0, 8.0)


@pytest.fixture
def log_directory(tmp_path):
    return tmp_path / "logs"


@pytest.fixture
def run_export(tmp_path):
    def export_source(source, format_name, **options):
        output_path = tmp_path / f"out-{len(list(tmp_path.glob('out-*')))}"
        return output_path, export_flights([source], format_name, output_path, **options)

    return export_source


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def build_square(north_m, east_m, side_m=20):
    corner = complex(north_m, east_m)
    return [offset_position(ORIGIN, corner + side_m * step) for step in (0, 1, 1 + 1j, 1j)]


def test_coco_results_are_one_based_and_include_every_candidate(log_directory, run_export):
    output_path, _ = run_export(make_flight(log_directory, frame_count=12), "coco")
    results = json.loads(output_path.read_text())
    assert results[0] == {"image_id": 1, "category_id": 1, "bbox": [21, 40, 20, 40], "score": 0.9}
    assert [entry["score"] for entry in results] == [
        candidate[1] for frame in range(1, 13) for candidate in make_candidates(frame)
    ]


def test_coco_results_use_only_label_file_ids(log_directory, run_export):
    builder = FlightBuilder.create(
        log_directory, classes=["person", "dog"], thresholds=[0.5, 0.5], category_ids={"person": 0}
    )
    frame_candidates = [(0, 0.9, 1, 2, 3, 4), (1, 0.8, 1, 2, 3, 4)]
    for number, image_id in ((1, 0), (2, None), (3, "north")):
        builder.add_record(
            Frame(frame=number, at_s=0, size=FRAME_SIZE, candidates=frame_candidates, image_id=image_id)
        )
    output_path, result = run_export(builder.seal_log(), "coco")
    assert [(entry["image_id"], entry["category_id"]) for entry in json.loads(output_path.read_text())] == [
        (0, 0),
        ("north", 0),
    ]
    assert sorted(result.left_out.values()) == [1, 2]


def test_jsonl_equals_log_records(log_directory, run_export):
    directory = make_flight(log_directory, frame_count=10)
    output_path, _ = run_export(directory, "jsonl")
    assert msgspec.json.Decoder(AnyRecord).decode_lines(output_path.read_bytes()) == list(
        read_records(directory)
    )


def test_csv_flags_detections_and_escapes_formulas(log_directory, run_export):
    output_path, _ = run_export(
        make_flight(log_directory, frame_count=3, classes=[SPECIAL_NAME], calibration=None), "csv"
    )
    rows = read_csv_rows(output_path)
    assert [(row["score"], row["alert"]) for row in rows[-2:]] == [("0.9", "true"), ("0.3", "false")]
    assert {row["class"] for row in rows} == {f"'{SPECIAL_NAME}"}


def test_latest_label_revision_counts_and_empty_differs_from_unlabelled(log_directory, run_export):
    builder = FlightBuilder.create(log_directory).add_frames(15, labelled=False)
    builder.add_record(Label(frame=5, marks=[], id="new", revision=2))
    builder.add_record(Label(frame=5, marks=make_ground_truth(5), id="old", revision=1))
    builder.add_record(Label(frame=10, marks=None, id="unsure"))
    directory = builder.seal_log()
    assert [
        (row["frame"], row["class"]) for row in read_csv_rows(run_export(directory, "csv", table="labels")[0])
    ] == [("5", "")]
    output_path, result = run_export(directory, "coco-set")
    assert [(image.fields["frame"], image.boxes) for image in read_labels(output_path).images] == [(5, [])]
    assert result.left_out == {"frames of which nobody could tell": 1}
    assert run_export(directory, "cvat")[1].written["pictures"] == 2


def test_late_station_labels_are_exported(log_directory, run_export, tmp_path):
    directory = make_flight(log_directory, frame_count=10, labelled=False)
    with pytest.raises(InputError, match="no labelled frame"):
        run_export(directory, "yolo")
    evidence_path = tmp_path / "witnessed.json"
    evidence_path.write_bytes(
        msgspec.json.encode(StationEvidence(labels=[Label(frame=10, marks=make_ground_truth(10), id="late")]))
    )
    assert run_export(directory, "yolo", evidence_source=StationEvidenceSource(str(evidence_path)))[
        1
    ].written == {
        "pictures": 1,
        "boxes": 2,
    }


def test_re_signed_log_is_exported_as_altered(log_directory, run_export, tmp_path):
    directory = make_flight(log_directory, "forged", frame_count=20)
    process = run_skytally(
        "export", directory, "--format", "gpx", "--out", tmp_path / "a", "--trust", "0" * 64
    )
    assert (process.returncode, "forged is altered" in process.stderr) == (1, True)
    re_sign_log(
        directory, SigningKey.generate(), lambda line: line.replace(b'"verdict":"unknown"', b'"verdict":"ok"')
    )
    (row,) = read_csv_rows(run_export(directory, "csv", table="flights")[0])
    assert (row["integrity"], row["verdict"]) == ("altered", "unknown")
    assert "<name>ALTERED LOG: person 1" in run_export(directory, "gpx")[0].read_text()


def test_late_labels_change_coverage_verdict_and_colour(log_directory, run_export, tmp_path):
    builder = FlightBuilder.create(log_directory).add_frames(100, labelled=False)
    builder.add_record(TrackPoint(lat_deg=47.0, lon_deg=8.0, seen=build_square(0, 0)))
    directory, evidence_path = builder.seal_log(), tmp_path / "witnessed.json"
    labels = [
        Label(frame=frame, marks=make_ground_truth(frame + 50), id=str(frame)) for frame in range(5, 101, 5)
    ]
    evidence_path.write_bytes(msgspec.json.encode(StationEvidence(labels=labels)))
    before, after = (
        json.loads(run_export(directory, "geojson", evidence_source=evidence_source)[0].read_text())[
            "features"
        ][-1]["properties"]
        for evidence_source in (None, StationEvidenceSource(str(evidence_path)))
    )
    assert (before["verdict"], after["verdict"]) == ("unknown", "degraded")
    assert before["fill"] != after["fill"]


@pytest.mark.parametrize("sealed", [True, False])
def test_late_labels_give_audit_verdict_with_one_verification(
    log_directory, run_export, tmp_path, monkeypatch, sealed
):
    directory, evidence_path = (
        make_flight(log_directory, frame_count=100, labelled=False, sealed=sealed),
        tmp_path / "late.json",
    )
    evidence = StationEvidence(
        labels=[
            Label(frame=frame, marks=make_ground_truth(frame + 50), id=str(frame))
            for frame in range(5, 101, 5)
        ]
    )
    evidence_path.write_bytes(msgspec.json.encode(evidence))
    audit = audit_flight(directory, AuditSettings(), evidence)
    scan_spy = Mock(wraps=scan_segment)
    monkeypatch.setitem(inspect.getmodule(LogVerifier).__dict__, scan_segment.__name__, scan_spy)
    (row,) = read_csv_rows(
        run_export(
            directory, "csv", table="flights", evidence_source=StationEvidenceSource(str(evidence_path))
        )[0]
    )
    assert (row["verdict"], row["failures"].split()) == (audit.verdict, audit.failures)
    assert audit.verdict == "degraded"
    assert [call.args[0].name for call in scan_spy.call_args_list] == ["000001.log", "flight.spare"]


def test_false_alerts_and_missed_objects_have_distinct_coverage_styles(log_directory, run_export):
    properties = {}
    for failure, false_positive_count in (("false_alerts", 5), ("missed_objects", 0)):
        builder = FlightBuilder.create(log_directory, failure)
        builder.add_labelled_frames(20, false_positive_count, has_missed_people=failure == "missed_objects")
        builder.add_record(TrackPoint(lat_deg=47.0, lon_deg=8.0, seen=build_square(0, 0)))
        directory = builder.seal_log()
        properties[failure] = json.loads(run_export(directory, "geojson")[0].read_text())["features"][-1][
            "properties"
        ]
        assert (properties[failure]["verdict"], properties[failure]["failures"]) == ("degraded", [failure])
        assert (
            next(
                row
                for table, row in iter_rows(VerifiedFlight(directory, AuditSettings(), None))
                if table == "flights"
            )[-1]
            == failure
        )
    assert (properties["false_alerts"]["fill"], properties["missed_objects"]["fill"]) == (
        "#7a3db8",
        "#b3141c",
    )
    assert "too many false alerts" in properties["false_alerts"]["title"]
    assert "do not show that anyone was missed" in properties["false_alerts"]["description"]
    assert "misses people: search this ground again" in properties["missed_objects"]["description"]


def test_out_of_range_class_index_raises_input_error(log_directory, run_export):
    directory = make_flight(log_directory, frame_count=1)
    re_sign_log(directory, SIGNING_KEY, lambda line: line.replace(b"[[0,0.9", b"[[7,0.9"))
    with pytest.raises(InputError, match="inconsistent records"):
        run_export(directory, "csv")


def test_parquet_is_partitioned_by_flight(log_directory, run_export):
    make_flight(log_directory, "a=1 %41", frame_count=10)
    make_flight(log_directory, "บิน", frame_count=20, labelled=False, sealed=False)
    output_path, _ = run_export(log_directory, "parquet")

    def run_query(table, columns):
        source = f"read_parquet('{output_path}/{table}/*/*.parquet', hive_partitioning = true)"
        return duckdb.sql(f"select flight, {columns} from {source} group by all order by 1").fetchall()

    assert run_query("frames", "count(*), sum(alerts)") == [("a=1 %41", 10, 19), ("บิน", 20, 39)]
    assert run_query("detections", "count(*) filter (alert)") == [("a=1 %41", 19), ("บิน", 39)]
    assert run_query("labels", "count(*)") == [("a=1 %41", 4)]
    assert run_query("flights", "integrity") == [("a=1 %41", "sealed"), ("บิน", "unsealed")]


def test_documented_sql_queries_return_rows(log_directory, tmp_path):
    make_flight(log_directory, frame_count=10)
    export_flights([log_directory], "parquet", tmp_path / "fleet")
    queries = re.findall(r"^```sql\n(.*?)^```", (ROOT / "docs" / "export.md").read_text(), re.M | re.S)
    query_results = [
        duckdb.sql(query.replace("'fleet/", f"'{tmp_path}/fleet/")).fetchall() for query in queries
    ]
    assert len(query_results) == 3
    assert all(query_results)


@pytest.fixture
def flight_with_finds(log_directory):
    builder = FlightBuilder.create(log_directory, simulated=True)
    find = {"name": SPECIAL_NAME + "\x01", "score": 0.8, "frame": 1, "xyxy": (1, 2, 3, 4)}
    builder.add_record(Find(find=1, place=GeoPosition(46.0, 7.0, 50.0), **find))
    builder.add_record(Find(find=1, place=GeoPosition(47.5, 8.25, 10.0), **find))
    builder.add_record(Find(find=2, place=GeoPosition(47.0, 8.0, None, "the height is unknown"), **find))
    builder.add_record(Find(find=3, no_place="no fix", **find))
    builder.add_record(Review(find=1, answer="rejected", id="r"))
    for step in range(3):
        builder.add_record(TrackPoint(lat_deg=47 + step * 1e-4, lon_deg=8.0, seen=build_square(10 * step, 0)))
    return builder.seal_log()


def test_geojson_contains_finds_error_circle_track_and_coverage(flight_with_finds, run_export):
    output_path, result = run_export(flight_with_finds, "geojson")
    located_find, circle, aircraft_find, unlocated_find, track, coverage = json.loads(
        output_path.read_text()
    )["features"]
    assert located_find["geometry"] == {"type": "Point", "coordinates": [8.25, 47.5]}
    assert located_find["properties"]["title"] == f"SIMULATED {SPECIAL_NAME}\x01 1 (rejected)"
    ring = circle["geometry"]["coordinates"][0]
    assert ring[0] == ring[-1]
    assert [abs(compute_offset_m((47.5, 8.25), point[::-1])) for point in ring] == pytest.approx(
        [10] * 37, abs=0.05
    )
    assert "aircraft's position" in aircraft_find["properties"]["title"]
    assert unlocated_find["geometry"] is None
    assert sum(result.left_out.values()) == 1
    assert len(track["geometry"]["coordinates"]) == 3
    assert coverage["geometry"]["type"] == "Polygon"


def test_kml_and_gpx_escape_names(flight_with_finds, run_export):
    kml = ElementTree.parse(run_export(flight_with_finds, "kml")[0])
    assert kml.findtext(".//{*}Point/{*}coordinates") == "8.2500000,47.5000000"
    assert SPECIAL_NAME in kml.findtext(".//{*}Placemark/{*}name")
    assert len(kml.findall(".//{*}Polygon")) == 2
    gpx = ElementTree.parse(run_export(flight_with_finds, "gpx")[0]).getroot()
    assert [child.tag.partition("}")[2] for child in gpx] == ["wpt", "wpt", "trk"]
    assert gpx[0].attrib == {"lat": "47.5000000", "lon": "8.2500000"}
    assert SPECIAL_NAME in gpx[0].findtext("{*}name")


def test_kmz_groups_features_by_flight_and_review(flight_with_finds, run_export):
    output_path, result = run_export(flight_with_finds, "kmz")
    with zipfile.ZipFile(output_path) as archive:
        (flight_folder,) = ElementTree.fromstring(archive.read("doc.kml")).findall("{*}Document/{*}Folder")
    assert flight_folder.findtext("{*}name").startswith("SIMULATED flight-1")
    assert [
        (folder.findtext("{*}name"), len(folder.findall("{*}Placemark")))
        for folder in flight_folder.iterfind(".//{*}Folder")
    ] == [
        ("Unreviewed finds", 2),
        ("Rejected finds", 1),
        ("Error circles", 1),
        ("Track", 1),
        ("Covered ground", 1),
    ]
    assert result.left_out["images of finds that are missing or altered"] == 3


def test_kmz_has_verified_image_of_each_find_including_late_mark(log_directory, run_export, tmp_path):
    directory = make_flight(log_directory, frame_count=10, labelled=False)
    late_label = Label(frame=10, marks=[LabelBox((250.0, 10.0, 270.0, 50.0), "person")], id="late")
    (tmp_path / "evidence.json").write_bytes(msgspec.json.encode(StationEvidence(labels=[late_label])))
    evidence_source = StationEvidenceSource(str(tmp_path / "evidence.json"))
    (crop_path,) = directory.rglob("find-*.jpg")
    with zipfile.ZipFile(run_export(directory, "kmz", evidence_source=evidence_source)[0]) as archive:
        assert archive.namelist() == ["doc.kml", "files/1.jpg", "files/2.jpg"]
        descriptions = ElementTree.fromstring(archive.read("doc.kml")).findall(".//{*}description")
        texts = [element.text for element in descriptions if "<img" in element.text]
        assert texts[0].startswith('<img src="files/1.jpg"/><br/>Score')
        assert texts[1].startswith('<img src="files/2.jpg"/><br/>Marked by the crew')
        assert archive.read("files/1.jpg") == crop_path.read_bytes()
        assert cv2.imdecode(np.frombuffer(archive.read("files/2.jpg"), np.uint8), cv2.IMREAD_COLOR).size
    crop_path.write_bytes(b"altered")
    assert run_export(directory, "kmz")[1].written["pictures"] == 0


def test_merged_footprints_keep_holes_and_never_overstate_area():
    ring = [
        build_square(north, east)
        for north in (0, 20, 40)
        for east in (0, 20, 40)
        if (north, east) != (20, 20)
    ]
    points = (
        TrackPoint(lat_deg=ORIGIN[0], lon_deg=ORIGIN[1], seen=seen) for seen in [*ring, build_square(100, 0)]
    )
    polygons = CoverageUnion(points).build_coverage().assumed_flat

    def compute_area_m2(vertices):
        points = [
            (point.imag, point.real) for point in (compute_offset_m(ORIGIN, corner) for corner in vertices)
        ]
        return cv2.contourArea(np.array(points, np.float32), oriented=True)

    (island,), (outer, hole) = sorted(
        ([compute_area_m2(vertices) for vertices in polygon] for polygon in polygons), key=len
    )
    assert 370 < island <= 400
    assert 3500 < outer <= 3600
    assert -440 < hole <= -400


@pytest.mark.parametrize(("format_name", "key"), [("coco-set", "flight"), ("yolo", "folder")])
def test_training_set_is_valid_split_input(log_directory, run_export, tmp_path, format_name, key):
    for name in ("north", "south", "east"):
        make_flight(log_directory, name, frame_count=10)
    output_path, _ = run_export(log_directory, format_name)
    dataset = read_labels(output_path)
    assert len(locate_images(dataset)) == 6
    corners = [box.xyxy for box in dataset.images[0].scale_to_size(FRAME_SIZE).label_boxes]
    np.testing.assert_allclose(corners, [box.xyxy for box in make_ground_truth(5)], atol=1e-3)
    split = create_split(dataset, SplitSettings(group_by=key, compare_images=False), tmp_path / "split")
    assert sorted(group for partition in split.parts.values() for group in partition.groups) == [
        "east",
        "north",
        "south",
    ]
    assert len(COCO(tmp_path / "split" / "val.json").anns) == 4


def test_frame_with_tapped_object_is_omitted(log_directory, run_export):
    builder = FlightBuilder.create(log_directory, "a").add_frames(10, labelled=False)
    for frame, fit in ((5, "point"), (10, "tight")):
        builder.add_record(Label(frame=frame, marks=[LabelBox((1, 2, 9, 9), "person", fit=fit)]))
    builder.seal_log()
    _, result = run_export(log_directory, "coco-set")
    assert (result.written["pictures"], list(result.left_out.values())) == (1, [1])


def test_class_not_labelled_on_every_flight_is_omitted(log_directory, run_export):
    make_flight(log_directory, "a", frame_count=5)
    builder = FlightBuilder.create(
        log_directory, "b", classes=["person", "car"], thresholds=[0.5, 0.5]
    ).add_frames(5, labelled=False)
    builder.add_record(
        Label(frame=5, marks=[LabelBox((1, 2, 3, 4), "car"), LabelBox((1, 2, 9, 9), ignore=True)], id="x")
    )
    builder.seal_log()
    output_path, result = run_export(log_directory, "coco-set")
    dataset = read_labels(output_path)
    assert dataset.classes == ["person"]
    assert dataset.images[1].label_boxes == [LabelBox((1, 2, 9, 9), ignore=True)]
    assert list(result.left_out.values()) == [1]


@pytest.mark.parametrize(
    ("format_name", "file_name"), [("cvat", "annotations.xml"), ("label-studio", "tasks.json")]
)
def test_preannotations_are_sorted_by_uncertainty_and_rejected_as_ground_truth(
    log_directory, run_export, format_name, file_name
):
    output_path, _ = run_export(make_flight(log_directory, "f", frame_count=20, labelled=False), format_name)
    assert (
        min((output_path / "images").iterdir()).name == "000001_f_000020.jpg"
    )  # the only one with a false positive
    for path in (output_path, output_path / file_name):
        with pytest.raises(InputError, match="cannot be scored as truth"):
            read_labels(path)


def test_label_studio_storage_is_child_of_document_root_and_contains_images(log_directory, run_export):
    output_path, result = run_export(
        make_flight(log_directory, "f", frame_count=10, labelled=False), "label-studio"
    )
    assert f"DOCUMENT_ROOT={output_path}. " in result.notes[0]
    assert f"add {output_path / 'images'} as a Local Files source storage" in result.notes[0]
    for task in json.loads((output_path / "tasks.json").read_text()):
        image_path = output_path / task["data"]["image"].removeprefix("/data/local-files/?d=")
        assert image_path.is_file() and image_path.parent == output_path / "images"


def test_submitted_preannotation_is_ground_truth(log_directory, run_export):
    output_path, _ = run_export(
        make_flight(log_directory, "f", frame_count=10, labelled=False), "label-studio"
    )
    tasks = json.loads((output_path / "tasks.json").read_text())
    tasks[0]["annotations"] = tasks[0]["predictions"]
    (output_path / "tasks.json").write_text(json.dumps(tasks))
    dataset = read_labels(output_path / "tasks.json")
    (image,) = dataset.images
    assert locate_images(dataset)[0].is_file()
    np.testing.assert_allclose(
        [box.xyxy for box in image.label_boxes],
        [box.xyxy for box in make_ground_truth(image.fields["frame"])],
    )


def test_altered_image_is_omitted_and_command_exits_1(log_directory, tmp_path):
    directory = make_flight(log_directory, frame_count=10)
    shutil.copy(directory / "pictures" / "check-5.jpg", directory / "pictures" / "check-10.jpg")
    process = run_skytally("export", directory, "--format", "coco-set", "--out", tmp_path / "set", "--json")
    assert process.returncode == 1
    assert json.loads(process.stdout)["written"]["pictures"] == 1
    assert "flight-1 is altered" in process.stderr


def test_unsealed_flight_is_exported_with_note(log_directory, tmp_path):
    process = run_skytally(
        "export", make_flight(log_directory, sealed=False), "--format", "gpx", "--out", tmp_path / "a.gpx"
    )
    assert process.returncode == 0
    assert "ended abruptly" in process.stderr


def test_invalid_arguments_write_nothing(log_directory, tmp_path):
    directory = make_flight(log_directory, "a", frame_count=5)
    duplicate_directory = make_flight(tmp_path / "other", "a", frame_count=5)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    for paths, format_name, output_path, message in [
        ([directory, duplicate_directory], "coco", tmp_path / "out", "cannot distinguish flights"),
        ([directory, duplicate_directory], "parquet", tmp_path / "out", "two of the flights have the ID a"),
        ([directory], "cvat", tmp_path / "out", "no stored frame is unlabelled"),
        ([directory], "yolo", log_directory, "already exists"),
        ([directory], "csv", log_directory, "is a directory"),
        ([directory], "jsonl", min(directory.glob("*.log")), "belongs to the flight's log"),
        ([tmp_path / "nowhere"], "csv", tmp_path / "out", "no such directory"),
    ]:
        with pytest.raises(InputError, match=message):
            export_flights(paths, format_name, output_path)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


@pytest.mark.parametrize("create_path", [os.mkfifo, lambda path: path.symlink_to("elsewhere")])
def test_fifo_or_symlink_is_not_replaced(log_directory, tmp_path, create_path):
    create_path(tmp_path / "out")
    with pytest.raises(InputError, match="not a regular file"):
        export_flights([make_flight(log_directory)], "jsonl", tmp_path / "out")
