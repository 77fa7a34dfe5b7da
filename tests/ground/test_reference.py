"""Reference passes at the station: commands, subjects and the validation of their records."""

import pytest

from skytally.ground import reference_routes
from skytally.ground.validation import validate_record
from skytally.link.protocol import InvalidMessageError
from skytally.schema.records import (
    Find,
    InjectedTarget,
    Injection,
    Label,
    ReferenceCommand,
    ReferenceFrame,
    ReferencePass,
)
from support.external_services import wait_until
from support.flights import make_ground_truth

BOX = (1, 2, 11, 22)


def wait_for_live_flight(page):
    wait_until(lambda: page.get_drone().get("link") == "live" and page.get_drone()["flight"])
    return page.get_drone()["flight"]


def test_commands_are_logged_once_and_in_order(page, drone, monkeypatch):
    monkeypatch.setattr(reference_routes, "MAX_SEND_COUNT", 30)
    flight = wait_for_live_flight(page)
    page.post("reference", flight=flight, action="start", position=[47, 8], name="lead").raise_for_status()
    page.post("reference", flight=flight, action="end").raise_for_status()
    commands = drone.read_logged_records(ReferenceCommand)
    assert [(command.action, command.position, command.by) for command in commands] == [
        ("start", (47, 8), "lead"),
        ("end", None, "crew"),
    ]


def test_unacknowledged_command_is_an_error_and_is_not_queued(station, page, drone, monkeypatch):
    monkeypatch.setattr(reference_routes, "RESEND_INTERVAL_S", 0.01)
    monkeypatch.setattr(station.mqtt_service, "publish_annotation", lambda *_: None)
    flight = wait_for_live_flight(page)
    response = page.post("reference", flight=flight, action="start")
    assert (response.status_code, "did not answer" in response.text) == (409, True)
    assert station.state.flights[flight].command_acks == {}


def test_command_is_rejected_for_an_invalid_position_or_a_landed_flight(page, drone):
    flight = wait_for_live_flight(page)
    assert page.post("reference", flight=flight, action="start", position=[91, 0]).status_code == 400
    drone.land()
    wait_until(lambda: page.get_flight()["ended"])
    assert "not flying" in page.post("reference", flight=flight, action="start").text


def test_confirmed_find_stays_an_alert_when_it_becomes_a_subject(station, page, drone):
    confirmed_number, other_number = drone.add_find(), drone.add_find()
    wait_until(lambda: len(page.get_alerts()) == 2)
    page.submit_review({"flight": page.get_flight()["key"], "number": confirmed_number}, "confirmed")
    for number in (confirmed_number, other_number):
        drone.add_record(Find(find=number, name="person", score=0.9, frame=1, xyxy=BOX, reference=True))
    wait_until(lambda: all(alert["place"] is None for alert in page.get_alerts()))
    flags = {alert["number"]: alert["is_reference_subject"] for alert in page.get_alerts()}
    assert flags == {confirmed_number: False, other_number: True}
    assert station.reviews.get_unreviewed_alerts() == {}


def test_pass_labelled_after_landing_is_scored_apart_from_the_search(page, drone):
    frame_numbers = drone.add_reference_pass(6)
    drone.land()
    wait_until(lambda: page.get_flight().get("ended"))
    for _ in frame_numbers:
        pick = wait_until(page.lease_spot_check)
        page.submit_label(pick, make_ground_truth(pick["frame"])).raise_for_status()
    flight = page.get_flight()
    assert flight["judgement"]["reference"]["labelled_frames"] == 6
    assert flight["judgement"]["classes"]["person"]["reference_recall"]["value"] == 0.83
    assert (flight["figures"]["labelled_frames"], flight["figures"]["overall"]["tp"]) == (0, 0)


@pytest.mark.parametrize(
    ("record", "field_name"),
    [
        (ReferenceCommand(action="start", position=(95, 0)), "reference position lat_deg"),
        (ReferencePass(number=0, action="start"), "reference pass number"),
        (
            ReferencePass(
                number=1, action="reuse", frames=[ReferenceFrame(frame=1, size=(0, 1), candidates=[])]
            ),
            "reference frame size",
        ),
        (
            Injection(
                reference_pass=1, frame=1, size=(9, 9), targets=[InjectedTarget(0, (0, 0, 1e30, 1), 1)]
            ),
            "injection targets",
        ),
        (Label(frame=1, marks=[], bystanders=[0]), "label bystanders"),
    ],
)
def test_out_of_range_reference_record_is_rejected(record, field_name):
    with pytest.raises(InvalidMessageError, match=field_name):
        validate_record(record, b"")
