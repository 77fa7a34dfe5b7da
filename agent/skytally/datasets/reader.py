"""Finds the label sets at a path and reads them. `formats.dispatch` detects each file's format.

A directory with one label set per flight is merged into one dataset.
"""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import MappingProxyType

from msgspec import structs

from skytally.camera.images import is_image_path
from skytally.common.errors import InputError
from skytally.datasets.builder import (
    DatasetBuilder,
    MultipleDatasetsError,
    PredictionsAsLabelsError,
    check_box_count,
    check_image_count,
)
from skytally.datasets.dataset import Dataset
from skytally.datasets.discovery import LABEL_DIRECTORY_NAMES, find_entry, list_files
from skytally.datasets.formats import dota, yolo
from skytally.datasets.formats.dispatch import (
    DOCUMENT_FORMATS,
    DOCUMENT_SUFFIXES,
    TABLE_FORMATS,
    TABLE_SUFFIXES,
    YOLO_FORMATS,
    ImageLabelFile,
    build_from_image_files,
    check_single_format,
    read_document,
    read_file,
    read_text_files,
    require_single_path,
)
from skytally.datasets.lookup import ImagesNotFoundError, locate_images
from skytally.datasets.parsing import error_context
from skytally.datasets.partitions import PARTITION_BY_DIRECTORY_NAME, parse_partition_name
from skytally.datasets.settings import LabelFormat, check_label_format
from skytally.datasets.tables import has_box_rows

logger = logging.getLogger(__name__)

EMPTY_CLASS_MAP: Mapping[str, str] = MappingProxyType({})
_LABEL_SUFFIXES = (*DOCUMENT_SUFFIXES, *TABLE_SUFFIXES, ".txt")
_MAX_PROBED_TEXT_FILES = 200
_RETINANET_CLASS_FILE = "classes.csv"


def read_labels(
    path: str | Path,
    images: str | Path | None = None,
    class_map: Mapping[str, str] = EMPTY_CLASS_MAP,
    label_format: LabelFormat | None = None,
) -> Dataset:
    """Read the label file or directory `path` in `label_format`, or else detect its format.

    `images` is the image directory, if the format's layout does not imply it. `class_map` renames or merges
    classes. Raises InputError if the labels are invalid or ambiguous, or `path` has several label sets.
    """
    return DatasetReader(class_map, label_format).read_dataset(Path(path), Path(images) if images else None)


class DatasetReader:
    """Reads label sets with one class map, and caches those that it parses while searching a directory."""

    def __init__(self, class_map: Mapping[str, str], label_format: LabelFormat | None) -> None:
        check_label_format(label_format)
        self._label_format = label_format
        self._class_map = class_map
        self._cache: dict[Path, Dataset] = {}
        """Datasets as read without an image directory."""

    def read_dataset(self, path: Path, image_directory: Path | None = None) -> Dataset:
        """Read the single label set at `path`. See `read_labels`."""
        if image_directory is None and path in self._cache:
            return self._cache[path]
        builder = DatasetBuilder(path, self._class_map, image_directory, self._label_format)
        try:
            with error_context(path):
                dataset = self._read_directory(path, builder) if path.is_dir() else read_file(path, builder)
        except MultipleDatasetsError as error:
            error.notes = [f"{path}: {note}" for note in builder.notes]
            raise
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}") from error
        logger.debug("Read %d images from %s as %s", len(dataset.images), path, dataset.format)
        if image_directory is None:
            self._cache[path] = dataset
        return dataset

    def _read_directory(self, directory: Path, builder: DatasetBuilder) -> Dataset:
        # If a split exists as both COCO and YOLO, prefer COCO, which keeps ignored regions and fields.
        coco_files = [
            path for name in PARTITION_BY_DIRECTORY_NAME if (path := find_entry(directory, f"{name}.json"))
        ]
        if len(coco_files) > 1 and self._accepts(*DOCUMENT_FORMATS):
            raise MultipleDatasetsError(directory, coco_files)
        may_be_yolo = self._accepts(*YOLO_FORMATS) and not dota.has_partition_directories(directory)
        if may_be_yolo and (config := yolo.find_config(directory)):
            return yolo.read_from_config(config, builder)
        files = list_files(directory)
        is_text_format = self._label_format not in (*DOCUMENT_FORMATS, *TABLE_FORMATS)
        text_files = list(filter(yolo.is_label_file, files)) if is_text_format else []
        mot_files = [path for path in text_files if path.name.lower() == "gt.txt"]
        if mot_files and self._accepts("mot"):
            self._check_all_flights_selected(directory, files, mot_files, builder)
            return read_file(require_single_path(directory, mot_files, builder), builder)
        suffixes = DOCUMENT_SUFFIXES if self._accepts(*DOCUMENT_FORMATS) else ()
        documents = [path for path in files if path.suffix.lower() in suffixes]
        # Text files next to JSON or XML labels may be image lists or a README, so they must contain boxes.
        if (text_files and not documents) or any(map(_has_text_boxes, text_files[:_MAX_PROBED_TEXT_FILES])):
            return self._read_text_directory(directory, files, text_files, documents, builder)
        return self._read_documents(directory, files, documents, builder)

    def _accepts(self, *label_formats: str) -> bool:
        """Return whether the user specified no format, or one of `label_formats`."""
        return self._label_format in (None, *label_formats)

    def _read_text_directory(
        self,
        directory: Path,
        files: list[Path],
        text_files: list[Path],
        documents: list[Path],
        builder: DatasetBuilder,
    ) -> Dataset:
        """Read `text_files`. Raises InputError if one of `documents` contains labels too."""
        names = (dota.DIRECTORY_NAME,) * (self._label_format == "dota") + LABEL_DIRECTORY_NAMES
        base = next(filter(None, (find_entry(directory, name) for name in names)), directory)
        selected_files = [path for path in text_files if path.is_relative_to(base)]
        if not selected_files:
            base, selected_files = directory, text_files
        excluded_count = sum(_has_text_boxes(path) for path in text_files if not path.is_relative_to(base))
        builder.count_note(f"label files left out, since they are not in {base}", excluded_count)
        self._check_all_flights_selected(directory, files, selected_files, builder)
        label_documents = (path for path in documents if self._has_labels(path))
        check_single_format(directory, [selected_files[0], *islice(label_documents, 1)])
        builder.count_note("JSON or XML files left out, since they are not valid labels", len(documents))
        return read_text_files(selected_files, base, builder)

    def _read_documents(
        self, directory: Path, files: list[Path], documents: list[Path], builder: DatasetBuilder
    ) -> Dataset:
        """Read the per-image files among `documents`, or else the directory's only complete label set."""
        image_files: list[ImageLabelFile] = []
        dataset_paths: list[Path] = []
        prediction_errors = []
        box_count = 0
        for path in documents:
            try:
                labels = self._cache.get(path) or read_document(
                    path, builder, DatasetBuilder(path, self._class_map, None)
                )
            except PredictionsAsLabelsError as error:  # detections are often stored next to their labels
                logger.debug("Skipping %s, which contains predictions", path, exc_info=True)
                prediction_errors.append(error)
                continue
            if isinstance(labels, ImageLabelFile):
                image_files.append(labels)
            elif labels:
                self._cache[path] = labels
                dataset_paths.append(path)
                box_count += sum(len(image.boxes) for image in labels.images)
                check_box_count(box_count)
            else:
                expected = f"{self._label_format} labels" if self._label_format else "labels"
                builder.count_note(f"JSON or XML files left out, since they are not {expected}")
        if image_files:
            same_format_paths = [
                file.path for file in image_files if file.format_name == image_files[0].format_name
            ]
            self._check_all_flights_selected(directory, files, same_format_paths, builder)
            check_single_format(directory, [same_format_paths[0], *dataset_paths])
            return build_from_image_files(image_files, directory, builder)
        if prediction_errors and not dataset_paths:
            raise prediction_errors[0]
        return self._read_single_dataset(directory, files, dataset_paths, builder)

    def _read_single_dataset(
        self, directory: Path, files: list[Path], document_paths: list[Path], builder: DatasetBuilder
    ) -> Dataset:
        """Return the only label set among the cached `document_paths` and the tables in `files`."""
        stems = {path.with_suffix("") for path in document_paths}  # a table with the same stem is a copy
        tables = [
            path
            for path in files
            if path.suffix.lower() in TABLE_SUFFIXES
            and path.with_suffix("") not in stems
            and path.name.lower() != _RETINANET_CLASS_FILE
            and self._label_format not in DOCUMENT_FORMATS
        ]
        paths = document_paths + [
            path for path in tables if not document_paths or self._has_labels(path, builder)
        ]
        self._check_all_flights_selected(directory, files, paths, builder)
        path = require_single_path(directory, sorted(paths), builder)
        if document_paths:
            dataset = replace(self._cache[path], image_directory=builder.image_directory)
        else:
            dataset = self.read_dataset(path, builder.image_directory)
        return replace(dataset, notes=[f"{path}: {note}" for note in builder.notes] + dataset.notes)

    def _check_all_flights_selected(
        self, directory: Path, files: list[Path], selected_files: list[Path], builder: DatasetBuilder
    ) -> None:
        """Raise MultipleDatasetsError if a flight has labels but none of them is in `selected_files`.

        Flights may be labelled with different tools, so reading one format could drop some.
        """
        image_directories = {path.parent for path in filter(is_image_path, files)}
        image_ancestors = {ancestor for path in image_directories for ancestor in _list_ancestors(path)}

        def find_flights(paths: Iterable[Path]) -> set[Path]:
            return {
                next(filter(image_ancestors.__contains__, _list_ancestors(parent)), directory)
                for parent in {path.parent for path in paths}
            }

        selected_flights = find_flights(selected_files)
        if not selected_flights:
            return
        enclosing_directories = {parent for flight in selected_flights for parent in flight.parents}
        all_flights = find_flights(path for path in files if path.suffix.lower() in _LABEL_SUFFIXES)
        omitted_flights = [
            flight
            for flight in sorted(all_flights - enclosing_directories)
            if selected_flights.isdisjoint(_list_ancestors(flight)) and self._has_labels(flight, builder)
        ]
        if omitted_flights:
            raise MultipleDatasetsError(directory, sorted([*selected_flights, *omitted_flights]))

    def _has_labels(self, path: Path, builder: DatasetBuilder | None = None) -> bool:
        """Return whether `path` is a valid label set. If it is not, add the cause to `builder`'s notes."""
        try:
            self.read_dataset(path)
        except InputError as error:
            logger.debug("Skipping %s, which is not a valid label set", path, exc_info=True)
            if builder:
                builder.notes.append(f"left out {error}")
            return False
        return True


def _has_text_boxes(path: Path) -> bool:
    return has_box_rows(path) or dota.has_rows(path)


def _list_ancestors(directory: Path) -> tuple[Path, ...]:
    """Return `directory` and its parents, innermost first."""
    return directory, *directory.parents


def read_merged_labels(
    path: Path,
    image_directory: Path | None,
    class_map: Mapping[str, str] = EMPTY_CLASS_MAP,
    label_format: LabelFormat | None = None,
) -> Dataset:
    """Read labels like `read_labels`, but merge a directory of several label sets into one dataset.

    - An image is named by its path under the common image directory, so `folder` groups by flight. If that
      path has no flight directory, the name of the label set is used instead.
    - Sets named `train`, `val` or `test` become partitions, so training images never select a threshold.
    - Classes are merged by name. The ids of the sets collide, so results keyed by id cannot be scored.

    Raises MultipleDatasetsError if only some of the sets are named after a partition.
    """
    reader = DatasetReader(class_map, label_format)
    try:
        return reader.read_dataset(path, image_directory)
    except MultipleDatasetsError as error:
        relative_paths = [dataset_path.relative_to(path) for dataset_path in error.paths]
        notes = error.notes
        partitions = [parse_partition_name(relative_path.as_posix()) for relative_path in relative_paths]
        if any(partitions) and not all(partitions):
            raise
    datasets = [reader.read_dataset(path / relative_path) for relative_path in relative_paths]
    root = (image_directory or find_entry(path, "images") or path).absolute()
    merged_images = []
    for dataset, relative_path, partition in zip(datasets, relative_paths, partitions, strict=True):
        for image, name in zip(dataset.images, _build_image_names(dataset, relative_path, root), strict=True):
            fields = image.fields | {"split": partition} if partition else image.fields
            merged_images.append(structs.replace(image, id=name, name=name, frame=None, fields=fields))
    with error_context(path):
        check_image_count(len(merged_images))
    classes = list(dict.fromkeys(name for dataset in datasets for name in dataset.classes))
    return Dataset(
        path=path,
        format=f"{len(datasets)} sets of {' and '.join(sorted({dataset.format for dataset in datasets}))}",
        images=merged_images,
        classes=classes,
        categories=dict(enumerate(classes, 1)),
        image_directory=root,
        notes=notes + [note for dataset in datasets for note in dataset.notes],
    )


def _build_image_names(dataset: Dataset, relative_path: Path, root: Path) -> list[str]:
    """Return each image's path relative to `root`, prefixed with its flight if the file is missing."""
    directories = [
        name for name in relative_path.parent.parts if name.lower() not in (*LABEL_DIRECTORY_NAMES, "gt")
    ]
    flight = "/".join(directories) or (relative_path.name if dataset.path.is_dir() else relative_path.stem)
    flight_directory = root / flight
    directory = (
        dataset.image_directory
        if dataset.image_directory and dataset.image_directory.is_relative_to(flight_directory)
        else flight_directory
    )
    try:
        paths = locate_images(replace(dataset, image_directory=directory))
    except ImagesNotFoundError:
        logger.debug("No images of %s in %s; using the listed names", dataset.path, directory, exc_info=True)
    else:
        return [Path(os.path.relpath(path, root)).as_posix() for path in paths]
    return [
        image.name if "/" in image.name else f"{flight}/{image.name or image.id}" for image in dataset.images
    ]
