"""What a run needs in order to resume a recording: the identity of its files, and how far it got."""

import logging
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from skytally.camera.directory import VIDEO_SUFFIXES
from skytally.camera.images import IMAGE_SUFFIXES
from skytally.common.files import compute_sha256
from skytally.onboard.settings import RunSettings
from skytally.schema.records import AnyRecord, Event, Frame, TrackPoint

logger = logging.getLogger(__name__)

_TELEMETRY_SUFFIXES = frozenset({".srt", ".tlog"})
_RECORDING_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES | _TELEMETRY_SUFFIXES


class RecordingProgress:
    """Reduces the records of a recording's earlier legs. It retains the frames of the last `history_s`."""

    def __init__(self, history_s: float) -> None:
        self.frame_number = 0
        """The last frame that was processed or unreadable; 0 if there is none."""
        self.skipped_count = 0
        self.track_frame_number = 0
        """The last frame that a track point accounts for."""
        self.recent_frames: deque[Frame] = deque()
        self._history_s = history_s

    def add_record(self, record: AnyRecord) -> None:
        if isinstance(record, Event) and record.kind == "corrupt_frame":
            self.frame_number += 1
        elif isinstance(record, TrackPoint) and record.view:
            self.track_frame_number = record.view.frame
        elif isinstance(record, Frame):
            self.frame_number = record.frame
            self.skipped_count += record.skipped
            self.recent_frames.append(record)
            while self.recent_frames[0].at_s < record.at_s - self._history_s:
                self.recent_frames.popleft()


def compute_input_digest(settings: RunSettings) -> str:
    """Return a digest of the names, sizes and change times of the files that a recording's run reads.

    It also covers the settings that affect the result but are not in the flight's header.
    """
    lines = [repr((settings.label_format, settings.reuse_reference))]
    for path in _iter_input_paths(settings):
        try:
            status = path.stat()
        except OSError:
            logger.debug("Cannot read the status of %r", path, exc_info=True)
        else:
            lines.append(repr((path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)))
    return compute_sha256("\n".join(sorted(lines)).encode())


def _iter_input_paths(settings: RunSettings) -> Iterator[Path]:
    source = Path(settings.source)
    if source.is_dir():
        yield from (path for path in source.iterdir() if path.suffix.lower() in _RECORDING_SUFFIXES)
    else:
        yield source
        for suffix in _TELEMETRY_SUFFIXES:
            yield from (source.with_suffix(suffix), source.with_suffix(suffix.upper()))
    telemetry_path = Path(settings.telemetry) if settings.telemetry else None
    for path in filter(None, (telemetry_path, settings.labels, settings.terrain)):
        if path.is_file():
            yield path
        for directory, subdirectories, names in os.walk(path):
            # The run's own log may be inside a label directory.
            if Path(directory).resolve() == settings.log_dir.resolve():
                subdirectories.clear()
            yield from (Path(directory, name) for name in names)
