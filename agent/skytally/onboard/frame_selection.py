"""Chooses the frames that a run reads: all of them, those for `--looks`, or those after an interruption."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import cast

from skytally.camera.source import CapturedFrame, CorruptFrame, SeekableSource
from skytally.onboard.look_selector import LookSelector
from skytally.onboard.run_context import RunContext
from skytally.tracking.registration import build_camera_motion, extract_features, register_features


def select_frames(context: RunContext, after_number: int = 0) -> Iterable[CapturedFrame | CorruptFrame]:
    """Return the frames to process of the recording or unpaced simulation, after frame `after_number`."""
    source, first_number = cast(SeekableSource, context.source), max(after_number, 1)
    look_count = context.settings.looks
    if not (look_count or after_number):
        return cast(Iterable[CapturedFrame | CorruptFrame], source)
    items = (
        LookSelector(context, source, look_count, first_number)
        if look_count
        else source.read_frames(count(first_number))
    )
    # The next frame's skipped count, pause and motion are relative to `after_number`, so it is read too.
    return islice(items, 1, None) if after_number else items


def read_logged_frames(context: RunContext, numbers: Sequence[int]) -> Iterator[CapturedFrame]:
    """Yield the readable frames with the ascending `numbers`, and their motion if `--looks` is set."""
    previous_features = None
    for item in cast(SeekableSource, context.source).read_frames(numbers) if numbers else ():
        if isinstance(item, CapturedFrame):
            features = extract_features(item.pixels) if context.settings.looks else None
            registration = previous_features and features and register_features(previous_features, features)
            yield replace(item, motion=build_camera_motion([registration], item.size))
            previous_features = features
