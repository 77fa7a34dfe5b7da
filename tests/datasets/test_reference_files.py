"""Real exports of labelling tools. The counts are those of the files' own elements and rows."""

import numpy as np
import pytest

from skytally.datasets.reader import read_labels


@pytest.mark.parametrize(
    ("path", "expected_image_count", "expected_box_count", "expected_ignored_count"),
    [
        ("labels/coco/hit_uav_as_published.json", 20, 200, 1),
        ("labels/coco/instances_default.json", 100, 273, 0),
        ("labels/coco/instances_val.json", 1, 2, 1),
        ("labels/coco/instances_with_binary_mask.json", 3, 4, 1),
        ("labels/coco/sampled_gts_bbox_area.json", 100, 830, 0),
        ("labels/cvat/project.xml", 6, 6, 0),
        ("labels/cvat/video_tracks.xml", 4, 1, 0),
        ("labels/cvat/voc100.xml", 100, 273, 0),
        ("labels/labelme", 3, 9, 1),
        ("labels/labelstudio/data.json", 2, 4, 0),
        ("labels/labelstudio/data_obb.json", 3, 25, 0),
        ("labels/labelstudio/data_polygons.json", 1, 1, 0),
        ("labels/mot/datumaro", 1, 1, 0),
        ("labels/voc", 5, 11, 0),
        ("labels/yolo/darknet", 3, 7, 0),
        ("labels/yolo/v8", 1, 8, 0),
        ("labels/yolo/v8seg", 1, 2, 0),
        ("visdrone", 4, 289, 10),
        ("pets09/gt/gt.txt", 795, 4650, 174),
        ("seadronessee/instances.json", 86, 647, 0),
        ("seadronessee/labels", 86, 647, 0),
        ("hit-uav/labels.json", 2420, 21867, 148),
    ],
)
def test_image_and_box_counts_match_file(
    data, path, expected_image_count, expected_box_count, expected_ignored_count
):
    images = read_labels(data / path).images
    boxes = [box for image in images for box in image.boxes]
    assert (len(images), len(boxes), sum(box.ignore for box in boxes)) == (
        expected_image_count,
        expected_box_count,
        expected_ignored_count,
    )


@pytest.mark.parametrize(
    ("first_path", "second_path", "common_count", "tolerance_px"),
    [
        ("labels/coco/instances_default.json", "labels/cvat/voc100.xml", 100, 0.01),
        ("labels/coco/instances_default.json", "labels/voc", 3, 0.01),
        ("labels/coco/instances_default.json", "labels/yolo/darknet", 3, 0.01),
        ("labels/coco/instances_default.json", "labels/labelme", 1, 0.01),
        ("seadronessee/instances.json", "seadronessee/labels", 86, 0.01),
    ],
)
def test_same_labels_in_two_formats_agree(data, first_path, second_path, common_count, tolerance_px):
    def read_images_by_name(path):
        return {
            image.name.rpartition("/")[2].removesuffix(".jpg"): image
            for image in read_labels(data / path).images
        }

    def sort_boxes(image):
        return sorted(image.boxes, key=lambda box: (box.name, np.round(box.xyxy).tolist()))

    first, second = read_images_by_name(first_path), read_images_by_name(second_path)
    assert len(first.keys() & second.keys()) == common_count
    for name in first.keys() & second.keys():
        first_boxes, second_boxes = (
            sort_boxes(first[name]),
            sort_boxes(second[name].scale_to_size(first[name].size)),
        )
        assert [box.name for box in first_boxes] == [box.name for box in second_boxes]
        np.testing.assert_allclose(
            [box.xyxy for box in first_boxes], [box.xyxy for box in second_boxes], atol=tolerance_px
        )
