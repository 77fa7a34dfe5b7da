"""Calls the reader of a label file's format.

Unless the user specifies the format, it is detected from the extension and from keys or columns that only one
format has. Content that fits two formats is an error.
"""

import posixpath
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from msgspec import Raw, Struct, json

from skytally.common.errors import InputError
from skytally.common.names import format_names, normalize_name
from skytally.datasets.builder import (
    DatasetBuilder,
    MultipleDatasetsError,
    assign_ids_from_names,
    remove_image_suffix,
)
from skytally.datasets.dataset import Dataset, LabelledImage
from skytally.datasets.discovery import derive_image_name, find_entry, find_images, list_files
from skytally.datasets.formats import (
    auair,
    coco,
    createml,
    csv_table,
    cvat,
    dota,
    label_studio,
    labelme,
    mot,
    retinanet,
    visdrone,
    voc,
    yolo,
)
from skytally.datasets.parsing import JsonFile, read_xml
from skytally.datasets.settings import LabelFormat
from skytally.datasets.tables import (
    find_first_numeric_row,
    has_header,
    iter_numeric_rows,
    parse_number,
    split_cells,
)

DOCUMENT_SUFFIXES = (".json", ".xml")
TABLE_SUFFIXES = (".csv", ".tsv")
XML_FORMATS = ("voc", "cvat")
DOCUMENT_FORMATS = (*XML_FORMATS, "coco", "label-studio", "labelme", "createml", "auair")
TABLE_FORMATS = ("csv", "retinanet")
YOLO_FORMATS = ("yolo", "yolo-pose", "yolo-polygon")
_FORMAT_NAMES = (
    "COCO, YOLO, Pascal VOC, CVAT, Label Studio, LabelMe, CreateML, AU-AIR, MOT, VisDrone, DOTA, "
    "RetinaNet or CSV"
)
_XML_FORMAT_BY_ROOT_TAG = {"annotation": "voc", "annotations": "cvat"}
_JSON_READERS = {
    "coco": coco.read_dataset,
    "label-studio": label_studio.read_dataset,
    "createml": createml.read_dataset,
    "auair": auair.read_dataset,
}


class ImageLabelFile(NamedTuple):
    """A file with the labels of one image."""

    path: Path
    format_name: str
    image: LabelledImage


def read_file(path: Path, builder: DatasetBuilder) -> Dataset:
    """Read the label file `path`. Raises InputError if it is missing, invalid or in no known format."""
    if not path.is_file():
        raise InputError(f"{path}: no such file or directory")
    suffix, label_format = path.suffix.lower(), builder.label_format
    if label_format in DOCUMENT_FORMATS or suffix in DOCUMENT_SUFFIXES:
        labels = read_document(path, builder, builder)
        if labels is None:
            raise InputError(f"{path}: not labels in {_describe_expected_formats(builder)}")
        if isinstance(labels, Dataset):
            return labels
        return build_from_image_files([labels], path.parent, builder)
    if label_format in (None, *YOLO_FORMATS):
        if suffix in yolo.YAML_SUFFIXES:
            return yolo.read_from_config(path, builder)
        if yolo.is_names_file(path):
            base = find_entry(path.parent, "labels") or path.parent
            files = list(filter(yolo.is_label_file, list_files(base)))
            return yolo.read_label_files(files, base, builder, path)
    if label_format or suffix in (*TABLE_SUFFIXES, ".txt"):
        return read_text_files([path], path.parent, builder)
    raise InputError(f"{path}: not a label file; give {_FORMAT_NAMES} labels, unzipped")


def read_document(
    path: Path, image_builder: DatasetBuilder, dataset_builder: DatasetBuilder
) -> Dataset | ImageLabelFile | None:
    """Read a JSON or XML file as a complete dataset or one image's labels.

    Returns None if it is neither, or not in the specified format. One image's labels use `image_builder`,
    which a directory's files have in common. A complete dataset uses `dataset_builder`.
    """
    label_format, suffix = image_builder.label_format, path.suffix.lower()
    if suffix == ".xml" or (suffix != ".json" and label_format in XML_FORMATS):
        root = read_xml(path)
        detected_format = _XML_FORMAT_BY_ROOT_TAG.get(root.tag)
        if not detected_format or label_format not in (None, detected_format):
            return None
        if detected_format == "cvat":
            return cvat.read_dataset(path, root, dataset_builder)
        return ImageLabelFile(path, "Pascal VOC", voc.read_image(path, root, image_builder))
    file = JsonFile(path)
    detected_format = _detect_json_format(file)
    if not detected_format or label_format not in (None, detected_format):
        return None
    if detected_format == "labelme":
        return ImageLabelFile(path, "LabelMe", labelme.read_image(file, image_builder))
    if detected_format == "createml" and createml.is_single_image_file(file):
        return ImageLabelFile(path, "CreateML", createml.read_images(file, image_builder)[0])
    return _JSON_READERS[detected_format](file, dataset_builder)


class _AnnotationList(Struct):
    annotations: list[Raw] | None = None


def _detect_json_format(file: JsonFile) -> LabelFormat | None:
    # Raw values are skipped, not decoded, so this builds only the keys that it tests.
    if file.is_list:
        return "createml" if createml.is_entry(_get_first_keys(file.decode(list[Raw]))) else "label-studio"
    keys = set(file.decode(dict[str, Raw]))
    if "data" in keys and "images" not in keys:
        return "label-studio"
    if "shapes" in keys:
        return "labelme"
    if "images" not in keys and "image_name" in _get_first_keys(file.decode(_AnnotationList).annotations):
        return "auair"
    return "coco" if keys & {"images", "annotations", "annotation"} else None


def _get_first_keys(entries: list[Raw] | None) -> set[str]:
    """Return the keys of the first of `entries`, if it is an object."""
    if not entries or not bytes(entries[0]).startswith(b"{"):
        return set()
    return set(json.decode(entries[0], type=dict[str, Raw]))


def read_text_files(files: list[Path], base: Path, builder: DatasetBuilder) -> Dataset:
    """Read `files` under `base` as a table or as YOLO, DOTA, MOT or VisDrone rows."""
    label_format = builder.label_format or _detect_text_format(files)
    if label_format in YOLO_FORMATS:
        return yolo.read_label_files(files, base, builder)
    if label_format == "dota":
        return dota.read_dataset(files, base, builder)
    if label_format in TABLE_FORMATS:
        read_table = csv_table.read_dataset if label_format == "csv" else retinanet.read_dataset
        return read_table(files[0], builder)
    if label_format == "mot" or len(split_cells(_find_first_row(files))) == visdrone.VIDEO_COLUMN_COUNT:
        return mot.read_dataset(require_single_path(base, files, builder), builder)
    return visdrone.read_dataset(files, base, builder)


def _detect_text_format(files: list[Path]) -> LabelFormat:
    """Detect the format of `files` from their first row. Raises InputError if it identifies none."""
    path = files[0]
    if len(files) == 1:
        if has_header(path):
            return "csv"
        if retinanet.has_rows(path):
            return "retinanet"
    if any(map(dota.has_rows, files[: dota.MAX_PROBED_FILES])):
        return "dota"
    if len(files) == 1 and path.stem.lower() == "gt":
        return "mot"
    row = _find_first_row(files)
    column_count = len(split_cells(row))
    if path.suffix.lower() in TABLE_SUFFIXES and column_count < 6:
        return "csv"
    if _is_yolo_row(row):
        return "yolo"
    if column_count in mot.STANDARD_COLUMN_COUNTS or mot.is_sequence(path):
        return "mot"
    if column_count == visdrone.COLUMN_COUNT:
        return "visdrone"
    # A VisDrone row with a missing column is indistinguishable from a short MOT row, but has other boxes.
    location = next(location for file in files for location, _ in iter_numeric_rows(file))
    raise InputError(
        f"{location}: {column_count} numbers, where a VisDrone row has 8, a MOT row 9 or 10, and "
        "a YOLO row is normalized; for shorter MOT rows, give --label-format mot"
    )


def _find_first_row(files: list[Path]) -> str:
    return next(filter(None, map(find_first_numeric_row, files)), "")


def _describe_expected_formats(builder: DatasetBuilder) -> str:
    if builder.label_format:
        return f"the format {builder.label_format}, which --label-format specifies"
    return f"any of the formats {_FORMAT_NAMES}"


def require_single_path(directory: Path, paths: list[Path], builder: DatasetBuilder) -> Path:
    """Return the only label set in `paths`. Raises InputError for none, MultipleDatasetsError for several."""
    if not paths:
        raise InputError(f"{directory}: contains no labels in {_describe_expected_formats(builder)}")
    if len(paths) > 1:
        raise MultipleDatasetsError(directory, paths)
    return paths[0]


def check_single_format(directory: Path, paths: Iterable[Path]) -> None:
    """Raise InputError if `paths`, which has one label file of each format in `directory`, has several."""
    names = [path.relative_to(directory).as_posix() for path in paths]
    if len(names) > 1:
        raise InputError(
            f"{directory}: contains labels in more than one format ({format_names(names)}); "
            "give --label-format, or the file to read"
        )


def build_from_image_files(image_files: list[ImageLabelFile], base: Path, builder: DatasetBuilder) -> Dataset:
    """Build a dataset from the per-image files under `base`. Raises InputError for a mix of formats."""
    check_single_format(base, {file.format_name: file.path for file in image_files}.values())
    directory = find_entry(base, "jpegimages") or find_entry(base.absolute().parent, "jpegimages")
    if builder.path.is_dir():
        _resolve_renamed_images(image_files, builder.image_directory or directory or base, builder)
        builder.count_unlisted_images(directory or base, len(image_files))
    for path, _, image in image_files:
        image.name = posixpath.join(posixpath.dirname(derive_image_name(path, base)), image.name)
    images = assign_ids_from_names([file.image for file in image_files])
    return builder.build_dataset(image_files[0].format_name, images, {}, directory)


def _resolve_renamed_images(
    image_files: list[ImageLabelFile], directory: Path, builder: DatasetBuilder
) -> None:
    """Name each image after its label file if an image with that stem exists in `directory`.

    A label file that was renamed with its image still contains the old name, which may now be another's.
    """
    mismatched = [
        (path, image)
        for path, _, image in image_files
        if normalize_name(path.stem) != normalize_name(remove_image_suffix(image.name))
    ]
    existing_stems = {normalize_name(path.stem) for path in find_images(directory)} if mismatched else set()
    for path, image in mismatched:
        if normalize_name(path.stem) in existing_stems:
            image.name = path.stem
            builder.count_note("files matched to an image by their file name, not the name they contain")
        else:
            builder.count_note("files matched to an image by the name they contain, not their file name")


def _is_yolo_row(row: str) -> bool:
    """Return whether `row` is short, or space-separated and normalized. MOT and VisDrone use pixels."""
    cells = split_cells(row)
    return len(cells) < 6 or (len(row.split()) > 1 and all(parse_number(cell) <= 1.5 for cell in cells[1:5]))
