"""Decides when a flight begins and ends. Pure: the caller supplies the monotonic time.

Arming begins a flight and disarming ends it. If the arming state is unknown, a flight is assumed: a silent
autopilot may be airborne with a loose cable, and unprocessed frames cannot be recovered.
"""

from typing import Literal, Protocol

SILENCE_TIMEOUT_S = 20.0

FlightTransition = Literal["begin", "end"]
_FlightBasis = Literal["armed", "assumed"]


class ArmingSource(Protocol):
    """The autopilot properties that determine the arming state."""

    @property
    def armed(self) -> bool | None: ...
    @property
    def flights_armed(self) -> int: ...
    @property
    def state(self) -> str: ...


class ArmingStateMachine:
    """Converts the autopilot's arming state into flight transitions."""

    def __init__(self, autopilot: ArmingSource | None, now_s: float) -> None:
        self._autopilot = autopilot
        self._last_contact_s = now_s
        self._handled_arming_count = 0
        self._flight_basis: _FlightBasis | None = None
        """Why a flight is in progress; None between flights."""
        self.has_observed_disarmed = False

    def poll_transition(self, now_s: float) -> FlightTransition | None:
        """Return the next pending transition. Call until None: a short flight can leave several pending."""
        autopilot = self._autopilot
        if autopilot is None:
            return self._begin_flight("assumed")
        if autopilot.flights_armed > self._handled_arming_count:
            if self._flight_basis == "armed":
                return self._end_flight()
            self._handled_arming_count += 1
            return self._begin_flight("armed")
        if autopilot.state == "silent":
            return self._begin_flight("assumed") if now_s - self._last_contact_s > SILENCE_TIMEOUT_S else None
        self._last_contact_s = now_s
        if autopilot.armed is None:  # a GPS receiver has no arming state
            return self._begin_flight("assumed")
        return None if autopilot.armed else self._end_flight()

    def _begin_flight(self, basis: _FlightBasis) -> FlightTransition | None:
        previous_basis = self._flight_basis
        self._flight_basis = "armed" if previous_basis == "armed" else basis
        return None if previous_basis else "begin"

    def _end_flight(self) -> FlightTransition | None:
        previous_basis, self._flight_basis = self._flight_basis, None
        self.has_observed_disarmed = True
        return "end" if previous_basis else None
