"""The table of detector families: the preprocessing, output layout and decoder of each."""

from dataclasses import dataclass
from typing import Final, Literal

from skytally.detector import decode

# STORED VALUES. These strings, the channel orders and the family names identify a pipeline in calibration
# files and flight logs. Changing one, even its spelling, invalidates every calibration that contains it.
CENTERED_LETTERBOX: Final = "centred letterbox"
TOP_LEFT_LETTERBOX: Final = "top-left letterbox"
STRETCH: Final = "stretch"
SHORT_SIDE_800: Final = "short side 800"
GRAYSCALE_IDENTITY: Final = "grey"
STATIC_SIZE_IDENTITY: Final = "to"
DYNAMIC_SIZE_IDENTITY: Final = "within"
_UNIT_RANGE_IDENTITY: Final = "0-1"
_BYTE_RANGE_IDENTITY: Final = "0-255"
_IMAGENET_IDENTITY: Final = "ImageNet mean and std"

ResizeMode = Literal["centred letterbox", "top-left letterbox", "stretch", "short side 800"]
OutputLayout = Literal[
    "columns",
    "multi_head",
    "transposed",
    "objectness",
    "boxes_and_scores",
    "rows",
    "indexed_rows",
    "separate",
    "queries",
    "logits",
    "background_logits",
]
"""The arrangement of a family's output tensors:

- columns: (4 + classes) × anchors
- multi_head: two or more tensors in the `columns` layout
- transposed: anchors × (4 + classes)
- objectness: anchors × (5 + classes)
- boxes_and_scores: anchors × 4, and anchors × classes
- rows: top-k × 6
- indexed_rows: detections × 7, with a batch index in each row instead of a batch axis
- separate: top-k `boxes`, `scores` and `labels`
- queries: queries × (4 + classes)
- logits: queries × 4 boxes, and queries × classes logits
- background_logits: as `logits`, with a last class for the background
"""


@dataclass(frozen=True)
class Normalization:
    """Input normalization: (pixel / `divisor` - `mean`) / `std` for each channel, in channel `order`."""

    channel_order: Literal["RGB", "BGR"]
    identity: str
    """The stored name of this normalization in the pipeline's preprocessing string."""
    divisor: float = 255.0
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)

    def compute_gains_and_offsets(self, channel_count: int) -> list[tuple[float, float]]:
        """Return (gain, offset) for each channel, such that pixel × gain + offset is the normalized value.

        A grayscale model uses `mean` and `std` averaged over the three channels.
        """
        means, stds = (
            (self.mean, self.std) if channel_count == 3 else ([sum(self.mean) / 3], [sum(self.std) / 3])
        )
        return [(1 / self.divisor / std, -mean / std) for mean, std in zip(means, stds, strict=True)]


UNIT_RANGE = Normalization("RGB", _UNIT_RANGE_IDENTITY)
BYTE_RANGE = Normalization("BGR", _BYTE_RANGE_IDENTITY, divisor=1.0)
IMAGENET = Normalization("RGB", _IMAGENET_IDENTITY, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


@dataclass(frozen=True)
class ModelFamily:
    """A group of model exports that share preprocessing and output decoding."""

    name: str
    normalization: Normalization
    resize_mode: ResizeMode
    layout: OutputLayout
    decode: decode.OutputDecoder

    @property
    def has_anchor_output(self) -> bool:
        """Whether the output has a box for every anchor."""
        return self.layout in ("columns", "multi_head", "transposed", "objectness", "boxes_and_scores")

    @property
    def needs_nms(self) -> bool:
        return self.has_anchor_output and self.name != "yolo-one-to-one"

    @property
    def has_top_k_output(self) -> bool:
        """Whether all classes share a fixed number of output rows, which a crowded frame can exceed."""
        return self.layout in ("rows", "indexed_rows", "separate")


FAMILIES = {
    family.name: family
    for family in (
        ModelFamily("yolov8", UNIT_RANGE, CENTERED_LETTERBOX, "columns", decode.decode_yolov8),
        ModelFamily("yolo-one-to-one", UNIT_RANGE, CENTERED_LETTERBOX, "columns", decode.decode_yolov8),
        ModelFamily(
            "yolov8-transposed", UNIT_RANGE, CENTERED_LETTERBOX, "transposed", decode.decode_transposed_yolov8
        ),
        ModelFamily(
            "yolov9-dual", UNIT_RANGE, CENTERED_LETTERBOX, "multi_head", decode.decode_yolov9_main_head
        ),
        ModelFamily(
            "yolo-nas", UNIT_RANGE, CENTERED_LETTERBOX, "boxes_and_scores", decode.decode_boxes_and_scores
        ),
        ModelFamily(
            "yolov7-end2end", UNIT_RANGE, CENTERED_LETTERBOX, "indexed_rows", decode.decode_indexed_rows
        ),
        ModelFamily("yolo-end2end", UNIT_RANGE, CENTERED_LETTERBOX, "rows", decode.decode_xyxy_rows),
        ModelFamily("yolo-nms", UNIT_RANGE, CENTERED_LETTERBOX, "rows", decode.decode_xyxy_rows),
        ModelFamily("yolov5", UNIT_RANGE, CENTERED_LETTERBOX, "objectness", decode.decode_yolov5),
        ModelFamily("yolox", BYTE_RANGE, TOP_LEFT_LETTERBOX, "objectness", decode.decode_yolox),
        ModelFamily("yolox-decoded", BYTE_RANGE, TOP_LEFT_LETTERBOX, "objectness", decode.decode_yolov5),
        ModelFamily("ultralytics-rtdetr", UNIT_RANGE, STRETCH, "queries", decode.decode_query_scores),
        ModelFamily("ultralytics-rtdetr-rows", UNIT_RANGE, STRETCH, "rows", decode.decode_cxcywh_rows),
        ModelFamily("deim", UNIT_RANGE, STRETCH, "separate", decode.decode_separate_outputs),
        ModelFamily("deim-imagenet", IMAGENET, STRETCH, "separate", decode.decode_separate_outputs),
        ModelFamily("rf-detr", IMAGENET, STRETCH, "logits", decode.decode_sigmoid_logits),
        ModelFamily("detr", IMAGENET, SHORT_SIDE_800, "background_logits", decode.decode_softmax_logits),
        ModelFamily("hf-rtdetr", UNIT_RANGE, STRETCH, "logits", decode.decode_sigmoid_logits),
    )
}
FAMILY_ALIASES = {
    "yolo11": "yolov8",
    "yolov10": "yolo-end2end",
    "d-fine": "deim",
    "rfdetr": "rf-detr",
}
