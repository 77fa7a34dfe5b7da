import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO

from skytally.common.errors import CheckFailedError, InputError
from skytally.common.progress import ignore_progress
from skytally.datasets.lookup import locate_images
from skytally.datasets.reader import read_labels
from skytally.split.balance import assign_partitions
from skytally.split.check import check_split, read_split_datasets
from skytally.split.create import SplitSettings, create_split
from skytally.split.near_duplicates import SimilarityIndex
from support.external_services import run_skytally


def make_terrain_image(seed, shift_px=0):
    """Render synthetic terrain. The same `seed` with another `shift_px` is an adjacent frame of one pass."""
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(120, 200)), (0, 0), 3)
    hills = cv2.resize(
        np.random.default_rng(seed).normal(size=(4, 6)), (200, 120), interpolation=cv2.INTER_CUBIC
    )
    return np.clip(128 + 200 * noise + 30 * hills, 0, 255).astype(np.uint8)[:, shift_px : shift_px + 160]


def write_dataset(directory, seeds, frames=3):
    """Write one flight per seed. Every frame has a person, and each flight's first has an ignored region."""
    images, annotations = [], []
    for flight, seed in enumerate(seeds):
        (directory / "images" / f"f{flight}").mkdir(parents=True)
        for frame in range(frames):
            name, number = f"f{flight}/{frame}.jpg", 100 + len(images)
            cv2.imwrite(str(directory / "images" / name), make_terrain_image(seed, 4 * frame))
            fields = {"flight": f"f{flight}", "by_frame": "test" if frame == 1 else "train"}
            images.append({"id": number, "file_name": name, "width": 160, "height": 120, **fields})
            annotations.append({"image_id": number, "category_id": 7, "bbox": [10, 20, 30, 40]})
            if frame == 0:
                annotations.append({"image_id": number, "category_id": 9, "bbox": [90, 90, 20, 20]})
    categories = [{"id": 7, "name": "person"}, {"id": 9, "name": "DontCare"}]
    path = directory / "labels.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


@pytest.fixture
def labels(tmp_path):
    return write_dataset(tmp_path / "set", range(6))


def run_split(labels, out=None, **settings):
    return create_split(read_labels(labels), SplitSettings(group_by="flight", **settings), out)


def run_check(*paths, split_by=None, group_by=None, **options):
    return check_split(read_split_datasets(paths, None), split_by, group_by, **options)


@given(
    st.lists(st.tuples(st.integers(1, 500), st.integers(0, 50)), min_size=3, max_size=7), st.integers(0, 9)
)
def test_no_partition_is_empty_and_class_covers_all_possible_partitions(groups, seed):
    counts = np.array(groups, float)
    partitions = np.array(assign_partitions(counts, [70, 15, 15], {}, seed))
    assert set(partitions) == {0, 1, 2}
    assert len(set(partitions[counts[:, 1] > 0])) == min(3, np.count_nonzero(counts[:, 1]))


@pytest.mark.parametrize("groups", [30, 300])
def test_images_and_rare_class_match_target_fractions(groups):
    rng = np.random.default_rng(1)
    counts = np.stack([rng.integers(20, 200, groups), rng.integers(0, 9, groups) ** 2], 1).astype(float)
    partitions = np.array(assign_partitions(counts, [70, 15, 15], {0: 2}, 0))
    fractions = np.array([counts[partitions == partition].sum(0) for partition in range(3)]) / counts.sum(0)
    np.testing.assert_allclose(fractions, [[0.7] * 2, [0.15] * 2, [0.15] * 2], atol=0.02)
    assert partitions[0] == 2


def test_split_depends_on_seed_and_not_on_file_order(labels):
    first = run_split(labels).parts
    content = json.loads(labels.read_text())
    content["images"].reverse()
    labels.write_text(json.dumps(content))
    assert run_split(labels).parts == first
    assert any(run_split(labels, seed=seed).parts != first for seed in (1, 2))


def test_output_is_readable_as_coco_and_yolo_and_passes_leakage_check(labels, tmp_path):
    out = tmp_path / "out"
    result = run_split(labels, out, pinned={"F2": "Test"})
    assert result.parts["test"].groups == ["f2"]
    original = {image.id: image for image in read_labels(labels).images}
    for name, partition in result.parts.items():
        written = read_labels(out / f"{name}.json")
        assert len(COCO(out / f"{name}.json").imgs) == len(locate_images(written)) == partition.pictures
        assert written.category_ids == {"person": 7}
        for image in written.images:
            assert image.label_boxes == original[image.id].label_boxes
            assert image.fields == original[image.id].fields | {
                "split": name,
                "group": image.fields["flight"],
            }
    yolo = read_labels(out / "data.yaml").images
    assert len(yolo) == 18
    assert yolo[0].scale_to_size((160, 120)).boxes[0].xyxy == pytest.approx((10, 20, 40, 60), abs=1e-3)
    assert "6 are left out" in result.notes[-1]
    assert not run_check(out, group_by="flight").leak
    assert not run_check(out / "data.yaml", group_by="folder").leak


def test_yolo_labels_use_image_sizes(labels, tmp_path):
    run_split(labels, tmp_path / "first")
    create_split(
        read_labels(tmp_path / "first" / "data.yaml"), SplitSettings(group_by="folder"), tmp_path / "second"
    )
    image = read_labels(tmp_path / "second" / "val.json").images[0]
    assert image.boxes[0].xyxy == pytest.approx((10, 20, 40, 60), abs=1e-3)
    assert not image.name.startswith("images")


def test_each_flight_is_in_one_validation_fold_and_test_flight_in_none(labels, tmp_path):
    def read_flight_names(name):
        return {image.fields["flight"] for image in read_labels(tmp_path / "out" / f"{name}.json").images}

    run_split(labels, tmp_path / "out", folds=3, pinned={"f5": "test"})
    remaining_flights = {f"f{number}" for number in range(5)}
    assert read_flight_names("test") == {"f5"}
    assert sorted(flight for k in (1, 2, 3) for flight in read_flight_names(f"fold{k}_val")) == sorted(
        remaining_flights
    )
    assert all(
        read_flight_names(f"fold{k}_train") == remaining_flights - read_flight_names(f"fold{k}_val")
        for k in (1, 2, 3)
    )


def test_near_duplicate_groups_stay_in_one_partition(tmp_path):
    labels = write_dataset(tmp_path, [1, 1, 2, 3])
    for seed in range(3):
        result = run_split(labels, seed=seed)
        assert ["f0", "f1"] in [partition.groups for partition in result.parts.values()]
        assert "f0 and f1 stay together" in result.notes[0]
    with pytest.raises(CheckFailedError, match="would leak"):
        run_split(labels, pinned={"f0": "train", "f1": "test"})
    with pytest.raises(CheckFailedError, match="share near-duplicates"):
        run_split(labels, folds=4)


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"folds": 7}, r"groups \(6\) for 7 partitions"),
        ({"shares": (100,)}, "--shares"),
        ({"shares": (80, -5, 20)}, "--shares"),
        ({"pinned": {"f9": "test"}}, "no group is called f9"),
        ({"pinned": {"f1": "spare"}}, "not one of the partitions"),
    ],
)
def test_invalid_settings_write_nothing(labels, tmp_path, settings, expected_message):
    with pytest.raises(InputError, match=expected_message):
        run_split(labels, tmp_path / "out", **settings)
    assert [path.name for path in tmp_path.iterdir()] == ["set"]


def test_existing_output_directory_is_rejected(labels):
    with pytest.raises(InputError, match="already exists"):
        run_split(labels, labels.parent)


def test_adjacent_frames_in_different_partitions_are_reported(labels):
    report = run_check(labels, split_by="by_frame")
    assert report.leak
    assert report.shared_groups is None
    assert len(report.near_duplicates) == 18
    assert all(
        Path(duplicate.picture).parent == Path(duplicate.other).parent for duplicate in report.near_duplicates
    )


def test_one_csv_provides_group_and_partition(labels, tmp_path):
    rows = [f"{i.name},{i.fields['flight']},{i.fields['by_frame']}" for i in read_labels(labels).images]
    csv_path = tmp_path / "frames.csv"
    csv_path.write_text("\n".join(["file,flight,split", *rows]))
    report = run_check(labels, split_by=str(csv_path), group_by=str(csv_path), compare_images=False)
    assert report.shared_groups["f0"] == {"train": 2, "test": 1}


def test_image_listed_in_two_yaml_partitions_is_leak(labels, tmp_path):
    run_split(labels, tmp_path / "out")
    (tmp_path / "out" / "data.yaml").write_text("train: train.txt\nval: train.txt\nnames: [person]")
    assert run_check(tmp_path / "out" / "data.yaml").leak


def test_check_with_insufficient_input_raises(labels):
    with pytest.raises(InputError, match="nothing to check"):
        run_check(labels, split_by="by_frame", compare_images=False)
    with pytest.raises(InputError, match="give --split-by"):
        run_check(labels, group_by="flight")
    (labels.parent / "images" / "f0" / "0.jpg").unlink()
    with pytest.raises(InputError, match="1 of its 18 images"):
        run_check(labels, split_by="by_frame", group_by="flight")


def find_duplicate_indices(tmp_path, *images):
    paths = [tmp_path / f"{number}.jpg" for number in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        cv2.imwrite(str(path), image, [cv2.IMWRITE_JPEG_QUALITY, 60])
    return [
        (duplicate.index, duplicate.other_index)
        for duplicate in SimilarityIndex(paths, ignore_progress).find_near_duplicates(list(map(str, paths)))
    ]


def test_downscaled_darker_copy_is_near_duplicate(tmp_path):
    copy = cv2.cvtColor(cv2.resize(make_terrain_image(1) // 2, (120, 90)), cv2.COLOR_GRAY2BGR)
    assert find_duplicate_indices(tmp_path, make_terrain_image(1), make_terrain_image(2), copy) == [
        (0, 2),
        (2, 0),
    ]


def rotate_image(image, degrees):
    height, width = image.shape
    return cv2.warpAffine(
        image, cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1), (width, height)
    )


def write_yolo_split(directory, images):
    """Write `images`, a mapping from `partition/stem` to pixels, as a YOLO dataset."""
    for name, image in images.items():
        partition, stem = name.split("/")
        (directory / partition).mkdir(exist_ok=True)
        cv2.imwrite(str(directory / partition / f"{stem}.jpg"), image)
        (directory / partition / f"{stem}.txt").touch()
    (directory / "data.yaml").write_text("train: train\nval: valid\nnames: [person]")
    return directory


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270, 12, -37, 160])
def test_rotated_or_mirrored_copy_is_leak(tmp_path, degrees, is_mirrored):
    images = {f"train/{seed}": make_terrain_image(seed) for seed in range(20)}
    source = images["train/7"][:, ::-1].copy() if is_mirrored else images["train/7"]
    images["valid/copy"] = rotate_image(source, degrees) if degrees % 90 else np.rot90(source, degrees // 90)
    images["valid/other"] = rotate_image(make_terrain_image(99), degrees)
    duplicates = run_check(write_yolo_split(tmp_path, images)).near_duplicates
    assert {duplicate.picture for duplicate in duplicates} == {"train/7.jpg", "valid/copy.jpg"}


@pytest.mark.parametrize("compare_images", [True, False])
def test_roboflow_copies_of_one_source_in_two_partitions_are_leak(tmp_path, compare_images):
    names = [
        "train/a_jpg.rf.01",
        "train/a_jpg.rf.02",
        "valid/a_jpg.rf.03",
        "train/b_jpg.rf.04",
        "valid/c_jpg.rf.05",
    ]
    images = {name: make_terrain_image(seed) for seed, name in enumerate(names)}
    report = run_check(write_yolo_split(tmp_path, images), compare_images=compare_images)
    assert report.leak and not report.near_duplicates
    assert report.shared_sources == {"a_jpg": {"train": 2, "val": 1}}


def test_shared_horizon_border_or_blank_image_is_not_near_duplicate(tmp_path):
    def make_sea_image(seed):
        image = make_terrain_image(seed) // 4
        image[:50] = 220
        image[:, :20] = image[:, -20:] = 0
        return image

    black = np.zeros((120, 160), np.uint8)
    assert find_duplicate_indices(tmp_path, make_sea_image(1), make_sea_image(2), black, black) == []


def test_command_creates_split_and_check_exits_1_on_leak(labels, tmp_path):
    result = run_skytally(
        "split", "--labels", labels, "--group-by", "flight", "--out", tmp_path / "out", "--json"
    )
    assert sum(partition["pictures"] for partition in json.loads(result.stdout)["parts"].values()) == 18
    partitions = ["--labels", tmp_path / "out" / "train.json", "--labels", tmp_path / "out" / "test.json"]
    assert run_skytally("split", "--check", *partitions, "--group-by", "flight").returncode == 0
    leak_check = run_skytally(
        "split", "--check", "--labels", labels, "--split-by", "by_frame", "--group-by", "flight"
    )
    assert leak_check.returncode == 1
    assert "6 groups are in more than one partition" in leak_check.stderr
    assert "f0/1.jpg" in leak_check.stdout


def test_published_hit_uav_split_leaks_by_group_and_by_image(data):
    labels = data / "hit-uav" / "labels.json"
    by_group = run_check(labels, split_by="published_split", group_by="date_captured", compare_images=False)
    assert len(by_group.shared_groups) == 7
    duplicates = run_check(labels, split_by="published_split").near_duplicates
    assert sum(duplicate.part == "test" for duplicate in duplicates) > 476 / 2
    assert all(duplicate.picture[:8] == duplicate.other[:8] for duplicate in duplicates)


def test_ignored_only_class_has_same_id_in_every_partition(tmp_path):
    rows = "a.jpg,person,0,0,9,9,0,mon\nb.jpg,person,0,0,9,9,0,tue\nb.jpg,flock,5,5,9,9,1,tue\n"
    (tmp_path / "boxes.csv").write_text("filename,class,x,y,w,h,iscrowd,flight\n" + rows)
    run_split(tmp_path / "boxes.csv", tmp_path / "out", shares=(1, 1), pinned={"tue": "val"})
    train, val = (read_labels(tmp_path / "out" / f"{partition}.json") for partition in ("train", "val"))
    assert train.categories == val.categories
    assert [(box.name, box.ignore) for box in val.images[0].boxes] == [("person", False), ("flock", True)]


def test_split_directory_is_not_read_as_one_dataset(labels, tmp_path):
    run_split(labels, tmp_path / "out")
    with pytest.raises(InputError, match=r"3 label sets \(train.json, val.json, test.json\)"):
        read_labels(tmp_path / "out")
