"""Each drone's latest status and its age. Callers pass the time, from `time.monotonic`.

Age is measured from when a status was sent, not from when it arrived. A status that was delayed in a radio
buffer or retained by the broker must not make a disconnected drone appear connected.
"""

from dataclasses import dataclass
from typing import Literal

from skytally.schema.messages import StatusMessage

STATUS_TIMEOUT_S = 6.0
"""Three status intervals."""


@dataclass
class DroneStatusTracker:
    """The latest status of one drone."""

    status: StatusMessage
    sent_s: float | None = None
    """When `status` was sent, or None if that is unknown."""
    is_from_live_message: bool = False
    """False for a status that was restored from the database or retained by the broker."""
    _previous_run_id: str | None = None
    _name_conflict_s: float = float("-inf")

    def update_status(self, status: StatusMessage, station_run_id: str, now_s: float) -> bool:
        """Apply a `status` received at `now_s`. Return False if it is a will, a duplicate or out of order."""
        if status.state == "lost":
            return False  # A will can arrive minutes late, from a connection that has since been replaced.
        if self.is_from_live_message and status.run == self.status.run and status.beat <= self.status.beat:
            return False
        if status.run != self.status.run:
            if status.run == self._previous_run_id:
                self._name_conflict_s = now_s
            self._previous_run_id = self.status.run
        clock_run_id, sent_s = status.as_of or ("", now_s)
        self.sent_s = min(sent_s, now_s) if clock_run_id == station_run_id else now_s
        self.status, self.is_from_live_message = status, True
        return True

    def has_name_conflict(self, now_s: float) -> bool:
        """Return whether two agents alternate under this name, so that one may mask the other's faults."""
        return now_s - self._name_conflict_s < STATUS_TIMEOUT_S

    def get_age_s(self, now_s: float) -> float | None:
        return None if self.sent_s is None else now_s - self.sent_s

    def get_link_state(self, now_s: float) -> Literal["live", "lost", "stopped"]:
        if self.status.state == "stopped":
            return "stopped"
        is_fresh = self.sent_s is not None and now_s - self.sent_s < STATUS_TIMEOUT_S
        return "live" if is_fresh and self.is_from_live_message else "lost"
