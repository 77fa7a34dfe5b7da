"""Measures a whole run on this machine, for a report that users can share.

- The run publishes and uploads nothing, and its log is deleted.
- The report has no host name, path, address or position.
"""

import os
import platform
import resource
import sys
import tempfile
import time
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import cv2
from msgspec import Struct

from skytally import __version__
from skytally.common.errors import CheckFailedError
from skytally.detector.runtime import count_cores
from skytally.flightlog.reader import read_records
from skytally.onboard import system
from skytally.onboard.agent import ReportCallback
from skytally.onboard.run_context import RunContext
from skytally.onboard.runner import run_agent
from skytally.onboard.settings import RunSettings
from skytally.schema.records import Frame
from skytally.schema.summary import Health

MIN_FRAME_COUNT = 6
"""Two frames in each third of the run."""


class BoardReport(Struct, kw_only=True):
    """The result of `measure_board`. The field names are the keys of the `--json` output."""

    board: str
    system: str
    cores: int
    memory_mb: int
    versions: dict[str, str]
    model_sha256: str
    preprocessing: str
    tile_px: int | None
    provider: str
    source: str
    """`camera`, which limits the frame rate; `recording`; or `simulator`, whose rendering is included."""
    frame_size: tuple[int, int]
    frames: int
    duration_s: float
    frames_per_s: float
    first_third_frames_per_s: float
    last_third_frames_per_s: float
    """Lower than in the first third if the board throttles as it heats up."""
    peak_memory_mb: int
    max_temperature_c: float | None
    throttled: bool | None


class _TimedRun:
    """A `RunObserver` that keeps each health report, and requests a stop `duration_s` after start-up."""

    def __init__(self, duration_s: float) -> None:
        self.context: RunContext | None = None
        self.health_reports: list[Health] = []
        self._duration_s, self._deadline_s = duration_s, float("inf")

    def begin_run(self, context: RunContext) -> ReportCallback:
        self.context, self._deadline_s = context, time.monotonic() + self._duration_s
        return lambda _summary, health: self.health_reports.append(health)

    def show_note(self, text: str) -> None:
        """Ignore `text`: notes concern the upload and deletion of flights."""

    def is_stop_requested(self) -> bool:
        return time.monotonic() >= self._deadline_s


def measure_board(settings: RunSettings, duration_s: float) -> BoardReport:
    """Run the agent with `settings` for `duration_s` seconds, or until the source ends.

    Raises InputError for invalid settings, and CheckFailedError below `MIN_FRAME_COUNT` frames.
    """
    run = _TimedRun(duration_s)
    # Beside the real logs, so that the same disk is measured.
    disk_directory = next(path for path in settings.log_dir.absolute().parents if path.is_dir())
    with tempfile.TemporaryDirectory(prefix="skytally-benchmark-", dir=disk_directory) as directory:
        offline_settings = replace(
            settings,
            log_dir=Path(directory, "flights"),
            key=Path(directory, "key"),
            link=None,
            autopilot=None,
            upload_to=None,
            reference_position=None,
            reuse_reference=None,
        )
        (flight,) = run_agent(offline_settings, run.is_stop_requested, run)
        peak_memory_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (
            20 if sys.platform == "darwin" else 10
        )
        frames = [
            (record.t_s, record.size)
            for record in read_records(flight.directory)
            if isinstance(record, Frame)
        ]
    if len(frames) < MIN_FRAME_COUNT:
        cause = flight.health.camera_fault or "Give a longer --duration-s or --source."
        raise CheckFailedError(
            f"{len(frames)} frames were processed, but {MIN_FRAME_COUNT} are needed. {cause}"
        )
    assert run.context is not None
    header, source = run.context.header, run.context.source
    times_s, third = [time_s for time_s, _ in frames], len(frames) // 3
    health_reports = [*run.health_reports, flight.health]
    return BoardReport(
        board=system.read_board_name(),
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        cores=count_cores(),
        memory_mb=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20,
        versions=_list_versions(),
        model_sha256=header.pipeline.model_sha256,
        preprocessing=header.pipeline.preprocessing,
        tile_px=header.pipeline.tiling.size_px if header.pipeline.tiling else None,
        provider=header.provider,
        source="simulator" if source.simulated else "camera" if source.live else "recording",
        frame_size=frames[-1][1],
        frames=len(frames),
        duration_s=round(times_s[-1] - times_s[0], 1),
        frames_per_s=_compute_frame_rate(times_s),
        first_third_frames_per_s=_compute_frame_rate(times_s[: third + 1]),
        last_third_frames_per_s=_compute_frame_rate(times_s[-third - 1 :]),
        peak_memory_mb=peak_memory_mb,
        max_temperature_c=max(
            (h.temperature_c for h in health_reports if h.temperature_c is not None), default=None
        ),
        throttled=max((h.throttled for h in health_reports if h.throttled is not None), default=None),
    )


def _compute_frame_rate(times_s: list[float]) -> float:
    return round((len(times_s) - 1) / max(times_s[-1] - times_s[0], 0.001), 2)


def _list_versions() -> dict[str, str]:
    runtimes = metadata.packages_distributions()["onnxruntime"]
    return {"skytally": __version__, "python": platform.python_version(), "opencv": cv2.__version__} | {
        name: metadata.version(name) for name in (*runtimes, "numpy", "av")
    }
