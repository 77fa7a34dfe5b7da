"""The rules of each label format, on small files with known expected boxes."""

import json
import shutil
from pathlib import Path

import pytest

from skytally.common.errors import InputError
from skytally.datasets.builder import MultipleDatasetsError
from skytally.datasets.reader import read_labels

SAMPLES = Path(__file__).parent / "samples"
EXPECTED_BOXES = [[("person", 20, 10, 60, 50), ("car", 100, 40, 180, 90)], [("person", 50, 25, 70, 75)], []]
FORMATS = {
    "coco.json": "COCO",
    "table.csv": "CSV",
    "yolo": "YOLO",
    "yolo/data.yaml": "YOLO",
    "yolo/labels": "YOLO",
    "voc": "Pascal VOC",
    "labelme": "LabelMe",
    "visdrone": "VisDrone",
    "cvat.xml": "CVAT",
    "cvat_tracks.xml": "CVAT",
    "label_studio.json": "Label Studio",
    "createml.json": "CreateML",
    "auair.json": "AU-AIR",
    "retinanet.csv": "RetinaNet",
    "dota": "DOTA",
    "dota/labelTxt": "DOTA",
    "mot": "MOT",
    "mot/gt/gt.txt": "MOT",
}


def get_boxes(dataset):
    scaled_images = (image.scale_to_size((200, 100)) for image in dataset.images)
    return [
        [(box.name, *(round(coordinate, 2) for coordinate in box.xyxy)) for box in image.boxes]
        for image in scaled_images
    ]


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(name, content, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return read_labels(path, **options)

    return write_and_read


def build_coco(*annotations, categories=("person",)):
    return {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": category_id, "name": name} for category_id, name in enumerate(categories, 1)],
        "annotations": [
            {"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]} | overrides for overrides in annotations
        ],
    }


def build_voc(child_elements):
    bndbox = "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>3</xmax><ymax>4</ymax></bndbox>"
    return f"<annotation><object><name>person</name>{child_elements}{bndbox}</object></annotation>"


def build_cvat(shape):
    return f'<annotations><image name="a.jpg" width="200" height="100">{shape}</image></annotations>'


def build_label_studio_task(result_type, **value):
    result = {"type": result_type, "original_width": 200, "original_height": 100, "value": value}
    return {"data": {"image": "a.jpg"}, "annotations": [{"result": [result]}]}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_yields_expected_boxes(name):
    dataset = read_labels(SAMPLES / name, class_map={"Pedestrian": "person"})
    assert (dataset.format, get_boxes(dataset), dataset.notes) == (FORMATS[name], EXPECTED_BOXES, [])


@pytest.mark.parametrize("name", FORMATS)
def test_bom_crlf_and_hidden_files_are_ignored(name, tmp_path):
    directory = shutil.copytree(SAMPLES, tmp_path / "ป้าย 标签")
    for path in list(directory.rglob("*")):
        if path.is_file():
            text = path.read_text().replace("person", "คน").replace("\n", "\r\n\r\n")
            path.write_bytes(text.encode("utf-8-sig"))
            path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7\xff")
        else:
            (path / ".DS_Store").write_bytes(b"\0\xff")
    assert (
        get_boxes(read_labels(directory / name, class_map={"คน": "person", "pedestrian": "person"}))
        == EXPECTED_BOXES
    )


@pytest.mark.parametrize(
    "text",
    [
        "Search of 3 May\n\nFile Name;Label;X Min;Y Min;X Max;Y Max\nC:\\f\\a.jpg; Person ;1,5;2;30,25;40\n",
        "sep=;\nimage;class;x;y;w;h;\na.jpg;person;1,5;2;28,75;38;\n;;;;;;\n",
        "path\tname\tcx\tcy\twidth\theight\na.jpg\tPERSON\t15.875\t21\t28.75\t38\n",
        'filename,width,height,class,xmin,ymin,xmax,ymax\n"a.jpg",200,100,person,"1,5",2,"30,25",40\n',
        "filename,class,xmin,ymin,xmax,ymax\na.jpg,person,0.0075,0.02,0.15125,0.4\n",
        "frame,class,x1,y1,x2,y2\n1,7,1.5,2,30.25,40\n",
    ],
)
@pytest.mark.parametrize("name", ["boxes.csv", "BOXES.TXT"])
def test_csv_dialects_yield_same_box(read_content, name, text):
    assert get_boxes(read_content(name, text, class_map={"7": "person"})) == [[("person", 1.5, 2, 30.25, 40)]]


@pytest.mark.parametrize("name", ["gt.txt", "labels.txt", "test.txt", "tracks.csv"])
def test_mot_is_detected_with_any_file_name_and_title(read_content, name):
    dataset = read_content(name, "North ridge\n2;1;10,5;20;30;40;1;-1;-1;-1\n")
    assert get_boxes(dataset) == [[], [("person", 9.5, 19, 39.5, 59)]]


def test_cvat_mot_export_has_zero_based_pixels(read_content, tmp_path):
    (tmp_path / "labels.txt").write_text("boat\n")
    assert get_boxes(read_content("gt.txt", "1,1,0,4,4,8,1,1,1.0")) == [[("boat", 0, 4, 4, 12)]]


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
@pytest.mark.parametrize("row", ["5,6,30,40,1,4,0", "5,6,30,40,1,1", "5,6,30,40,1,0,0"])
def test_visdrone_row_with_missing_column_is_not_read_as_mot(read_content, name, row):
    with pytest.raises(InputError, match=r"line 1: . numbers, where a VisDrone row has 8"):
        read_content(name, row)


def test_visdrone_csv_is_not_read_as_mot(read_content):
    assert get_boxes(read_content("a.csv", "5,6,30,40,1,4,0,0")) == [[("car", 5, 6, 35, 46)]]


def test_csv_fields_are_compared_case_insensitively(read_content):
    dataset = read_content(
        "a.csv", "image,class,x,y,w,h,flight,pose\na.jpg,p,1,2,3,4,Mon,up\na.jpg,p,5,6,7,8,MON,down"
    )
    assert dataset.images[0].fields == {"flight": "Mon"}


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("Flight,filename", "north,DJI_0001.JPG", "south,DJI_0001.JPG"),
        ("video,frame", "north.mp4,1", "south.mp4,1"),
        ("filename,frame", "north.mp4,1", "north.mp4,2"),
    ],
)
def test_csv_image_name_in_two_sources_is_rejected(read_content, header, first, second):
    with pytest.raises(InputError, match=r"line 3: .* here and .* above"):
        read_content("a.csv", f"{header},class,x,y,w,h\n{first},p,1,2,3,4\n{second},p,5,6,7,8")


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("x1,y1,x2,y2,x3,y3,x4,y4", "10,10,30,12,28,50,8,48"),
        ("xmin,ymin,xmax,ymax,width,height", "8,10,30,50,22,40"),
    ],
)
def test_csv_extra_corner_and_size_columns_describe_box(read_content, header, cells):
    assert get_boxes(read_content("a.csv", f"image,class,{header}\na.jpg,p,{cells}")) == [
        [("p", 8, 10, 30, 50)]
    ]


def test_csv_named_gt_is_not_read_as_mot(read_content):
    assert get_boxes(read_content("gt.csv", "frame,class,x,y,w,h\n1,boat,1,2,3,4")) == [
        [("boat", 1, 2, 4, 6)]
    ]


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.json", build_coco({"iscrowd": 1}), ("person", True, False)),
        ("a.json", build_coco({"ignore": True}), ("person", True, False)),
        ("a.json", build_coco({"uncertain": True}), ("person", True, False)),
        ("a.json", build_coco({"uncertain": False}), ("person", False, False)),
        ("a.json", build_coco({"attributes": {"uncertain": True}}), ("person", True, False)),
        ("a.txt", "1 2 3 2 3 4 1 4 person 1", ("person", False, True)),
        ("a.json", build_coco({"attributes": {"difficult": True}}), ("person", False, True)),
        ("a.json", build_coco({}, categories=["DontCare"]), ("", True, False)),
        ("a.xml", build_voc("<difficult>1</difficult>"), ("person", False, True)),
        ("gt.txt", "1,1,1,2,3,4,0,1,1", ("person", True, False)),
        ("a.txt", "1,2,30,40,0,0,0,0", ("", True, False)),
        ("a.csv", "image,class,x,y,w,h,iscrowd\na.jpg,person,1,2,3,4,yes", ("person", True, False)),
    ],
)
def test_ignore_and_difficult_flags_are_preserved(read_content, name, content, flags):
    (box,) = read_content(name, content).images[0].boxes
    assert (box.name, box.ignore, box.difficult) == flags


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", build_coco({"bbox": [], "segmentation": [[5, 6, 9, 6, 7, 20]]}), (5, 6, 9, 20)),
        (
            "a.xml",
            build_cvat('<box label="p" xtl="10" ytl="20" xbr="50" ybr="40" rotation="90"/>'),
            (20, 10, 40, 50),
        ),
        ("a.xml", build_cvat('<ellipse label="p" cx="30" cy="30" rx="20" ry="10"/>'), (10, 20, 50, 40)),
        ("a.xml", build_cvat('<polygon label="p" points="5,6;9,6;7,20"/>'), (5, 6, 9, 20)),
        (
            "a.json",
            [
                build_label_studio_task(
                    "rectanglelabels", x=25, y=10, width=20, height=30, rotation=90, rectanglelabels=["p"]
                )
            ],
            (20, 10, 50, 50),
        ),
        (
            "a.json",
            [build_label_studio_task("PolygonLabels", points=[[5, 6], [9, 20]], polygonlabels=["p"])],
            (10, 6, 18, 20),
        ),
        (
            "a.json",
            {"shapes": [{"label": "p", "shape_type": "Circle", "points": [[9, 9], [12, 13]]}]},
            (4, 4, 14, 14),
        ),
    ],
)
def test_shapes_are_converted_to_bounding_boxes(read_content, name, content, expected):
    assert get_boxes(read_content(name, content))[0][0][1:] == expected


def test_cvat_track_is_interpolated_between_keyframes(read_content):
    shapes = "".join(
        f'<box frame="{frame}" outside="{outside}" xtl="{x}" ytl="0" xbr="{x + 10}" ybr="10"/>'
        for frame, outside, x in ((0, 0, 0), (2, 0, 20), (3, 1, 20))
    )
    dataset = read_content("a.xml", f'<annotations><track label="p">{shapes}</track></annotations>')
    assert [[box[1] for box in frame] for frame in get_boxes(dataset)] == [[0], [10], [20], []]
    assert [image.frame for image in dataset.images] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        ("a.xml", build_cvat('<points label="p" points="1,2"/>'), "<points> shapes left out"),
        (
            "a.json",
            {"shapes": [{"label": "p", "shape_type": "point", "points": [[1, 2]]}]},
            "point shapes left out",
        ),
        ("a.json", [build_label_studio_task("keypointlabels", x=1, y=2)], "keypointlabels results left out"),
        (
            "a.json",
            [build_label_studio_task("choices"), {"data": {"image": "b.jpg"}}],
            "no submitted annotation: 1",
        ),
        ("a.json", build_coco({"bbox": [1, 2, 0, 4]}), "boxes with no area"),
    ],
)
def test_exclusions_are_reported_in_notes(read_content, name, content, note):
    assert note in " ".join(read_content(name, content).notes)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", "", "a.json: the file is empty"),
        ("a.json", '{\n"images": [,]}', r"a.json: .*line 2"),
        ("a.json", '{"images":' + "[" * 100_000, "nested too deeply"),
        ("a.json", build_coco({}, {"image_id": 9}), r"annotations\[1\]: image_id 9 is not among"),
        ("a.json", build_coco({"category_id": 9}), "category_id 9 is not among"),
        ("a.json", build_coco({"bbox": [1, 2, -3, 4]}), "negative width"),
        ("a.json", build_coco({"bbox": [1, 2, 3e9, 4]}), "beyond the limit"),
        ("a.json", build_coco({"score": 0.9}), "a model's detections"),
        ("a.json", build_coco({}, categories=["person\0"]), "control character"),
        (
            "a.json",
            [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 1}],
            "a model's detections",
        ),
        ("a.json", {"shapes": [{"label": "p", "shape_type": "blob", "points": []}]}, "'blob' is not known"),
        ("a.xml", build_voc("<difficult>maybe</difficult>"), "<object> 1: 'maybe' is neither"),
        ("a.xml", "<annotation>", "not well-formed XML: .*line 1"),
        (
            "a.xml",
            "<annotations><meta><task><stop_frame>999999999</stop_frame></task></meta></annotations>",
            "limit",
        ),
        ("gt.txt", "0,1,1,2,3,4", "line 1: frame 0, but MOT counts frames from 1"),
        ("gt.txt", "999999999,1,1,2,3,4", "more than the limit"),
        ("a.txt", "#DIV/0!,2,30,40,1,4,0,0\n1,2,30,40,1,4,0,0", "line 1: '#DIV/0!' is not a number"),
        ("a.txt", "0 0.5 0.5 0.1 0.1", "need class names"),
        (
            "a.csv",
            'image,class,x,y,w,h\na.jpg,p,"1,920",2,3.5,4',
            "line 2: 1,920 could be a decimal or thousands",
        ),
        (
            "a.csv",
            "image,class,x,y,w,h\na.jpg,p,1,2,3,4\nChecked on Monday",
            "line 3: .* not an image's name",
        ),
        ("a.csv", "a,b,c,d,e,f\n1,2,3,4,5,6", "no header"),
        ("a.txt", "1 2 3 2 3 4 1 4 person 0.9", "line 1: 0.9 is a score"),
        ("a.txt", "1 2 3 2 3 4 1 4 person 0\n1 2 3 4 person", "line 2: 5 cells, where DOTA"),
        ("a.csv", "a.jpg,1,2,3,4,person\nb.jpg,1,2,3,4,person,0.9", "line 2: 7 cells"),
        ("a.json", [{"image": "a.jpg", "annotations": []}] * 2, r"image \[1\]: a.jpg is listed twice"),
        ("a.zip", "PK", "unzipped"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_input_error_names_file_location_and_cause(read_content, name, content, message):
    with pytest.raises(InputError, match=message) as error:
        read_content(name, content)
    assert name in str(error.value)


def test_cvat_tracks_exceeding_box_limit_are_rejected(read_content):
    keyframes = "".join(f'<box frame="{frame}" xtl="0" ytl="0" xbr="9" ybr="9"/>' for frame in (0, 900_000))
    with pytest.raises(InputError, match="<track>: more than the limit of 5,000,000 boxes"):
        read_content(
            "a.xml", "<annotations>" + f'<track label="p">{keyframes}</track>' * 6 + "</annotations>"
        )


def test_exponential_xml_entity_expansion_is_rejected(read_content):
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    with pytest.raises(InputError, match="not well-formed"):
        read_content(
            "a.xml", f'<!DOCTYPE a [<!ENTITY e0 "aaaaaaaaaa">{entities}]><annotation>&e9;</annotation>'
        )


@pytest.mark.parametrize(
    ("row", "message"),
    [("0 0.5 0.5 0.1 0.1 0.9", "sixth number is a score"), ("2 0.5 0.5 0.1 0.1", "class 2 has no name")],
)
def test_invalid_yolo_row_error_names_line(tmp_path, row, message):
    directory = shutil.copytree(SAMPLES / "yolo", tmp_path / "set")
    (directory / "labels" / "c.txt").write_text(f"\n{row}\n")
    with pytest.raises(InputError, match=f"c.txt, line 2: .*{message}"):
        read_labels(directory)


def test_data_yaml_with_foreign_path_is_read_without_running_download(tmp_path):
    directory = shutil.copytree(SAMPLES / "yolo", tmp_path / "set")
    marker_path = tmp_path / "ran"
    (directory / "data.yaml").write_text(
        f"path: D:\\sets\\set\ntrain: images\nnames: [no, 007]\ndownload: touch {marker_path}"
    )
    assert read_labels(directory).classes == ["no", "007"]
    assert not marker_path.exists()


def test_yolo_image_without_label_file_is_empty_only_with_data_yaml(tmp_path):
    directory = shutil.copytree(SAMPLES / "yolo", tmp_path / "set")
    (directory / "labels" / "a.txt").rename(directory / "labels" / "test.txt")
    (directory / "images").mkdir()
    for name in ("test", "b", "c", "d"):
        (directory / "images" / f"{name}.jpg").touch()
    from_config, labels_only = read_labels(directory), read_labels(directory / "labels")
    assert [len(image.boxes) for image in from_config.images] == [1, 0, 0, 2]
    assert "assumed to be empty: 1" in from_config.notes[0]
    assert [len(image.boxes) for image in labels_only.images] == [1, 0, 2]
    assert "left out as unchecked" in labels_only.notes[0]


def test_symlinked_directories_are_read_once(tmp_path):
    (tmp_path / "north").symlink_to(SAMPLES / "voc")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert [image.name for image in read_labels(tmp_path).images] == [
        "north/a.jpg",
        "north/b.jpg",
        "north/c.jpg",
    ]


def test_directory_may_contain_detections_but_not_second_dataset(tmp_path):
    shutil.copy(SAMPLES / "coco.json", tmp_path)
    (tmp_path / "found.json").write_text(json.dumps(build_coco({"score": 0.5})))
    assert get_boxes(read_labels(tmp_path)) == EXPECTED_BOXES
    shutil.copy(SAMPLES / "cvat.xml", tmp_path)
    with pytest.raises(MultipleDatasetsError, match="2 label sets"):
        read_labels(tmp_path)
