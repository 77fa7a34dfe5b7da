"""The structs of reference passes and target injection that records and summaries contain."""

from typing import Literal

from msgspec import Struct

REGION_GRID_SIZE = 3
"""A frame is divided into this many rows and columns of regions, which are listed in row-major order."""

Condition = Literal["blur", "contrast", "noise", "palette", "ground_sample_distance"]
ReferenceState = Literal["none", "flying", "unlabelled", "measuring", "valid", "withdrawn"]
"""- `none`: no reference pass has been flown.
- `flying`: a pass is in progress, and no earlier one gives an estimate.
- `unlabelled`: too few of the pass's frames have a labelled subject.
- `measuring`: the search has not been compared with the pass yet, or the comparisons have stopped.
- `valid`: there is an expected recall.
- `withdrawn`: the conditions differ from those of the pass, or false positives are over their limit.
"""


class ConditionChange(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The imaging conditions of the search, relative to those of a reference pass."""

    extra_blur_px: tuple[float, float] = (0.0, 0.0)
    """The standard deviation of the additional Gaussian blur, horizontally and vertically."""
    blur_ratio: float = 1.0
    """The ratio of edge widths, along the axis on which it is furthest from 1."""
    contrast_ratio: float = 1.0
    noise_ratio: float = 1.0
    is_inverted: bool = False
    """The palette's polarity is reversed, as between white-hot and black-hot."""
    is_recoloured: bool = False
    """The palette has changed between grey and colour."""
    ground_sample_ratio: float = 1.0
    """The ratio of metres per pixel at the image centre. It is 1 if the height is unknown."""


class TargetCounts(Struct, frozen=True, array_like=True):
    """How many of `total` subjects or injected targets the detector found."""

    found: int = 0
    total: int = 0


class InjectionTotals(Struct, kw_only=True, omit_defaults=True):
    """The sufficient statistics of the injections of one reference pass. Dictionaries are by class name."""

    compared_frames: int = 0
    """The number of search frames whose conditions were compared with those of the pass."""
    changed_frames: dict[Condition, int] = {}
    """The number of those in which each condition was out of tolerance."""
    current_changes: list[Condition] = []
    """The conditions that were out of tolerance in the last one."""
    monitored_frames: int = 0
    unmonitored_frames: int = 0
    """The numbers of search frames that came soon after a comparison, and of those that came long after."""
    search_frames: dict[str, int] = {}
    """The number of search frames into which targets were injected."""
    regions: dict[str, list[TargetCounts]] = {}
    """The targets in search frames, by frame region."""
    recent: dict[str, list[TargetCounts]] = {}
    """The targets in each of the last few search frames."""
    control: dict[str, TargetCounts] = {}
    """The targets in the pass's own frames."""
    control_frames: dict[str, int] = {}
    example_picture: str | None = None


class ReferenceStatus(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The state of a flight's reference passes."""

    state: ReferenceState = "none"
    advice: str = ""
    """What the crew should do next, for display. Empty if nothing is required."""
    is_flying: bool = False
    """A pass is in progress. Until it is labelled, the other fields may describe an earlier one."""
    number: int | None = None
    """The pass that the other fields describe."""
    reused_from: str = ""
    """The ID of the earlier flight that flew the pass, if this one did not."""
    picked_frames: int = 0
    labelled_frames: int = 0
    subjects: dict[str, int] = {}
    """A lower bound on the number of distinct subjects, by class name: the most in any one frame."""
    injected_frames: int = 0
    changed_conditions: list[Condition] = []
    """Why the estimate is withdrawn."""
    disagreements: dict[str, str] = {}
    """A sentence for display, for each class whose real subjects in spot checks contradict the pass."""
    regions: dict[str, list[TargetCounts]] = {}
    """The injected targets of each class, by frame region."""
    example_picture: str | None = None
    """The file name of the latest stored image of an injected frame."""
