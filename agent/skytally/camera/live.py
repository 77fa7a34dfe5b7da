"""A live camera source, which yields the latest frame or the reason why there is no signal.

- A thread drains the camera continuously, so a slow detector skips frames instead of accumulating latency.
- Signal loss is detected by elapsed time, not by the driver, whose reads may block indefinitely.
- A uniform or repeated image counts as no signal, and is never passed to the model.
- Every outage is yielded at least once, including one that ended while the consumer was busy.
- Outage reasons are shown to the crew and quoted in the manual, so they are in plain language.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skytally.camera.drivers import STREAM_TIMEOUT_S, CameraDriver, RawPixels
from skytally.camera.images import convert_to_image
from skytally.camera.source import CapturedFrame, NoSignal
from skytally.common.errors import SkytallyError
from skytally.common.pixels import YuvImage
from skytally.schema.pose import CameraModel

logger = logging.getLogger(__name__)

_NO_SIGNAL_INTERVAL_S = 0.2
_CLOSE_TIMEOUT_S = 0.5
_MAX_HUNG_READERS = 8
_COMPARISON_STEP_PX = 37


@dataclass(frozen=True)
class CameraTimeouts:
    no_signal_s: float = 1.5
    """Time without a new frame until signal loss is reported. It exceeds both a thermal camera's shutter
    calibration and the frame interval at 1 frame/s."""
    retry_s: float = 0.5
    """Delay before a failed connection is reopened."""
    hang_s: float = 2 * STREAM_TIMEOUT_S + 2
    """Time without a new frame until a connection is abandoned, because the driver's timeouts have failed."""


@dataclass
class _ReaderState:
    """The state of one thread that connects to the camera and reads from it."""

    thread: threading.Thread = field(init=False)
    connected_s: float = field(default_factory=time.monotonic)
    """The start of the latest connection attempt."""
    cancelled: bool = False


class LiveCamera:
    """A source that reads from `driver` and reconnects after any failure. `name` must hold no password."""

    live = True
    simulated = False
    length: int | None = None
    lens: CameraModel | None = None

    def __init__(self, name: str, driver: CameraDriver, timeouts: CameraTimeouts | None = None) -> None:
        self.name = name
        self._driver = driver
        self._timeouts = timeouts or CameraTimeouts()
        self._condition = threading.Condition()
        self._closed = threading.Event()
        self._readers: list[_ReaderState] = []
        self._latest_frame: CapturedFrame | None = None
        self._unreported_outage: NoSignal | None = None
        self._frame_count = 0
        self._last_frame_s = time.monotonic()
        self._outage_reason = "has given no picture yet"
        self._logged_errors: set[str] = set()
        """The driver errors logged since the last valid frame."""

    def __iter__(self) -> Iterator[CapturedFrame | NoSignal]:
        """Connect and yield items until `close`. Raises SkytallyError if the driver hangs repeatedly."""
        with self._condition:
            self._last_frame_s = time.monotonic()
        last_number = self._frame_count
        outage: NoSignal | None = None
        logger.info("Opening camera %s", self.name)
        while not self._closed.is_set():
            self._ensure_reader()
            item = self._wait_for_item()
            if isinstance(item, CapturedFrame):
                if outage:
                    logger.info(
                        "Camera %s recovered after %.1f s", self.name, item.captured_s - outage.since_s
                    )
                    outage = None
                item, last_number = replace(item, skipped_count=item.number - last_number - 1), item.number
            elif item and not outage:
                logger.warning("No camera signal: %s", item.reason)
                outage = item
            if item is not None:
                yield item

    def get_outage(self) -> NoSignal | None:
        """Return the current outage, or None if the camera has a signal.

        Thread-safe, so that an outage is known even while a slow detector requests no frame for seconds.
        """
        with self._condition:
            if time.monotonic() - self._last_frame_s < self._timeouts.no_signal_s:
                return None
            return NoSignal(f"{self.name} {self._outage_reason}", self._last_frame_s)

    def close(self) -> None:
        self._closed.set()
        for reader in self._readers[-1:]:
            reader.cancelled = True
            reader.thread.join(_CLOSE_TIMEOUT_S)  # a hung read must not delay sealing the flight log

    def _wait_for_item(self) -> CapturedFrame | NoSignal | None:
        with self._condition:
            self._condition.wait_for(lambda: self._latest_frame, _NO_SIGNAL_INTERVAL_S)
            outage, self._unreported_outage = self._unreported_outage, None
            if outage:
                return outage
            frame, self._latest_frame = self._latest_frame, None
            return frame or self.get_outage()

    def _ensure_reader(self) -> None:
        """Start a reader thread if there is none, or if the current one has exceeded `hang_s`."""
        if self._readers:
            current = self._readers[-1]
            idle_s = time.monotonic() - max(current.connected_s, self._last_frame_s)
            if idle_s < self._timeouts.hang_s:
                return
            logger.warning("Camera %s delivered no new frame for %.1f s; reconnecting", self.name, idle_s)
            current.cancelled = True
        hung_readers = [reader for reader in self._readers if reader.thread.is_alive()]
        if len(hung_readers) >= _MAX_HUNG_READERS:  # threads cannot be killed; only a restart frees them
            raise SkytallyError(f"{self.name}: the camera's driver has hung {len(hung_readers)} times")
        reader = _ReaderState()
        reader.thread = threading.Thread(target=self._run_reader, args=(reader,), name="camera", daemon=True)
        reader.thread.start()
        self._readers = [*hung_readers, reader]

    def _run_reader(self, reader: _ReaderState) -> None:
        previous = None  # kept across connections: a frozen encoder sends the same image on each
        while not (reader.cancelled or self._closed.is_set()):
            reader.connected_s = time.monotonic()
            try:
                with closing(self._driver()) as frames:
                    for pixels in frames:
                        if reader.cancelled:
                            return
                        self._handle_frame(pixels, previous)
                        previous = pixels
            except Exception as error:  # a driver may raise any type, and the recovery is always to reconnect
                if reader.cancelled:
                    logger.debug("Cancelled reader of camera %s failed", self.name, exc_info=True)
                else:
                    self._handle_driver_error(error)
            self._closed.wait(self._timeouts.retry_s)

    def _handle_driver_error(self, error: Exception) -> None:
        """Record `error` as the outage reason, and log it once per outage although every retry raises it."""
        if isinstance(error, OSError):
            self._outage_reason = error_key = str(error)
        else:
            self._outage_reason, error_key = f"failed: {error!r}", type(error).__name__
        if error_key not in self._logged_errors:
            self._logged_errors.add(error_key)
            logger.warning("Camera %s %s; reconnecting", self.name, self._outage_reason, exc_info=error)

    def _handle_frame(self, pixels: RawPixels, previous: RawPixels | None) -> None:
        captured_s = time.monotonic()
        planes = _get_planes(pixels)
        if all(_are_pixels_equal(plane, np.broadcast_to(plane[0, 0], plane.shape)) for plane in planes):
            self._outage_reason = "gives a blank picture"
        elif previous is not None and all(map(_are_pixels_equal, planes, _get_planes(previous))):
            self._outage_reason = "is frozen: it repeats one picture"
        else:
            image = pixels if isinstance(pixels, YuvImage) else convert_to_image(pixels)
            with self._condition:
                self._unreported_outage = self._unreported_outage or self.get_outage()
                self._frame_count += 1
                self._latest_frame = CapturedFrame(image, self._frame_count, captured_s)
                self._last_frame_s, self._outage_reason = captured_s, "stopped sending"
                self._logged_errors.clear()
                self._condition.notify()


def _get_planes(pixels: RawPixels) -> tuple[NDArray[Any], ...]:
    return pixels.planes if isinstance(pixels, YuvImage) else (pixels,)


def _are_pixels_equal(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Compare a sparse subsample first: it distinguishes nearly all images without a full comparison."""
    step = _COMPARISON_STEP_PX
    return np.array_equal(first[::step, ::step], second[::step, ::step]) and np.array_equal(first, second)
