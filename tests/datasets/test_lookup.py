from pathlib import Path

import pytest

from skytally.common.errors import InputError
from skytally.datasets.dataset import Dataset, LabelledBox, LabelledImage
from skytally.datasets.groups import get_groups, get_key_values
from skytally.datasets.lookup import FrameLabelIndex, locate_images
from skytally.datasets.name_matching import match_image_names

SIZE = (200, 100)


def build_named_dataset(*names, fields=(), **options):
    images = [LabelledImage(id=name, name=name) for name in names]
    for image, image_fields in zip(images, fields, strict=False):
        image.fields = image_fields
    return Dataset(path=Path("labels.json"), format="COCO", images=images, classes=[], **options)


def build_sequence_dataset(frame_count, **options):
    images = [LabelledImage(id=frame, frame=frame) for frame in range(1, frame_count + 1)]
    return Dataset(path=Path("gt.txt"), format="MOT", images=images, classes=[], **options)


def get_label_ids(dataset, paths, length):
    label_index = FrameLabelIndex(dataset, paths and list(map(Path, paths)), length)
    return [
        getattr(label_index.get_frame_labels("", number, SIZE), "id", None) for number in range(1, length + 1)
    ]


@pytest.mark.parametrize(
    ("names", "image_paths", "expected"),
    [
        (["1.jpg"], ["/x/mon/1.jpg"], {0: 0}),
        (["mon/1.jpg"], ["1.jpg"], {0: 0}),
        (["C:\\old\\IMG.JPG"], ["/x/img.png"], {0: 0}),
        (["mon/1", "tue/1"], ["/x/tue/1.jpg", "/x/mon/1.jpg"], {0: 1, 1: 0}),
        (["mon/1.jpg", "tue/2.jpg"], ["/x/tue/1.jpg", "/x/tue/2.jpg"], {1: 1}),
        (["mon/1.jpg", "tue/1.jpg"], ["/x/tue/1.jpg"], {1: 0}),
        (["a.png", "a.jpg"], ["/x/a.jpg", "/x/a.png"], {0: 1, 1: 0}),
        (["한.jpg"], ["/x/\u1112\u1161\u11ab.jpg"], {0: 0}),
    ],
)
def test_names_match_with_or_without_directories(names, image_paths, expected):
    assert match_image_names(names, image_paths) == expected


@pytest.mark.parametrize(
    ("names", "image_paths"),
    [
        (["1.jpg"], ["/mon/1.jpg", "/tue/1.jpg"]),
        (["mon/1.jpg", "tue/1.jpg"], ["/x/1.jpg"]),
        (["a"], ["a.jpg", "a.png"]),
    ],
)
def test_ambiguous_name_is_rejected(names, image_paths):
    with pytest.raises(ValueError, match="could"):
        match_image_names(names, image_paths)


def test_missing_image_is_rejected(tmp_path):
    (tmp_path / "mon").mkdir()
    (tmp_path / "mon" / "A.PNG").touch()
    assert locate_images(build_named_dataset("a", image_directory=tmp_path)) == [tmp_path / "mon" / "A.PNG"]
    with pytest.raises(InputError, match=r"1 of its 2 images .* such as b\.jpg"):
        locate_images(build_named_dataset("a", "b.jpg", image_directory=tmp_path))


def test_uncovered_frame_is_unchecked():
    assert get_label_ids(build_named_dataset("b.jpg"), ["a.jpg", "b.jpg"], 2) == [None, "b.jpg"]
    assert get_label_ids(build_sequence_dataset(2), None, 3) == [1, 2, None]
    assert get_label_ids(build_sequence_dataset(2, open_ended=True), None, 3) == [1, 2, 3]


def test_sequence_labels_match_extracted_frames():
    assert get_label_ids(build_sequence_dataset(3), ["f0.jpg", "f1.jpg", "f2.jpg"], 3) == [1, 2, 3]
    assert get_label_ids(build_sequence_dataset(9, open_ended=True), ["05.jpg", "06.jpg"], 2) == [5, 6]


def test_image_labels_match_video_only_with_unambiguous_numbering():
    assert get_label_ids(build_named_dataset("f0.jpg", "f2.jpg"), None, 3) == ["f0.jpg", None, "f2.jpg"]
    assert get_label_ids(build_named_dataset("f1.jpg", "f2.jpg"), None, 2) == ["f1.jpg", "f2.jpg"]
    for names in (["f1.jpg", "f2.jpg"], ["f5.jpg", "f9.jpg"], ["north.jpg"]):
        with pytest.raises(InputError, match="give their directory"):
            FrameLabelIndex(build_named_dataset(*names), None, 20)


def test_unrelated_labels_are_rejected_and_unmatched_labels_are_reported():
    with pytest.raises(InputError, match="none of the source's frames"):
        FrameLabelIndex(build_named_dataset("a.jpg"), [Path("b.jpg")], 1)
    assert (
        "3 of its labelled frames are not in the source"
        in FrameLabelIndex(build_sequence_dataset(5), None, 2).notes[0]
    )


def test_boxes_scale_to_resized_image_but_not_rotated_image():
    image = LabelledImage(id=1, name="a.jpg", size=SIZE, boxes=[LabelledBox((20, 10, 60, 50), "person")])
    assert image.scale_to_size((100, 50)).label_boxes[0].xyxy == (10, 5, 30, 25)
    with pytest.raises(InputError, match="cropped or rotated"):
        image.scale_to_size((100, 200))


def test_group_by_field_ignores_case_and_suggests_key():
    dataset = build_named_dataset(
        "a", "b", "c", fields=[{"Source": {"video": video}} for video in ("North", " north", 60.0)]
    )
    assert get_groups(dataset, "source.video") == ["North", "North", "60"]
    with pytest.raises(InputError, match=r"did you mean `Source\.video`"):
        get_groups(dataset, "video")


def test_image_without_group_is_rejected():
    dataset = build_named_dataset("a", "b", fields=[{"night": False}, {}])
    assert get_key_values(dataset, "night") == ["false", None]
    with pytest.raises(InputError, match="1 of 2 images, such as b"):
        get_groups(dataset, "night")


def test_group_by_directory_and_pattern():
    dataset = build_named_dataset(
        "images/train/mon/f7_1.jpg", "images/val/mon/f7_2.jpg", "images/val/tue/f8_1.jpg"
    )
    assert get_groups(dataset, "folder") == ["mon", "mon", "tue"]
    assert get_groups(dataset, r"pattern:^(f\d+)_") == ["f7", "f7", "f8"]
    with pytest.raises(InputError, match="not a regular expression"):
        get_groups(dataset, "pattern:(")


def test_group_by_csv_file(tmp_path):
    path, dataset = tmp_path / "Groups.CSV", build_named_dataset("mon/a.jpg", "mon/b.jpg")
    text = "My flights\r\n\r\nFile;Flight;Area\r\nD:\\f\\mon\\B.JPG;บิน 2;wood\r\nD:\\f\\mon\\a.jpg;1;wood\r\n"
    path.write_bytes(text.encode("utf-8-sig"))
    assert get_groups(dataset, str(path)) == ["1", "บิน 2"]
    assert get_groups(dataset, f"{path}:area") == ["wood", "wood"]
    path.write_text("file,flight\na.jpg,1\nb.jpg,1\na.jpg,2\n")
    with pytest.raises(InputError, match=r"line 4: a\.jpg is already in 1"):
        get_groups(dataset, str(path))


@pytest.mark.parametrize(
    ("unlisted_images", "expected"), [(None, True), ("unchecked", False), ("empty", False)]
)
def test_omissions_are_detected_in_every_unlisted_images_mode(unlisted_images, expected):
    dataset = build_named_dataset("b.jpg")
    dataset.images[0].boxes = [LabelledBox((20, 10, 60, 50), "person")]
    label_index = FrameLabelIndex(dataset, [Path(f"{name}.jpg") for name in "abcd"], 4, unlisted_images)
    assert label_index.may_omit_empty_frames
    assert label_index.omits_empty_frames == expected


@pytest.mark.parametrize(("labelled_size", "expected_size"), [(SIZE, SIZE), (None, (400, 200))])
def test_unreadable_frame_has_labelled_size_or_else_last_frame_size(labelled_size, expected_size):
    dataset = build_sequence_dataset(2)
    dataset.images[0].size = labelled_size
    dataset.images[0].boxes = [LabelledBox((20, 10, 60, 50), "person")]
    label_index = FrameLabelIndex(dataset, None, 2)
    image, size = label_index.get_unreadable_frame_labels(1, (400, 200))
    assert (size, image.label_boxes[0].xyxy) == (expected_size, (20, 10, 60, 50))
    assert label_index.get_unreadable_frame_labels(2, (400, 200)) is None
