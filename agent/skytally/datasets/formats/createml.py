"""CreateML JSON: a list of images whose boxes are a centre and a size in pixels.

Roboflow writes one file per partition, and LabelImg one per image.
"""

from collections.abc import Set

from msgspec import Struct, field

from skytally.datasets.builder import (
    PREDICTIONS_MESSAGE,
    DatasetBuilder,
    PredictionsAsLabelsError,
    assign_ids_from_names,
    normalize_image_name,
    remove_image_suffix,
)
from skytally.datasets.dataset import Dataset, LabelledImage
from skytally.datasets.formats.shapes import cxcywh_to_xyxy
from skytally.datasets.parsing import JsonFile, error_context


class _CreateMlCoordinates(Struct, gc=False):
    x: float
    y: float
    width: float
    height: float


class _CreateMlObject(Struct):
    label: str
    coordinates: _CreateMlCoordinates
    confidence: float = 1
    score: float = 1


class _CreateMlEntry(Struct):
    image: str = ""
    imagefilename: str = ""
    image_filename: str = field(default="", name="imageFilename")
    annotations: list[_CreateMlObject] | None = None
    annotation: list[_CreateMlObject] | None = None

    @property
    def name(self) -> str:
        return normalize_image_name(self.image or self.imagefilename or self.image_filename)


def is_entry(keys: Set[str]) -> bool:
    """Return whether an object with `keys` is a CreateML image. A Label Studio task has `data`."""
    has_name = bool(keys & {"image", "imagefilename", "imageFilename"})
    return has_name and bool(keys & {"annotations", "annotation"}) and "data" not in keys


def is_single_image_file(file: JsonFile) -> bool:
    """Return whether `file` lists one image and is named after it."""
    entries = file.decode(list[_CreateMlEntry])
    return len(entries) == 1 and remove_image_suffix(entries[0].name).casefold() == file.path.stem.casefold()


def read_dataset(file: JsonFile, builder: DatasetBuilder) -> Dataset:
    """Read a CreateML `file`. See `read_images`."""
    images = read_images(file, builder)
    builder.count_unlisted_images(None, len(images))
    return builder.build_dataset("CreateML", assign_ids_from_names(images), {})


def read_images(file: JsonFile, builder: DatasetBuilder) -> list[LabelledImage]:
    """Read the images of `file`. Raises PredictionsAsLabelsError if an object has a score."""
    images: dict[str, LabelledImage] = {}
    for index, entry in enumerate(file.decode(list[_CreateMlEntry])):
        location = f"{file.path}, image [{index}]"
        with error_context(location):
            if not entry.name or (entry.annotations is None and entry.annotation is None):
                raise ValueError("it needs `image` and `annotations`")
            if entry.name in images:
                raise ValueError(f"{entry.name} is listed twice")
            image = images[entry.name] = LabelledImage(id="", name=entry.name)
            for labelled in entry.annotations or entry.annotation or []:
                if labelled.confidence != 1 or labelled.score != 1:
                    raise PredictionsAsLabelsError(f"{location}: it has a score: {PREDICTIONS_MESSAGE}")
                box = labelled.coordinates
                xyxy = cxcywh_to_xyxy(box.x, box.y, box.width, box.height)
                image.boxes.append(builder.create_box(labelled.label, xyxy))
    return list(images.values())
