"""Labels that omit empty images: the rule, and its effect in every format and command."""

import json

import pytest
from msgspec import to_builtins

from skytally import api
from skytally.audit.runner import audit_flight
from skytally.audit.settings import AuditSettings
from skytally.common.errors import InputError
from skytally.datasets.reader import read_labels
from skytally.datasets.unlisted import resolve_unlisted_files
from support.datasets import (
    make_result,
    make_square,
    to_xywh,
    write_coco_labels,
    write_json,
    write_labelled_flights,
)
from support.external_services import run_skytally
from support.flights import FRAME_SIZE, FlightBuilder
from support.graphs import write_blob_detector

BOXES = {"p": [make_square(0)], "b": [(make_square(0), {"category_id": 2})], "e": []}
FLIGHT = [(0.8, True), (0.8, True), (0.8, False), (0.8, False), (0.8, False)] * 12 + [(0.8, True)] * 12
"""36 people, and 36 empty images with one false positive each."""
FORMATS = ["coco.json", "labels", "table.csv", "voc"]


def create_dataset(directory, flights, name_format="{flight}/{index}.png"):
    """Each flight is a character per image: p(erson), b(oat), e(mpty), or `.` for an unlisted one."""
    images = []
    frames = [(flight, kind) for flight, kinds in flights.items() for kind in kinds]
    for index, (flight, kind) in enumerate(frames):
        name = name_format.format(flight=flight, index=index)
        (directory / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / "images" / name).touch()
        if kind != ".":
            images.append({"file_name": name, "flight": flight, "boxes": BOXES[kind]})
    return read_labels(write_coco_labels(directory / "labels.json", images))


@pytest.mark.parametrize("group_by", [None, "flight"])
@pytest.mark.parametrize("name_format", ["{flight}/{index}.png", "{flight}_{index}.png"])
@pytest.mark.parametrize(
    ("flights", "expected_count"),
    [
        pytest.param({"day1": "pp...p....pp."}, 8, id="positives-only"),
        pytest.param({"day1": "....pppp...."}, 8, id="one-pass"),
        pytest.param({"day1": "ppeee" + "." * 20}, 20, id="few-empty-rows"),
        pytest.param({"day1": "pbbbbbbbbb.."}, 2, id="other-class-is-not-empty"),
        pytest.param({"day1": "p." * 20}, 20, id="regular-but-one-class"),
        pytest.param({"day1": "ppeeee.."}, 0, id="most-empty-images-listed"),
        pytest.param({"day1": "p....b...." * 6}, 0, id="every-nth"),
        pytest.param({"day1": "p....e...." * 6}, 0, id="every-nth-with-empty"),
        pytest.param({"day1": "p....b...." * 6 + "." * 20}, 68, id="every-nth-of-a-part"),
        pytest.param({"day1": "ppppp", "day2": ".....", "day3": "ppepp"}, 0, id="other-flight"),
        pytest.param({"day1": "ppppp", "empty": "....."}, 5, id="named-empty"),
    ],
)
def test_omitted_frame_count(tmp_path, flights, expected_count, name_format, group_by):
    dataset = create_dataset(tmp_path, flights, name_format)
    assert resolve_unlisted_files(dataset, None, group_by).omitted_frame_count == expected_count
    assert resolve_unlisted_files(dataset, "unchecked", group_by).omitted_frame_count == 0


@pytest.mark.parametrize(
    ("listed", "expected_count"),
    [("pb" * 50, 0), ("pe" * 10, 0), ("p" * 100, 60), ("pb" * 25 + "." + "pb" * 25, 61)],
)
def test_block_in_flat_directory_is_complete_only_if_content_shows_it(tmp_path, listed, expected_count):
    dataset = create_dataset(tmp_path, {"a": "." * 30, "b": listed, "c": "." * 30}, "{index}.png")
    assert resolve_unlisted_files(dataset, None, "flight").omitted_frame_count == expected_count


@pytest.mark.parametrize(("numbers", "expected_count"), [((900, 903), 0), ((40, 43), 3), ((900, 920), 20)])
def test_few_distantly_numbered_images_are_of_another_flight(tmp_path, numbers, expected_count):
    dataset = create_dataset(tmp_path, {"a": "p" * 40}, "{index}.png")
    for number in range(*numbers):
        (tmp_path / "images" / f"{number}.png").touch()
    assert resolve_unlisted_files(dataset, None, "flight").omitted_frame_count == expected_count


def test_omission_is_computed_per_flight_and_preserved_by_selection(tmp_path):
    dataset = create_dataset(tmp_path, {"a": "peeeeeee", "b": "p..p"})
    dataset = resolve_unlisted_files(dataset, None, "flight")
    assert [
        selection.omitted_frame_count
        for selection in (dataset, dataset.select_images(range(8)), dataset.select_images([9]))
    ] == [
        2,
        0,
        2,
    ]


def test_empty_images_inherit_flight_and_other_flights_are_not_scored(tmp_path):
    dataset = create_dataset(tmp_path, {"a": ".p.", "b": "...", "c": "p.p"})
    images = resolve_unlisted_files(dataset, "empty", "flight").images
    assert sorted(image.fields["flight"] for image in images) == list("aaaccc")


def test_empty_image_between_two_flights_is_an_error(tmp_path):
    dataset = create_dataset(tmp_path, {"a": "p.p.", "b": "pp"}, "{index}.png")
    with pytest.raises(InputError, match=r"3\.png could belong to flight a or b"):
        resolve_unlisted_files(dataset, "empty", "flight")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Flight `a` is fully labelled in full.json. FORMATS list the people of `b` and one empty image."""
    root = tmp_path_factory.mktemp("unlisted")
    full_labels = write_labelled_flights(root, {"a": FLIGHT, "b": FLIGHT}, ["person"], "full.json")
    write_blob_detector(root / "model.onnx")
    images = [image for image in read_labels(full_labels).images if image.name.startswith("b/")]
    listed = [image for image in images if image.boxes or image.name == "b/2.png"]
    entries = [
        {"file_name": image.name, "flight": "b", "boxes": [box.xyxy for box in image.boxes]}
        for image in listed
    ]
    write_coco_labels(root / "coco.json", entries, ["person"])
    for name in ("labels", "voc"):
        (root / name / "b").mkdir(parents=True)
    (root / "labels/classes.txt").write_text("person\n")
    rows = ["filename,class,xmin,ymin,xmax,ymax"]
    for image in listed:
        yolo_row, csv_row, voc_object = "", ",,,,", ""
        for box in image.boxes:
            x, y, width, height = (value / 128 for value in to_xywh(box.xyxy))
            yolo_row = f"0 {x + width / 2} {y + height / 2} {width} {height}"
            csv_row = ",".join(map(str, ("person", *box.xyxy)))
            corners = zip(("xmin", "ymin", "xmax", "ymax"), box.xyxy, strict=True)
            tags = "".join(f"<{tag}>{value}</{tag}>" for tag, value in corners)
            voc_object = f"<object><name>person</name><bndbox>{tags}</bndbox></object>"
        rows.append(f"{image.name},{csv_row}")
        (root / "labels" / image.name).with_suffix(".txt").write_text(yolo_row)
        (root / "voc" / image.name).with_suffix(".xml").write_text(f"<annotation>{voc_object}</annotation>")
    (root / "table.csv").write_text("\n".join(rows))
    api.calibrate(
        root / "model.onnx", full_labels, group_by="flight", flights=["a"], margin=0.4, out=root / "c.json"
    )
    return root


def get_metrics(output):
    person = output["classes"]["person"]
    names = ("recall", "precision", "false_positives_per_frame")
    return output["verdict"], *(person[name]["value"] for name in names)


EXPECTED_METRICS = {
    None: ("unknown", 1, None, None),
    "empty": ("ok", 1, 0.5, 0.5),
    "unchecked": ("ok", 1, 36 / 37, 1 / 37),
}


@pytest.mark.parametrize("mode", EXPECTED_METRICS)
@pytest.mark.parametrize("labels", FORMATS)
def test_evaluate_model_in_every_format(directory, labels, mode):
    options = {"images": directory / "images", "calibration": directory / "c.json", "unlisted_images": mode}
    evaluation = api.evaluate(directory / labels, model=directory / "model.onnx", **options)
    assert get_metrics(to_builtins(evaluation)) == EXPECTED_METRICS[mode]


def test_evaluate_withholds_every_metric_of_false_positives(directory):
    def collect_values(node, key=""):
        if isinstance(node, dict):
            for name, child in node.items():
                yield from collect_values(child, key if name in ("value", "low", "high") else name)
        elif key.startswith(("precision", "f1", "ap", "false_positives", "accuracy")):
            yield node

    options = ("--labels", directory / "coco.json", "--model", directory / "model.onnx")
    options += ("--slice-by", "flight", "--protocol", "area")
    output = json.loads(run_skytally("evaluate", *options, "--json").stdout)
    assert set(collect_values(output)) == {None} and output["omitted_frames"] == 35
    process = run_skytally("evaluate", *options)
    assert process.returncode == 0 and "--unlisted-images empty" in process.stderr


@pytest.mark.parametrize("has_names", [True, False])
@pytest.mark.parametrize("has_images", [True, False])
@pytest.mark.parametrize("mode", [None, "empty"])
def test_evaluate_results_file(directory, tmp_path, mode, has_images, has_names):
    ids = {image.name: image.id for image in read_labels(directory / "coco.json").images}
    results = [
        make_result(
            ids.get(image.name, 1000 + image.id),
            image.boxes[0].xyxy if image.boxes else make_square(0),
            file_name=image.name * has_names,
        )
        for image in read_labels(directory / "full.json").images
        if image.name.startswith("b/")
    ]
    evaluation = api.evaluate(
        directory / "coco.json",
        write_json(tmp_path / "results.json", results),
        images=None if has_images else tmp_path,
        calibration=directory / "c.json",
        group_by="flight",
        unlisted_images=mode,
    )
    assert get_metrics(to_builtins(evaluation)) == EXPECTED_METRICS[mode]


@pytest.mark.parametrize("labels", FORMATS)
def test_calibrate_needs_declaration_for_validation_labels(directory, labels):
    def calibrate(**options):
        inputs = directory / "model.onnx", directory / labels
        return api.calibrate(*inputs, images=directory / "images", group_by="folder", **options)

    with pytest.raises(InputError, match=r"no threshold was chosen.*35 images.*--unlisted-images empty"):
        calibrate()
    assert calibrate(unlisted_images="empty").calibration.classes["person"].precision.value == 0.5
    with pytest.raises(InputError, match="unlisted_images must be"):
        calibrate(unlisted_images="none")


def test_calibrate_verdict_is_unknown_if_test_labels_omit_empty_images(directory, tmp_path):
    study = api.calibrate(
        directory / "model.onnx",
        directory / "full.json",
        group_by="folder",
        flights=["a"],
        test_labels=directory / "labels",
        out=tmp_path / "c.json",
    )
    assert study.outcome[0] == "unknown"
    for scores in (study.test.result.scores, study.test.result.flights["b"]):
        assert get_metrics({"verdict": "unknown", **to_builtins(scores)}) == EXPECTED_METRICS[None]
    assert "| n/a | n/a | 36 |" in (tmp_path / "c-data-card.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("mode", EXPECTED_METRICS)
def test_run_audit_and_flight_log_agree(directory, tmp_path, mode):
    labels = ("--labels", directory / "coco.json", *(("--unlisted-images", mode) if mode else ()))
    flight = ("--source", directory / "images/b", "--model", directory / "model.onnx")
    flight += ("--calibration", directory / "c.json", "--log-dir", tmp_path, "--flight-id", "f")
    run_output = json.loads(run_skytally("run", *flight, *labels, "--json").stdout)
    audited = json.loads(run_skytally("audit", tmp_path / "f", *labels, "--json").stdout)
    evaluated = to_builtins(api.evaluate(directory / "coco.json", tmp_path / "f", unlisted_images=mode))
    assert get_metrics(evaluated) == EXPECTED_METRICS[mode]
    for output in (run_output, audited):
        if mode == "unchecked":  # a flight estimates its unlabelled frames
            assert None not in get_metrics(output)
        else:
            assert get_metrics(output)[::2] == EXPECTED_METRICS[mode][::2]
            assert get_metrics(output)[3] == EXPECTED_METRICS[mode][3]


@pytest.mark.parametrize(("mode", "expected_frames"), [(None, 1), ("unchecked", 1), ("empty", 4)])
def test_audit_of_stored_images_applies_declaration(tmp_path, mode, expected_frames):
    log_directory = FlightBuilder.create(tmp_path).add_frames(20, labelled=False).seal_log()
    image = {
        "file_name": "check-5.jpg",
        "width": FRAME_SIZE[0],
        "height": FRAME_SIZE[1],
        "boxes": [make_square(0)],
    }
    labels = write_coco_labels(tmp_path / "late.json", [image], ["person"])
    audit = audit_flight(log_directory, AuditSettings(labels_path=labels, unlisted_images=mode))
    assert audit.labelled_frames == expected_frames
    assert (audit.overall.false_positives_per_frame.value is None) == (mode is None)


def test_split_does_not_hide_omission(directory, tmp_path):
    options = ("--labels", directory / "coco.json", "--group-by", "flight", "--out", tmp_path / "split")
    process = run_skytally("split", *options)
    assert process.returncode == 2 and "--unlisted-images empty" in process.stderr
