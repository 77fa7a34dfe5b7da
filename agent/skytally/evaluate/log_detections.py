"""Detections from a flight log: the logged candidates of every frame that the labels cover.

An object labelled in an unreadable frame is a false negative, as it is in flight.
"""

from collections.abc import Mapping
from dataclasses import replace

from skytally.audit.log_verifier import LogVerifier
from skytally.common.errors import InputError
from skytally.common.progress import ProgressCallback
from skytally.datasets.builder import remove_unlisted_note
from skytally.datasets.dataset import Dataset
from skytally.datasets.log_frames import LoggedFrames, LoggedLabelIndex
from skytally.datasets.settings import UnlistedImages
from skytally.evaluate.join import DetectionSet, build_frame_batch
from skytally.metrics.boxes import Detections
from skytally.metrics.frame_batch import concatenate_detections
from skytally.schema.records import LEG_SPAN, EndRecord, Event, Frame


def read_log_detections(
    verifier: LogVerifier,
    dataset: Dataset,
    class_map: Mapping[str, str],
    progress: ProgressCallback,
    unlisted_images: UnlistedImages | None = None,
) -> DetectionSet:
    """Join the candidates in the records of `verifier` with the labels of `dataset`.

    Raises InputError if no logged frame is labelled, or if `class_map` merges logged classes.
    """
    flight_directory, header = verifier.directory, verifier.header
    record_types = (Frame, Event, EndRecord)
    records = [
        record
        for record in progress(verifier.iter_verified_records(), None, "Reading the log")
        if isinstance(record, record_types)
    ]
    frames = [record for record in records if isinstance(record, Frame)]
    if not frames:
        raise InputError(f"{flight_directory}: the flight logged no frame")

    logged_frames = LoggedFrames(records)
    label_index = LoggedLabelIndex(dataset, logged_frames, unlisted_images)
    label_index.validate_orientation(frames)
    whole_frames = [record for record in frames if record.region is None]
    labelled_frames = [
        (record, image)
        for record in whole_frames
        if (image := label_index.get_frame_labels(record.name, record.frame, record.size))
    ]
    unlabelled_count = len(whole_frames) - len(labelled_frames)
    labelled_frames = sorted(
        [*labelled_frames, *label_index.unreadable_frames.values()], key=lambda entry: entry[0].frame
    )
    if not labelled_frames:
        raise InputError(f"{dataset.path}: it labels none of the frames in {flight_directory}")

    notes = list(label_index.notes)
    if verifier.no_verdict_reason:
        notes.append(f"{verifier.no_verdict_reason} See --trust, and `skytally audit`.")
    if unlabelled_count:
        notes.append(f"{unlabelled_count:,} frames of the flight are not labelled and are excluded.")
    if partial_count := len(frames) - len(whole_frames):
        notes.append(f"{partial_count:,} frames are excluded: only some of their tiles were processed.")
    if skipped_count := sum(record.skipped for record in frames):
        notes.append(f"{skipped_count:,} frames were skipped, and no metric counts their objects.")
    # Any other gap in the first leg's frame numbers is a lost record. Later legs start at an offset.
    frame_numbers = {
        number
        for number in (*logged_frames.unreadable_frames, *(record.frame for record in frames))
        if number < LEG_SPAN
    }
    span = max(frame_numbers, default=0) - min(frame_numbers, default=1) + 1
    first_leg_skipped_count = sum(record.skipped for record in frames[1:] if record.frame < LEG_SPAN)
    if (missing_count := span - len(frame_numbers) - first_leg_skipped_count) > 0:
        notes.append(
            f"{missing_count:,} frames are missing from the log, and no metric counts their objects."
        )
    if not any(isinstance(record, EndRecord) for record in records):
        notes.append(
            f"{flight_directory}: the log has no end record. `skytally audit` reports what is missing."
        )
    dataset = replace(
        dataset, images=[image for _, image in labelled_frames], notes=remove_unlisted_note(dataset.notes)
    )
    classes = [class_map.get(name, name) for name in header.classes]
    if len(set(classes)) < len(classes):
        raise InputError(
            f"{flight_directory}: --map cannot merge classes that were logged with separate thresholds"
        )
    detections, image_indices = concatenate_detections(
        [Detections.from_candidates(frame.candidates) for frame, _ in labelled_frames]
    )
    return DetectionSet(
        dataset=dataset,
        batch=build_frame_batch(dataset, detections, image_indices, classes),
        classes=classes,
        source=f"flight {header.flight_id}",
        notes=notes,
        min_score=header.pipeline.floor,
        unlabelled_frame_count=unlabelled_count,
    )
