"""The drone's status heartbeat and the station's acknowledgements of it. No socket and no clock.

- A status is due shortly after any state change, and every `STATUS_INTERVAL_S` otherwise.
- The link thread keeps running if the agent hangs, so stale health is reported as a stopped detector.
"""

import secrets
from typing import Literal

from msgspec.structs import replace

from skytally.schema.messages import StatusAck, StatusMessage, VerdictDetails
from skytally.schema.records import FlightHeader
from skytally.schema.summary import Health

STATUS_INTERVAL_S = 2.0
MIN_STATUS_INTERVAL_S = 0.25
HEALTH_TIMEOUT_S = 5.0
STATION_TIMEOUT_S = 10.0


class StatusHeartbeat:
    """Builds `drone`'s status messages, decides when one is due, and tracks whether a station responds."""

    def __init__(self, drone: str, now_s: float) -> None:
        self.drone = drone
        self.run_id = secrets.token_hex(4)
        self.status_seq = 0
        """The sequence number of the latest status."""
        self.state: Literal["flying", "idle", "stopped"] = "idle"
        self.flight: FlightHeader | None = None
        self.verdict_details: VerdictDetails | None = None
        self.health = Health()
        self.health_updated_s = now_s
        self.last_ack: StatusAck | None = None
        self._last_ack_s = float("-inf")
        self._last_sent_s = float("-inf")
        self._last_sent_state_key: tuple[object, ...] = ()

    @property
    def is_acknowledged(self) -> bool:
        """Whether a station has acknowledged the latest status."""
        return self.last_ack is not None and self.last_ack.beat == self.status_seq

    def start_flight(self, flight: FlightHeader) -> None:
        """Make a status due immediately, so that the station learns of `flight` before its records arrive."""
        self.state, self.flight, self.verdict_details = "flying", flight, None
        self._last_sent_s = float("-inf")

    def accept_ack(self, ack: StatusAck, now_s: float) -> bool:
        """Store `ack` and return True, or return False if it is a replay or for another run of the agent."""
        acked_seq = self.last_ack.beat if self.last_ack else 0
        if ack.run != self.run_id or not acked_seq < ack.beat <= self.status_seq:
            return False
        self.last_ack, self._last_ack_s = ack, now_s
        return True

    def is_station_reachable(self, now_s: float) -> bool:
        return now_s - self._last_ack_s < STATION_TIMEOUT_S

    def is_status_due(self, connection_count: int, now_s: float) -> bool:
        """Return whether to publish a status. A new `connection_count` is a state change."""
        is_unchanged = self._build_state_key(connection_count) == self._last_sent_state_key
        interval_s = STATUS_INTERVAL_S if is_unchanged else MIN_STATUS_INTERVAL_S
        return self.state == "stopped" or now_s - self._last_sent_s >= interval_s

    def build_next_status(
        self, connection_count: int, unsent_count: int, now_s: float, utc_s: float
    ) -> StatusMessage:
        """Build the next status, and record it as sent at the monotonic time `now_s`."""
        self.status_seq += 1
        self._last_sent_s, self._last_sent_state_key = now_s, self._build_state_key(connection_count)
        station_time = None
        if self.last_ack:
            station_time = (self.last_ack.station, round(self.last_ack.clock_s + now_s - self._last_ack_s, 2))
        return StatusMessage(
            drone=self.drone,
            state=self.state,
            run=self.run_id,
            beat=self.status_seq,
            utc_s=utc_s,
            as_of=station_time,
            flight_id=self.flight.flight_id if self.flight else None,
            began_utc_s=self.flight.utc_s if self.flight else None,
            health=self._get_effective_health(now_s),
            judgement=self.verdict_details,
            unsent=unsent_count,
        )

    def _get_effective_health(self, now_s: float) -> Health:
        age_s = now_s - self.health_updated_s
        if age_s < HEALTH_TIMEOUT_S or self.state == "stopped":
            return self.health
        faults = [*self.health.faults, f"The agent has made no progress for {age_s:.0f} s."]
        return replace(self.health, detector="stopped", frames_per_s=0.0, faults=faults)

    def _build_state_key(self, connection_count: int) -> tuple[object, ...]:
        """Return the values whose change makes a status due early."""
        components = (self.health.camera, self.health.detector, self.health.autopilot, self.health.disk)
        verdict = self.verdict_details and (self.verdict_details.verdict, self.verdict_details.failures)
        reference = self.verdict_details and self.verdict_details.reference
        reference_state = reference and (reference.state, reference.is_flying)
        flight_id = self.flight and self.flight.flight_id
        station_id = self.last_ack and self.last_ack.station
        return (connection_count, station_id, self.state, flight_id, verdict, reference_state, *components)
