"""Format detection, its errors for ambiguous labels, and `label_format`."""

import json
import shutil
from pathlib import Path

import pytest

from skytally.cli.main import cli
from skytally.common.errors import InputError
from skytally.datasets.partitions import get_partition_rows
from skytally.datasets.reader import read_labels

SAMPLES = Path(__file__).parent / "samples"
SAMPLE_BY_FORMAT = {
    "coco": "coco.json",
    "yolo": "yolo/labels",
    "voc": "voc",
    "cvat": "cvat.xml",
    "label-studio": "label_studio.json",
    "labelme": "labelme",
    "createml": "createml.json",
    "auair": "auair.json",
    "mot": "mot",
    "visdrone": "visdrone",
    "dota": "dota",
    "csv": "table.csv",
    "retinanet": "retinanet.csv",
}
POSE_BOX = "0 0.5 0.5 0.2 0.4"


def read_text_boxes(directory, name, text, **options):
    """Write one label file, and return its boxes as (class, corners in an image of 100×100 px)."""
    (directory / "classes.txt").write_text("person\n")
    (directory / name).write_text(text)
    images = [image.scale_to_size((100, 100)) for image in read_labels(directory / name, **options).images]
    return [(box.name, *(round(value) for value in box.xyxy)) for image in images for box in image.boxes]


@pytest.mark.parametrize(("label_format", "sample"), SAMPLE_BY_FORMAT.items())
def test_specified_format_equals_detected_format(label_format, sample):
    assert read_labels(SAMPLES / sample, label_format=label_format) == read_labels(SAMPLES / sample)


@pytest.mark.parametrize(("label_format", "sample"), SAMPLE_BY_FORMAT.items())
def test_other_formats_reject_sample(label_format, sample):
    for other_format in SAMPLE_BY_FORMAT.keys() - {label_format}:
        with pytest.raises(InputError):
            read_labels(SAMPLES / sample, label_format=other_format)


def test_unknown_format_is_rejected():
    with pytest.raises(InputError, match=r"must be one of coco, .* got 'kitti'"):
        read_labels(SAMPLES / "coco.json", label_format="kitti")


@pytest.mark.parametrize("formats", [("yolo", "voc"), ("yolo", "coco"), ("voc", "labelme"), ("voc", "coco")])
def test_directory_with_two_formats_needs_label_format(tmp_path, formats):
    (tmp_path / "classes.txt").write_text("person\ncar\n")
    samples = [SAMPLES / SAMPLE_BY_FORMAT[label_format] for label_format in formats]
    for sample in samples:
        for path in sample.iterdir() if sample.is_dir() else [sample]:
            shutil.copy(path, tmp_path)
    with pytest.raises(InputError, match=r"more than one format .* give --label-format"):
        read_labels(tmp_path)
    for label_format, sample in zip(formats, samples, strict=True):
        assert read_labels(tmp_path, label_format=label_format).format == read_labels(sample).format


@pytest.mark.parametrize(
    ("name", "text", "expected_by_format"),
    [
        (
            "a.txt",
            f"{POSE_BOX} 0.5 0.4 0.45 0.6",
            {"yolo-pose": ("person", 40, 30, 60, 70), "yolo-polygon": ("person", 20, 40, 50, 60)},
        ),
        (
            "a.txt",
            f"{POSE_BOX} 0.5 0.4 1 0 0 0",
            {"yolo-pose": ("person", 40, 30, 60, 70), "yolo-polygon": ("person", 0, 0, 100, 50)},
        ),
        (
            "a.txt",
            "1,1,10,20,30,40,1,1,0,0",
            {"mot": ("person", 9, 19, 39, 59), "visdrone": ("pedestrian", 10, 20, 40, 60)},
        ),
        ("a.txt", "1,1,10,20,30,40", {"mot": ("person", 9, 19, 39, 59)}),
        ("a.csv", "1.jpg,10,20,30,40,7", {"retinanet": ("7", 10, 20, 30, 40)}),
    ],
)
def test_ambiguous_rows_need_label_format(tmp_path, name, text, expected_by_format):
    with pytest.raises(InputError) as error:
        read_text_boxes(tmp_path, name, text)
    for label_format, expected in expected_by_format.items():
        assert f"--label-format {label_format}" in str(error.value)
        assert read_text_boxes(tmp_path, name, text, label_format=label_format) == [expected]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{POSE_BOX} 0.5 0.4 2 0.45 0.6 1", (40, 30, 60, 70)),
        (f"{POSE_BOX} 0 0 0", (40, 30, 60, 70)),
        (f"{POSE_BOX} 0 0 0 0 0 0\n{POSE_BOX} 0.5 0.4 2 0 0 0", (40, 30, 60, 70)),
        ("0 0.5 0.3 0.7 0.5 0.5 0.7 0.3 0.5", (30, 30, 70, 70)),
        ("0 0.8 0.8 0.9 0.8 0.85 0.9", (80, 80, 90, 90)),
        ("0 0.4 0.4 0.6 0.4 0.5 0.6\n0 0.4 0.4 0.6 0.4 0.5 0.6 0.4 0.5", (40, 40, 60, 60)),
    ],
)
def test_yolo_rows_that_fit_one_layout_are_detected(tmp_path, text, expected):
    assert read_text_boxes(tmp_path, "a.txt", text)[0] == ("person", *expected)


@pytest.mark.parametrize(
    "text",
    [
        "Search of 3 May\n\nC:\\f\\0001.JPG; 10,4;20;30;40; Person \n",
        '"a.jpg","10,4",20,30,40,person\nb.jpg,,,,,\n',
        '"a.jpg", "10", "20", "30", "40", "person"\n',
        "a.jpg\t10\t20\t30\t40\tperson\n",
    ],
)
def test_retinanet_dialects_yield_same_box(tmp_path, text):
    assert read_text_boxes(tmp_path, "a.csv", text) == [("person", 10, 20, 30, 40)]


def test_retinanet_class_file_is_not_a_label_set(tmp_path):
    shutil.copy(SAMPLES / "retinanet.csv", tmp_path)
    (tmp_path / "classes.csv").write_text("person,0\ncar,1\n")
    assert read_labels(tmp_path).format == "RetinaNet"


def test_createml_files_of_single_images_form_one_dataset(tmp_path):
    for entry in json.loads((SAMPLES / "createml.json").read_text()):
        (tmp_path / entry["image"]).with_suffix(".json").write_text(json.dumps([entry]))
    assert read_labels(tmp_path).images == read_labels(SAMPLES / "createml.json").images


def test_auair_telemetry_becomes_fields():
    image = read_labels(SAMPLES / "auair.json").images[0]
    assert (image.size, image.fields) == ((200, 100), {"altitude": 20000})


def test_dota_partitions_are_read_despite_data_yaml(tmp_path):
    for partition in ("train", "valid"):
        shutil.copytree(SAMPLES / "dota", tmp_path / partition)
    (tmp_path / "data.yaml").write_text("train: train/images\nval: valid/images\nnames: [person, car]")
    assert get_partition_rows(read_labels(tmp_path)) == {"train": [0, 1, 2], "val": [3, 4, 5]}


@pytest.mark.parametrize("name", ["run", "preflight", "evaluate", "calibrate", "optimize", "audit", "split"])
def test_command_with_labels_has_label_format_option(name):
    assert "label_format" in [parameter.name for parameter in cli.get_command(None, name).params]
