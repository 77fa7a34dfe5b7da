"""Run a detector over a source on worker threads, so that reading, inference and the consumer overlap.

- Results keep the source's order. An exception takes the position of the item that caused it.
- One thread decodes while the others run inference. A live source is read only when a worker is free, so no
  frame becomes stale in a queue.
- At most one frame per thread exists, plus one held by the consumer. Frames are large, so a slow consumer
  applies backpressure to the source.
"""

import itertools
import logging
import queue
import threading
import time
from collections.abc import Generator, Iterable
from typing import Generic, TypeAlias, TypeVar

from skytally.camera.source import CapturedFrame, CorruptFrame, NoSignal
from skytally.detector.detector import Detector
from skytally.metrics.boxes import Detections

logger = logging.getLogger(__name__)

ItemT = TypeVar("ItemT", bound=CapturedFrame | CorruptFrame | NoSignal)


class EndOfStream:
    """Marks that the source has no more items."""


InferenceResult: TypeAlias = tuple[ItemT, Detections | None] | Exception | EndOfStream
"""An item and its detections (None if it has no image). An exception or the end marker is the last result."""


def detect_all(
    detector: Detector, items: Iterable[ItemT], live: bool = False
) -> Generator[tuple[ItemT, Detections | None], None, None]:
    """Yield each of `items` with its detections, blocking with no timeout.

    Re-raises an exception from the source or the detector. Closing the generator stops the worker threads.
    """
    pool = InferencePool(detector, items, live)
    try:
        while isinstance(result := pool.get_result(), tuple):
            yield result
        if isinstance(result, Exception):
            raise result
    finally:
        pool.stop()


class InferencePool(Generic[ItemT]):
    """Worker threads that each read an item and then run inference on it, while it is in their CPU cache."""

    def __init__(self, detector: Detector, items: Iterable[ItemT], live: bool) -> None:
        thread_count = detector.workers if live else max(2, detector.workers)
        self._detector = detector
        self._items = iter(items)
        self._read_lock = threading.Lock()
        self._sequence_numbers = itertools.count()
        self._inference_permits = threading.Semaphore(detector.workers)
        self._frame_permits = threading.Semaphore(thread_count + 1)
        self._completed: queue.Queue[tuple[int, InferenceResult[ItemT]]] = queue.Queue()
        self._reorder_buffer: dict[int, InferenceResult[ItemT]] = {}
        self._next_sequence = 0
        self._consumer_holds_frame = False
        self._stopped = False
        self._threads = [
            threading.Thread(target=self._run_worker, name="detector", daemon=True)
            for _ in range(thread_count)
        ]
        for thread in self._threads:
            thread.start()

    def get_result(self, timeout_s: float | None = None) -> InferenceResult[ItemT] | None:
        """Return the next result, or None if it is not ready within `timeout_s`.

        Each call releases the previous result's frame, which allows a worker to read another.
        """
        if self._consumer_holds_frame:
            self._consumer_holds_frame = False
            self._frame_permits.release()
        while self._next_sequence not in self._reorder_buffer:
            try:
                sequence, result = self._completed.get(timeout=timeout_s)
            except queue.Empty:
                return None
            self._reorder_buffer[sequence] = result
        self._next_sequence += 1
        self._consumer_holds_frame = True
        return self._reorder_buffer.pop(self._next_sequence - 1)

    def stop(self, timeout_s: float | None = None) -> bool:
        """Stop the threads and return whether all exited within `timeout_s`.

        A thread can hang in the camera driver or in the model.
        """
        self._stopped = True
        self._frame_permits.release(len(self._threads))
        start_s = time.monotonic()
        for thread in self._threads:
            thread.join(None if timeout_s is None else start_s + timeout_s - time.monotonic())
        return not any(thread.is_alive() for thread in self._threads)

    def _run_worker(self) -> None:
        while self._frame_permits.acquire() and not self._stopped:
            self._completed.put(self._process_next_item())

    def _process_next_item(self) -> tuple[int, InferenceResult[ItemT]]:
        try:
            with self._read_lock:
                sequence = next(self._sequence_numbers)
                item = None if self._stopped else next(self._items, None)
            if item is None:
                self._stopped = True
                return sequence, EndOfStream()
            if not isinstance(item, CapturedFrame):
                return sequence, (item, None)
            with self._inference_permits:
                return sequence, (item, self._detector.detect(item.pixels, item.windows))
        except Exception as error:
            # DEBUG, because the consumer receives the exception and reports it.
            logger.debug("Inference worker failed at item %d", sequence, exc_info=True)
            self._stopped = True
            return sequence, error
