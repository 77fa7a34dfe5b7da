"""Background maintenance: frees disk space, and uploads flights after landing."""

import logging
import threading
from collections.abc import Callable

from skytally.onboard.settings import RunSettings
from skytally.upload.retention import free_disk_space

logger = logging.getLogger(__name__)

RETRY_INTERVAL_S = 60.0
_JOIN_TIMEOUT_S = 0.05


class MaintenanceWorker:
    """Runs retention and uploads on its own thread. Uploads pause while a flight is in progress."""

    def __init__(
        self, settings: RunSettings, is_stop_requested: Callable[[], bool], show_note: Callable[[str], None]
    ) -> None:
        self.upload_fault = ""
        """A sentence that says why the last upload failed; empty if it succeeded."""
        self._settings = settings
        self._is_stop_requested = is_stop_requested
        self._show_note = show_note
        self._is_on_ground = False
        self._is_upload_pending = False
        self._is_closing = False
        self._wakeup = threading.Event()
        self._thread = threading.Thread(target=self._run, name="maintenance", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def on_flight_begin(self) -> None:
        """Pause uploads."""
        self._is_on_ground = False

    def on_flight_end(self) -> None:
        """Schedule an upload."""
        self._is_on_ground = self._is_upload_pending = True
        self._wakeup.set()

    def request_cleanup(self) -> None:
        """Run retention now instead of at the next interval."""
        self._wakeup.set()

    def close(self) -> None:
        """Wait for the final upload unless a stop is requested. An interrupted upload resumes later."""
        self._is_closing = True
        self._wakeup.set()
        while self._thread.is_alive() and not self._is_stop_requested():
            self._thread.join(_JOIN_TIMEOUT_S)

    def _run(self) -> None:
        while True:
            self._wakeup.clear()
            is_last_iteration = self._is_closing
            free_disk_space(self._settings.log_dir)
            if self._is_upload_pending and not self._should_pause_upload():
                self._upload_pending_flights()
            if is_last_iteration:
                return
            self._wakeup.wait(RETRY_INTERVAL_S)

    def _should_pause_upload(self) -> bool:
        return not self._is_on_ground or self._is_stop_requested()

    def _upload_pending_flights(self) -> None:
        settings = self._settings
        if settings.upload_to is None:
            return
        from skytally.upload.runner import upload_flights

        logger.debug("Uploading the flights in %s", settings.log_dir)
        self._is_upload_pending, fault = False, ""
        for result in upload_flights(
            settings.log_dir,
            settings.upload_to,
            settings.token,
            self._should_pause_upload,
            ca_file=settings.ca_file,
        ):
            if result.state == "uploaded":
                self._show_note(f"Flight {result.flight} is uploaded.")
            elif not result.is_complete:
                self._is_upload_pending = True
                fault = f"Flight {result.flight} is not uploaded: {result.reason}"
        if fault and fault != self.upload_fault:
            self._show_note(fault)
        self.upload_fault = fault
