"""Spot checks and alerts, through the page's HTTP API."""

import json

import pytest
from msgspec.structs import replace

from skytally.audit.runner import audit_flight
from skytally.audit.station_evidence import StationEvidenceSource
from skytally.estimation.online_evaluator import OnlineEvaluator
from skytally.export.runner import export_flights
from skytally.ground import annotation_service
from skytally.ground.state import read_station_evidence
from skytally.schema.records import Label, LabelBox, Review
from support.drones import FakeDrone, PageClient, make_station
from support.external_services import wait_until
from support.flights import make_ground_truth


def send_spot_checks(drone, page, count):
    for _ in range(count):
        drone.add_spot_check()
    wait_until(lambda: page.get_flight().get("checks_waiting") == count)


def test_spot_check_is_leased_to_one_client_until_lease_expires(station, page, drone, monkeypatch):
    send_spot_checks(drone, page, 2)
    second, third = PageClient(station.url, "second spotter"), PageClient(station.url, "third spotter")
    assert [client.lease_spot_check()["frame"] for client in (page, second, page)] == [2, 1, 2]
    assert third.lease_spot_check() is None

    monkeypatch.setattr(annotation_service, "LEASE_DURATION_S", -1)
    page.post("renew", flight=1, frame=2).raise_for_status()
    check = third.lease_spot_check()
    assert check["frame"] == 2
    assert third.submit_label(check, []).is_success
    assert [outcome["kind"] for outcome in page.submit_label(check, make_ground_truth(2)).json()] == [
        "hit"
    ] * 2
    wait_until(lambda: drone.get_summary().overall.tp == 2)


def test_detections_are_returned_only_after_label_is_submitted(page, drone):
    send_spot_checks(drone, page, 12)
    check = page.lease_spot_check()
    response_text = str([page.get_updates(), check])
    assert "candidates" not in response_text and "xyxy" not in response_text
    outcomes = page.submit_label(check, make_ground_truth(12)).json()
    assert sorted(outcome["kind"] for outcome in outcomes) == ["false alarm", "hit", "miss"]


def test_label_is_idempotent_and_can_be_withdrawn_but_not_redrawn(page, drone):
    send_spot_checks(drone, page, 1)
    check = page.lease_spot_check()
    assert page.submit_label(check, []).json() == page.submit_label(check, []).json()
    wait_until(lambda: drone.get_summary().overall.fp == 2)
    page.submit_label(check, None)
    assert page.submit_label(check, make_ground_truth(1)).json() is None
    wait_until(lambda: drone.get_summary().labelled_frames == 0 and not page.get_flight()["answers_unlogged"])
    assert [(label.marks, label.revision) for label in drone.read_logged_records(Label)] == [
        ([], 0),
        (None, 1),
        (make_ground_truth(1), 2),  # It raises any alerts, and is superseded at once.
        (None, 3),
    ]


def test_invalid_annotations_are_rejected_and_spot_check_stays_open(page, drone):
    send_spot_checks(drone, page, 1)
    check = page.lease_spot_check()
    assert "not one of person" in page.submit_label(check, [LabelBox((1, 1, 9, 9), "persno")]).text
    assert "with an area" in page.submit_label(check, [LabelBox((9, 9, 1, 1), "person")]).text
    assert page.submit_label(check | {"frame": 7}, []).status_code == 409
    assert page.submit_label(check | {"flight": 7}, []).status_code == 409
    assert page.post("label", flight=1, frame=1, marks=[], bystanders=[0]).status_code == 409
    assert page.post("label", flight=1, frame=1, marks=[], picture="/of/another/station").status_code == 409
    assert page.post("label", flight=1, frame=1, boxes=[]).status_code == 400
    assert page.submit_label(check, make_ground_truth(1) * 20_000).status_code == 409
    assert page.submit_review({"flight": 1, "number": 3}, "confirmed").status_code == 409
    assert page.lease_spot_check() == check


def test_latest_review_applies_on_station_and_drone(page, drone):
    drone.add_find()
    (alert,) = wait_until(page.get_alerts)
    for decision in ("rejected", "confirmed", "confirmed"):
        page.submit_review(alert, decision)
    wait_until(lambda: not page.get_flight()["answers_unlogged"])
    assert page.get_alerts()[0]["answer"] == "confirmed"
    assert len(drone.read_logged_records(Review)) == 2
    assert (drone.get_summary().crew_chosen.confirmed, drone.get_summary().crew_chosen.rejected) == (1, 0)


def test_metrics_with_labels_after_landing_equal_full_log_replay(station, page, drone):
    send_spot_checks(drone, page, 6)
    for _ in range(2):
        page.submit_label(check := page.lease_spot_check(), make_ground_truth(check["frame"]))
    wait_until(lambda: not page.get_flight()["answers_unlogged"])
    drone.land()
    wait_until(lambda: page.get_flight()["ended"])
    while check := page.lease_spot_check():
        page.submit_label(check, make_ground_truth(check["frame"]))

    evaluator = OnlineEvaluator(drone.log.flight)
    for record in drone.read_logged_records(object) + station.build_evidence(drone.log.flight).labels[2:]:
        evaluator.add_record(record)
    expected, actual = evaluator.compute_summary(), page.get_metrics()
    assert actual["labelled_frames"] == expected.labelled_frames == 6
    assert (actual["overall"]["tp"], actual["overall"]["fp"], actual["overall"]["fn"]) == (10, 1, 2)
    assert actual["overall"]["recall"]["value"] == pytest.approx(expected.overall.recall.value, abs=0.005)
    assert page.get_flight()["judgement"]["reason"] == expected.reason
    history = page.http.get("/api/history", params={"flight": 1, "name": "person"}).json()
    assert history[-1]["recall"] == actual["overall"]["recall"]


def test_history_of_recording_uses_capture_time(station, page, tmp_path):
    with FakeDrone(tmp_path / "recording", station.broker_url, replayed=True) as drone:
        for at_s in (0.0, 600.0):
            drone.add_spot_check(at_s=at_s)
        drone.land()
        wait_until(lambda: page.get_flight().get("ended"))
    assert page.http.get("/api/history", params={"flight": 1}).json()[-1]["t_s"] == 600


def test_false_negative_labelled_after_landing_is_alert_and_survives_restart(tmp_path):
    with (
        make_station(tmp_path / "station") as station,
        FakeDrone(tmp_path / "log", station.broker_url) as drone,
    ):
        page = PageClient(station.url)
        send_spot_checks(drone, page, 3)
        drone.land()
        wait_until(lambda: page.get_drone()["state"] == "idle")
        page.submit_label(page.lease_spot_check(), make_ground_truth(3))
        (alert,) = wait_until(page.get_alerts)
        assert alert["by_crew"] and alert["within"]["xyxy"] == list(make_ground_truth(3)[1].xyxy)
        assert alert["place"]["lat_deg"] == pytest.approx(47.0, abs=1e-3)
        confirmed_alert = page.submit_review(alert, "confirmed").json()
    with make_station(tmp_path / "station") as station:
        (restored_alert,) = wait_until(PageClient(station.url).get_alerts)
    assert restored_alert == confirmed_alert
    assert (restored_alert["answer"], restored_alert["answered_by"]) == ("confirmed", "crew")

    evidence_source = StationEvidenceSource(str(tmp_path / "station"), read_directory=read_station_evidence)
    export_flights([drone.log.directory], "geojson", tmp_path / "map", evidence_source=evidence_source)
    marker = json.loads((tmp_path / "map").read_text())["features"][0]
    assert marker["geometry"]["coordinates"] == [alert["place"]["lon_deg"], alert["place"]["lat_deg"]]
    assert marker["properties"]["review"] == "confirmed"
    audit = audit_flight(drone.log.directory, evidence=evidence_source.fetch_evidence(drone.log.flight))
    assert (audit.finds, audit.crew_chosen.confirmed) == (1, 1)


def test_late_label_for_other_version_is_not_scored_and_invalidates_ok_verdict(station, page, tmp_path):
    with FakeDrone(tmp_path / "log", station.broker_url, version="0.0.1", estimator_version=1) as drone:
        send_spot_checks(drone, page, 2)
        drone.land()
        wait_until(lambda: page.get_flight()["ended"])
    end = station.state.flights[1].end
    end.summary = replace(end.summary, verdict="ok")
    page.submit_label(page.lease_spot_check(), make_ground_truth(52))
    flight = page.get_flight()
    assert (flight["counts_late_answers"], flight["figures"]["labelled_frames"]) == (False, 0)
    assert (flight["judgement"]["verdict"], flight["about"]["other_version"]) == ("unknown", "0.0.1")


def test_updates_contain_only_changes_after_cursor(station, page, drone):
    drone.add_find()
    drone.add_track_point(1)
    first = wait_until(
        lambda: (updates := page.get_updates())["track"] and updates["alerts"][0]["picture"] and updates
    )
    cursor = dict(zip(("flights", "alerts", "track"), first["cursor"], strict=True))
    drone.add_find()
    later = wait_until(
        lambda: (updates := page.get_updates(run=first["run"], **cursor))["alerts"] and updates
    )
    assert [alert["number"] for alert in later["alerts"]] == [2] and not later["track"]
    assert len(page.get_updates(run="another", **cursor)["alerts"]) == 2
