"""Merge a label file into a flight's record stream, without modifying the log.

- A file that labels every frame gives exact counts, as it would have in flight.
- Otherwise only spot-check frames enter the estimates. The other labelled frames are not a random sample,
  and are counted separately.
- Every labelled object in a corrupt frame is a false negative.
- The file overrides the crew's labels on the frames that it covers.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from skytally.common.errors import InputError
from skytally.datasets.builder import remove_image_suffix
from skytally.datasets.class_scope import compute_class_scope
from skytally.datasets.dataset import Dataset, LabelledImage
from skytally.datasets.log_frames import LoggedFrames, LoggedLabelIndex
from skytally.datasets.lookup import get_reader_notes, mark_unlisted_frames
from skytally.datasets.reader import read_labels
from skytally.datasets.settings import LabelFormat, UnlistedImages
from skytally.flightlog.reader import read_records
from skytally.schema.records import AnyRecord, FlightHeader, Frame, Label, SpotCheckRequest

_EXPORTED_NAME_PATTERN = re.compile(r"(?:^|/)(?:[0-9]{6}_[^/]{1,120}|([^/]{1,120})/\1)_[0-9]{6,}$")


class LabelOverlay:
    """A label file joined to one flight's frames. It labels either the source footage or stored images."""

    def __init__(
        self,
        path: Path,
        class_map: Mapping[str, str],
        directory: Path,
        header: FlightHeader,
        unlisted_images: UnlistedImages | None = None,
        label_format: LabelFormat | None = None,
    ) -> None:
        """Read `path` for the flight in `directory`. Raise InputError if it labels another flight."""
        dataset = read_labels(path, class_map={**header.class_map, **class_map}, label_format=label_format)
        scope = compute_class_scope(dataset, header.classes, classes_selected=True)
        self.file_name = path.name
        self.unscored_classes = scope.unscored
        self.notes = [*get_reader_notes(dataset, unlisted_images), *scope.notes]
        logged_frames = LoggedFrames(read_records(directory))
        self._spot_check_images = logged_frames.spot_check_images
        source_names = set(logged_frames.image_names.values())
        self._stored_labels = _index_stored_image_labels(dataset, header.flight_id, source_names)
        if unknown_frames := self._stored_labels.keys() - self._spot_check_images.keys():
            raise InputError(
                f"{path}: flight {header.flight_id} stored no image of frame {min(unknown_frames)}"
            )
        self._footage_labels = (
            None if self._stored_labels else LoggedLabelIndex(dataset, logged_frames, unlisted_images)
        )
        self._corrupt_frames_by_seq = self._footage_labels.unreadable_frames if self._footage_labels else {}
        self._labelled_frames: set[int] = set()
        if self._footage_labels:
            self._footage_labels.validate_orientation(read_records(directory))
            self.notes += self._footage_labels.notes
            self.omits_empty_frames = self._footage_labels.omits_empty_frames
        else:
            self.omits_empty_frames = self._resolve_unlisted_images(dataset, logged_frames, unlisted_images)
        frames = (
            record for record in read_records(directory) if isinstance(record, Frame) and not record.region
        )
        self.covers_all_frames = all(map(self._find_labels, frames))

    @property
    def labelled_frame_count(self) -> int:
        """The number of frames that `merge_labels` has labelled so far."""
        return len(self._labelled_frames)

    def merge_labels(self, record: AnyRecord) -> Iterator[AnyRecord]:
        """Yield the records that replace `record` once the file's labels are applied."""
        if isinstance(record, Frame) and not record.region and (image := self._find_labels(record)):
            yield from self._build_labelled_records(record, image)
        elif not (isinstance(record, SpotCheckRequest | Label) and record.frame in self._labelled_frames):
            yield record
        if record.seq in self._corrupt_frames_by_seq:
            yield from self._build_labelled_records(*self._corrupt_frames_by_seq[record.seq])

    def _resolve_unlisted_images(
        self, dataset: Dataset, logged_frames: LoggedFrames, mode: UnlistedImages | None
    ) -> bool:
        """Apply `mode` to the unlabelled stored images. Return whether the file omits empty images."""
        unlisted_frames = {
            frame for frame, image_name in logged_frames.spot_check_images.items() if image_name
        }
        unlisted_frames -= {*logged_frames.labelled_frames, *self._stored_labels}
        if mode == "empty":
            self._stored_labels |= {frame: LabelledImage(id=frame, frame=frame) for frame in unlisted_frames}
        if mode:
            return False
        row_by_frame = {frame: row for row, frame in enumerate(self._stored_labels)}
        frame_numbers = sorted({*row_by_frame, *unlisted_frames})
        flight_dataset = dataclasses.replace(dataset, images=list(self._stored_labels.values()))
        return mark_unlisted_frames(flight_dataset, row_by_frame, frame_numbers).omitted_frame_count > 0

    def _build_labelled_records(self, frame: Frame, image: LabelledImage) -> tuple[AnyRecord, ...]:
        self._labelled_frames.add(frame.frame)
        label = Label(
            frame=frame.frame, marks=image.label_boxes, by=self.file_name, final=True, t_s=frame.t_s
        )
        if frame.reference_pass is not None:
            if frame.frame not in self._spot_check_images:
                return (frame,)
        elif self.covers_all_frames:
            frame = replace(frame, chance=1.0)
        elif frame.frame not in self._spot_check_images:
            return frame, replace(label, candidates=frame.candidates)
        return frame, SpotCheckRequest.from_frame(frame, self._spot_check_images.get(frame.frame)), label

    def _find_labels(self, frame: Frame) -> LabelledImage | None:
        if self._footage_labels:
            return self._footage_labels.get_frame_labels(frame.name, frame.frame, frame.size)
        image = self._stored_labels.get(frame.frame)
        return None if image is None else image.scale_to_size(frame.size)


def _index_stored_image_labels(
    dataset: Dataset, flight_id: str, source_names: set[str]
) -> dict[int, LabelledImage]:
    """Return, by frame number, the labels of the flight's stored images under their log or export names.

    Return an empty dict if `dataset` labels the source footage, that is, any file in `source_names`.
    """
    if {Path(image.name).stem for image in dataset.images} & {Path(name).stem for name in source_names}:
        return {}
    name_pattern = re.compile(
        rf"(?:[0-9a-f]{{8}}-)?(?:check-|(?:[0-9]{{6}}_)?{re.escape(flight_id)}_)([0-9]{{1,18}})"
    )
    labels: dict[int, LabelledImage] = {}
    for image in dataset.images:
        if name_match := name_pattern.fullmatch(remove_image_suffix(image.name).rpartition("/")[2]):
            frame = int(name_match[1])
            if labels.setdefault(frame, image) is not image:
                raise InputError(
                    f"{dataset.path}: both {labels[frame]} and {image} could be frame {name_match[1]}"
                )
    if not labels and all(
        _EXPORTED_NAME_PATTERN.search(remove_image_suffix(image.name)) for image in dataset.images
    ):
        raise InputError(f"{dataset.path}: it labels the images of other flights than {flight_id}")
    return labels
