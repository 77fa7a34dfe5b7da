"""Directory layouts of label sets: one per flight, renamed, and copied from other machines."""

import shutil
from itertools import combinations
from pathlib import Path
from unittest.mock import patch

import pytest

from skytally.common.errors import InputError
from skytally.datasets import builder, parsing
from skytally.datasets.builder import MultipleDatasetsError
from skytally.datasets.formats import coco
from skytally.datasets.groups import get_groups
from skytally.datasets.lookup import FrameLabelIndex, locate_images
from skytally.datasets.partitions import get_partition_rows
from skytally.datasets.reader import read_labels, read_merged_labels

SAMPLES = Path(__file__).parent / "samples"
FLIGHTS = ("north", "เหนือ 2")


def copy_sample(sample, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    (shutil.copytree if (SAMPLES / sample).is_dir() else shutil.copy)(SAMPLES / sample, path)


def create_images(directory, names="abc"):
    directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        (directory / f"{name}.jpg").touch()
    return [directory / f"{name}.jpg" for name in names]


def get_box_counts(dataset):
    return [len(image.boxes) for image in dataset.images]


@pytest.mark.parametrize("has_image_directory", [True, False])
@pytest.mark.parametrize(
    ("sample", "labels", "images"),
    [
        ("yolo/labels", "{}/labels", "{}/images"),
        ("yolo/labels", "labels/{}", "images/{}"),
        ("voc", "{}/Annotations", "{}/JPEGImages"),
        ("labelme", "{}", "{}"),
        ("visdrone/annotations", "{}/annotations", "{}/images"),
        ("coco.json", "{}/annotations/instances_default.json", "{}/images"),
        ("coco.json", "annotations/{}.json", "images/{}"),
        ("cvat.xml", "{}/annotations.xml", "{}/images"),
        ("table.csv", "{}.csv", "{}"),
        ("mot", "{}", "{}/img1"),
    ],
)
def test_flights_with_same_image_names_are_merged(tmp_path, sample, labels, images, has_image_directory):
    expected = []
    for flight in FLIGHTS:
        copy_sample(sample, tmp_path / labels.format(flight))
        expected += create_images(tmp_path / images.format(flight))
    (tmp_path / "classes.txt").write_text("person\ncar\n")
    dataset = read_merged_labels(tmp_path, tmp_path if has_image_directory else None)
    assert locate_images(dataset) == expected
    assert get_groups(dataset, "folder") == [flight for flight in FLIGHTS for _ in "abc"]
    assert (get_box_counts(dataset), dataset.notes) == ([2, 1, 0] * 2, [])


@pytest.mark.parametrize("has_root_names_file", [True, False])
@pytest.mark.parametrize("second_order", [("person", "car"), ("car", "person")])
@pytest.mark.parametrize(
    ("labels", "names", "images"),
    [
        ("{}/labels", "{}/labels", "{}/images"),
        ("{}/labels", "{}", "{}/images"),
        ("labels/{}", "labels/{}", "images/{}"),
        ("{}", "{}", "{}"),
    ],
)
def test_yolo_class_ids_may_differ_between_flights(
    tmp_path, labels, names, images, second_order, has_root_names_file
):
    orders, expected = {"2026.05.01": ("person", "car"), "2026.05.02": second_order}, []
    for flight, order in orders.items():
        expected += create_images(tmp_path / images.format(flight), "a")
        (directory := tmp_path / labels.format(flight)).mkdir(parents=True, exist_ok=True)
        (directory / "a.txt").write_text(f"{order.index('person')} 0.5 0.5 0.1 0.1\n")
        (tmp_path / names.format(flight) / "classes.txt").write_text("\n".join(order))
    if has_root_names_file:
        (tmp_path / "classes.txt").write_text("person\ncar\n")
    dataset = read_merged_labels(tmp_path, None)
    assert [box.name for image in dataset.images for box in image.boxes] == ["person", "person"]
    assert locate_images(dataset) == expected
    assert get_groups(dataset, "folder") == list(orders)


LAYOUT_BY_SAMPLE = {
    "yolo/labels": ("labels", "images"),
    "voc": ("Annotations", "JPEGImages"),
    "labelme": ("", ""),
    "coco.json": ("annotations/instances_default.json", "images"),
    "cvat.xml": ("annotations.xml", "images"),
    "table.csv": ("labels.csv", "images"),
    "mot": ("", "img1"),
}


@pytest.mark.parametrize("samples", list(combinations(LAYOUT_BY_SAMPLE, 2)), ids=" and ".join)
def test_flights_labelled_with_different_tools_are_all_read(tmp_path, samples):
    expected = []
    for flight, sample in zip(FLIGHTS, samples, strict=True):
        labels, images = (tmp_path / flight / relative_path for relative_path in LAYOUT_BY_SAMPLE[sample])
        copy_sample(sample, labels)
        expected += create_images(images)
    (tmp_path / "classes.txt").write_text("person\ncar\n")
    dataset = read_merged_labels(tmp_path, None)
    assert (locate_images(dataset), get_box_counts(dataset)) == (expected, [2, 1, 0] * 2)
    assert get_groups(dataset, "folder") == [flight for flight in FLIGHTS for _ in "abc"]
    with pytest.raises(MultipleDatasetsError):
        read_labels(tmp_path)


def test_csv_next_to_json_is_a_flight_unless_duplicate_or_invalid(tmp_path):
    copy_sample("coco.json", tmp_path / "north.json")
    copy_sample("table.csv", tmp_path / "north.csv")
    (tmp_path / "crew.csv").write_text("name,phone\n")
    [note] = read_labels(tmp_path).notes
    assert "left out" in note and "crew.csv" in note
    copy_sample("table.csv", tmp_path / "south.csv")
    assert get_groups(read_merged_labels(tmp_path, None), "folder") == ["north"] * 3 + ["south"] * 3


def test_skipped_label_files_are_reported_in_notes(tmp_path):
    copy_sample("yolo", tmp_path / "set")
    copy_sample("yolo/labels", tmp_path / "set/later")
    (tmp_path / "set/data.yaml").unlink()
    (tmp_path / "classes.txt").write_text("person\ncar\n")
    [note] = read_labels(tmp_path / "set").notes
    assert "label files left out" in note and note.endswith(": 2")

    copy_sample("voc", tmp_path / "flights/north")
    create_images(tmp_path / "flights/north")
    create_images(tmp_path / "flights/south")
    (tmp_path / "flights/south/labels.csv").write_text("filename,class,x,y,w,h\na.jpg,person,1,2,3,oops\n")
    assert "labels.csv, line 2" in read_labels(tmp_path / "flights").notes[0]
    copy_sample("coco.json", tmp_path / "flights/west/labels.json")
    create_images(tmp_path / "flights/west")
    assert "labels.csv, line 2" in read_merged_labels(tmp_path / "flights", None).notes[0]


def test_merging_parses_each_json_label_set_once(tmp_path):
    for flight in FLIGHTS:
        copy_sample("coco.json", tmp_path / f"{flight}.json")
    with patch.object(coco, "_parse_images", wraps=coco._parse_images) as read_coco:
        assert get_box_counts(read_merged_labels(tmp_path, None)) == [2, 1, 0] * 2
    assert read_coco.call_count == len(FLIGHTS)


def test_first_lines_are_read_without_decoding_rest_of_file(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(b"1 2\r\n" * 100_000 + b"\xff")
    assert list(parsing.iter_first_lines(path, 2)) == ["1 2\r\n"] * 2
    with pytest.raises(InputError, match="not UTF-8"):
        list(parsing.iter_first_lines(path, 200_000))


@pytest.mark.parametrize("key", ["val", "valid", "Validation"])
def test_data_yaml_accepts_validation_key_variants(tmp_path, key):
    for partition in ("one", "two"):
        copy_sample("yolo/labels", tmp_path / partition / "labels")
    (tmp_path / "data.yaml").write_text(f"names: [person, car]\ntrain: one/images\n{key}: two/images")
    assert get_partition_rows(read_labels(tmp_path)) == {"train": [0, 1, 2], "val": [3, 4, 5]}


def test_training_set_is_merged_only_as_a_partition(tmp_path):
    for name in ("instances_train2017", "instances_val2017"):
        copy_sample("coco.json", tmp_path / f"{name}.json")
    assert get_partition_rows(read_merged_labels(tmp_path, None)) == {"train": [0, 1, 2], "val": [3, 4, 5]}
    (tmp_path / "instances_val2017.json").rename(tmp_path / "holdout.json")
    with pytest.raises(MultipleDatasetsError):
        read_merged_labels(tmp_path, None)


def test_two_label_sets_for_same_images_are_rejected(tmp_path):
    create_images(tmp_path / "images")
    for name in ("old.json", "new.json"):
        copy_sample("coco.json", tmp_path / name)
    with pytest.raises(InputError, match="could mean"):
        locate_images(read_merged_labels(tmp_path, None))


@pytest.mark.parametrize(("sample", "suffix"), [("voc", ".xml"), ("labelme", ".json")])
def test_renamed_label_files_match_renamed_images(tmp_path, sample, suffix):
    for old, new in ("ab", "bc", "ca"):
        copy_sample(f"{sample}/{old}{suffix}", tmp_path / f"{new}{suffix}")
    expected = create_images(tmp_path)
    dataset = read_labels(tmp_path)
    assert (locate_images(dataset), get_box_counts(dataset)) == (expected, [0, 2, 1])


@pytest.mark.parametrize("sample", ["voc", "labelme", "table.csv", "yolo/labels"])
def test_unlisted_images_are_counted_in_note(tmp_path, sample):
    create_images(tmp_path, "abcde")
    [note] = read_labels(SAMPLES / sample, tmp_path).notes
    assert "left out as unchecked" in note and note.endswith(": 2")


def test_video_labels_omitting_empty_frames_add_note(tmp_path):
    for extra_rows, expected_note_count in (
        ("", 1),
        ("3,,,,,", 1),
        ("".join(f"{frame},,,,,\n" for frame in range(3, 8)), 0),
    ):
        (tmp_path / "a.csv").write_text(f"frame,class,x,y,w,h\n2,person,1,2,3,4\n{extra_rows}")
        label_index = FrameLabelIndex(read_labels(tmp_path / "a.csv"), None, 9)
        assert ["--unlisted-images empty" in note for note in label_index.notes] == [
            True
        ] * expected_note_count


@pytest.mark.parametrize(
    "val",
    ["Images\\VAL", "data/images/val/{}.jpg", "D:\\Sets\\Images\\Val\\{}.JPG", "/content/images/val/{}.jpg"],
)
def test_data_yaml_paths_from_other_machines_are_resolved(tmp_path, val):
    copy_sample("yolo/labels", tmp_path / "labels/val")
    (tmp_path / "labels/val/a.txt").rename(tmp_path / "labels/val/A.TXT")
    expected = create_images(tmp_path / "images/val", "abcd")
    (tmp_path / "val.txt").write_text("\r\n".join(val.format(name) for name in "abcd"))
    (tmp_path / "data.yaml").write_text(f"names: [person, car]\nval: {'val.txt' if '{' in val else val}")
    dataset = read_labels(tmp_path)
    assert (locate_images(dataset), get_box_counts(dataset)) == (expected, [2, 1, 0, 0])


@pytest.mark.parametrize(
    ("sample", "module", "limit", "unit"),
    [
        ("table.csv", parsing, "MAX_LINES", "lines"),
        ("mot", parsing, "MAX_LINES", "lines"),
        ("yolo", parsing, "MAX_LINE_CHARACTERS", "characters in a line"),
        ("coco.json", parsing, "MAX_ELEMENTS", "objects"),
        ("cvat.xml", parsing, "MAX_ELEMENTS", "tags"),
        ("coco.json", builder, "MAX_CLASSES", "classes"),
    ],
)
def test_input_exceeding_limit_is_rejected(monkeypatch, sample, module, limit, unit):
    monkeypatch.setattr(module, limit, 1)
    with pytest.raises(InputError, match=f"{unit}, more than the limit of 1$|the limit of 1 {unit}"):
        read_labels(SAMPLES / sample)
