"""Collect the finds that the crew confirmed, with which a flight's report begins."""

from dataclasses import dataclass

from skytally.audit.report_data import ReportData
from skytally.camera.images import decode_jpeg
from skytally.reports.gallery import AnnotatedCrop, BoxOverlay, GalleryEntry, GalleryFrame, build_gallery
from skytally.schema.records import Find, Review
from skytally.tracking.flight_contents import FindHistory


@dataclass(frozen=True)
class ConfirmedFind:
    """A find, its confirmation and its image."""

    history: FindHistory
    review: Review
    jpeg: bytes | None
    """The find's own crop."""
    spot_check_crop: AnnotatedCrop | None
    """For a find without a crop, such as a person whom the crew marked after landing."""


def list_confirmed_finds(data: ReportData) -> list[ConfirmedFind]:
    """Return every confirmed find in chronological order."""
    confirmed_finds = []
    for find_number, history in data.finds.items():
        if data.get_decision(find_number) == "confirmed":
            jpeg = data.read_image(history.latest_crop_name)
            crop = None if jpeg else _crop_spot_check(data, history.latest)
            confirmed_finds.append(ConfirmedFind(history, data.reviews[find_number], jpeg, crop))
    return sorted(confirmed_finds, key=lambda entry: entry.history.first.t_s)


def _crop_spot_check(data: ReportData, find: Find) -> AnnotatedCrop | None:
    """Crop `find` from the spot check of its frame, or return None if that has no verified image."""
    spot_check = data.spot_checks.get(find.frame)
    image = decode_jpeg(data.read_image(spot_check.picture)) if spot_check else None
    if image is None:
        return None
    overlay = BoxOverlay(find.xyxy, "false-negative" if find.score is None else "true-positive", find.name)
    frame = GalleryFrame(image, [overlay], f"from the spot check of frame {find.frame}")
    return build_gallery([GalleryEntry(find.frame, find.xyxy, "")], lambda _frame_number: frame)[0]
