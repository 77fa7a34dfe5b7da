from dataclasses import dataclass

from skytally.onboard.arming import SILENCE_TIMEOUT_S, ArmingStateMachine


@dataclass
class FakeArmingSource:
    armed: bool | None = False
    flights_armed: int = 0
    state: str = "fix"


def drain_transitions(arming, now_s=0.0):
    return list(iter(lambda: arming.poll_transition(now_s), None))


def test_flight_begins_immediately_without_autopilot():
    arming = ArmingStateMachine(None, 0)
    assert drain_transitions(arming) == ["begin"]
    assert drain_transitions(arming, 1000) == []


def test_arming_begins_flight_and_disarming_ends_it():
    autopilot = FakeArmingSource()
    arming = ArmingStateMachine(autopilot, 0)
    assert drain_transitions(arming) == []
    autopilot.armed, autopilot.flights_armed = True, 1
    assert drain_transitions(arming) == ["begin"]
    autopilot.armed = False
    assert drain_transitions(arming) == ["end"]


def test_each_arming_between_polls_creates_a_flight():
    assert drain_transitions(ArmingStateMachine(FakeArmingSource(armed=True, flights_armed=3), 0)) == [
        "begin",
        "end",
    ] * 2 + ["begin"]


def test_autopilot_silence_does_not_end_flight():
    autopilot = FakeArmingSource(armed=True, flights_armed=1)
    arming = ArmingStateMachine(autopilot, 0)
    drain_transitions(arming)
    autopilot.state = "silent"
    assert drain_transitions(arming, 10 * SILENCE_TIMEOUT_S) == []


def test_flight_is_assumed_after_silence_timeout():
    autopilot = FakeArmingSource(armed=None, state="silent")
    arming = ArmingStateMachine(autopilot, 0)
    assert drain_transitions(arming, SILENCE_TIMEOUT_S - 1) == []
    assert drain_transitions(arming, SILENCE_TIMEOUT_S + 1) == ["begin"]
    autopilot.armed, autopilot.flights_armed, autopilot.state = True, 1, "fix"
    assert drain_transitions(arming, SILENCE_TIMEOUT_S + 2) == []
    assert not arming.has_observed_disarmed


def test_flight_begins_immediately_with_gps_receiver():
    assert drain_transitions(ArmingStateMachine(FakeArmingSource(armed=None), 0)) == ["begin"]
