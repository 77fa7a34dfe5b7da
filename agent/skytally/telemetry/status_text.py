"""A rate-limited queue of text messages for the pilot. No I/O and no clock: the caller supplies the time."""

import logging
import math
from collections import deque
from typing import NamedTuple

logger = logging.getLogger(__name__)

MIN_SEND_INTERVAL_S = 2.0
"""Long enough for a pilot to read a message."""
MAX_QUEUED_MESSAGES = 5


class PilotMessage(NamedTuple):
    text: str
    is_alert: bool


class StatusTextQueue:
    """A bounded FIFO queue that drops its oldest message when full, plus one priority slot for the status."""

    def __init__(self) -> None:
        self._queue: deque[PilotMessage] = deque()
        self._status: PilotMessage | None = None
        self._dropped_count = 0
        self._last_sent_s = -math.inf

    def add_message(self, text: str, status: bool, is_alert: bool = True) -> None:
        """Enqueue `text`. With `status`, it bypasses the queue and replaces any unsent status."""
        if status:
            self._status = PilotMessage(text, is_alert)
            return
        self._queue.append(PilotMessage(text, is_alert))
        if len(self._queue) > MAX_QUEUED_MESSAGES:
            self._queue.popleft()
            self._dropped_count += 1
            if self._dropped_count == 1:
                logger.warning("Pilot message queue is full (%d): dropping the oldest", MAX_QUEUED_MESSAGES)

    def pop_message(self, now_s: float) -> PilotMessage | None:
        """Return the message to send at `now_s`, if any. A count of dropped messages follows the last one."""
        if now_s - self._last_sent_s < MIN_SEND_INTERVAL_S:
            return None
        if self._status:
            message, self._status = self._status, None
        elif self._queue:
            message = self._queue.popleft()
        elif self._dropped_count:
            logger.info("Pilot message queue is empty again; %d messages were dropped", self._dropped_count)
            message = PilotMessage(f"Skytally: {self._dropped_count} more, see the station", True)
            self._dropped_count = 0
        else:
            return None
        self._last_sent_s = now_s
        return message
