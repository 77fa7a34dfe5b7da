"""Load a model and measure its frame rate for `preflight`, with a timeout on every call into the runtime.

A thread that hangs in the runtime cannot be stopped, so it is a daemon thread and is abandoned.
"""

import queue
import threading
import time
from collections.abc import Iterable

from skytally.camera.source import CapturedFrame, CorruptFrame, NoSignal
from skytally.common.errors import SkytallyError
from skytally.detector.detector import Detector
from skytally.detector.pool import EndOfStream, InferencePool
from skytally.detector.runtime import list_installed_providers
from skytally.detector.settings import DetectorSettings

SPEED_TEST_DURATION_S = 3.0
CPU_TIMEOUT_S = 30.0
ACCELERATOR_TIMEOUT_S = 1200.0  # TensorRT builds its engine during the warm-up


class ModelTimeoutError(SkytallyError):
    """The model did not load, or did not return a result, within its timeout."""


def get_default_model_timeout_s(settings: DetectorSettings) -> float:
    """Return the timeout that allows for an engine build, if `settings` may select an accelerator."""
    is_cpu_only = settings.provider == "cpu" or list_installed_providers() == ["cpu"]
    return CPU_TIMEOUT_S if is_cpu_only else ACCELERATOR_TIMEOUT_S


def load_detector(settings: DetectorSettings, timeout_s: float) -> Detector:
    """Load and warm up a detector. Raise ModelTimeoutError after `timeout_s`, or the detector's error."""
    results: queue.Queue[Detector | Exception] = queue.Queue()

    def run_loader() -> None:
        try:
            results.put(Detector(settings))
        except Exception as error:  # re-raised on the calling thread
            results.put(error)

    threading.Thread(target=run_loader, name="model-loader", daemon=True).start()
    try:
        result = results.get(timeout=timeout_s)
    except queue.Empty:
        raise ModelTimeoutError(f"the model did not load and warm up within {timeout_s:g} s") from None
    if isinstance(result, Exception):
        raise result
    return result


def measure_frame_rate(
    detector: Detector, frames: Iterable[CapturedFrame | CorruptFrame | NoSignal], timeout_s: float
) -> float:
    """Return the frames per second that `detector` processes from `frames` over SPEED_TEST_DURATION_S.

    Raise ModelTimeoutError if a result takes longer than `timeout_s`, or the source's or detector's error.
    """
    result_times_s: list[float] = []
    start_s = now_s = time.monotonic()
    pool = InferencePool(detector, frames, live=True)
    timeout_error = ModelTimeoutError(f"the model returned no result for {timeout_s:g} s")
    try:
        # Measurement starts at the first result, which may be delayed by an engine build.
        while now_s - (result_times_s[0] if result_times_s else start_s) <= SPEED_TEST_DURATION_S:
            result, now_s = pool.get_result(timeout_s), time.monotonic()
            if result is None or isinstance(result, Exception):
                raise result or timeout_error
            if isinstance(result, EndOfStream):
                break
            if result[1] is not None:
                result_times_s.append(now_s)
        if not pool.stop(timeout_s):
            raise timeout_error
    finally:
        pool.stop(0)
    return (len(result_times_s) - 1) / (now_s - result_times_s[0]) if len(result_times_s) > 1 else 0.0
